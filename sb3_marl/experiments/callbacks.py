"""What a run does between steps: record its curve, save itself, and stop when it is told to."""

import csv
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_marl.base.episodes import log_labels, mean_returns
from sb3_marl.storage.atomic import replacing

_POINTS_ON_CURVE = 100
_POINTS_PER_LINE = 10
_SECONDS_BETWEEN_SAVES = 60.0
#: A large buffer is saved less often, so that saving takes no more than this share of the time.
_MOST_TIME_SAVING = 0.05


class Curve(BaseCallback):
    """Writes the recent training returns to a CSV file and SB3's logger, at every hundredth of the run."""

    model: Any

    def __init__(self, path: Path, total_timesteps: int, verbose: int) -> None:
        super().__init__(verbose)
        self._path, self._total = path, total_timesteps

    def _on_training_start(self) -> None:
        lines = self._path.read_text("utf-8").splitlines(keepends=True)[1:] if self._path.is_file() else []
        # A killed run may have recorded more than it had saved, or half a line.
        kept = [line for line in lines if line.endswith("\n") and int(line.split(",")[0]) <= self.num_timesteps]
        header = [
            "timesteps",
            "seconds",
            "ep_rew_mean",
            *(f"ep_rew/{label}" for label in log_labels(self.model.agents)),
        ]
        with replacing(self._path) as file:
            file.write("".join([",".join(header) + "\n", *kept]).encode())
        self._started = time.monotonic() - (float(kept[-1].split(",")[1]) if kept else 0.0)
        self._point = self._current_point()

    def _on_step(self) -> bool:
        point, episodes = self._current_point(), self.model.ep_info_buffer
        if point > self._point and episodes:
            seconds, mean = time.monotonic() - self._started, float(np.mean([episode["r"] for episode in episodes]))
            with self._path.open("a", newline="", encoding="utf-8") as file:
                row = [self.num_timesteps, f"{seconds:.2f}", *(f"{x:.6g}" for x in (mean, *mean_returns(episodes)))]
                csv.writer(file, lineterminator="\n").writerow(row)
            self.model.dump_logs()
            if self.verbose and point // _POINTS_PER_LINE > self._point // _POINTS_PER_LINE:
                print(
                    f"{self.num_timesteps:>11,} steps {seconds:6.0f} s   return while exploring {mean:9.2f}", flush=True
                )
            self._point = point
        return True

    def _current_point(self) -> int:
        return min(self.num_timesteps, self._total) * _POINTS_ON_CURVE // max(self._total, 1)


class Autosave(BaseCallback):
    """Saves the model with its buffer, every ``every`` timesteps or else by the clock."""

    model: Any

    def __init__(self, path: Path, every: int | None) -> None:
        super().__init__()
        self._path, self._every = path, every
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        started = time.monotonic()
        self.model.save(self._path, include=self.model.extras)
        took = time.monotonic() - started
        self._due_at = started + max(_SECONDS_BETWEEN_SAVES, took / _MOST_TIME_SAVING)

    def _on_step(self) -> bool:
        if self._every:
            due = self.num_timesteps // self._every > (self.num_timesteps - self.model.n_envs) // self._every
        else:
            due = time.monotonic() >= self._due_at
        if due:
            self.save()
        return True


@contextmanager
def _handling(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Only the main thread can handle signals, so in another this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def interrupted_by_sigterm() -> AbstractContextManager[None]:
    """It then ends a command as Ctrl-C does, with its clean-up."""
    return _handling([signal.SIGTERM], signal.default_int_handler)


class StopOnSignal(BaseCallback):
    """Ends training at the next step, where the model is whole. A second Ctrl-C ends it at once."""

    received: int | None = None

    def listening(self) -> AbstractContextManager[None]:
        return _handling([signal.SIGINT, signal.SIGTERM], self._receive)

    def _receive(self, number: int, frame: Any) -> None:
        # ``timeout`` and ``make`` pass a signal on, so that one Ctrl-C can arrive twice in the same instant.
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1.0:
            raise KeyboardInterrupt

    def _on_step(self) -> bool:
        return self.received is None
