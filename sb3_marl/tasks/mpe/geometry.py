"""Where bodies are as seen from each other, in all envs at once. The slices pick from the axis of bodies."""

import math

import numpy as np

from sb3_marl.kernels.building import kernel
from sb3_marl.tasks.particles import VECTORS, check_vectors


def distances(position: np.ndarray, observers: slice, targets: slice) -> np.ndarray:
    """``[envs, observers, targets]``"""
    from_points = position[:, observers]
    to_points = position[:, targets]
    check_vectors(position.shape[1], position)
    result = np.empty((len(position), from_points.shape[1], to_points.shape[1]))
    _write_distances.run(from_points, to_points, result)
    return result


def surroundings(position: np.ndarray, velocity: np.ndarray, n_agents: int, observers: slice, width: int) -> np.ndarray:
    """``[envs, observers, width]``: the velocity, the position, the offsets to all landmarks and to all other agents.

    Many of mpe2's observations start like this. What is left of the width is 0.
    """
    n_envs, n_bodies, _ = position.shape
    check_vectors(n_bodies, position, velocity)
    first, stop, _ = observers.indices(n_agents)
    if n_agents > n_bodies or width < 2 * (n_bodies + 1):
        raise ValueError(f"The positions of {n_bodies} bodies do not fit this task's observations.")
    result = np.zeros((n_envs, stop - first, width), np.float32)
    _write_surroundings.run(position, velocity, n_agents, first, result)
    return result


@kernel(f"void({VECTORS}, {VECTORS}, float64[:, :, ::1])")
def _write_distances(from_points: np.ndarray, to_points: np.ndarray, result: np.ndarray) -> None:
    n_envs, n_observers, n_targets = result.shape
    for env in range(n_envs):
        for observer in range(n_observers):
            for target in range(n_targets):
                x = to_points[env, target, 0] - from_points[env, observer, 0]
                y = to_points[env, target, 1] - from_points[env, observer, 1]
                result[env, observer, target] = math.sqrt(x * x + y * y)


@kernel(f"void({VECTORS}, {VECTORS}, int64, int64, float32[:, :, ::1])")
def _write_surroundings(
    position: np.ndarray, velocity: np.ndarray, n_agents: int, first_observer: int, result: np.ndarray
) -> None:
    n_envs, n_bodies, _ = position.shape
    for env in range(n_envs):
        for row in range(result.shape[1]):
            observer = first_observer + row
            for axis in range(2):
                own = position[env, observer, axis]
                result[env, row, axis] = velocity[env, observer, axis]
                result[env, row, 2 + axis] = own
                column = 4 + axis
                for landmark in range(n_agents, n_bodies):
                    result[env, row, column] = position[env, landmark, axis] - own
                    column += 2
                for other in range(n_agents):
                    if other != observer:
                        result[env, row, column] = position[env, other, axis] - own
                        column += 2
