"""All that the rest of the package knows of a wrapper that learns the reward, such as GAIL's."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecEnvWrapper, VecMonitor, VecVideoRecorder

from sb3_marl.envs.contract import layers_of
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster

#: The key in ``info`` of the env's own reward for each agent.
ENV_REWARDS = "agent_env_rewards"
#: From a batch of observations, joint actions in [-1, 1] and the env's own rewards, to ``[batch, agents]`` rewards.
RewardFunction = Callable[[JointObservation, np.ndarray, np.ndarray], np.ndarray]


class LearnedReward(VecEnvWrapper):
    """A wrapper whose reward changes as it learns. A replay buffer stores the env's own, and relabels each batch."""

    @abstractmethod
    def relabel(self, observation: JointObservation, actions: np.ndarray, env_rewards: np.ndarray) -> np.ndarray:
        """The current ``RewardFunction``, for steps of the whole env."""

    @abstractmethod
    def relabel_for(self, roster: Roster, sides: Sequence[tuple[AgentID, ...]]) -> RewardFunction:
        """``relabel`` for the steps that one model stores while it plays these sides, as the agents of ``roster``.

        :raise ValueError: if such steps do not determine the reward.
        """

    @abstractmethod
    def guide(self, learner: Any) -> None:
        """Hear that a model or a contest is about to learn here. It may pretrain its actors, or add to their loss."""

    @abstractmethod
    def record_metrics(self, logger: Logger) -> None:
        """Log how its learning goes."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What it has learned, for a model's checkpoint."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint, unless this wrapper has learned something of its own."""

    @abstractmethod
    def running_arrays(self) -> list[np.ndarray]:
        """What else an exact resume must restore, in place."""


def learned_reward_of(venv: VecEnv) -> LearnedReward | None:
    """The env's wrapper of this kind, if it has one. Only wrappers that change nothing may lie around it."""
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
