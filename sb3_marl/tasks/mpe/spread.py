"""Cooperative navigation: cover every landmark, without bumping into each other."""

import math
from typing import Unpack

import numpy as np

from sb3_marl.kernels.building import kernel
from sb3_marl.tasks.mpe.base import FULL_OBSERVABILITY, LOCAL_RATIO, Cast, CommonArguments, ParticleTask, Scene
from sb3_marl.tasks.particles import VECTORS, Body, check_vectors
from sb3_marl.utils.validation import check_count, check_flag

_COVERED_WITHIN = 0.1


class Spread(ParticleTask):
    """Agents lose reward for each landmark's distance to the nearest of them, and for their own collisions."""

    lacks = {"curriculum": False, **FULL_OBSERVABILITY}

    def __init__(
        self,
        n_envs: int,
        *,
        N: int = 3,
        local_ratio: float = LOCAL_RATIO,
        terminate_on_success: bool = False,
        **common: Unpack[CommonArguments],
    ) -> None:
        count = check_count("N", N)
        check_flag("terminate_on_success", terminate_on_success)
        self.terminate_on_success = terminate_on_success
        agent = Body(radius=0.15, color=(0.35, 0.35, 0.85), movable=True, collides=True)
        super().__init__(n_envs, {"agent": Cast(count, agent, 6 * count)}, [Body()] * count, **common)
        self.local_ratio = self.checked_local_ratio(local_ratio)

    def restart(self, copies: np.ndarray) -> None:
        self.scatter(copies)

    def vectors(self) -> dict[str, np.ndarray]:
        # The zeros at the end are what the others say. mpe2 observes that, although nobody speaks here.
        return {"agent": self.surroundings("agent")}

    def entities(self) -> dict[str, Scene]:
        return {"agent": self.scene(self.agents, [self.velocity[:, self.agents], self.position[:, self.agents]])}

    def rewards(self) -> dict[str, np.ndarray]:
        count = self.n_agents
        check_vectors(2 * count, self.position)
        rewards = np.empty((len(self.position), count))
        radius = np.asarray(self.physics.radius, np.float64).reshape(2 * count)
        _write_rewards.run(self.position, radius, self.local_ratio, self.is_original, rewards)
        return {"agent": rewards}

    def terminated(self) -> dict[str, np.ndarray]:
        if not self.terminate_on_success:
            return {}
        gaps = self.distances(self.agents, self.landmarks).min(axis=1)
        return {"agent": gaps.max(axis=1, keepdims=True) < _COVERED_WITHIN}


@kernel(f"void({VECTORS}, float64[:], float64, boolean, float64[:, ::1])")
def _write_rewards(
    position: np.ndarray, radius: np.ndarray, local_ratio: float, is_original: bool, rewards: np.ndarray
) -> None:
    n_envs, count = rewards.shape
    for env in range(n_envs):
        # The distance from each landmark to its nearest agent, summed.
        uncovered = 0.0
        for landmark in range(count, 2 * count):
            nearest = math.inf
            for agent in range(count):
                x = position[env, landmark, 0] - position[env, agent, 0]
                y = position[env, landmark, 1] - position[env, agent, 1]
                nearest = np.minimum(nearest, x * x + y * y)  # Unlike min, this keeps a NaN.
            uncovered += math.sqrt(nearest)

        team_reward = 0.0
        for agent in range(count):
            # Every agent touches itself. The original counts that as a collision, and mpe2 does not.
            touches = 0
            for other in range(count):
                x = position[env, other, 0] - position[env, agent, 0]
                y = position[env, other, 1] - position[env, agent, 1]
                touches += math.sqrt(x * x + y * y) < radius[agent] + radius[other]
            team_reward -= uncovered + touches
            rewards[env, agent] = -(1 - local_ratio) * uncovered - local_ratio * (touches - 1)
        if is_original:
            for agent in range(count):
                rewards[env, agent] = team_reward
