"""Builds a Python function with Numba when it is first called, and keeps the result on disk for later runs."""

import hashlib
import inspect
import os
import shutil
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from sb3_marl.utils.caches import private_cache_folder
from sb3_marl.utils.declines import Declines

#: Numba's options for all our code. A division by zero gives infinity or NaN, as in NumPy and torch.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}

_declines = Declines()
_lock = threading.RLock()


class Kernel:
    """A function that runs as machine code. It takes exactly the types of its signature, and refuses all others."""

    def __init__(self, signature: str, function: Callable) -> None:
        self.signature = signature
        self.function = function

    @cached_property
    def run(self) -> Callable:
        """The built function."""
        with _lock:
            try:
                folder = _cache_folder(self.function)
            except OSError as error:
                _declines.log(f"Kernels are built anew in each run, because {error}.")
                return self._build(None, "To reuse them, set NUMBA_CACHE_DIR to a folder that only you can write.")
            try:
                return self._build(folder, "Later runs reuse them.")
            except Exception as error:  # A damaged file can raise anything, and a full disk must not end the run.
                _declines.log(f"A kernel is built without its cache in {folder}, because of {error!r}.")
                shutil.rmtree(folder, ignore_errors=True)
                return self._build(None, f"Their cache in {folder.parent} was damaged, or its disk is full.")

    def _build(self, folder: Path | None, later: str) -> Callable:
        """:param later: what the user is told after the reason for the wait."""
        import numba
        from numba.core import event

        class Announcer(event.Listener):
            def on_start(self, event: event.Event) -> None:
                _announce(later)

            def on_end(self, event: event.Event) -> None:
                return

        # Numba reads this setting while it decorates a function. The user's own functions keep theirs.
        users_folder = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder or users_folder)
        try:
            with event.install_listener("numba:compile", Announcer()):
                return numba.njit(self.signature, cache=folder is not None, **OPTIONS)(self.function)
        finally:
            numba.config.CACHE_DIR = users_folder


def kernel(signature: str) -> Callable[[Callable], Kernel]:
    """Decorates a function that Numba can build. Call the result's ``run``."""
    return partial(Kernel, signature)


@cache
def _announce(later: str) -> None:
    print(f"sb3_marl is building kernels for this CPU, which takes a few seconds. {later}", file=sys.stderr)


def _cache_folder(function: Callable) -> Path:
    """A folder for this function, whose name depends on all that its machine code depends on.

    Numba alone misses a change in a called function's file. It also numbers the files of different CPUs in the order
    of their arrival, which can mix them up on a shared disk. Here, two processes that race write the same code.
    """
    source_folder = Path(inspect.getfile(function)).parent
    name = f"{function.__name__}-{_fingerprint(source_folder)}"
    return private_cache_folder("kernels", name, root=os.environ.get("NUMBA_CACHE_DIR"))


@cache
def _fingerprint(source_folder: Path) -> str:
    import numba
    from numba.core.registry import cpu_target

    target = cpu_target.target_context.codegen().magic_tuple()
    settings = numba.__version__, sys.version, target, OPTIONS, numba.config.BOUNDSCHECK, int(numba.config.OPT)
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(source_folder.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
