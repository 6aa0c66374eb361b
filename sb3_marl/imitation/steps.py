"""Demonstrations that have been checked against an env's roster, and packed into its arrays."""

import numpy as np

from sb3_marl.buffers.store import Arrays, Store
from sb3_marl.datasets.agent_steps import AgentSteps
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.datasets.packing import write_steps
from sb3_marl.spaces.roster import ACTING, STATE, Roster
from sb3_marl.spaces.tensors import ActionScale

#: The column of joint actions, in [-1, 1]. The other columns are those of a joint observation.
ACTIONS = "actions"
#: Steps that are this far apart count as independent.
_STEPS_TO_DECORRELATE = 25


class ExpertSteps:
    """The experts' steps, in a ``Store`` whose columns are ``[rows, agents, ...]``.

    Each agent's steps fill its entries from the first row on. So a row's entries come from the same timestep only for
    peers: agents with equal spaces that acted at the same steps.
    """

    #: The two halves of the demonstrations, which take an agent's episodes in turn.
    FOLDS = (0, 1)

    def __init__(self, demonstrations: Demonstrations, roster: Roster) -> None:
        entries = demonstrations.by_agent()
        self.roster = roster
        #: How many steps each agent has.
        self.counts = np.zeros(len(roster), np.int64)
        #: How many terminations each agent has, and whether the demonstrations tell that for every agent in them.
        self.terminations = np.zeros(len(roster), np.int64)
        self.knows_terminations = all("terminated" in entry and "unmarked_episodes" not in entry for entry in entries)
        #: For each agent, its steps in each episode that it took part in.
        self.episode_lengths = [np.zeros(0, np.int64)] * len(roster)
        #: For each agent, its steps in each life, which a termination ends too. Without any, it has the first row.
        self.life_lengths = [np.ones(1, np.int64)] * len(roster)
        #: For each fold, each agent's rows.
        self._fold_rows = [[np.zeros(1, np.int64)] * len(roster) for _ in self.FOLDS]
        longest = np.max([entry["lengths"] for entry in entries], axis=0)
        #: About how many independent samples the steps are worth: one for each episode, and more for a long one.
        self.n_independent = float(np.maximum(longest[longest > 0] / _STEPS_TO_DECORRELATE, 1).sum())
        n_rows = max(int(entry["lengths"].sum()) for entry in entries)
        columns = {key: array for key, array in roster.blank((n_rows,)).items() if key != STATE}
        scale = ActionScale(roster)
        joint_actions = np.tile(scale.centre.astype(np.float32), (n_rows, 1))
        for entry in entries:
            rows = slice(entry["lengths"].sum())
            write_steps(roster, entry, columns, joint_actions, rows)
            columns[ACTING][rows, roster.index[entry["agent"]]] = True
            self._count_steps(entry)
        roster.check_values(columns, " in the demonstrations", masks=False)
        #: For each agent, whether others with its spaces acted at all its steps, and at no others.
        self.has_peers = _find_peers(entries, roster)
        self.store = Store.of(columns | {ACTIONS: scale.from_env(joint_actions)})
        action_sizes = [block.action.size for block in roster.blocks for _ in block.agents]
        self._agent_of_column = np.repeat(np.arange(len(roster)), action_sizes)

    def sample(self, batch_size: int, rng: np.random.Generator, fold: int | None = None) -> Arrays:
        """A batch of all columns, from one fold or from both. Agents without demonstrations are absent."""
        if fold is None:
            return self.take((rng.random((batch_size, len(self.roster))) * self.counts).astype(np.int64))
        # All agents go equally far into their own rows, which takes peers to the same timestep.
        shares = rng.random(batch_size)
        return self.take(np.transpose([rows[(shares * len(rows)).astype(np.int64)] for rows in self._fold_rows[fold]]))

    def take(self, rows: np.ndarray) -> Arrays:
        """``Store.take`` with rows of its own for each agent, as ``[batch, agents]``."""
        columns = self.store.arrays
        batch = {ACTING: np.tile(self.counts > 0, (len(rows), 1))}
        for block in self.roster.blocks:
            for key in filter(None, (*block.keys.values(), block.mask_key)):
                batch[key] = columns[key][rows[:, block.rows], np.arange(len(block))]
        return batch | {ACTIONS: np.take_along_axis(columns[ACTIONS], rows[:, self._agent_of_column], axis=0)}

    def life_starts(self, rows: np.ndarray) -> np.ndarray:
        """``[batch, agents]``: whether an LSTM starts anew at each of these rows."""
        return np.column_stack(
            [np.isin(own, lengths.cumsum() - lengths) for own, lengths in zip(rows.T, self.life_lengths, strict=True)]
        )

    def _count_steps(self, entry: AgentSteps) -> None:
        index = self.roster.index[entry["agent"]]
        terminal_rows = np.flatnonzero(entry.get("terminated", []))
        lengths = entry["lengths"][entry["lengths"] > 0]
        self.counts[index] = lengths.sum()
        self.terminations[index] = len(terminal_rows)
        self.episode_lengths[index] = lengths
        self.life_lengths[index] = np.diff(np.union1d(lengths.cumsum(), terminal_rows + 1), prepend=0)
        for fold in self.FOLDS:
            self._fold_rows[fold][index] = _rows_of_fold(lengths, fold)


class JointExpertSteps:
    """The same steps for actors that hear each other: a row holds all agents that acted at one time.

    It offers what cloning needs of ``ExpertSteps``, with one row for all agents where that has one for each.
    """

    def __init__(self, demonstrations: Demonstrations, roster: Roster) -> None:
        joint = JointSteps(demonstrations, roster, for_cloning=True)
        self.store = Store.of(joint.observation | {ACTIONS: joint.actions})
        #: The team's steps in each episode.
        self.life_lengths = [joint.lengths]
        self._starts = np.roll(joint.terminated, 1, axis=0)
        self._starts[joint.first_rows] = True

    def sample(self, batch_size: int, rng: np.random.Generator) -> Arrays:
        return self.take(rng.integers(len(self._starts), size=(batch_size, 1)))

    def take(self, rows: np.ndarray) -> Arrays:
        return {name: column[rows[:, 0]] for name, column in self.store.arrays.items()}

    def life_starts(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._starts[rows[:, 0]])


#: What actors are cloned from.
CloningSteps = ExpertSteps | JointExpertSteps


def _find_peers(entries: list[AgentSteps], roster: Roster) -> np.ndarray:
    """Without turns, agents with equally many steps in each episode acted together."""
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
