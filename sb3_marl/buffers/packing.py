"""Packs steps for replay: each agent keeps one index of a ``PackedRoster`` for its whole life.

To whatever reads the rows, an index that passes to another agent is an agent that respawns. So n-step returns, waits,
LSTMs and priorities need no code for packing.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.buffers.store import Arrays
from sb3_marl.spaces.groups import group_numbers
from sb3_marl.spaces.packed import NOBODY, PackedRoster, moved
from sb3_marl.spaces.roster import MEMBERS, Roster
from sb3_marl.utils.declines import Declines

#: Widening copies the whole buffer, so it leaves some room.
_GROWTH = 1.25


class Packer:
    """Knows which agent is at which packed index now, in each env."""

    def __init__(self, roster: PackedRoster) -> None:
        self.roster = roster
        self._declines = Declines()
        self.start_episodes(0)

    def start_episodes(self, n_envs: int) -> None:
        #: ``[envs, full roster]``: each agent's place within its group's packed indices, or ``NOBODY``.
        self.places = np.full((n_envs, len(self.roster.full)), NOBODY)

    def roster_for(self, needs_place: np.ndarray) -> Roster:
        """The roster that a step needs: this one, a wider one, or the full one.

        :param needs_place: ``[envs, full roster]``: who must be in this step's rows, beside those that have a place.
        """
        if len(self.places) != len(needs_place):
            self.start_episodes(len(needs_place))
        roster = self.roster
        pairs = list(zip(roster.widths_for(needs_place | (self.places != NOBODY)), roster.widths, strict=True))
        if all(need <= width for need, width in pairs):
            return roster
        wider = roster.with_widths([w if need <= w else max(need, math.ceil(_GROWTH * w)) for need, w in pairs])
        if wider.is_worth_it:
            return wider
        self._declines.log("A replay buffer stops packing its agents, because more than half have been alive at once.")
        return roster.full

    def pack(self, step: Arrays, needs_place: np.ndarray, leaves: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """A step in the packed layout that ``roster_for`` has asked for, and who is at each of its indices.

        :param leaves: ``[envs, full roster]``: who gives up its place after this step.
        """
        roster = self.roster
        roster.give_places(self.places, needs_place)
        moves = roster.packing_moves(self.places)
        self.places[leaves] = NOBODY
        return moved(step, roster.full, roster, moves), roster.members(moves, len(self.places))

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self.roster.full_groups, "widths": self.roster.widths, "places": self.places}


def check_packing(full: Roster, packing: Mapping[str, Any], members: np.ndarray) -> None:
    """Raise a ``ValueError`` unless a saved packer's places, and the saved rows' ``members``, are within its groups."""
    roster = PackedRoster(full, packing["groups"], packing["widths"])
    group_sizes = np.array([len(group) for group in roster.full_groups])[roster.group_of_index]
    widths = np.array([len(group) for group in roster.groups])[group_numbers(roster.full_groups)]
    for entries, limits in ((members, group_sizes), (packing["places"], widths)):
        if entries.shape[1:] != limits.shape or not np.all((entries >= NOBODY) & (entries < limits)):
            raise ValueError("its packed agents are not all within their groups")


def laid_out_for(target: Roster, state: Mapping[str, Any], members_column: str) -> dict[str, Any]:
    """A packed replay buffer's state, in the layout of a wider packing or of the full roster."""
    packing = state["packing"]
    full = target.full if isinstance(target, PackedRoster) else target
    source = PackedRoster(full, packing["groups"], packing["widths"])
    arrays = moved(state["arrays"], source, target, source.unpacking_moves(state["arrays"][members_column], target))
    if isinstance(target, PackedRoster):
        return {**state, "arrays": arrays, "packing": packing | {"widths": target.widths}}
    return {**state, "arrays": {name: a for name, a in arrays.items() if not name.endswith(MEMBERS)}, "packing": None}
