"""Tells a real change of the return from its noise."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sb3_marl.diagnostics.history import RETURN, RETURNS, History

_FEWEST_ROWS = 15
#: In standard errors. The best of many stretches is picked, and ``learn`` looks a hundred times, so the bar is high.
_CLEAR_IN_TRAINING = 6.0
_CLEAR_IN_EVALUATIONS = 4.0
_OPPOSED_CORRELATION = -0.4


class Trend(NamedTuple):
    """A return at the start of a run, at its best and now."""

    start: float
    best: float
    now: float
    best_timestep: int
    timestep: int
    #: The smallest difference between two of these that noise does not explain.
    margin: float


class Level(NamedTuple):
    """A mean return, and its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, returns: np.ndarray) -> "Level":
        return cls(float(returns.mean()), standard_error(returns))

    def beats(self, other: "Level") -> bool:
        return bool(self.mean - other.mean > 2 * np.hypot(self.error, other.error))


def known(values: np.ndarray) -> np.ndarray:
    return np.asarray(values[~np.isnan(values)])


def stretch(n_rows: int) -> int:
    """The number of rows that are judged together: a twentieth of the run."""
    return max(n_rows // 20, 3)


def latest(values: np.ndarray) -> float:
    """The mean of the last stretch of a column, or NaN if that is empty."""
    values = known(values)
    return float(values[-stretch(len(values)) :].mean()) if len(values) else np.nan


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.inf


def training_trend(history: History, returns: np.ndarray | None = None) -> Trend | None:
    """None if the run is too short to tell.

    :param returns: a column of the history. By default it is the mean over agents.
    """
    returns = history.columns.get(RETURN) if returns is None else returns
    if returns is None or len(known(returns)) < _FEWEST_ROWS:
        return None
    timesteps = history.columns["timesteps"][~np.isnan(returns)]
    returns = known(returns)
    width = stretch(len(returns))
    levels = sliding_window_view(returns, width).mean(axis=1)
    best = int(levels.argmax())
    # Neighbouring rows hold different episodes of nearly the same policy, so their differences measure the noise.
    error = np.sqrt(np.mean(np.diff(returns) ** 2) / width)
    return Trend(
        start=min(returns[0], levels[0]),
        best=levels[best],
        now=levels[-1],
        best_timestep=int(timesteps[best + width - 1]),
        timestep=int(timesteps[-1]),
        margin=_CLEAR_IN_TRAINING * error,
    )


def evaluation_trend(history: History) -> Trend | None:
    """It starts at a random team's level, where that is known and lower than the first evaluation."""
    evaluations = history.evaluations
    if len(evaluations) < 3:
        return None
    means = evaluations.mean(axis=1)
    best = int(means.argmax())
    start = means[0] if history.random_returns is None else min(means[0], history.random_returns.mean())
    error = np.hypot(standard_error(evaluations[best]), standard_error(evaluations[-1]))
    best_timestep, timestep = history.evaluation_timesteps[[best, -1]]
    return Trend(start, means[best], means[-1], int(best_timestep), int(timestep), _CLEAR_IN_EVALUATIONS * error)


def has_opposed_sides(history: History) -> bool:
    """Whether one agent's return tends to fall when the others' rise. The mean over agents then says nothing."""
    if history.is_self_play:
        return True
    by_agent = history.by_agent(RETURNS) or history.by_agent("ep_rew")
    if len(by_agent) < 2:
        return False
    returns = np.array(list(by_agent.values()))
    changes = np.nan_to_num(np.diff(returns[:, ~np.isnan(returns).all(axis=0)]))
    of_others = changes.sum(axis=0) - changes
    sizes = np.linalg.norm(changes, axis=1) * np.linalg.norm(of_others, axis=1)
    return bool(((changes * of_others).sum(axis=1) < _OPPOSED_CORRELATION * sizes).any())
