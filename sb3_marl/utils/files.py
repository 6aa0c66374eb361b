"""Atomic writes of files."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

import psutil


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, and rename on success. Any failure leaves the previous file as it was."""
    path = path.resolve()  # Write through a symbolic link, and not over it.
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:64]}."
    _remove_leftovers(path.parent, prefix)
    temporary = path.with_name(f"{prefix}{os.getpid()}.{token_hex(4)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except OSError as error:
        # A failed write names no file, and the temporary name would mean nothing to the user.
        if error.errno is not None and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: str | Path, content: str | bytes) -> None:
    """Replace the file in one step. Text is written as UTF-8."""
    with replacing(Path(path)) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def backup_path(path: Path) -> Path:
    """``name.old1.csv`` for ``name.csv``, or the next number that is free."""
    paths = (path.with_name(f"{path.stem}.old{number}{path.suffix}") for number in count(1))
    return next(backup for backup in paths if not os.path.lexists(backup))


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Delete the temporary files of processes that were killed while they wrote."""
    for leftover in folder.glob(f"{glob.escape(prefix)}*.*.partial"):
        process_id = leftover.name.split(".")[-3]
        if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
            with suppress(OSError):
                leftover.unlink()
