"""Carries out jobs on this machine, each in a process of its own, so that one's crash is not another's."""

import multiprocessing
import signal
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from sb3_marl.backends.adam import LAZY_IMPORT_OF_OPTIMIZERS
from sb3_marl.experiments.jobs import Ended, Events, Job
from sb3_marl.utils.processes import join_or_kill, wait_for_parent_to_end

#: How long a job may take to end its update and save, before it is killed.
_SECONDS_TO_STOP = 30.0


def in_processes(jobs: Sequence[Job], n_at_once: int) -> Events:
    """Yield the jobs' progress and ends. If the generator is closed early, the running jobs save and stop."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:  # The imports take seconds, and are then only done once.
        context.set_forkserver_preload([__name__, LAZY_IMPORT_OF_OPTIMIZERS])
    waiting = deque(enumerate(jobs))
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < n_at_once:
                number, job = waiting.popleft()
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, sender))
                process.start()
                sender.close()
                running[receiver] = (number, process)
            ready = wait(list(running))
            for connection in [connection for connection in running if connection in ready]:
                number, process = running[connection]
                event = _receive(connection, process)
                if isinstance(event, Ended):
                    process.join()
                    del running[connection]
                yield number, event
    finally:
        processes = [process for _, process in running.values()]
        for process in processes:
            process.terminate()
        join_or_kill(processes, _SECONDS_TO_STOP)


def _receive(connection: Connection, process: BaseProcess) -> float | Ended:
    try:
        return connection.recv()
    except EOFError:
        process.join()
        return Ended(f"its process died with the exit code {process.exitcode}; -9 often means a lack of memory")


def _work(job: Job, connection: Connection) -> None:
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        connection.send(job.carry_out(connection.send))


def _stop_when_orphaned() -> None:
    """Stop and save when the sweep's process ends, since one that is killed cannot tell its jobs to."""
    wait_for_parent_to_end()
    signal.raise_signal(signal.SIGTERM)
