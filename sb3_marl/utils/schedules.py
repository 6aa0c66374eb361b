"""Learning-rate schedules in a form that a checkpoint can hold. Internal."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_marl.utils.validation import check_number

_TABLE_POINTS = 1001


class TableSchedule:
    """Values at evenly spaced points of the remaining progress, from 0 to 1, joined by straight lines."""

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
    if not callable(schedule):
        return check_number(name, schedule)
    points = np.linspace(0.0, 1.0, _TABLE_POINTS).tolist()
    values = [check_number(f"{name}({point:g})", float(schedule(point))) for point in points]
    if type(schedule) is LinearSchedule or type(schedule) is TableSchedule:
        return schedule
    return TableSchedule(values)
