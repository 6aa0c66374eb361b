"""From a table's rows to each agent's episodes.

The rows are read in chunks and kept as float32, so the table's text is never in memory as a whole.
"""

import gzip
import os
import zlib
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_marl.datasets.agent_steps import AgentSteps
from sb3_marl.datasets.rosters import GivenSpaces, spaces_by_agent
from sb3_marl.datasets.tables.agent_cells import AgentCells
from sb3_marl.datasets.tables.cells import Times, as_text, cell_error, decimal_mark, is_numeric, numbers_in
from sb3_marl.datasets.tables.growing import GrowingArray
from sb3_marl.datasets.tables.labels import Labels
from sb3_marl.datasets.tables.sources import Source, open_table
from sb3_marl.spaces.groups import role_of
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID
from sb3_marl.utils.validation import check_choice, listing

#: In microseconds, as times are read.
_DAY = 86_400e6
#: A gap under this share of an even turn's length is suspect. The first rows show whether there are many.
_JITTER = 0.1
_ROWS_FOR_JITTER = 100_000
_GAPS_BY_CHANCE = 10
_KEYS = ("episode", "step", "agent")
_VALUES = ("observation", "action", "reward", "terminated", "action_mask")
#: The columns that ``to_table`` writes for those. They are read for each part that the user does not name.
_WRITTEN = ("observation_*", "action_*", "reward", "terminated", "mask_*")

Names = str | Sequence[str] | None


class Columns(NamedTuple):
    """The names of the table's columns for each part of a step, as the user gave them."""

    episode: Names
    step: Names
    agent: Names
    observation: Names
    action: Names
    reward: Names
    terminated: Names
    action_mask: Names

    def names(self, part: str) -> list[str]:
        given = getattr(self, part)
        if given is None:
            return []
        return [str(given)] if isinstance(given, str | int) else [str(name) for name in given]

    def positions(self, source: Source) -> dict[str, list[int]]:
        """Each part's columns in the table."""
        found = {part: [at for name in self.names(part) for at in source.find(name, part)] for part in self._fields}
        named = {at for positions in found.values() for at in positions}
        for part, name in zip(_VALUES, _WRITTEN, strict=True):
            if not found[part]:
                found[part] = [at for at in source.matching(name) if at not in named]
        if self.action_mask is None:
            found["action_mask"] = [at for at in found["action_mask"] if source.header[at].strip()[-1].isdigit()]
        for part in ("step", "observation", "action"):
            if not found[part]:
                raise ValueError(
                    f"no column is named for the {part}. Pass {part}= with some of {listing(source.header)}"
                )
        for part in (*_KEYS, "reward", "terminated"):
            if len(found[part]) > 1:
                raise ValueError(f"{part} names {len(found[part])} columns. Name one")
        return found


def read_table(
    table: Any,
    columns: Columns,
    observation_space: GivenSpaces,
    action_space: GivenSpaces,
    decimal: str | None,
    date_format: str | None,
) -> tuple[list[AgentSteps], dict[str, list[str]]]:
    """Each agent's steps, and the names of the columns that each part is from."""
    check_choice("decimal", decimal, (None, ".", ","))
    try:
        source = open_table(table, [name for part in columns._fields for name in columns.names(part)])
        positions = columns.positions(source)
        rows = _Rows(source, positions, decimal, date_format)
        rows.refuse_empty_columns(at for part in _VALUES if columns.names(part) for at in positions[part])
        names = {part: [source.header[at] for at in positions[part]] for part in _VALUES}
        return rows.by_agent(observation_space, action_space), names
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {table}: it is no whole gzip file ({error}). Copy it again.") from None
    except ValueError as error:
        name = os.fspath(table) if isinstance(table, str | os.PathLike) else "the table"
        raise ValueError(f"Cannot read {name}: {str(error).rstrip('.')}.") from None


class _Rows:
    """All rows that are not empty, sorted by agent, episode and step."""

    def __init__(
        self, source: Source, positions: dict[str, list[int]], decimal: str | None, date_format: str | None
    ) -> None:
        self._source = source
        self._positions = positions
        #: Each column of numbers, in the table's order. Empty cells are NaN.
        self._values = {at: GrowingArray(np.float32) for part in _VALUES for at in positions[part]}
        if decimal is None:
            first_chunk = next(source.chunks(list(self._values), as_text=self._values), pd.DataFrame())
            decimal = decimal_mark((self._column(first_chunk, at) for at in first_chunk), source.separator)
        self._decimal = decimal
        self._date_format = date_format
        self._sort(*self._read())

    def _column(self, chunk: pd.DataFrame, position: int) -> pd.Series:
        return chunk[position].rename(self._source.header[position])

    def _read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fill in the values, and return each row's episode, time and agent."""
        episodes = Labels()
        times = Times(self._decimal, self._date_format)
        agents = Labels()
        keys = zip(_KEYS, (episodes, times, agents), strict=True)
        readers = [(at, reader) for part, reader in keys for at in self._positions[part]]
        used = sorted({*self._values, *(at for at, _ in readers)})
        row_numbers = GrowingArray(np.uint32)
        for chunk in self._source.chunks(
            used, [*self._positions["episode"], *self._positions["agent"]], self._decimal or "."
        ):
            is_empty = pd.DataFrame({at: _is_empty(chunk[at]) for at in used})
            has_content = ~is_empty.all(axis=1)
            if not has_content.any():
                continue
            chunk = chunk[has_content]
            for at, reader in readers:
                if is_empty[at][has_content].any():
                    raise cell_error(as_text(self._column(chunk, at)), is_empty[at][has_content], ". Fill it in")
                reader.add(self._column(chunk, at))  # type: ignore[attr-defined]
            for at, values in self._values.items():
                values.append(self._finite_numbers(self._column(chunk, at)))
            row_numbers.append(chunk.index.to_numpy())
        self._row_numbers = row_numbers.take()
        if not len(self._row_numbers):
            raise ValueError("it has no rows")

        episode = agent = np.zeros(len(self._row_numbers), np.uint8)
        self.agents: list[AgentID] = [SOLO_AGENT]
        if self._positions["episode"]:
            episode = episodes.as_episodes(Times(self._decimal, self._date_format))
        if self._positions["agent"]:
            agent, self.agents = agents.as_agents(is_from_text=self._source.separator is not None)
        self._has_no_dates = times.has_no_dates
        return episode, times.finish(), agent

    def _finite_numbers(self, column: pd.Series) -> np.ndarray:
        numbers = numbers_in(column, self._decimal)
        is_too_large = np.abs(numbers) > np.finfo(np.float32).max
        if is_too_large.any():
            raise cell_error(column, is_too_large, ", which is infinite in float32. Write a smaller number there")
        return numbers

    def _sort(self, episode: np.ndarray, time: np.ndarray, agent: np.ndarray) -> None:
        """This overwrites its arguments."""
        order = np.lexsort((agent, time, episode)).astype(np.uint32)
        for keys in (episode, time, agent):
            keys[:] = keys[order]
        is_new_episode = np.append(True, episode[1:] != episode[:-1])
        is_new_step = is_new_episode | np.append(True, time[1:] != time[:-1])
        is_doubled = ~is_new_step[1:] & (agent[1:] == agent[:-1])
        if is_doubled.any():
            raise self._doubled(*self._row_numbers[order[is_doubled.argmax() :][:2]])
        if self._has_no_dates:
            self._refuse_nights(time, is_new_episode, order)
        self._refuse_jitter(*(keys[:_ROWS_FOR_JITTER] for keys in (episode, time, agent, order)))

        step = is_new_step.cumsum(dtype=np.int32)
        step -= step[is_new_episode][episode]
        by_agent = agent.argsort(kind="stable").astype(np.uint32)
        #: For each sorted row: its place in the table's order, and its step within its episode.
        self._order = order[by_agent]
        self._steps = step[by_agent]
        stops = np.bincount(agent).cumsum()
        #: For each agent: its sorted rows, and its number of them in each episode.
        self._rows_of_agent = [slice(start, stop) for start, stop in pairwise([0, *stops])]
        n_episodes = int(episode[-1]) + 1
        self._lengths = [np.bincount(episode[by_agent[rows]], minlength=n_episodes) for rows in self._rows_of_agent]

    def _refuse_nights(self, time: np.ndarray, is_new_episode: np.ndarray, order: np.ndarray) -> None:
        """A gap between times of day that is longer than the one across midnight may be where the episode starts."""
        first_rows = np.flatnonzero(is_new_episode)
        across_midnight = _DAY - (np.maximum.reduceat(time, first_rows) - time[first_rows])
        gaps = np.diff(time, prepend=0) * ~is_new_episode
        is_ambiguous = gaps > across_midnight[is_new_episode.cumsum() - 1]
        if is_ambiguous.any():
            row = self._row_numbers[order[is_ambiguous.argmax()]]
            raise ValueError(
                f"row {row}, column {self._source.header[self._positions['step'][0]]!r} is ambiguous: its episode "
                "may start there, and run past midnight. Write the date with each time"
            )

    def _refuse_jitter(self, episode: np.ndarray, time: np.ndarray, agent: np.ndarray, order: np.ndarray) -> None:
        """A logger may stamp the rows of one step a moment apart. Read as they are, they would be a game of turns."""
        by_agent = agent.argsort(kind="stable")
        is_same_life = (np.diff(agent[by_agent]) == 0) & (np.diff(episode[by_agent]) == 0)
        if not is_same_life.any():
            return
        length_of_turn = np.median(np.diff(time[by_agent])[is_same_life]) / len(self.agents)
        gaps = np.diff(time)
        is_new_step = (gaps > 0) & (np.diff(episode) == 0)
        is_jitter = is_new_step & (np.diff(agent) != 0) & (gaps < _JITTER * length_of_turn)
        if is_jitter.sum() > max(is_new_step.sum() / 3, _GAPS_BY_CHANCE):
            first, second = self._row_numbers[order[is_jitter.argmax() :][:2]]
            raise ValueError(
                f"row {second}, column {self._source.header[self._positions['step'][0]]!r} is ambiguous: it is only "
                f"a moment after row {first}. Round the times if agents act together, or number the turns if not"
            )

    def refuse_empty_columns(self, positions: Iterable[int]) -> None:
        for at in positions:
            if np.isnan(self._values[at].view()).all():
                raise ValueError(
                    f"column {self._source.header[at]!r} is empty in all rows. Fill it in, or leave it out"
                )

    def _doubled(self, first: int, second: int) -> ValueError:
        names = listing(self._source.header[at] for part in _KEYS for at in self._positions[part])
        return ValueError(
            f"row {second} repeats row {first} in the columns {names}. An agent has one row at each step, so delete "
            "one of them, or tell them apart"
        )

    def by_agent(self, observation_space: GivenSpaces, action_space: GivenSpaces) -> list[AgentSteps]:
        given = {
            "observation": spaces_by_agent(observation_space, self.agents, "observation_space"),
            "action": spaces_by_agent(action_space, self.agents, "action_space"),
        }
        entries: list[Any] = [
            {"agent": agent, "lengths": lengths, "steps": self._steps[rows]}
            for agent, lengths, rows in zip(self.agents, self._lengths, self._rows_of_agent, strict=True)
        ]
        for part in reversed(_VALUES):
            cells = self._cells_by_agent(part) if self._positions[part] else []
            # A continuous action may happen to be whole for one agent, such as a spare pump that is always off.
            continuous = {role_of(own.agent) for own in cells if part == "action" and not own.could_be_choices()}
            for entry, own in zip(entries, cells, strict=False):
                are_choices = role_of(own.agent) not in continuous or "action_masks" in entry
                entry |= own.as_part(part, given.get(part, {}).get(own.agent), are_choices)
        return entries

    def _cells_by_agent(self, part: str) -> list[AgentCells]:
        """This frees the columns that no later part needs."""
        positions = self._positions[part]
        still_needed = {at for other in _VALUES[: _VALUES.index(part)] for at in self._positions[other]}
        values = np.empty((len(self._order), len(positions)), np.float32)
        for place, at in enumerate(positions):
            values[:, place] = self._values[at].view()[self._order]
            if at not in still_needed.union(positions[place + 1 :]):
                del self._values[at]
        names = [self._source.header[at] for at in positions]
        return [
            AgentCells(values[rows], names, self._row_numbers, self._order[rows], agent).without_unused(part)
            for agent, rows in zip(self.agents, self._rows_of_agent, strict=True)
        ]


def _is_empty(column: pd.Series) -> pd.Series:
    return column.isna() if is_numeric(column) or column.dtype.kind in "mM" else as_text(column).isna()
