"""What the output formats of all tracking services share."""

import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, ClassVar, Literal, NamedTuple, Self

from stable_baselines3.common.logger import KVWriter

from sb3_marl.diagnostics.infos import as_number
from sb3_marl.utils.plain_values import plain
from sb3_marl.utils.text import MAX_MESSAGE, shortened

DEFAULT_PROJECT = "sb3-marl"
#: A client may take minutes to give up on a server, so after a failure it is left alone for this long.
SECONDS_BEFORE_RETRY = 600.0

Status = Literal["finished", "stopped", "failed"]


class Row(NamedTuple):
    """The numbers of one ``Logger.dump``."""

    metrics: dict[str, float]
    timesteps: int
    #: Seconds since the epoch.
    time: float


class TrackingFormat(KVWriter, ABC):
    """One run of a tracking service. A service that fails never ends training: its rows are kept, and sent later."""

    #: The name in ``--track``, and in ``Logger.record``'s ``exclude``.
    service: ClassVar[str]
    #: The service's id of this run.
    run_id: str

    def __init__(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        project: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        run_id: str | None = None,
    ) -> None:
        self._unsent: deque[Row] = deque()
        self._retry_at = 0.0
        self._is_closed = False
        self.project = self.prepare(project)
        self.run_id = self._open(plain(settings or {}), name, group, [tags] if isinstance(tags, str) else tags, run_id)

    @classmethod
    @abstractmethod
    def prepare(cls, project: str | None) -> str:
        """Internal: refuse a missing library, login or store, without starting a run. Returns the project's name."""

    @abstractmethod
    def _open(
        self, settings: dict[str, Any], name: str | None, group: str | None, tags: Sequence[str], run_id: str | None
    ) -> str:
        """Start the run or go on with it, and return its id."""

    @abstractmethod
    def _send(self, row: Row) -> None: ...

    @abstractmethod
    def _end(self, status: Status) -> None: ...

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        """Send the finite numbers among the values. Text, pictures and videos are skipped."""
        metrics = {}
        for key, value in key_values.items():
            number = as_number(value)
            if number is not None and self.service not in key_excluded.get(key, ()):
                metrics[key] = number
        if metrics:
            self._unsent.append(Row(metrics, step, time.time()))
        if time.monotonic() < self._retry_at:
            return
        try:
            self._send_unsent()
        except Exception as error:  # Each client and each store has errors of its own.
            self._retry_at = time.monotonic() + SECONDS_BEFORE_RETRY
            self._warn("Training goes on, and the logs are sent later", error)

    def _send_unsent(self) -> None:
        while self._unsent:
            self._send(self._unsent[0])
            self._unsent.popleft()

    def close(self, status: Status = "finished") -> None:
        """End the run. ``Logger.close`` and the end of a ``with`` block call this."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            try:
                self._send_unsent()
            finally:
                self._end(status)
        except Exception as error:
            self._warn(f"The run {self.run_id} lacks its last {len(self._unsent)} rows, or is left open", error)

    def _warn(self, outcome: str, error: Exception) -> None:
        warnings.warn(f"Cannot write to {self.service}. {outcome}. ({shortened(error, MAX_MESSAGE)})", stacklevel=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(status_after(error))


def status_after(error: BaseException | None) -> Status:
    if error is None:
        return "finished"
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
