"""Warnings about a policy that will work, but probably not as its user means it to."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_marl.spaces.groups import CriticScope
from sb3_marl.spaces.roster import AgentID, Roster

#: With more weights than this in the central critics' first layers, an update takes about a second.
_MANY_CRITIC_WEIGHTS = 20_000_000
_CALLS_WITHOUT_STATE = 10


def warn_of_large_critics(
    roster: Roster, scopes: Sequence[CriticScope], n_features: Mapping[int, int], first_width: int
) -> None:
    """Critics that each read every agent grow with the square of the number of agents.

    :param scopes: one for each critic.
    :param n_features: the width of an agent's features, by the index of its block.
    :param first_width: the width of a critic's first layer.
    """
    widths = np.array([n_features[block.index] + block.action.width for block in roster.blocks for _ in block.agents])
    n_inputs = sum(widths[list(scope.agents)].sum() for scope in scopes if len(scope.agents) > 1)
    n_weights = n_inputs * first_width
    if n_weights > _MANY_CRITIC_WEIGHTS:
        warnings.warn(
            f"The central critics of {len(roster)} agents will have about {n_weights / 1e6:,.0f} million "
            "weights, so updates will be slow. For a large team, pass policy_kwargs={'pooled_critic': True}, "
            "and share networks with policy_groups='shared' or 'by_role'.",
            stacklevel=3,
        )


class ForgottenState:
    """Notices a loop that drops the state which an LSTM's ``predict`` returns."""

    def __init__(self) -> None:
        #: For each agent, the calls in a row that have passed no state and have not said that an episode starts.
        self._n_calls: Counter[AgentID] = Counter()

    def check(self, agent: AgentID, state: object, episode_start: Any) -> None:
        starts = episode_start.get(agent, False) if isinstance(episode_start, Mapping) else episode_start
        if state is not None or np.all(starts):
            self._n_calls[agent] = 0
            return
        self._n_calls[agent] += 1
        if self._n_calls[agent] == _CALLS_WITHOUT_STATE:
            warnings.warn(
                f"This model has an LSTM, but was asked {_CALLS_WITHOUT_STATE} times in a row without its state, so it "
                "forgets every step. Write: actions, state = model.predict(observations, state), with state = None "
                "after each reset. If each of these calls does start an episode, pass episode_start=True.",
                stacklevel=4,
            )
