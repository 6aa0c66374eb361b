"""The layout of the input of critics that concatenate agents."""

import numpy as np

from sb3_marl.spaces.groups import CriticScope
from sb3_marl.spaces.roster import Roster


class JointRows:
    """Where things are in the joint input: a ``[rows, batch]`` matrix, from which each critic takes its scope's rows.

    ::

        | features of agent 0, 1, ... | a flag for each absent agent | the state | actions of agent 0, 1, ... |

    :param n_features: the width of an agent's features, by the index of its block.
    :param action_widths: the same for its action.
    """

    def __init__(self, roster: Roster, n_features: dict[int, int], with_state: bool, action_widths: list[int]) -> None:
        block_of_agent = [block.index for block in roster.blocks for _ in block.agents]
        self.n_rows = 0
        self._features = [self._add_rows(n_features[block]) for block in block_of_agent]
        self._flags = self._add_rows(len(roster))
        self._state = self._add_rows(roster.state_size * roster.n_frames if with_state else 0)
        self._actions = [self._add_rows(action_widths[block]) for block in block_of_agent]

    def observation_rows(self, scope: CriticScope) -> np.ndarray:
        flags = self._flags[list(scope.agents)]
        features = [self._features[index] for index in scope.agents]
        if scope.uses_state and scope.keeps_observations:
            return np.concatenate([*features, flags, self._state])
        if scope.uses_state:
            return np.concatenate([flags, self._state])
        return np.concatenate([*features, flags]) if len(scope.agents) > 1 else features[0]

    def action_rows(self, scope: CriticScope) -> np.ndarray:
        return np.concatenate([self._actions[index] for index in scope.agents])

    def own_columns(self, index: int, scope: CriticScope) -> np.ndarray:
        """Where an agent's own action is among the actions that its critic sees."""
        start = sum(len(self._actions[other]) for other in scope.agents if other < index)
        return start + np.arange(len(self._actions[index]))

    def _add_rows(self, count: int) -> np.ndarray:
        self.n_rows += count
        return np.arange(self.n_rows - count, self.n_rows)
