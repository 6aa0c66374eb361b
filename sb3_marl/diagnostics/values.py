"""Critics' values beside the discounted returns that followed, in the env's units.

A probe notes the values of one step's decisions, and then sums the rewards that follow each::

    realized = r_0 + gamma * r_1 + ... + gamma ** (k - 1) * r_(k-1) + gamma ** k * rest

``rest`` is 0 after a true end. After a time limit nobody sees it, so it is the value of the last observation.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.diagnostics.means import Means
from sb3_marl.envs.transition import Transition
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.roster import ACTING, WAITING, JointObservation

#: A probe follows the first env copies only.
MOST_ENVS = 32
_NEGLIGIBLE_DISCOUNT = 0.01

#: From ``[envs, agents]`` flags for the first env copies to those agents' values, in the same shape.
Values = Callable[[np.ndarray], np.ndarray]


class Probe:
    """All arrays are ``[envs, agents]``."""

    def __init__(self, transition: Transition, values: Values, gamma: float, teams: Sequence[Group]) -> None:
        """:param teams: those whose value is that of their mean reward, until their last member ends."""
        self.counted = transition.observation[ACTING][:MOST_ENVS].copy()
        self.predicted = np.array(values(self.counted), np.float64)
        self.realized = np.zeros(self.counted.shape)
        #: The return of the rewards' sizes, without the critics' help: after a time limit they go on as they were.
        self.size = np.zeros(self.counted.shape)
        self.is_over = False
        self._is_open = self.counted.copy()
        self._gamma = gamma
        self._teams = [list(team) for team in teams]
        self._discount = 1.0

    def follow(self, transition: Transition, final_values: Values) -> None:
        step = transition.step
        rewards = step.rewards[:MOST_ENVS]
        if self._teams:
            rewards = rewards.copy()
            for team in self._teams:
                rewards[:, team] = rewards[:, team].mean(axis=1, keepdims=True)
        earned = self._discount * rewards * self._is_open
        self.realized += earned
        self.size += np.abs(earned)
        self._discount *= self._gamma
        if np.count_nonzero(step.terminated) or np.count_nonzero(step.truncated):
            self._end_lives(transition, final_values)
        if self._discount < _NEGLIGIBLE_DISCOUNT:
            self.is_over = True

    def _end_lives(self, transition: Transition, final_values: Values) -> None:
        step = transition.step
        terminated = step.terminated[:MOST_ENVS]
        timed_out = step.truncated[:MOST_ENVS] & ~terminated
        ends = terminated | timed_out
        is_cut = timed_out.copy()
        for team in self._teams:
            alive = _alive(step.outcome)[:MOST_ENVS]
            ends[:, team] = ~alive[:, team].any(axis=1, keepdims=True)
            is_cut[:, team] = timed_out[:, team].any(axis=1, keepdims=True)
        is_cut &= ends & self._is_open
        if np.count_nonzero(is_cut):
            self.realized[is_cut] += self._discount * final_values(timed_out)[is_cut]
            if self._discount < 1:
                self.size[is_cut] /= 1 - self._discount
        self._is_open &= ~(ends | step.dones[:MOST_ENVS, None])
        self.is_over = not np.count_nonzero(self._is_open)


class ValueMetrics(NamedTuple):
    """Means by agent, and the largest ``Probe.size``. NaN marks what no probe had."""

    predicted: np.ndarray
    realized: np.ndarray
    largest_return: float


class RecentValues:
    def __init__(self, n_agents: int) -> None:
        self._predicted = Means(n_agents)
        self._realized = Means(n_agents)
        self._largest_return = np.nan

    def add(self, probe: Probe) -> None:
        self._predicted.add(probe.predicted, probe.counted)
        self._realized.add(probe.realized, probe.counted)
        self._largest_return = float(np.fmax(self._largest_return, probe.size.max()))

    def take(self) -> ValueMetrics:
        """The metrics of the probes that have ended since the last call."""
        metrics = ValueMetrics(self._predicted.take(), self._realized.take(), self._largest_return)
        self._largest_return = np.nan
        return metrics


def q_values(
    policy: ValuePolicy,
    observation: JointObservation,
    actions: np.ndarray | None,
    rnn_state: tuple[np.ndarray, ...],
    asked: np.ndarray,
) -> np.ndarray:
    """``[envs, agents]`` values for the first env copies.

    :param actions: with continuous values in [-1, 1]. None takes the actors' likeliest.
    :param rnn_state: that of all the policy's networks before this observation. Empty without LSTMs.
    :param asked: the agents that are valued as if they acted now, even if their time is up.
    """
    observation = {key: array[: len(asked)] for key, array in observation.items()}
    observation[ACTING] = observation[ACTING] | asked
    # A user's network may draw from the global generator, which must not notice that anyone looked.
    # A user's algorithm may have no critics, or give them another form. Its run then goes on without values.
    with th.random.fork_rng(devices=[]), suppress(Exception):
        rnn_state = tuple(part[: len(asked)] for part in rnn_state)
        if actions is None:
            actions, _, _ = policy.act(observation, rnn_state, sample=False, with_critics=True)
        return policy.action_values(observation, actions[: len(asked)], rnn_state).reshape(asked.shape)
    return np.full(asked.shape, np.nan)


def _alive(observation: JointObservation) -> np.ndarray:
    return observation[ACTING] | observation[WAITING] if WAITING in observation else observation[ACTING]
