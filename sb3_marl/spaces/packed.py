"""A small roster that stands for a large one, of which few agents are alive at a time. Internal.

The members of a group share their networks, so any of them can take any of the group's *packed indices*::

    roster   car_0  car_1  car_2  car_3  car_4  ...  car_999
    alive            x             x      x
    packed   car_1  car_3  car_4  (empty)

``MEMBERS`` tells who is at each index, because a shared network can have a bias for each member.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.layouts import Shape
from sb3_marl.spaces.roster import MEMBERS, Roster

#: Stands for no place within a group's packed indices, and for no member.
NOBODY = -1
#: A network with one member is built differently.
_NARROWEST = 2


class Moves(NamedTuple):
    """In row ``rows[i]``, the agent at index ``sources[i]`` of one roster goes to index ``targets[i]`` of another."""

    rows: np.ndarray
    sources: np.ndarray
    targets: np.ndarray


class PackedRoster(Roster):
    """Each packed index has the id and the spaces of one of its group's first members.

    :param groups: those of ``full``. Within a block, they must be equally large.
    :param widths: for each block, the number of indices of each of its groups. By default, as few as can be.
    """

    def __init__(self, full: Roster, groups: Sequence[Group], widths: Sequence[int] | None = None) -> None:
        self.full = full
        self.full_groups = sorted(tuple(group) for group in groups)
        self._block_of_group = [full.locate(full.agents[group[0]])[0].index for group in self.full_groups]
        sizes = dict(zip(self._block_of_group, map(len, self.full_groups), strict=True))
        wanted = widths or [0] * len(full.blocks)
        self.widths = [min(max(int(width), _NARROWEST), sizes[block]) for block, width in enumerate(wanted)]

        by_group = zip(self.full_groups, self._block_of_group, strict=True)
        firsts = [group[: self.widths[block]] for group, block in by_group]
        #: For each packed index, the index in ``full`` of the agent that it is named after.
        self.namesakes = np.sort(np.concatenate(firsts))
        agents = [full.agents[index] for index in self.namesakes]
        super().__init__(
            {agent: full.agent_spaces[agent] for agent in agents},
            n_frames=full.n_frames,
            has_turns=full.has_turns,
            mask_keys=full.mask_keys,
        )
        #: Each group's packed indices, and each index's group.
        self.groups = [tuple(np.searchsorted(self.namesakes, first).tolist()) for first in firsts]
        self.group_of_index = np.array(group_numbers(self.groups))

        self._by_widths: dict[tuple[int, ...], PackedRoster] = {}
        self._full_indices = [np.array(group) for group in self.full_groups]
        self._group_of_agent = np.array(group_numbers(self.full_groups))
        self._member_of_agent = np.zeros(len(full), np.int64)
        for group in self._full_indices:
            self._member_of_agent[group] = np.arange(len(group))
        self._index_table = _as_table(self.groups)
        self._agent_table = _as_table(self.full_groups)

    @cached_property
    def fields(self) -> dict[str, tuple[Shape, type]]:
        return super().fields | {MEMBERS: ((len(self),), np.float32)}

    @property
    def is_worth_it(self) -> bool:
        return 2 * len(self) <= len(self.full)

    def with_widths(self, widths: Sequence[int]) -> "PackedRoster":
        """Equal widths give the same object, which a compiled update recognises."""
        key = tuple(widths)
        if key not in self._by_widths:
            self._by_widths[key] = PackedRoster(self.full, self.full_groups, widths)
        return self._by_widths[key]

    def widths_for(self, needs_place: np.ndarray) -> list[int]:
        """The smallest widths that hold, in every row, the agents with these ``[rows, full roster]`` flags."""
        widths = [0] * len(self.blocks)
        for group, block in zip(self._full_indices, self._block_of_group, strict=True):
            widths[block] = max(widths[block], int(needs_place[:, group].sum(1).max(initial=0)))
        return widths

    def give_places(self, places: np.ndarray, needs_place: np.ndarray) -> None:
        """Give the first free places of their groups to the agents that need one and have none.

        :param places: ``[rows, full roster]``: each agent's place within its group's indices, or ``NOBODY``.
        """
        for group, block in zip(self._full_indices, self._block_of_group, strict=True):
            own = places[:, group]
            has_place = own != NOBODY
            is_new = needs_place[:, group] & ~has_place
            if not is_new.any():
                continue
            is_taken = np.zeros((len(places), self.widths[block]), bool)
            is_taken[has_place.nonzero()[0], own[has_place]] = True
            free_first = is_taken.argsort(axis=1, kind="stable")
            rows, members = is_new.nonzero()
            nth_newcomer = np.arange(len(rows)) - np.searchsorted(rows, rows)
            places[rows, group[members]] = free_first[rows, nth_newcomer]

    def packing_moves(self, places: np.ndarray) -> Moves:
        """:param places: as for ``give_places``."""
        rows, agents = (places != NOBODY).nonzero()
        return Moves(rows, agents, self._index_table[self._group_of_agent[agents], places[rows, agents]])

    def unpacking_moves(self, members: np.ndarray, target: Roster) -> Moves:
        """To the full roster, or to a wider packing of it.

        :param members: ``[rows, packed indices]``, as under ``MEMBERS``.
        """
        rows, indices = (members != NOBODY).nonzero()
        if isinstance(target, PackedRoster):
            return Moves(rows, indices, np.searchsorted(target.namesakes, self.namesakes)[indices])
        groups = self._group_of_agent[self.namesakes[indices]]
        return Moves(rows, indices, self._agent_table[groups, members[rows, indices].astype(np.int64)])

    def members(self, moves: Moves, n_rows: int) -> np.ndarray:
        """``[rows, packed indices]``: whom these moves put at each index, as the agent's number within its group."""
        members = np.full((n_rows, len(self)), NOBODY, np.float32)
        members[moves.rows, moves.targets] = self._member_of_agent[moves.sources]
        return members


def moved(arrays: Mapping[str, np.ndarray], source: Roster, target: Roster, moves: Moves) -> dict[str, np.ndarray]:
    """Arrays with an axis of rows, laid out for another roster. Where nobody moves to, they hold an absent agent.

    The last part of a name says what the array is: a key of the joint observation, ``"actions"``, or else one entry
    for each agent. An array with no second axis is about whole rows, and stays as it is.
    """
    by_block = {}
    for old, new in zip(source.blocks, target.blocks, strict=True):
        is_own = (old.rows.start <= moves.sources) & (moves.sources < old.rows.stop)
        own = Moves(moves.rows[is_own], moves.sources[is_own] - old.rows.start, moves.targets[is_own] - new.rows.start)
        by_block[old, new] = own

    result = {}
    for name, array in arrays.items():
        key = name.rpartition("/")[2]
        blocks = [(old, new) for old, new in by_block if key == old.mask_key or key in old.keys.values()]
        if array.ndim == 1:
            result[name] = array
        elif key == "actions":
            parts = [_moved(old.actions_in(array), len(new), own, 0) for (old, new), own in by_block.items()]
            result[name] = np.hstack([part.reshape(len(part), part.shape[1] * part.shape[2]) for part in parts])
        elif blocks:
            old, new = blocks[0]
            result[name] = _moved(array, len(new), by_block[old, new], fill=key == old.mask_key)
        else:
            result[name] = _moved(array, len(target), moves, NOBODY if key == MEMBERS else 0)
    return result


def _moved(array: np.ndarray, n_agents: int, moves: Moves, fill: int) -> np.ndarray:
    result = np.full((len(array), n_agents, *array.shape[2:]), fill, array.dtype)
    result[moves.rows, moves.targets] = array[moves.rows, moves.sources]
    return result


def _as_table(groups: Sequence[Group]) -> np.ndarray:
    table = np.zeros((len(groups), max(map(len, groups))), np.int64)
    for row, group in zip(table, groups, strict=True):
        row[: len(group)] = group
    return table
