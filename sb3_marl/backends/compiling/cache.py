"""The folder in which Inductor keeps its kernels. It unpickles and runs what it finds there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from sb3_marl.backends.compiling import NotCompilableError
from sb3_marl.utils.caches import is_private, private_cache_folder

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
    return folder.is_dir() and not folder.is_symlink() and is_private(folder)


def _own_folder() -> Path:
    try:
        return private_cache_folder("inductor")
    except OSError as error:
        raise NotCompilableError(f"{error}. Set {_VARIABLE} to a folder that only you can write") from error
