"""The physics of the multi-agent particle world (Lowe et al. 2017), for many envs at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

_TIME_STEP = 0.1
_DAMPING = 0.25
_CONTACT_FORCE = 100.0
_CONTACT_MARGIN = 1e-3
#: The direction of each of the five moves: stay, left, right, down, up.
MOVES = np.array([[0.0, 0.0], [-1.0, 0.0], [1.0, 0.0], [0.0, -1.0], [0.0, 1.0]])


@dataclass(frozen=True)
class Body:
    """A disc of mass 1."""

    radius: float = 0.05
    color: tuple[float, float, float] = (0.25, 0.25, 0.25)
    movable: bool = False
    collides: bool = False
    acceleration: float = 5.0
    max_speed: float = np.inf


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Return Euclidean norms along a last axis of 2. This is much quicker than a reduction over so short an axis."""
    x = vectors[..., 0]
    y = vectors[..., 1]
    return np.sqrt(x * x + y * y)


class Physics:
    """Moves ``[envs, bodies, 2]`` positions and velocities.

    :param accelerate_first: whether a step's forces move a body in that same step, as in OpenAI's code. In mpe2, a
        body moves with the velocity that it had before, so an action shows a step later.
    """

    def __init__(self, bodies: Sequence[Body], accelerate_first: bool = False) -> None:
        self._accelerate_first = accelerate_first
        self.radius = np.array([body.radius for body in bodies])
        self._movable = np.array([[float(body.movable)] for body in bodies])
        self._acceleration = np.array([[body.acceleration] for body in bodies])
        self._max_speed = np.array([body.max_speed for body in bodies])
        self._has_speed_limits = bool(np.isfinite(self._max_speed).any())
        pairs = [
            (i, j)
            for (i, a), (j, b) in combinations(enumerate(bodies), 2)
            if a.collides and b.collides and (a.movable or b.movable)
        ]
        #: The two bodies of each pair that can push each other.
        self._first, self._second = np.array(pairs, int).reshape(-1, 2).T
        self._touching_distance = self.radius[self._first] + self.radius[self._second]

    def step(self, position: np.ndarray, velocity: np.ndarray, thrust: np.ndarray) -> None:
        """Advance in place. ``thrust`` is in units of each body's acceleration."""
        force = thrust * self._acceleration
        if len(self._first):
            self._add_contacts(force, position)
        if self._accelerate_first:
            self._accelerate(velocity, force)
            position += velocity * _TIME_STEP
        else:
            position += velocity * _TIME_STEP
            self._accelerate(velocity, force)

    def _accelerate(self, velocity: np.ndarray, force: np.ndarray) -> None:
        velocity *= 1 - _DAMPING
        velocity += force * (self._movable * _TIME_STEP)
        if self._has_speed_limits:
            speed = lengths(velocity)
            too_fast = speed > self._max_speed
            velocity *= np.divide(self._max_speed, speed, out=np.ones_like(speed), where=too_fast)[..., None]

    def _add_contacts(self, force: np.ndarray, position: np.ndarray) -> None:
        offset = position.take(self._first, axis=1) - position.take(self._second, axis=1)
        distance = lengths(offset)
        overlap = (self._touching_distance - distance) / _CONTACT_MARGIN
        # Beyond 40 margins the soft contact is below float64's precision, and most pairs are that far apart.
        env_indices, pairs = np.nonzero((overlap > -40) & (distance > 0))
        if not len(pairs):
            return
        depth = np.logaddexp(0, overlap[env_indices, pairs]) * _CONTACT_MARGIN
        push = offset[env_indices, pairs] * (_CONTACT_FORCE * depth / distance[env_indices, pairs])[:, None]
        np.add.at(force, (env_indices, self._first[pairs]), push)
        np.subtract.at(force, (env_indices, self._second[pairs]), push)
