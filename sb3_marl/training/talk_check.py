"""Notices when opponents hear each other's messages, because a plain model takes all of its agents for one side."""

import warnings
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from sb3_marl.spaces.groups import Group, partition
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.opponent_check import OpponentCheck

_FIX = (
    "Use a League or MixedTeams, or name the sides with policy_kwargs={'message_groups': 'by_role'}. If they should "
    "hear each other, make that 'shared'."
)
#: After this many steps, two roles whose rewards correlate below the second number count as opponents.
_N_STEPS = 5000
_OPPOSED = -0.2


class TalkCheck:
    """Rewards that add up to 0 are an error, and roles whose rewards move against each other get a warning."""

    def __init__(self) -> None:
        message = "The agents {agents} hear each other's messages, but they are opponents: their rewards add up to 0. "
        self._zero_sum = OpponentCheck(message + _FIX)
        #: Each step's ``[envs, roles]`` mean rewards, until there are enough.
        self._role_rewards: list[np.ndarray] | None = []
        self._roles: list[Group] = []

    def add(self, rewards: np.ndarray, sides: Sequence[Group], roster: Roster, n_episodes: int) -> None:
        """The arguments are those of ``OpponentCheck.add``."""
        self._zero_sum.add(rewards, sides, roster, n_episodes)
        if self._role_rewards is None:
            return
        self._roles = self._roles or partition(roster, "by_role", "roles")
        self._role_rewards.append(np.column_stack([rewards[:, role].mean(axis=1) for role in self._roles]))
        if len(self._role_rewards) * len(rewards) >= _N_STEPS:
            self._compare_roles(np.concatenate(self._role_rewards), sides, roster)
            self._role_rewards = None

    def _compare_roles(self, rewards: np.ndarray, sides: Sequence[Group], roster: Roster) -> None:
        centred = rewards - rewards.mean(axis=0)
        covariance = centred.T @ centred
        for first, second in combinations(range(len(self._roles)), 2):
            pair = self._roles[first][0], self._roles[second][0]
            limit = _OPPOSED * np.sqrt(covariance[first, first] * covariance[second, second])
            if covariance[first, second] < limit and any(set(pair).issubset(side) for side in sides):
                one, other = (roster.agents[index] for index in pair)
                warnings.warn(
                    f"The agents {one!r} and {other!r} hear each other's messages, but they seem to be opponents: as "
                    f"one role's reward rises, the other's falls. {_FIX}",
                    stacklevel=1,
                )
                return
