"""Notices when a team holds opponents, whose rewards cancel."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.roster import Roster
from sb3_marl.utils.validation import listing

#: This many steps whose rewards cancel, with none whose rewards do not, are taken as proof.
_STEPS_OF_PROOF = 3
#: Without turns, teammates may trade rewards before they earn a shared one. They get a warning, and this many episodes.
_EPISODES_OF_PROOF = 200
_MIXED = (
    "The values of {agents} are mixed into one, as those of a team, but they are opponents: their rewards add up to 0, "
    "so that team has nothing to learn. Use IDQN, a League or MixedTeams, or set critic_scope so that each side is a "
    "team of its own."
)


class OpponentCheck:
    """Only the rewards tell who plays against whom, so this watches the first ones.

    :param message: what to say of a team of opponents, whose ids replace ``{agents}``.
    """

    def __init__(self, message: str = _MIXED) -> None:
        self._message = message
        self._n_cancelling: Counter[Group] = Counter()
        self._n_episodes = 0
        self._settled: set[Group] = set()
        self._warned_of: set[Group] = set()

    def add(self, rewards: np.ndarray, teams: Sequence[Group], roster: Roster, n_episodes: int) -> None:
        """:param rewards: ``[envs, agents]``.
        :param n_episodes: those that have ended in this step.
        """
        self._n_episodes += n_episodes
        for team in teams:
            if team in self._settled:
                continue
            sizes = np.abs(rewards[:, team]).sum(axis=1)
            if (np.abs(rewards[:, team].sum(axis=1)) > 1e-6 * sizes).any():
                self._settled.add(team)
                continue
            self._n_cancelling[team] += int(np.count_nonzero(sizes))
            if self._n_cancelling[team] >= _STEPS_OF_PROOF:
                self._report(team, roster)

    def _report(self, team: Group, roster: Roster) -> None:
        is_certain = roster.has_turns or self._n_episodes >= _EPISODES_OF_PROOF
        if team in self._warned_of and not is_certain:
            return
        message = self._message.replace("{agents}", listing(roster.agents[index] for index in team))
        if is_certain:
            raise ValueError(f"{message} If they do share a rare reward, wrap the env in TeamReward.")
        warnings.warn(message, stacklevel=1)
        self._warned_of.add(team)
