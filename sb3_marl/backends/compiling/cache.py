"""The folder in which Inductor keeps its kernels. It unpickles and runs what it finds there."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from sb3_marl.backends.compiling import NotCompilableError

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def private_cache() -> Iterator[None]:
    """torch's default folder has a guessable name in the shared temporary one, where anyone can create it first."""
    before = os.environ.get(_VARIABLE)
    # Importing torch's compiler sets the variable to that default, so only another value is the user's choice.
    if before and Path(before) != Path(default_cache_dir()).absolute():
        yield
        return
    os.environ[_VARIABLE] = str(_own_folder())
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = before


def may_precompile_headers() -> bool:
    """Inductor keeps those in its default folder, whatever the variable says."""
    folder = Path(default_cache_dir())
    return folder.is_dir() and not folder.is_symlink() and _is_private(folder)


def _own_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sb3_marl", "inductor")
    advice = f"Set {_VARIABLE} to a folder that only you can write"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise NotCompilableError(f"{folder} cannot be created ({error.strerror}). {advice}") from error
    if not (_is_private(folder) and _is_private(folder.parent)):
        raise NotCompilableError(f"other users can write to {folder}. {advice}")
    return folder


def _is_private(folder: Path) -> bool:
    if os.name == "nt":  # It has no such modes, and gives each user a temporary folder.
        return True
    status = folder.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
