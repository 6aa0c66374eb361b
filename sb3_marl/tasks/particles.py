"""The physics of the multi-agent particle world (Lowe et al. 2017), for many envs at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from sb3_marl.kernels.building import kernel

_TIME_STEP = 0.1
_DAMPING = 0.25
_CONTACT_FORCE = 100.0
_CONTACT_MARGIN = 1e-3
#: The columns of a body's traits.
_MOVABLE, _ACCELERATION, _MAX_SPEED = range(3)
#: Numba's type for ``[envs, bodies, 2]``, with any strides.
VECTORS = "float64[:, :, :]"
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
        #: A row for each body. Forces do not move one whose ``movable`` is 0.
        self._traits = np.array([(body.movable, body.acceleration, body.max_speed) for body in bodies], float)
        pairs = [
            (i, j)
            for (i, a), (j, b) in combinations(enumerate(bodies), 2)
            if a.collides and b.collides and (a.movable or b.movable)
        ]
        #: The two bodies of each pair that can push each other.
        self._pairs = np.array(pairs, np.int64).reshape(-1, 2)
        self._touching_distance = self.radius[self._pairs].sum(axis=1)

    def step(self, position: np.ndarray, velocity: np.ndarray, thrust: np.ndarray) -> None:
        """Advance in place. ``thrust`` is in units of each body's acceleration."""
        thrust = np.asarray(thrust, np.float64)
        check_vectors(len(self._traits), position, velocity, thrust)
        contacts = self._pairs, self._touching_distance
        _move.run(
            position, velocity, thrust, self._traits, *contacts, self._accelerate_first, np.empty(thrust.shape[1:])
        )


def check_vectors(n_bodies: int, *arrays: np.ndarray) -> None:
    """Numba's code checks no bounds, and a user may have replaced a task's arrays."""
    shape = len(arrays[0]), n_bodies, 2
    for array in arrays:
        if array.shape != shape or array.dtype != np.float64:
            raise ValueError(f"Positions and velocities must be float64 {shape}, not {array.dtype} {array.shape}.")


@kernel(
    f"void({VECTORS}, {VECTORS}, {VECTORS}, float64[:, ::1], int64[:, ::1], float64[::1], boolean, float64[:, ::1])"
)
def _move(
    position: np.ndarray,
    velocity: np.ndarray,
    thrust: np.ndarray,
    traits: np.ndarray,
    pairs: np.ndarray,
    touching_distance: np.ndarray,
    accelerate_first: bool,
    force: np.ndarray,
) -> None:
    """:param force: room for one env's ``[bodies, 2]``."""
    n_envs, n_bodies, _ = position.shape
    for env in range(n_envs):
        for body in range(n_bodies):
            for axis in range(2):
                force[body, axis] = thrust[env, body, axis] * traits[body, _ACCELERATION]

        # Bodies that overlap push each other apart.
        for pair in range(len(pairs)):
            first = pairs[pair, 0]
            second = pairs[pair, 1]
            x = position[env, first, 0] - position[env, second, 0]
            y = position[env, first, 1] - position[env, second, 1]
            distance = math.sqrt(x * x + y * y)
            overlap = (touching_distance[pair] - distance) / _CONTACT_MARGIN
            # Beyond 40 margins the soft contact is below float64's precision, and most pairs are that far apart.
            if overlap > -40 and distance > 0:
                softplus = max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap)))
                push = _CONTACT_FORCE * (softplus * _CONTACT_MARGIN) / distance
                force[first, 0] += x * push
                force[first, 1] += y * push
                force[second, 0] -= x * push
                force[second, 1] -= y * push

        for body in range(n_bodies):
            old_x = velocity[env, body, 0]
            old_y = velocity[env, body, 1]
            x = old_x * (1 - _DAMPING) + force[body, 0] * (traits[body, _MOVABLE] * _TIME_STEP)
            y = old_y * (1 - _DAMPING) + force[body, 1] * (traits[body, _MOVABLE] * _TIME_STEP)
            speed = math.sqrt(x * x + y * y)
            if speed > traits[body, _MAX_SPEED]:
                x *= traits[body, _MAX_SPEED] / speed
                y *= traits[body, _MAX_SPEED] / speed
            velocity[env, body, 0] = x
            velocity[env, body, 1] = y
            position[env, body, 0] += (x if accelerate_first else old_x) * _TIME_STEP
            position[env, body, 1] += (y if accelerate_first else old_y) * _TIME_STEP
