"""The sides of an env, and the env as the agents of one side see it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_marl.spaces.groups import Groups, partition, per_agent, role_of, select
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, JointObservation, Roster

#: The agents of one side, in the roster's order.
Side = tuple[AgentID, ...]
#: The settings that may be a dict of values by agent, and those that may be a dict of groups.
_BY_AGENT = ("critic_scope", "action_noise")
_GROUPS = ("policy_groups", "critic_groups")


def make_sides(roster: Roster, sides: Groups | None = None) -> list[Side]:
    """:param sides: written like ``policy_groups``. By default each role is a side or, with one role, each agent."""
    if sides is None:
        has_roles = len({role_of(agent) for agent in roster.agents}) > 1
        sides = "by_role" if has_roles else "independent"
    return [tuple(roster.agents[index] for index in group) for group in partition(roster, sides, "sides")]


def like_sides(roster: Roster, sides: Sequence[Side]) -> list[list[Side]]:
    """Gather the sides whose agents have equal spaces, so that one model can play any of them."""
    by_spaces: dict[tuple[int, ...], list[Side]] = {}
    for side in sides:
        by_spaces.setdefault(tuple(roster.locate(agent)[0].index for agent in side), []).append(side)
    return list(by_spaces.values())


def settings_for_seats(
    roster: Roster, seats: Sequence[Side], settings: Mapping[str, Any], own_ids: Side
) -> dict[str, Any]:
    """Cut the settings that name the env's agents down to those of one model, which knows them as ``own_ids``."""

    def for_own_agents(values: Mapping[AgentID, Any]) -> dict[AgentID, Any]:
        # Seats that share a model share its settings, also where only one of them is named.
        pairs = [pair for seat in reversed(seats) for pair in zip(own_ids, seat, strict=True)]
        return {own_id: values[agent] for own_id, agent in pairs if agent in values}

    own = dict(settings)
    for name in _BY_AGENT:
        if isinstance(settings.get(name), Mapping):
            own[name] = for_own_agents(per_agent(roster.agents, settings[name], name))
    for name in _GROUPS:
        if isinstance(settings.get(name), Mapping):
            partition(roster, settings[name], name)  # This refuses an agent that is in two groups.
            groups = settings[name].items()
            group_of = {agent: group for group, patterns in groups for agent in select(roster.agents, patterns, name)}
            own[name] = {}
            for agent, group in for_own_agents(group_of).items():
                own[name].setdefault(group, []).append(agent)
    return own


def settings_agree(roster: Roster, seats: Sequence[Side], settings: Mapping[str, Any]) -> bool:
    """Whether one model can have the settings of all these seats."""
    by_seat = [settings_for_seats(roster, [seat], settings, seats[0]) for seat in seats]
    for name in (*_BY_AGENT, *_GROUPS):
        if not isinstance(settings.get(name), Mapping):
            continue
        # The names of groups do not matter, and neither does a seat that is not named.
        named = [own[name] for own in by_seat if own[name]]
        if len({repr(list(value.values()) if name in _GROUPS else value) for value in named}) > 1:
            return False
    return True


class SideView:
    """Shows a model of one side an env of its own, in which each of some like sides is a seat.

    The seats lie end to end along the axis of env copies, under the ids of the first seat's agents::

        env copy of the view    0 1 2     3 4 5
        real env copy           0 1 2     0 1 2
        the view's player_0     player_0  player_1

    :param sees_others: the view's state is what the agents outside a seat observe, and not the env's own state.
    :param own_ids: other ids for the view's agents than those of the first seat.
    """

    def __init__(
        self, roster: Roster, seats: Sequence[Side], sees_others: bool = False, own_ids: Side | None = None
    ) -> None:
        self.seats = list(seats)
        self._whole = roster
        #: ``[seats, agents]`` and ``[seats, joint action]``: where a seat's agents and their actions are in the env's.
        self.agent_indices = np.array([[roster.index[agent] for agent in seat] for seat in seats])
        self._action_columns = np.array([roster.columns_of_all(seat) for seat in seats])
        self._others = [self._others_of(seat) for seat in seats] if sees_others else []
        others_size = sum(1 + roster.locate(agent)[0].observation.size for agent in next(iter(self._others), ()))
        self.roster = Roster(
            {agent: roster.agent_spaces[agent] for agent in own_ids or seats[0]},
            state_size=others_size or roster.state_size,
            has_turns=roster.has_turns,
            state_is_others=bool(others_size),
            mask_keys=roster.mask_keys,
        )

        #: For each of the view's arrays with an axis of agents: the env's key, and ``[seats, agents]`` to take from it.
        self._sources = {key: (key, self.agent_indices) for key in (ACTING, WAITING) if key in roster.fields}
        for block in self.roster.blocks:
            source = roster.locate(block.agents[0])[0]
            places = self.agent_indices[:, block.rows] - source.rows.start
            self._sources |= {key: (source.keys[field], places) for field, key in block.keys.items()}
            if block.mask_key and source.mask_key:
                self._sources[block.mask_key] = source.mask_key, places

    def observation(self, whole: JointObservation, with_state: bool = True) -> JointObservation:
        seen = {key: _by_seat(whole[source], places) for key, (source, places) in self._sources.items()}
        if with_state and self.roster.state_is_others:
            seen[STATE] = np.concatenate([self._observed_by(others, whole) for others in self._others])
        elif with_state and self.roster.state_size:
            seen[STATE] = self.for_each_seat(whole[STATE])
        return seen

    def by_agent(self, values: np.ndarray) -> np.ndarray:
        """From ``[envs, all agents]`` to ``[seats * envs, the side's agents]``."""
        return _by_seat(values, self.agent_indices)

    def for_each_seat(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([values] * len(self.seats))

    def write_actions(self, whole: np.ndarray, copies: np.ndarray, actions: np.ndarray) -> None:
        """Put the ``actions`` of some of the view's env copies into the env's joint actions."""
        seats, env_indices = np.divmod(copies, len(whole))
        whole[env_indices[:, None], self._action_columns[seats]] = actions

    def _others_of(self, seat: Side) -> list[AgentID]:
        """Block by block, and round the table from the seat on, so that like seats see their others alike."""
        roster = self._whole
        first = roster.index[seat[0]]
        others = [agent for agent in roster.agents[first:] + roster.agents[:first] if agent not in seat]
        return sorted(others, key=lambda agent: roster.locate(agent)[0].index)

    def _observed_by(self, agents: list[AgentID], whole: JointObservation) -> np.ndarray:
        """For each agent, whether it is alive, and its observation without any images."""
        alive = whole[ACTING] | whole[WAITING] if WAITING in whole else whole[ACTING]
        parts = []
        for agent in agents:
            block, place = self._whole.locate(agent)
            is_alive = alive[:, self._whole.index[agent], None]
            parts.append(is_alive)
            if block.observation.size:
                parts.append(whole[block.keys[VECTOR]][:, place] * is_alive)
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _by_seat(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.concatenate([array.take(seat, axis=1) for seat in places])
