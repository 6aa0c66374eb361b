"""The settings and the schedules of exploration, for Q-learning on either base."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.envs.transition import Transition
from sb3_marl.networks.heads import Exploration
from sb3_marl.spaces.roster import JointObservation, Roster
from sb3_marl.spaces.tensors import bounded
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.schedules import storable_schedule
from sb3_marl.utils.settings import number, optional, setting

#: The default chance of a random action has halved after so many updates, and so many steps with a reward.
_UPDATES_TO_HALVE = 500
_REWARDED_STEPS_TO_HALVE = 100


class EpsilonGreedy(MultiAgentAlgorithm):
    """Epsilon-greedy or Boltzmann exploration, for discrete actions. An algorithm inherits it before its base."""

    exploration_initial_eps: float = setting(1.0, "The chance of a random legal action at first.", number(high=1.0))
    exploration_final_eps: float = setting(0.05, "The floor of the chance of a random action.", number(high=1.0))
    exploration_fraction: float | None = setting(
        None,
        "The share of training over which the chance of a random action falls in a line, as in SB3. With None, it "
        "falls as `1 / (1 + updates / 500)`, however the run is cut into calls. Where rewards are rare it waits for "
        "them, and stays above `1 / (1 + steps with a reward / 100)`.",
        optional(number(high=1.0)),
    )
    exploration_decay: float | None = setting(
        None,
        "In place of that, the factor by which the chance of a random action falls at the end of each episode.",
        optional(number(high=1.0, above=True)),
    )
    boltzmann_temperature: float | Schedule | None = setting(
        None,
        "In place of random actions, sample from the softmax of the values divided by this number or schedule, in "
        "units of the normalised reward. It excludes the `exploration_*` settings.",
        optional(storable_schedule),
    )
    #: The steps so far in which any agent got a reward.
    _n_rewarded: int

    @property
    def exploration_rate(self) -> float:
        """The chance of a random action now."""
        first = self.exploration_initial_eps
        floor = self.exploration_final_eps
        if self.exploration_decay is not None:
            return max(floor, first * self.exploration_decay**self._lifetime_episodes)
        if self.exploration_fraction is None:
            # Until rewards have been seen, the greedy action is arbitrary, and explores worse than a random one.
            experience = min(self.updater.n_updates / _UPDATES_TO_HALVE, self._n_rewarded / _REWARDED_STEPS_TO_HALVE)
            return max(floor, first / (1 + experience))
        progress = 1 - self._current_progress_remaining
        if progress >= self.exploration_fraction:
            return floor
        return first + (floor - first) * progress / self.exploration_fraction

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        temperature = self.scheduled(self.boltzmann_temperature) if self.boltzmann_temperature else None
        self.explorer.exploration = Exploration(self.exploration_rate, temperature)
        # ``predict`` takes the final epsilon. Setting a module's attribute is slow, so that is only done for a change.
        if self.policy.exploration != (self.exploration_final_eps, temperature):
            self.policy.exploration = Exploration(self.exploration_final_eps, temperature)
        super().act(observation, actions)

    def observe(self, transition: Transition) -> None:
        self._n_rewarded += int(np.count_nonzero(transition.step.rewards.any(axis=1)))
        super().observe(transition)

    def dump_logs(self) -> None:
        if self.boltzmann_temperature is None:
            self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()

    @classmethod
    def unsupported_reason(cls, roster: Roster) -> str | None:
        for block in roster.blocks:
            if block.action.n_continuous:
                is_unbounded = not all(bounded(other.action).all() for other in roster.blocks)
                others = "MAPPO or IPPO" if is_unbounded else "MADDPG, MASAC, MAPPO or one of their relatives"
                return (
                    f"Agent {block.agents[0]!r} has continuous actions ({block.action.space}), but Q-learning needs "
                    f"discrete ones. Use {others}."
                )
        return None

    def check_settings(self) -> None:
        super().check_settings()
        if self.boltzmann_temperature is not None:
            for name, entry in self.SETTINGS.items():
                if name.startswith("exploration_") and getattr(self, name) != entry.default:
                    raise ValueError(
                        f"{name} would have no effect, because boltzmann_temperature takes the place of random "
                        f"actions. Leave it at {entry.default}, or set boltzmann_temperature to None."
                    )

    def _init_parts(self) -> None:
        super()._init_parts()
        self._n_rewarded = 0

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {"n_rewarded": self._n_rewarded}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._n_rewarded = progress["n_rewarded"]

    def _setup_model(self) -> None:
        super()._setup_model()
        temperature = self.boltzmann_temperature
        last_temperature = temperature(0.0) if callable(temperature) else temperature
        self.policy.exploration = Exploration(self.exploration_final_eps, last_temperature)
