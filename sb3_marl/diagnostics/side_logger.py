"""The logger of a model that is one side of a contest."""

from typing import Any

from stable_baselines3.common.logger import Logger

Exclude = str | tuple[str, ...] | None


class SideLogger(Logger):
    """Records in the contest's logger, which also does the writing. ``train/loss`` becomes ``train<label>/loss``."""

    def __init__(self, contest_logger: Logger, label: str) -> None:
        super().__init__(folder=None, output_formats=[])
        self.contest_logger = contest_logger
        self._label = label

    def record(self, key: str, value: Any, exclude: Exclude = None) -> None:
        if not key.startswith("time/"):  # The contest has its own.
            self.contest_logger.record(self._labelled(key), value, exclude)

    def record_mean(self, key: str, value: float | None, exclude: Exclude = None) -> None:
        self.contest_logger.record_mean(self._labelled(key), value, exclude)

    def _labelled(self, key: str) -> str:
        section, slash, name = key.partition("/")
        return f"{section}{self._label}{slash}{name}"
