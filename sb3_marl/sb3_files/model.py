"""A Stable-Baselines3 policy with its statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_marl.backends.threads import multiply_adds_per_sample, threads_for
from sb3_marl.sb3_files.vec_normalize import StatisticsByKey


class SB3Model:
    """What ``load`` returns for a file of Stable-Baselines3. It acts, and does not learn."""

    def __init__(self, algorithm_name: str, policy: BasePolicy, statistics: StatisticsByKey) -> None:
        #: ``"DDPG"``, ``"TD3"``, ``"SAC"``, ``"PPO"``, ``"A2C"`` or ``"DQN"``.
        self.algorithm_name = algorithm_name
        self.observation_space = policy.observation_space
        self.action_space = policy.action_space
        self._policy = policy
        self._statistics = statistics
        self._acting_cost = multiply_adds_per_sample(policy)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Act as SB3 does, but on raw observations: what a ``VecNormalize`` would have done is done here."""
        for key, (mean, deviation, limit) in self._statistics.items():
            raw = observation if key is None else observation[key]
            if isinstance(raw, tuple | Mapping) or np.shape(raw)[-mean.ndim :] != mean.shape:
                raise ValueError(f"The observation must be an array of shape {mean.shape}, or a batch of those.")
            normalized = np.clip((raw - mean) / deviation, -limit, limit).astype(np.float32)
            observation = normalized if key is None else {**observation, key: normalized}
        with threads_for(self._acting_cost):
            return self._policy.predict(observation, state, episode_start, deterministic)
