"""Demonstrations as users hold them, and their file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

from sb3_marl.datasets.agent_steps import AgentSteps, joined, split
from sb3_marl.datasets.minari_data import minari_episodes
from sb3_marl.datasets.padded_steps import padded_episodes
from sb3_marl.datasets.rosters import GivenSpaces, roster_of_logs
from sb3_marl.datasets.trajectories import FORM, Episode, checked_episode, count_rows, refuse_table, step_shapes
from sb3_marl.spaces.roster import AgentID, Roster, refuse_sets
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.utils.validation import import_extra, listing

_KIND = "demonstration set"


class Demonstrations:
    """What a team saw, did and earned. It is checked against an env when it is used, and may stand in for one.

    :param episodes: each is ``{agent: (observations, actions)}``, or the bare pair for a Gymnasium env. Both have a
        row for each step that the agent took, in the env's units; for a Dict or Tuple space they are a dict or tuple
        of such arrays, or a list of the steps. A further observation is the final one. Episodes may differ in their
        agents and lengths. A ``Trajectory`` in place of a pair adds rewards, action masks and terminations.
    :param observation_space: for a model that is built from these logs: one space, or a dict of those by agent or
        pattern. By default, it is an unbounded Box. Observations with a Sequence or a Graph always need it.
    :param action_space: likewise. By default, integers are choices, and other actions get the range that they cover.
    """

    #: After ``from_table``: the columns that were read for ``"observation"`` and each other part, in order.
    column_names: Mapping[str, list[str]] = {}

    def __init__(
        self, episodes: Iterable[object], *, observation_space: GivenSpaces = None, action_space: GivenSpaces = None
    ) -> None:
        refuse_table(episodes)
        if isinstance(episodes, Mapping | str | os.PathLike) or not isinstance(episodes, Iterable):
            raise ValueError(f"Got a {type(episodes).__name__}. {FORM} To open a file, use Demonstrations.load.")
        episodes, observation_space = padded_episodes(list(episodes), observation_space, action_space)
        self.episodes = [checked_episode(episode, number) for number, episode in enumerate(episodes)]
        if not self.agents:
            raise ValueError(f"The demonstrations hold no step. {FORM}")
        for agent in self.agents:
            _check_equal_shapes(self.episodes, agent)
        self._roster: Roster | None = None
        if observation_space is not None or action_space is not None:
            self._roster = roster_of_logs(self.by_agent(), observation_space, action_space)

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        episode: str | None = "episode",
        step: str = "step",
        agent: str | None = "agent",
        observation: str | Sequence[str] | None = None,
        action: str | Sequence[str] | None = None,
        reward: str | None = None,
        terminated: str | None = None,
        action_mask: str | Sequence[str] | None = None,
        observation_space: GivenSpaces = None,
        action_space: GivenSpaces = None,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> Self:
        """Read a table with a row for each agent and step, in any order. It needs the extra ``tables``.

        :param table: a DataFrame, or the path of a CSV or Parquet file.
        :param episode: the column that tells episodes apart. None makes the whole table one episode.
        :param step: the column of numbers, dates or times that orders an episode's steps.
        :param agent: the column of the agents' ids. None is for a lone agent.
        :param observation: a column, or a list of them. ``"sensor_*"`` stands for all that match: by number if
            that is all they differ in, and otherwise in the table's order. For this part and the next four, None reads
            the columns that ``to_table`` writes, if there are any.
        :param action: a column, or a list of them.
        :param reward: the column with what the agent earned from this action until its next.
        :param terminated: the column that marks an agent's last step before a termination. A time limit is not one.
        :param action_mask: a column for each discrete choice, which marks where that was allowed.
        :param observation_space: one space, or a dict of those by agent or pattern. The columns fill it in order,
            with one for each discrete entry. By default, it is an unbounded Box.
        :param action_space: likewise. By default, whole numbers from -64 to 64 are choices, and other actions get the
            range that they cover.
        :param decimal: ``"."`` or ``","``, for numbers that do not show which is their decimal mark.
        :param date_format: such as ``"%d/%m/%Y %H:%M"``, for dates that do not show their format.
        """
        tables = _tables("reading")
        columns = tables.Columns(episode, step, agent, observation, action, reward, terminated, action_mask)
        entries, names = tables.read_table(table, columns, observation_space, action_space, decimal, date_format)
        logs = cls.from_agent_steps(entries, roster_of_logs(entries, observation_space, action_space))
        logs.column_names = names
        return logs

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """The episodes and spaces of a data set of Minari.

        :param dataset: a ``MinariDataset``, or the id of one that is on this machine.
        """
        episodes, observation_space, action_space = minari_episodes(dataset)
        return cls(episodes, observation_space=observation_space, action_space=action_space)

    @classmethod
    def from_agent_steps(cls, entries: list[AgentSteps], roster: Roster | None = None) -> Self:
        """Internal: from checked arrays. They are only cut into episodes on request, which takes much memory."""
        demonstrations = object.__new__(cls)
        demonstrations._entries = entries
        demonstrations._roster = roster
        return demonstrations

    @property
    def episodes(self) -> list[Episode]:
        """The episodes in the constructor's form, as arrays."""
        if self._entries:
            self.episodes = split(self._entries)
        return self._episodes

    @episodes.setter
    def episodes(self, episodes: list[Episode]) -> None:
        self._episodes = episodes
        self._entries: list[AgentSteps] = []  # The user may change the list, so that is the one copy from now on.

    @property
    def agents(self) -> list[AgentID]:
        """The agents that have any steps."""
        if self._entries:
            return [entry["agent"] for entry in self._entries]
        return list(dict.fromkeys(agent for episode in self._episodes for agent in episode))

    @property
    def roster(self) -> Roster:
        """Internal: the agents and spaces of a model that is built from these logs."""
        known = self._roster
        if known is None:
            return roster_of_logs(self.by_agent())
        agents = set(self.agents)
        if set(known.agents) == agents:
            return known
        # The user has added or taken away agents.
        kept = {agent: pair for agent, pair in known.agent_spaces.items() if agent in agents}
        return roster_of_logs(
            self.by_agent(), *({agent: pair[part] for agent, pair in kept.items()} for part in (0, 1))
        )

    def by_agent(self) -> list[AgentSteps]:
        """Internal: each agent's episodes, end to end."""
        return self._entries or [joined(self._episodes, agent) for agent in self.agents]

    def __len__(self) -> int:
        return len(self._entries[0]["lengths"] if self._entries else self._episodes)

    def __getitem__(self, episodes: slice) -> Self:
        """Some of the episodes, with the same spaces: ``logs[:100]``."""
        if not isinstance(episodes, slice):
            raise TypeError("Demonstrations take a slice, as in logs[:100]. For one episode, use logs.episodes[0].")
        if not range(len(self))[episodes]:
            raise ValueError(f"That slice is empty: there are {len(self):,} episodes.")
        part = type(self)(self.episodes[episodes])
        part.column_names = self.column_names
        part._roster = self.roster
        return part

    def __repr__(self) -> str:
        return f"Demonstrations({len(self)} episodes of {listing(self.agents)})"

    def to_table(self, path: str | os.PathLike | None = None) -> Any:
        """A DataFrame with a row for each agent and step, which ``from_table`` reads with no further arguments.

        It has no row for a final observation, and does not hold the spaces.

        :param path: also write it to this ``.csv`` or ``.parquet`` file.
        """
        refuse_sets(self.roster, "a table", "Keep the demonstrations with save.")
        return _tables("writing").write_table(self.by_agent(), self.roster, path)

    def save(self, path: File) -> None:
        """Write a file of plain arrays. ``.npz`` is added to a bare name."""
        encoder = Encoder()
        data = {"agents": self.by_agent(), "team": self._roster}
        write_archive(path, _KIND, encoder.encode(data), encoder.arrays, {})

    @classmethod
    def load(cls, path: File) -> Self:
        """Open a file from ``save``. Nothing in it is run."""
        try:
            with read_archive(path, _KIND) as archive:
                decoder = Decoder(archive.array)
                entries = decoder.decode(archive.data["agents"])
                for entry in entries:
                    _check_lengths(entry)
                demonstrations = cls(split(entries))
                demonstrations._roster = decoder.decode(archive.data.get("team"))
                return demonstrations
        except CheckpointError:
            refuse_table(path)
            raise


#: Demonstrations, their file, or the episodes to build them from.
DemonstrationSource = Demonstrations | File | Iterable[object]


def as_demonstrations(source: DemonstrationSource) -> Demonstrations:
    if isinstance(source, Demonstrations):
        return source
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        return Demonstrations.load(cast(File, source))
    if hasattr(source, "iterate_episodes"):
        return Demonstrations.from_minari(source)
    return Demonstrations(source)


def _tables(module: str) -> Any:
    """These modules import pandas, which is optional."""
    import_extra("pandas", "tables", "A table")
    return import_extra(f"sb3_marl.datasets.tables.{module}", "tables", "A table")


def _check_lengths(entry: AgentSteps) -> None:
    lengths = entry["lengths"]
    if lengths.min() < 0 or lengths.sum() != count_rows((entry["observations"], entry["actions"])):
        raise CheckpointError(f"the episode lengths of agent {entry['agent']!r} do not add up to its steps")


def _check_equal_shapes(episodes: Sequence[Episode], agent: AgentID) -> None:
    trajectories = [episode[agent] for episode in episodes if agent in episode]
    shapes = [step_shapes(trajectory) for trajectory in trajectories]
    other_shapes = [shape for shape in shapes if shape != shapes[0]]
    if other_shapes:
        raise ValueError(
            f"A step of agent {agent!r} has the observation and action shapes {shapes[0]} in one episode, and "
            f"{other_shapes[0]} in another. Make them equal."
        )
    widths = {own.action_masks.shape[1] for own in trajectories if own.action_masks is not None}
    if len(widths) > 1:
        raise ValueError(f"The action masks of agent {agent!r} have {sorted(widths)} flags. Make them equal.")
