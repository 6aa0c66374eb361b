"""Demonstrations that have been checked against a team, and packed as its arrays."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.imitation.demonstrations import Demonstrations
from sb3_marl.spaces.action_scale import ActionScale
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.roster import PRESENT, STATE, JointObservation, Roster
from sb3_marl.utils.validation import suggest


class ExpertSteps:
    """Each agent has a column of its own, filled from the top. A row is no joint step."""

    def __init__(self, demonstrations: Demonstrations, roster: Roster) -> None:
        entries = demonstrations._by_agent()
        self.roster = roster
        self.counts = np.zeros(len(roster), np.int64)
        #: The different numbers of steps that agents took in an episode.
        self.lengths = {int(length) for entry in entries for length in entry["lengths"] if length}
        n_rows = max(int(entry["lengths"].sum()) for entry in entries)
        self.observation = {key: array for key, array in roster.blank((n_rows,)).items() if key != STATE}
        scale = ActionScale(roster)
        joint = np.tile(scale.centre.astype(np.float32), (n_rows, 1))
        for entry in entries:
            agent, count = entry["agent"], int(entry["lengths"].sum())
            try:
                if agent not in roster.index:
                    raise ValueError(f"It has no agent {agent!r}. {suggest(agent, roster.agents)}")
                block = roster.locate(agent)[0]
                own_rows = {key: array[:count] for key, array in self.observation.items()}
                roster.write(own_rows, agent, _shaped(block.observation.space, entry["observations"]))
                actions = _shaped(block.action.space, entry["actions"])
                joint[:count, roster.columns_of(agent)] = _packed(block.action, actions, count, agent)
            except ValueError as error:
                raise ValueError(
                    f"The demonstrations do not fit the env. {error} Arrays have the steps as their first axis. "
                    "Record in an env with the same arguments and wrappers."
                ) from None
            self.observation[PRESENT][:count, roster.index[agent]] = True
            self.counts[roster.index[agent]] = count
        roster.check_values(self.observation, " in the demonstrations", masks=False)
        self.actions = scale.from_env(joint)
        self._agent_of_column = np.repeat(
            np.arange(len(roster)), [b.action.size for b in roster.blocks for _ in b.agents]
        )

    def sample(self, batch_size: int, rng: np.random.Generator) -> tuple[JointObservation, np.ndarray]:
        """Observations, and actions in [-1, 1]. Agents without demonstrations are absent."""
        rows = (rng.random((batch_size, len(self.roster))) * self.counts).astype(np.int64)
        observation = {PRESENT: np.tile(self.counts > 0, (batch_size, 1))}
        for block in self.roster.blocks:
            for key in filter(None, (*block.keys.values(), block.mask_key)):
                observation[key] = self.observation[key][rows[:, block.rows], np.arange(len(block))]
        return observation, np.take_along_axis(self.actions, rows[:, self._agent_of_column], axis=0)


def _shaped(space: spaces.Space, value: Any) -> Any:
    """Steps that were logged as tuples are read as a Tuple space's, until the space tells otherwise."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _shaped(space[key], part) if key in space.spaces else part for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        parts = tuple(value.swapaxes(0, 1)) if isinstance(value, np.ndarray) and value.ndim > 1 else value
        return tuple(map(_shaped, space.spaces, parts)) if isinstance(parts, tuple) else value
    return np.stack([_shaped(space, part) for part in value], axis=1) if isinstance(value, tuple) else value


def _packed(layout: ActionLayout, actions: object, count: int, agent: object) -> np.ndarray:
    try:
        packed = layout.pack(actions, (count,))
    except ValueError as error:
        raise ValueError(f"The action of agent {agent!r} {error}.") from None
    values = packed[:, : layout.n_continuous]
    inside = np.clip(values, layout.low, layout.high)
    if len(outside := np.flatnonzero(~np.isclose(values, inside, atol=1e-4).all(axis=1))):
        raise ValueError(f"An action of agent {agent!r} is {values[outside[0]].tolist()}, outside {layout.space}.")
    return packed
