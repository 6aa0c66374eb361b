"""What a learner needs to know of a wrapper that learns the reward."""

from abc import abstractmethod
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecEnvWrapper, VecMonitor, VecVideoRecorder

from sb3_marl.envs.contract import layers_of
from sb3_marl.spaces.roster import JointObservation

#: The key in ``info`` of what the env itself paid each agent.
ENV_REWARDS = "agent_env_rewards"


class LearnedReward(VecEnvWrapper):
    """A wrapper whose reward changes as it learns. A replay buffer keeps the env's own, and asks anew per batch."""

    @abstractmethod
    def _rewards(self, observation: JointObservation, actions: np.ndarray, env_rewards: np.ndarray) -> np.ndarray:
        """``[batch, agents]``, for joint actions in [-1, 1]."""

    @abstractmethod
    def _record(self, logger: Logger) -> None: ...

    @abstractmethod
    def _get_progress(self) -> dict[str, Any]:
        """What it has learned, for a model's checkpoint."""

    @abstractmethod
    def _resume(self, progress: dict[str, Any]) -> None:
        """Go on from a checkpoint, unless this wrapper has learned something of its own."""

    @abstractmethod
    def _running_arrays(self) -> list[np.ndarray]:
        """What else an exact resume must restore, in place."""


def learned_reward_of(venv: VecEnv) -> LearnedReward | None:
    layers = layers_of(venv)
    for depth, layer in enumerate(layers):
        if isinstance(layer, LearnedReward):
            for outer in layers[:depth]:
                if not isinstance(outer, VecCheckNan | VecMonitor | VecVideoRecorder):
                    raise ValueError(
                        f"{type(outer).__name__} is wrapped around {type(layer).__name__}, which must see what the "
                        f"learner sees. Wrap them the other way round."
                    )
            return layer
    return None


def without_learned_reward(venv: VecEnv) -> VecEnv:
    """For scoring and recording, which want the env's own reward and must not train the wrapper."""
    wrapper = learned_reward_of(venv)
    return venv if wrapper is None else wrapper.venv
