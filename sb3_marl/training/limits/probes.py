"""Training episodes without exploration. Users deploy the deterministic team, so its costs are those that count."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_marl.envs.contract import Step
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import JointObservation

#: One in this many episodes is a probe.
_PERIOD = 4


class Probes:
    """Knows in which env copies the current episode is a probe, and plays those."""

    def __init__(self) -> None:
        self.is_probe = np.zeros(0, bool)
        #: For each env copy, the number of its next episode. They start apart, so that the copies take turns.
        self._next_numbers = np.zeros(0, np.int64)
        self._rnn_state: tuple[np.ndarray, ...] = ()

    def start_episodes(self, policy: MultiAgentPolicy, n_envs: int, are_due: bool) -> None:
        if len(self._next_numbers) != n_envs:
            self._next_numbers = np.arange(n_envs)
        self.is_probe = np.zeros(n_envs, bool)
        self._draw(np.ones(n_envs, bool), are_due)
        self._rnn_state = policy.initial_rnn_state(n_envs)

    def act(self, policy: MultiAgentPolicy, observation: JointObservation, generator: th.Generator) -> np.ndarray:
        """The deterministic joint actions in the probes' env copies, scaled to [-1, 1].

        :param generator: draws the ``message_loss``, which a deployed team suffers too.
        """
        seen = {key: array[self.is_probe] for key, array in observation.items()}
        rnn_state = tuple(part[self.is_probe] for part in self._rnn_state)
        actions, _, next_state = policy.act(seen, rnn_state, sample=False, generator=generator, lose_messages=True)
        for part, next_part in zip(self._rnn_state, next_state, strict=True):
            part[self.is_probe] = next_part
        return actions

    def end_step(self, step: Step, are_due: bool) -> None:
        """:param are_due: whether new episodes may be probes. Before the first update there is nothing to measure."""
        for part in self._rnn_state:
            part[step.terminated | step.truncated | step.dones[:, None]] = 0
        if step.dones.any():
            self._draw(step.dones, are_due)

    def _draw(self, starts: np.ndarray, are_due: bool) -> None:
        self.is_probe[starts] = are_due & (self._next_numbers[starts] % _PERIOD == 0)
        self._next_numbers[starts] += are_due

    def state_dict(self) -> dict[str, Any]:
        return {"is_probe": self.is_probe.copy(), "next_numbers": self._next_numbers, "rnn_state": self._rnn_state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_probe = np.array(state["is_probe"])
        self._next_numbers = np.array(state["next_numbers"])
        self._rnn_state = tuple(map(np.array, state["rnn_state"]))
