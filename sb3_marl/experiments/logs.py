"""A run's logs. One that cannot be written, on a full disk or while a spreadsheet holds it, never ends the run."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.utils import configure_logger

from sb3_marl.diagnostics.episodes import log_labels, mean_returns
from sb3_marl.diagnostics.infos import as_number
from sb3_marl.experiments.progress_files import Row, as_csv, read_progress_file
from sb3_marl.spaces.roster import AgentID
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.files import backup_path, write_file

_POINTS_ON_CURVE = 100
_POINTS_PER_PRINTED_LINE = 10
#: These keys of the logs are in the first columns of ``progress.csv`` already, or in ``evaluations.npz``.
_NOT_COLUMNS = ("time/", "rollout/ep_rew", "eval/")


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


def tensorboard_logger(folder: str | None, name: str, is_new_run: bool) -> Logger:
    """The logger that ``learn`` would make, except that a failure to write only warns."""
    if folder is not None:
        with warning_if_unwritable(folder):
            logger = configure_logger(0, folder, name, reset_num_timesteps=is_new_run)
            return Logger(logger.dir, [_UntilItFails(writer, folder) for writer in logger.output_formats])
    return Logger(None, [])


class _UntilItFails(KVWriter):
    """TensorBoard's writer does not recover from an error, so it is not called again after one."""

    def __init__(self, writer: KVWriter, folder: str) -> None:
        self._writer: KVWriter | None = writer
        self._folder = folder

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with warning_if_unwritable(self._folder):
                writer.write(key_values, key_excluded, step)
                self._writer = writer

    def close(self) -> None:
        if self._writer is not None:
            with warning_if_unwritable(self._folder):
                self._writer.close()


def _column_name(key: str) -> str:
    """A name that is safe in a CSV header."""
    return re.sub(r"[^\w./#-]", "_", key)


class _LatestMetrics(KVWriter):
    """Keeps the numbers that a logger writes."""

    def __init__(self) -> None:
        self.cells: Row = {}

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        for key, value in sorted(key_values.items()):
            number = as_number(value)
            if number is not None and not key.startswith(_NOT_COLUMNS) and "csv" not in key_excluded[key]:
                self.cells[_column_name(key)] = number

    def close(self) -> None:
        return


class ProgressLog(BlindCallback):
    """Writes the training returns and the other logs to ``progress.csv``, at every hundredth of the run.

    The whole file is written again when a new column appears, and after a failed write, so no row stays missing.
    """

    model: BaseAlgorithm

    def __init__(self, path: Path, total_timesteps: int, agents: list[AgentID], verbose: int) -> None:
        super().__init__(verbose)
        self._path = path
        self._total = total_timesteps
        self._return_columns = ["ep_rew_mean", *(f"ep_rew/{label}" for label in log_labels(agents))]
        self._rows: list[Row] = []
        self._metrics = _LatestMetrics()
        #: The file's header, or None while the file lacks a row.
        self._written_columns: list[str] | None = None

    def take_over_earlier_rows(self, num_timesteps: int) -> None:
        """Go on from the file's rows up to this step. A killed run may have recorded more than it had saved."""
        columns = read_progress_file(self._path)
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        kept = [row for row in rows if row["timesteps"] <= num_timesteps]
        is_edited = bool(columns) and as_csv(columns, rows) != self._path.read_bytes()
        if is_edited or (rows and not kept):
            backup = backup_path(self._path)
            write_file(backup, self._path.read_bytes())
            warn_once(f"{self._path} is written anew. The earlier file is kept as {backup.name}.")
        self._rows = [{_column_name(name): value for name, value in row.items()} for row in kept]

    def _on_training_start(self) -> None:
        self._started = time.monotonic() - np.nanmax([0, *(row.get("seconds", 0) for row in self._rows)])
        self._point = self._current_point()
        self.logger.output_formats.append(self._metrics)
        self._write()

    def _on_step(self) -> bool:
        point = self._current_point()
        if point == self._point or not self.model.ep_info_buffer:
            return True
        episodes = self.model.ep_info_buffer
        seconds = time.monotonic() - self._started
        mean = float(np.mean([episode["r"] for episode in episodes]))
        returns = zip(self._return_columns, (mean, *mean_returns(episodes)), strict=True)
        row = {"timesteps": self.num_timesteps, "seconds": seconds, **dict(returns)}
        self.model.dump_logs()
        self._rows.append(self._metrics.cells | row)
        self._metrics.cells.clear()
        self._write()
        if self.verbose and point // _POINTS_PER_PRINTED_LINE > self._point // _POINTS_PER_PRINTED_LINE:
            say(f"{self.num_timesteps:>11,} steps {seconds:6.0f} s   return while exploring {mean:9.2f}")
        self._point = point
        return True

    def _write(self) -> None:
        columns = list(dict.fromkeys(chain(("timesteps", "seconds"), self._return_columns, *self._rows)))
        lacks_only_last_row = columns == self._written_columns
        self._written_columns = None
        with warning_if_unwritable(self._path):
            if lacks_only_last_row:
                with self._path.open("ab") as log:
                    log.write(as_csv(columns, self._rows[-1:], with_header=False))
            else:
                write_file(self._path, as_csv(columns, self._rows))
            self._written_columns = columns

    def _current_point(self) -> int:
        return min(self.num_timesteps, self._total) * _POINTS_ON_CURVE // max(self._total, 1)
