"""Starts and ends child processes, so that none outlives its parent."""

import multiprocessing
import sys
import time
import types
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil


def start_without_main_module(process: BaseProcess) -> None:
    """Keep a spawned process from running the user's script again, so that the script needs no ``__main__`` guard.

    What the process needs from the script must travel by value, with cloudpickle. loky starts processes this way too,
    but it adds start methods to ``multiprocessing``, and its children cannot wait for their parent's end.
    """
    main = sys.modules["__main__"]
    start_method = multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
        # Spawning fixes the default start method, after which the user's ``set_start_method`` would fail.
        multiprocessing.set_start_method(start_method, force=True)


def wait_for_parent_to_end() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()


def join_or_kill(processes: Sequence[BaseProcess], seconds: float) -> None:
    """Wait this long in all for the processes to end. Then, or at Ctrl-C, kill the rest with their descendants."""
    deadline = time.monotonic() + seconds
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            if process.pid is not None and process.is_alive():
                kill_descendants(process.pid)
                process.kill()
                process.join()


def kill_descendants(process_id: int) -> None:
    """An env may have started a simulator, which would otherwise outlive it."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(process_id).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
