"""An AEC env's rewards: the amounts that ``last()`` reports, each at the move that caused it where that is known.

``last()`` reports an agent's rewards at its next turn, as one sum. Discounts and team rewards need them move by move.
``env.rewards`` has them so, but envs often get that dict wrong. So a move's reward only counts at once if
``_cumulative_rewards`` confirms it, and the agent's next ``last()`` adds any difference.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from pettingzoo import AECEnv

from sb3_marl.envs.api_checks import reward_number
from sb3_marl.spaces.roster import AgentID

_HOW_TO_ACCUMULATE = (
    "in each step(), set self._cumulative_rewards[agent] = 0 for the agent that moves, fill in self.rewards for "
    "everyone, and call self._accumulate_rewards()."
)
DISAGREEMENT = (
    "The env's last() reports other rewards than env.rewards holds, and training follows last(). If env.rewards is "
    f"what you meant, then {_HOW_TO_ACCUMULATE}"
)


class AECRewards:
    def __init__(self, game: AECEnv) -> None:
        self._game = game
        #: Whether ``env.rewards`` and ``last()`` have added up to different returns in any episode.
        self.have_disagreed = False
        self._has_warned = False
        self._last_has_had_rewards = False
        self.reset()

    def reset(self) -> None:
        #: What the next ``take`` returns.
        self._due: dict[AgentID, float] = defaultdict(float)
        #: The rewards that have counted since each agent's last turn, before its ``last()`` reported them.
        self._early: dict[AgentID, float] = defaultdict(float)
        #: The episode's returns by ``last()``, and by ``env.rewards``.
        self._returns: dict[AgentID, float] = defaultdict(float)
        self._step_returns = defaultdict(float, self._numbers_in("_cumulative_rewards"))
        self._steps_have_rewards = False
        self._has_own_last = getattr(self._game.last, "__func__", None) is not AECEnv.last

    def take(self) -> dict[AgentID, float]:
        """The rewards since the previous call."""
        due = self._due
        self._due = defaultdict(float)
        return dict(due)

    def add_step(self, living: Collection[AgentID]) -> None:
        rewards = self._numbers_in("rewards")
        if not rewards or self._has_own_last:
            return
        cumulative = self._numbers_in("_cumulative_rewards")
        for agent, reward in rewards.items():
            if agent not in living:
                continue
            self._steps_have_rewards = True
            self._step_returns[agent] += reward
            if _are_close(cumulative.get(agent, 0.0), self._early[agent] + reward):
                self._early[agent] += reward
                self._due[agent] += reward

    def add_last(self, agent: AgentID, reward: Any) -> None:
        number = 0.0 if reward is None else reward_number(reward, agent, " in last()")
        if not math.isfinite(number):
            raise ValueError(f"The reward of agent {agent!r} in last() is {number}. Return finite numbers.")
        self._last_has_had_rewards |= number != 0
        self._returns[agent] += number
        self._due[agent] += number - self._early.pop(agent, 0.0)

    def add_unreported(self, agent: AgentID) -> None:
        """Add the remaining reward of an agent that will have no further ``last()``."""
        cumulative = {} if self._has_own_last else getattr(self._game, "_cumulative_rewards", {})
        self.add_last(agent, cumulative.get(agent, self._early[agent]))

    def end_episode(self) -> None:
        agents = {*self._returns, *self._step_returns}
        if self._has_own_last or all(_are_close(self._returns[agent], self._step_returns[agent]) for agent in agents):
            return
        self.have_disagreed = True
        if self._steps_have_rewards and not self._last_has_had_rewards:
            raise ValueError(
                "The env's last() gave only rewards of 0 for a whole episode, though env.rewards held others. The "
                f"agents get what last() reports, so {_HOW_TO_ACCUMULATE}"
            )
        # An env that never fills in env.rewards needs no warning.
        if self._steps_have_rewards and not self._has_warned:
            self._has_warned = True
            warnings.warn(DISAGREEMENT, stacklevel=1)

    def _numbers_in(self, name: str) -> dict[AgentID, float]:
        """The entries of one of the env's dicts that are numbers other than 0."""
        entries = getattr(self._game, name, {}).items()
        return {agent: float(np.sum(value)) for agent, value in entries if _is_number(value) and value != 0}


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, np.number)) or (isinstance(value, np.ndarray) and value.size == 1)


def _are_close(first: float, second: float) -> bool:
    """The env may add in float32."""
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)
