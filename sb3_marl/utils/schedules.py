"""Learning-rate schedules in a form that a checkpoint can hold. Internal."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_marl.utils.validation import check_count, check_number

_TABLE_POINTS = 1001
#: A decaying rate never falls below this share of its start.
_SMALLEST_SHARE = 0.1


class DecayingRate(float):
    """A default learning rate, with inverse-time decay: ``start / (1 + updates / halved_after)``.

    It goes by updates and not by progress, so many short calls of ``learn`` train as one long call does. It is a float
    so that ``model.learning_rate`` stays a number, and any rate that a user puts in its place is used as it is.
    """

    halved_after: int

    def __new__(cls, start: float, halved_after: int) -> Self:
        rate = super().__new__(cls, check_number("learning_rate", start))
        rate.halved_after = check_count("halved_after", halved_after)
        return rate

    def __getnewargs__(self) -> tuple[float, int]:  # type: ignore[override]
        return self.start, self.halved_after

    @property
    def start(self) -> float:
        return float(self)


class TableSchedule:
    """A piecewise linear schedule, with values at evenly spaced points of the remaining progress, from 0 to 1."""

    def __init__(self, values: Sequence[float] | np.ndarray) -> None:
        self.values = np.asarray(values, np.float64)
        self._points = np.linspace(0.0, 1.0, len(self.values))

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self._points, self.values))


def storable_schedule(name: str, schedule: object) -> float | LinearSchedule | TableSchedule:
    """Check a rate or schedule, and turn a function into a table.

    Training reads the table too, so that a resumed run sees the very same values as an unbroken one.
    """
    if type(schedule) is FloatSchedule:
        schedule = schedule.value_schedule
    if type(schedule) is ConstantSchedule:
        schedule = schedule.val
    if type(schedule) is DecayingRate:
        return schedule
    if not callable(schedule):
        return check_number(name, schedule)
    points = np.linspace(0.0, 1.0, _TABLE_POINTS).tolist()
    values = [check_number(f"{name}({point:g})", float(schedule(point))) for point in points]
    if type(schedule) is LinearSchedule or type(schedule) is TableSchedule:
        return schedule
    return TableSchedule(values)


def as_sb3_schedule(rate: float | Schedule) -> FloatSchedule:
    """A model's ``lr_schedule``. ``FloatSchedule`` alone would make a plain float of a decaying rate."""
    return FloatSchedule(rate if callable(rate) else ConstantSchedule(rate))


def current_rate(lr_schedule: Schedule, progress_remaining: float, n_updates: int) -> float:
    """The learning rate now. SB3's users may have replaced ``lr_schedule`` with any function."""
    rate = getattr(getattr(lr_schedule, "value_schedule", None), "val", None)
    if not isinstance(rate, DecayingRate):
        return lr_schedule(progress_remaining)
    return rate * max(1 / (1 + n_updates / rate.halved_after), _SMALLEST_SHARE)
