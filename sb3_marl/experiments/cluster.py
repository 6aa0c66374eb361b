"""Carries out jobs on a Dask cluster. A run's files come back as its result, so no disk is shared."""

import multiprocessing
import queue
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from sb3_marl.backends.threads import restoring_threads
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.jobs import Ended, Events, Job
from sb3_marl.experiments.logs import warning_if_unwritable
from sb3_marl.utils.files import write_file
from sb3_marl.utils.validation import import_extra

if TYPE_CHECKING:
    from distributed import Future

_SECONDS_TO_CONNECT = 20
#: New networks draw from torch's global generator, so two runs in one process would disturb each other.
_ONE_RUN_AT_A_TIME = threading.Lock()


def on_cluster(jobs: Sequence[Job], address: str) -> Events:
    """Send the jobs to the scheduler at ``address``. If a worker dies, Dask starts its run again on another."""
    distributed = import_extra("distributed", "dask", "--scheduler")
    topic = f"sb3-marl-{token_hex(8)}"
    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except OSError as error:
        raise OSError(
            f"No Dask scheduler answers at {address}. Start one, or correct the address. ({error})"
        ) from error
    with client:
        _remark_on_workers(list(client.nthreads().values()))
        # An entry is a job's index, with its progress from 0 to 1, or with None at its end.
        news: queue.SimpleQueue[tuple[int, float | None]] = queue.SimpleQueue()
        client.subscribe_topic(topic, lambda event: news.put(event[1]))
        running = {}
        for number, job in enumerate(jobs):
            if job.folder.is_finished():
                yield number, job.carry_out(lambda share: None)  # Only its score is missing.
                continue
            running[number] = client.submit(_work, job, topic, number, key=f"{topic}-{number}")
            running[number].add_done_callback(lambda _, number=number: news.put((number, None)))
        while running:
            number, share = news.get()
            if number not in running:  # A report may arrive after its job's result.
                continue
            if share is None:
                yield number, _collect(jobs[number], running.pop(number))
            else:
                yield number, share


def _remark_on_workers(threads: list[int]) -> None:
    if not threads:
        print("The cluster has no workers yet. Waiting for some.", file=sys.stderr)
    elif max(threads) > 1:
        print("A worker does one run at a time. Start more, each with --nthreads 1, to use its cores.", file=sys.stderr)


def _collect(job: Job, future: "Future") -> Ended:
    try:
        ended, files = future.result()
    except Exception as error:  # The run killed one worker after another, or the cluster is gone.
        return Ended(f"{type(error).__name__}: {error}")
    finally:
        future.release()
    if ended.error is not None:
        return ended
    folder = job.folder
    try:
        write_file(folder.model, files[folder.model.name])
        folder.checkpoint.unlink(missing_ok=True)
        if folder.progress.name in files:
            with warning_if_unwritable(folder.progress):
                write_file(folder.progress, files[folder.progress.name])
        if folder.infos.name in files:
            write_file(folder.infos, files[folder.infos.name])
        write_file(folder.scores, files[folder.scores.name])  # Last, because it marks the run as finished.
    except OSError as error:
        return Ended(f"{type(error).__name__}: {error}")
    return ended


def _work(job: Job, topic: str, number: int) -> tuple[Ended, dict[str, bytes]]:
    worker = import_extra("distributed", "dask", "A worker").get_worker()
    with _ONE_RUN_AT_A_TIME, _allowing_processes(), restoring_threads(), tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch), job.folder.name)
        job.run.describe_in(folder, {})
        ended = replace(job, folder=folder).carry_out(lambda share: worker.log_event(topic, (number, share)))
        results = () if ended.error else (folder.progress, folder.model, folder.infos, folder.scores)
        return ended, {path.name: path.read_bytes() for path in results if path.is_file()}


@contextmanager
def _allowing_processes() -> Iterator[None]:
    """Let this Dask worker start processes. Python forbids that to daemons, whose children might outlive them.

    The processes of ``n_workers`` end with their parent in any case.
    """
    process = multiprocessing.current_process()
    was_daemon = process.daemon
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = was_daemon
