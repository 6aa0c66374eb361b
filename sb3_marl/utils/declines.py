"""Tells the user why a fast path or a feature is not used."""

import logging
import warnings

_logger = logging.getLogger("sb3_marl")


class Declines:
    """Gives each message once. Whatever may decline keeps one of these, so each model speaks for itself."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        """For what the user has asked for and does not get."""
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, stacklevel=2)

    def log(self, message: str) -> None:
        """For a fast path that is on by default. It goes to the logger ``"sb3_marl"``, at level INFO."""
        if message not in self._given:
            self._given.add(message)
            _logger.info(message)
