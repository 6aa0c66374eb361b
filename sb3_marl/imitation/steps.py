"""Demonstrations that have been checked against an env's roster, and packed into its arrays."""

import warnings

import numpy as np
from gymnasium import spaces

from sb3_marl.imitation.demonstrations import AgentSteps, Demonstrations, Nested
from sb3_marl.spaces.action_scale import ActionScale
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.roster import ACTING, STATE, AgentID, JointObservation, Roster
from sb3_marl.utils.validation import suggest

#: Steps that are this far apart count as independent.
_STEPS_TO_FORGET = 25


class ExpertSteps:
    """The experts' steps, as ``[rows, agents, ...]`` arrays.

    Each agent's steps fill its column from the top, so only peers' entries in one row come from the same timestep.
    """

    #: The two halves of the demonstrations, which take an agent's episodes in turn.
    FOLDS = (0, 1)

    def __init__(self, demonstrations: Demonstrations, roster: Roster) -> None:
        entries = demonstrations._by_agent()
        self.roster = roster
        #: How many steps each agent has.
        self.counts = np.zeros(len(roster), np.int64)
        #: How many terminations each agent has, and whether the demonstrations tell that for every agent in them.
        self.terminations = np.zeros(len(roster), np.int64)
        self.knows_terminations = all("terminated" in entry for entry in entries)
        #: For each agent, its steps in each episode that it took part in.
        self.episode_lengths = [np.zeros(0, np.int64)] * len(roster)
        #: For each fold, each agent's rows.
        self._fold_rows = [[np.zeros(1, np.int64)] * len(roster) for _ in self.FOLDS]
        longest = np.max([entry["lengths"] for entry in entries], axis=0)
        #: About how many independent samples the steps are worth: one for each episode, and more for a long one.
        self.n_independent = float(np.maximum(longest[longest > 0] / _STEPS_TO_FORGET, 1).sum())
        n_rows = max(int(entry["lengths"].sum()) for entry in entries)
        self.observation = {key: array for key, array in roster.blank((n_rows,)).items() if key != STATE}
        scale = ActionScale(roster)
        joint_actions = np.tile(scale.centre.astype(np.float32), (n_rows, 1))
        for entry in entries:
            try:
                self._fill_column(entry, joint_actions)
            except ValueError as error:
                raise ValueError(
                    f"The demonstrations do not fit the env. {error} Arrays have the steps as their first axis. "
                    "Record in an env with the same arguments and wrappers."
                ) from None
        roster.check_values(self.observation, " in the demonstrations", masks=False)
        #: For each agent, whether others with its spaces acted at all its steps, and at no others.
        self.has_peers = _find_peers(entries, roster)
        self.actions = scale.from_env(joint_actions)
        action_sizes = [block.action.size for block in roster.blocks for _ in block.agents]
        self._agent_of_column = np.repeat(np.arange(len(roster)), action_sizes)

    def sample(
        self, batch_size: int, rng: np.random.Generator, fold: int | None = None
    ) -> tuple[JointObservation, np.ndarray]:
        """Return observations, and actions in [-1, 1]. Agents without demonstrations are absent."""
        if fold is None:
            return self.take((rng.random((batch_size, len(self.roster))) * self.counts).astype(np.int64))
        # All agents go equally far into their own rows, which takes peers to the same timestep.
        shares = rng.random(batch_size)
        return self.take(np.transpose([rows[(shares * len(rows)).astype(np.int64)] for rows in self._fold_rows[fold]]))

    def take(self, rows: np.ndarray) -> tuple[JointObservation, np.ndarray]:
        """What ``sample`` returns, for these ``[batch, agents]`` rows."""
        observation = {ACTING: np.tile(self.counts > 0, (len(rows), 1))}
        for block in self.roster.blocks:
            keys = list(block.keys.values())
            if block.mask_key:
                keys.append(block.mask_key)
            for key in keys:
                observation[key] = self.observation[key][rows[:, block.rows], np.arange(len(block))]
        return observation, np.take_along_axis(self.actions, rows[:, self._agent_of_column], axis=0)

    def _fill_column(self, entry: AgentSteps, joint_actions: np.ndarray) -> None:
        roster = self.roster
        agent = entry["agent"]
        if agent not in roster.index:
            raise ValueError(f"It has no agent {agent!r}. {suggest(agent, roster.agents)}")
        block, _ = roster.locate(agent)
        count = int(entry["lengths"].sum())
        own_rows = {key: array[:count] for key, array in self.observation.items()}
        masks = entry.get("action_masks")
        if masks is not None and not block.mask_key:
            raise ValueError(f"Agent {agent!r} has action masks, but no discrete action.")
        roster.write(own_rows, agent, _nested_like(block.observation.space, entry["observations"]), masks)
        actions = _nested_like(block.action.space, entry["actions"])
        joint_actions[:count, roster.columns_of(agent)] = _packed(block.action, actions, count, agent)
        if masks is not None:
            _check_allowed(block.action, joint_actions[:count, roster.columns_of(agent)], masks, agent)
        self.observation[ACTING][:count, roster.index[agent]] = True
        self.counts[roster.index[agent]] = count
        self.terminations[roster.index[agent]] = np.sum(entry.get("terminated", 0))
        lengths = entry["lengths"][entry["lengths"] > 0]
        self.episode_lengths[roster.index[agent]] = lengths
        for fold in self.FOLDS:
            self._fold_rows[fold][roster.index[agent]] = _rows_of_fold(lengths, fold)


def _find_peers(entries: list[AgentSteps], roster: Roster) -> np.ndarray:
    """Demonstrations hold no times. Without turns, agents with equally many steps in each episode acted together."""
    has_peers = np.zeros(len(roster), bool)
    lengths = {entry["agent"]: tuple(entry["lengths"]) for entry in entries}
    for block in roster.blocks:
        agents = [agent for agent in block.agents if agent in lengths]
        if len(agents) > 1 and len({lengths[agent] for agent in agents}) == 1 and not roster.has_turns:
            has_peers[[roster.index[agent] for agent in agents]] = True
    return has_peers


def _rows_of_fold(lengths: np.ndarray, fold: int) -> np.ndarray:
    """The rows of every other episode. A lone episode cannot be held out, and is in both folds."""
    if len(lengths) == 1:
        return np.arange(lengths[0])
    episode_of_row = np.repeat(np.arange(len(lengths)), lengths)
    return np.flatnonzero(episode_of_row % 2 == fold)


def _nested_like(space: spaces.Space, value: Nested) -> Nested:
    """Steps that were logged as ``(x, y)`` may be a Tuple space's or a Box's. Nest them as ``space`` says."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _nested_like(space[key], part) if key in space.spaces else part for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        if isinstance(value, np.ndarray) and value.ndim > 1:
            value = tuple(value.swapaxes(0, 1))
        if isinstance(value, tuple):
            return tuple(map(_nested_like, space.spaces, value))
    elif isinstance(value, tuple):
        return np.stack([np.asarray(_nested_like(space, part)) for part in value], axis=1)
    return value


def _check_allowed(layout: ActionLayout, packed: np.ndarray, masks: np.ndarray, agent: AgentID) -> None:
    chosen = packed[:, layout.n_continuous :].astype(np.int64) + layout.offsets
    forbidden = np.flatnonzero(~np.take_along_axis(masks, chosen, axis=1).all(axis=1))
    if len(forbidden):
        warnings.warn(
            f"In the demonstrations, agent {agent!r} takes an action that its mask forbids, first at its step "
            f"{forbidden[0]}. That action counts as allowed. Check that each mask is from before its action.",
            stacklevel=5,
        )


def _packed(layout: ActionLayout, actions: Nested, count: int, agent: AgentID) -> np.ndarray:
    try:
        packed = layout.pack(actions, (count,))
    except ValueError as error:
        raise ValueError(f"The action of agent {agent!r} {error}.") from None
    values = packed[:, : layout.n_continuous]
    inside = np.clip(values, layout.low, layout.high)
    outside = np.flatnonzero(~np.isclose(values, inside, atol=1e-4).all(axis=1))
    if len(outside):
        raise ValueError(f"An action of agent {agent!r} is {values[outside[0]].tolist()}, outside {layout.space}.")
    return packed
