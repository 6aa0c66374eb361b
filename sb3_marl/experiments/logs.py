"""A run's logs. One that cannot be written, on a full disk or while a spreadsheet holds it, never ends the run."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.utils import configure_logger

from sb3_marl.spaces.roster import AgentID
from sb3_marl.training.collector import BlindCallback
from sb3_marl.training.episode_stats import log_labels, mean_returns
from sb3_marl.utils.files import replacing

_POINTS_ON_CURVE = 100
_POINTS_PER_PRINTED_LINE = 10


def say(text: str) -> None:
    """Print a line. The output may have been redirected to the disk that is full."""
    with suppress(OSError):
        print(text, flush=True)


@cache
def warn_once(text: str) -> None:
    with suppress(OSError):
        print(f"sb3-marl: warning: {text}", file=sys.stderr, flush=True)


@contextmanager
def warning_if_unwritable(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn_once(f"Cannot write {path}: {error.strerror or error}. Going on without it.")


def write_log(path: Path, text: str) -> None:
    with warning_if_unwritable(path), replacing(path) as file:
        file.write(text.encode(errors="replace"))


def tensorboard_logger(folder: str | None, name: str, is_new_run: bool) -> Logger:
    """The logger that ``learn`` would make, except that a failure to write only warns."""
    if folder is not None:
        with warning_if_unwritable(folder):
            logger = configure_logger(0, folder, name, reset_num_timesteps=is_new_run)
            return Logger(logger.dir, [_UntilItFails(logger, folder)])
    return Logger(None, [])


class _UntilItFails(KVWriter):
    """TensorBoard's writer does not recover from an error, so it is not asked again."""

    def __init__(self, logger: Logger, folder: str) -> None:
        self._writers = list(logger.output_formats)
        self._folder = folder

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        working = []
        for writer in self._writers:
            with warning_if_unwritable(self._folder):
                writer.write(key_values, key_excluded, step)
                working.append(writer)
        self._writers = working

    def close(self) -> None:
        for writer in self._writers:
            with warning_if_unwritable(self._folder):
                writer.close()


class Curve(BlindCallback):
    """Writes the recent training returns to a CSV file and SB3's logger, at every hundredth of the run.

    After a failed write the whole file is written again, so no row stays missing.
    """

    model: BaseAlgorithm

    def __init__(self, path: Path, total_timesteps: int, agents: list[AgentID], verbose: int) -> None:
        super().__init__(verbose)
        self._path = path
        self._total = total_timesteps
        columns = ["timesteps", "seconds", "ep_rew_mean", *(f"ep_rew/{label}" for label in log_labels(agents))]
        self._header = ",".join(columns)
        self._rows: list[str] = []
        self._may_write = True
        self._file_is_current = False

    def _on_training_start(self) -> None:
        self._started = time.monotonic()
        self._point = self._current_point()
        try:
            self._take_over_earlier_rows()
        except (OSError, ValueError, IndexError) as error:
            self._may_write = False
            warn_once(f"Cannot read {self._path} ({error}). It is left as it is, and gets no more rows.")
        self._write()

    def _take_over_earlier_rows(self) -> None:
        if not self._path.is_file():
            return
        # A killed run may have recorded more than it had saved, or half a line.
        whole_lines = self._path.read_text("utf-8").split("\n")[1:-1]
        self._rows = [row for row in whole_lines if int(row.split(",")[0]) <= self.num_timesteps]
        if self._rows:
            self._started -= float(self._rows[-1].split(",")[1])

    def _on_step(self) -> bool:
        point = self._current_point()
        if point == self._point or not self.model.ep_info_buffer:
            return True
        episodes = self.model.ep_info_buffer
        seconds = time.monotonic() - self._started
        mean = float(np.mean([episode["r"] for episode in episodes]))
        returns = ",".join(f"{value:.6g}" for value in (mean, *mean_returns(episodes)))
        self._rows.append(f"{self.num_timesteps},{seconds:.2f},{returns}")
        self._write()
        self.model.dump_logs()
        if self.verbose and point // _POINTS_PER_PRINTED_LINE > self._point // _POINTS_PER_PRINTED_LINE:
            say(f"{self.num_timesteps:>11,} steps {seconds:6.0f} s   return while exploring {mean:9.2f}")
        self._point = point
        return True

    def _write(self) -> None:
        if not self._may_write:
            return
        lacks_only_last_row = self._file_is_current
        self._file_is_current = False
        with warning_if_unwritable(self._path):
            if lacks_only_last_row:
                with self._path.open("ab") as log:
                    log.write(f"{self._rows[-1]}\n".encode())
            else:
                with replacing(self._path) as file:
                    file.write("\n".join([self._header, *self._rows, ""]).encode())
            self._file_is_current = True

    def _current_point(self) -> int:
        return min(self.num_timesteps, self._total) * _POINTS_ON_CURVE // max(self._total, 1)
