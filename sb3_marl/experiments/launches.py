"""Tells a run that torchrun has restarted from a new one. The command line of both is the same."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from sb3_marl.backends.distributed.ranks import is_under_torchrun
from sb3_marl.experiments.folders import RunFolder


def has_other_ranks() -> bool:
    return is_under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1


def launch_id(flags: Mapping[str, Any]) -> str:
    """An id that stays the same over restarts: it is made of torchrun's process, and of the flags."""
    launcher = psutil.Process(os.getppid())
    plain_flags = sorted((name, str(value)) for name, value in flags.items() if not callable(value))
    return f"{launcher.pid}-{launcher.create_time():.0f}-{zlib.crc32(repr(plain_flags).encode())}"


def folder_of_launch(log_folder: str | Path, launch: str) -> RunFolder | None:
    """The run that this launch began before its restart."""
    for folder in RunFolder.within(log_folder):
        with suppress(ValueError):  # Another run's damaged file is no concern of this one.
            if folder.arguments().get("launch") == launch:
                return folder
    return None
