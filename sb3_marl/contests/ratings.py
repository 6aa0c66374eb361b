"""Bradley-Terry ratings on the Elo scale, and circles in the results. Internal.

The model is that player ``i`` takes this share of the points against ``j``, where a draw is half a win::

    1 / (1 + 10 ** ((rating[j] - rating[i]) / 400))
"""

from collections import deque
from typing import NamedTuple

import numpy as np

#: Elo points per unit of the natural logarithm of the odds.
_ELO_SCALE = 400 / np.log(10)
#: 95% of a normal distribution lies within this many standard deviations.
_Z_95 = 1.959964
_MOST_ITERATIONS = 200


class Ratings(NamedTuple):
    """Ratings with a mean of 0, and half the width of each one's 95% interval."""

    elo: np.ndarray
    margins: np.ndarray


def fit_ratings(points: np.ndarray) -> Ratings:
    """The most likely ratings, after one drawn game is added to every pair. That keeps a perfect score finite.

    :param points: ``points[i, j]`` is what ``i`` has won against ``j``, with a half for each draw.
    """
    n_players = len(points)
    points = points + 0.5 * (1 - np.eye(n_players))
    n_games = points + points.T
    strengths = np.zeros(n_players)
    for _ in range(_MOST_ITERATIONS):  # Newton's method
        expected = 1 / (1 + np.exp(strengths[None, :] - strengths[:, None]))
        gradient = (points - n_games * expected).sum(axis=1)
        variances = n_games * expected * (1 - expected)
        information = np.diag(variances.sum(axis=1)) - variances
        # Only differences matter, so this matrix is singular. The 1/n terms invert it among ratings with a mean of 0.
        covariance = np.linalg.inv(information + 1 / n_players) - 1 / n_players
        step = covariance @ gradient
        length = np.abs(step).max()
        if length < 1e-9:
            break
        strengths += step / max(length, 1.0)  # A long step could overshoot.
    return Ratings(_ELO_SCALE * strengths, _ELO_SCALE * _Z_95 * np.sqrt(np.diag(covariance)))


def find_circle(wins: np.ndarray) -> list[int]:
    """The fewest players of whom each clearly beats the next, and the last the first. Empty if there are none.

    A lead is clear if a sign test at 5% finds it, so chance results among equal players rarely make a circle.

    :param wins: ``wins[i, j]`` is how often ``i`` has beaten ``j``.
    """
    beats = wins - wins.T > _Z_95 * np.sqrt(wins + wins.T)
    circles = [_shortest_circle(beats, start) for start in range(len(wins))]
    return min((circle for circle in circles if circle), key=len, default=[])


def _shortest_circle(beats: np.ndarray, start: int) -> list[int]:
    """A breadth-first search for a way back to ``start``."""
    paths = deque([[start]])
    reached = {start}
    while paths:
        path = paths.popleft()
        for beaten in np.flatnonzero(beats[path[-1]]).tolist():
            if beaten == start:
                return path
            if beaten not in reached:
                reached.add(beaten)
                paths.append([*path, beaten])
    return []
