"""Observes an AEC env's agents when it is not their turn, which PettingZoo's loop never does."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from pettingzoo import AECEnv

from sb3_marl.spaces.layouts import ObservationLayout
from sb3_marl.spaces.roster import AgentID, sized_spaces

Fields = dict[str, np.ndarray]


class OutOfTurnObserver:
    """Calls ``observe`` for agents that wait, and leaves out those for which it fails.

    :param watches_for_changes: observe twice each time. If the two differ, observing changes the env, and it stops.
    """

    def __init__(self, game: AECEnv, watches_for_changes: bool) -> None:
        self._game = game
        self._watches_for_changes = watches_for_changes
        self._layouts: dict[AgentID, ObservationLayout] = {}
        self._changes_the_env = False
        #: The two observations that differed, until that agent's turn.
        self._taken: dict[AgentID, tuple[Fields, Fields]] = {}

    def start_episode(self) -> None:
        self._taken = {}

    def observe(self, agents: Iterable[AgentID]) -> dict[AgentID, Any]:
        observations = {agent: self._observe(agent) for agent in agents}
        return {agent: observation for agent, observation in observations.items() if observation is not None}

    def give_back(self, agent: AgentID, observation: Any) -> Any:
        """The observation at the agent's turn, with the entries that observing it earlier has emptied put back."""
        if agent not in self._taken or observation is None:
            return observation
        full, emptied = self._taken.pop(agent)
        layout = self._layouts[agent]
        now = layout.pack(observation)
        restored = layout.unpack({key: np.where(now[key] == emptied[key], full[key], now[key]) for key in now})
        if not isinstance(observation, dict):
            return restored
        # A mask may stand beside what the space declares.
        declared = layout.declared_part(observation)
        if declared is observation:
            return observation | restored
        return {key: restored if value is declared else value for key, value in observation.items()}

    def _observe(self, agent: AgentID) -> Any:
        if self._changes_the_env:
            return None
        try:
            # The env may write the next observation into the same arrays.
            observation = copy.deepcopy(self._game.observe(agent))
            fields = self._pack(agent, observation)
            if not all(np.isfinite(array).all() for array in fields.values()):
                return None
            if self._watches_for_changes:
                again = self._pack(agent, self._game.observe(agent))
                if not _are_equal(fields, again):
                    self._changes_the_env = True
                    self._taken[agent] = fields, copy.deepcopy(again)
        except Exception:
            return None  # An env need not be able to observe an agent out of turn.
        return None if self._changes_the_env else observation

    def _pack(self, agent: AgentID, observation: Any) -> Fields:
        if agent not in self._layouts:
            game = self._game
            metadata = getattr(game, "metadata", None)
            space, _ = sized_spaces(agent, game.observation_space(agent), game.action_space(agent), metadata)
            self._layouts[agent] = ObservationLayout(space)
        return self._layouts[agent].pack(observation)


def _are_equal(first: Fields, second: Fields) -> bool:
    return all(np.array_equal(first[key], second[key], equal_nan=True) for key in first)
