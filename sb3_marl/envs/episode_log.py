"""One CSV file of episodes, in the format of SB3's ``Monitor``. Rows are only ever added."""

import itertools
import json
import time
import warnings
from collections.abc import Collection
from pathlib import Path

from stable_baselines3.common.monitor import Monitor

_COLUMNS = "r,l,t"


class EpisodeLog:
    """The file is open only during a write, since a process may have more agents than file handles.

    It is the folder's ``monitor.csv``. If that holds something else, it is ``1.monitor.csv``, and so on.

    :param header: what the first line says about the file, beside its start time.
    """

    def __init__(self, folder: Path, **header: str) -> None:
        self._folder = folder
        self._header = header
        #: The return, length and end time of the episodes that are not in the file yet.
        self._unwritten: list[tuple[float, int, float]] = []
        #: None after a failed write, when the file must be looked for again.
        self._path: Path | None = None
        self._start = 0.0
        self._find_file()

    def append(self, returns: Collection[float], lengths: Collection[int]) -> None:
        if len(returns):
            now = time.time()
            self._unwritten += [(float(total), int(n), now) for total, n in zip(returns, lengths, strict=True)]
            self.flush()

    def flush(self) -> None:
        if not self._unwritten:
            return
        try:
            if self._path is None or not self._path.exists():
                self._find_file()
            self._write()
        except OSError as error:
            # A full disk, or a spreadsheet that holds the file, must not stop training.
            self._path = None
            warnings.warn(
                f"A file in monitor_dir cannot be written: {error.strerror}. Its episodes are kept, and tried again "
                "when the next one ends and when the env is closed.",
                stacklevel=1,
            )

    def _write(self) -> None:
        assert self._path is not None
        rows = [f"{round(total, 6)},{length},{round(end - self._start, 6)}\n" for total, length, end in self._unwritten]
        data = "".join(rows).encode()
        with self._path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)  # All rows will be written again.
                raise
        self._unwritten = []

    def _find_file(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            path = self._folder / (f"{number}.{Monitor.EXT}" if number else Monitor.EXT)
            start = self._start_of(path) if path.exists() else self._create(path)
            if start is not None:
                self._path = path
                self._start = start
                return

    def _create(self, path: Path) -> float | None:
        """The start time of the new file, or None if another process has just made it."""
        start = time.time()
        try:
            with path.open("x", newline="") as file:
                file.write(f"#{json.dumps({'t_start': start, **self._header})}\n{_COLUMNS}\n")
        except FileExistsError:
            return None
        except OSError:
            path.unlink(missing_ok=True)  # load_results fails on a file without a header.
            raise
        return start

    def _start_of(self, path: Path) -> float | None:
        """The start time of an existing file, or None if our rows would not fit in it."""
        try:
            text = path.read_text()
            first_line, columns, _ = text.split("\n", 2)
            header = json.loads(first_line.removeprefix("#"))
            start = float(header["t_start"])
        except (ValueError, KeyError, TypeError):
            return None
        fits = columns == _COLUMNS and text.endswith("\n") and header.get("agent") == self._header.get("agent")
        return start if fits else None
