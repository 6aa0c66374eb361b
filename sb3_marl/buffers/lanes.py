"""Keeps each agent in one lane of a ``PackedRoster`` for its whole life.

To the replay buffer, a lane that passes to another agent is an agent that respawns. So n-step returns, waits and
priorities need no code for lanes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.buffers.decisions import NO_ROW, Arrays
from sb3_marl.spaces.packed import NOBODY, PackedRoster, moved
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, JointObservation, Roster

#: Widening copies the whole buffer, so it leaves some room.
_GROWTH = 1.25


class Lanes:
    """Who holds which lane now, in each env copy."""

    def __init__(self, roster: PackedRoster) -> None:
        self.roster = roster
        #: ``[envs, full roster]``: the number of each agent's lane within its group, and whether its life has ended.
        self.places = np.zeros((0, len(roster.full)), np.int64)
        self.has_ended = np.zeros(self.places.shape, bool)
        #: Once an agent has had a reward after its death, the dead keep their lanes until the episode ends.
        self.pays_the_dead = False

    def start_episodes(self, n_envs: int) -> None:
        self.places = np.full((n_envs, len(self.roster.full)), NOBODY)
        self.has_ended = np.zeros(self.places.shape, bool)

    def roster_for(self, acts_now: np.ndarray, acts_next: np.ndarray, rewards: np.ndarray) -> Roster:
        """Get ready for a step, and return the roster that it needs: this one, a wider one, or the full one.

        The arguments are ``[envs, full roster]``.
        """
        acts = acts_now | acts_next
        if len(self.places) != len(acts):
            self.start_episodes(len(acts))
        self.pays_the_dead = self.pays_the_dead or bool(rewards[self.has_ended & ~acts_now].any())
        if not self.pays_the_dead:
            self.places[self.has_ended] = NOBODY
        self.has_ended &= ~acts

        roster = self.roster
        needed = roster.widths_for(acts | (self.places != NOBODY))
        pairs = list(zip(needed, roster.widths, strict=True))
        if all(need <= width for need, width in pairs):
            return roster
        wider = roster.with_widths([w if need <= w else max(need, math.ceil(_GROWTH * w)) for need, w in pairs])
        return wider if wider.is_worth_it else roster.full

    def pack(
        self, observation: JointObservation, next_observation: JointObservation, others: Arrays
    ) -> tuple[JointObservation, JointObservation, Arrays]:
        """A step, moved into lanes that ``roster_for`` has made enough of.

        :param others: ``"actions"``, and arrays with an entry for each agent.
        """
        roster = self.roster
        # A newcomer has no decision to be paid for, and its reward must not go to the last agent in its lane.
        has_decided = observation[ACTING] | (self.places != NOBODY)
        others = others | {"rewards": others["rewards"] * has_decided}
        roster.give_lanes(self.places, observation[ACTING] | next_observation[ACTING])
        moves = roster.moves_into_lanes(self.places)
        members = roster.members(moves, len(self.places))

        def packed(seen: JointObservation) -> JointObservation:
            of_agents = {key: array for key, array in seen.items() if key != STATE}
            return moved(of_agents, roster.full, roster, moves) | {MEMBERS: members}

        return packed(observation), packed(next_observation), moved(others, roster.full, roster, moves)

    def end_step(self, ended: np.ndarray, dones: np.ndarray) -> None:
        self.has_ended |= ended
        self.has_ended[dones] = False
        self.places[dones] = NOBODY

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": self.roster.full_groups,
            "widths": self.roster.widths,
            "places": self.places,
            "has_ended": self.has_ended,
            "pays_the_dead": self.pays_the_dead,
        }

    @classmethod
    def from_state_dict(cls, full: Roster, state: Mapping[str, Any]) -> "Lanes":
        lanes = cls(PackedRoster(full, state["groups"], state["widths"]))
        lanes.places = state["places"].copy()
        lanes.has_ended = state["has_ended"].copy()
        lanes.pays_the_dead = bool(state["pays_the_dead"])
        return lanes


def state_for(target: Roster, state: Mapping[str, Any], members_column: str) -> dict[str, Any]:
    """A packed replay buffer's state, laid out for wider lanes or for the full roster."""
    lanes = Lanes.from_state_dict(target.full if isinstance(target, PackedRoster) else target, state["lanes"])
    source = lanes.roster
    result = dict(state)
    moves = source.moves_out_of_lanes(state["arrays"][members_column], target)
    result["arrays"] = moved(state["arrays"], source, target, moves)

    if "open_decisions" in state:
        opened = dict(state["open_decisions"])
        n_envs = len(opened["rows"])
        if len(lanes.places) != n_envs:  # The env has been reset since.
            lanes.start_episodes(n_envs)
        holders = source.members(source.moves_into_lanes(lanes.places), n_envs)
        # Shifted, so that 0, which is what nobody's entries get, means no row.
        by_lane = {"rows": opened["rows"] - NO_ROW, "n_steps": opened["n_steps"], "has_died": opened["has_died"]}
        opened |= moved(by_lane, source, target, source.moves_out_of_lanes(holders, target))
        result["open_decisions"] = opened | {"rows": opened["rows"] + NO_ROW}

    if isinstance(target, PackedRoster):
        result["lanes"] = {**state["lanes"], "widths": target.widths}
    else:
        del result["lanes"]
        result["arrays"] = {name: array for name, array in result["arrays"].items() if not name.endswith(MEMBERS)}
    return result
