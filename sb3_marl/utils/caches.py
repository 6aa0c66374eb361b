"""Folders for built code. What lies there is loaded and run, so nobody else may be able to write to them."""

import os
import stat
from pathlib import Path


def private_cache_folder(*names: str, root: str | None = None) -> Path:
    """Make ``<root>/sb3_marl/<names>``. If it cannot be written or is not private, an ``OSError`` says so.

    :param root: by default, the user's own cache.
    """
    base = Path(root or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not root and not base.is_absolute():
        raise OSError("this user has no folder for caches")
    folder = base.absolute()
    for name in ("sb3_marl", *names):
        folder /= name
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"{folder} cannot be created ({error.strerror})") from error
        if not is_private(folder):
            raise OSError(f"other users can write to {folder}")
    if not os.access(folder, os.W_OK):
        raise OSError(f"{folder} cannot be written")
    return folder


def is_private(folder: Path) -> bool:
    if os.name == "nt":  # It has no such modes, and gives each user a temporary folder.
        return True
    status = folder.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
