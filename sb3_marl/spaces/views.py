"""An env as some of its agents see it, under the ids that a model knows them by."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.neighbors import flag_columns
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, JointObservation, Roster

#: The agents of one side of a game.
Side = tuple[AgentID, ...]


class _Route(NamedTuple):
    """Where some agents' entries of one of the view's arrays come from."""

    key: str
    env_key: str
    #: ``[agents]`` in the view's array, and ``[sides, agents]`` in the env's.
    indices: np.ndarray
    env_indices: np.ndarray


class AgentView:
    """Translates observations, rewards and actions between an env's roster and a model's.

    Several sides with equal spaces can share one view. They lie end to end along the axis of env copies::

        env copy of the view    0 1 2     3 4 5
        real env copy           0 1 2     0 1 2
        the view's player_0     player_0  player_1

    Observations are those of ``Roster.latest``: under a frame stack, flags and masks have only their newest frame.

    :param whole: the env's roster.
    :param sides: the env's agents that the view shows.
    :param roster: the view's own. If it has ``state_is_others``, its state is what the agents outside a side observe.
    :param model_agents: the agent of ``roster`` for each agent of a side. By default all, in order. The rest never act.
    :param reads_neighbors: the model reads flags of neighbours, which must then stand for the agents under its own ids.
    """

    def __init__(
        self,
        whole: Roster,
        sides: Sequence[Side],
        roster: Roster,
        model_agents: Side | None = None,
        reads_neighbors: bool = False,
    ) -> None:
        self.reads_neighbors = reads_neighbors
        self.whole = whole
        self.sides = list(sides)
        self.roster = roster
        self.model_agents = roster.agents if model_agents is None else model_agents
        #: ``[sides, agents of a side]``: where those agents are in the env's roster.
        self.agent_indices = np.array([[whole.index[agent] for agent in side] for side in sides])
        #: ``[agents of a side]``: where they are in the view's roster.
        self.model_indices = np.array([roster.index[agent] for agent in self.model_agents])
        self._env_columns = np.array([whole.columns_of_all(side) for side in sides])
        self._columns = roster.columns_of_all(self.model_agents)
        #: For each of ``_columns``, the view's agent whose action it holds.
        self._owners = self.model_indices.repeat([roster.locate(agent)[0].action.size for agent in self.model_agents])
        self._others = [_others_of(whole, side) for side in sides] if roster.state_is_others else []
        self._routes = self._find_routes()
        keys = sorted(route.key for route in self._routes)
        #: Whether each of the view's arrays is a selection from one of the env's, with nothing to fill in.
        self._is_complete = self.model_agents == roster.agents and keys == sorted(roster.fields.keys() - {STATE})
        #: Whether the env's arrays fit the view as they are, once the other agents are flagged as absent.
        self._has_env_layout = self.sides == [self.model_agents] and roster.difference(whole) is None
        self._has_env_layout &= not reads_neighbors
        self._is_shown = np.isin(np.arange(len(roster)), self.model_indices)

    @classmethod
    def of_sides(cls, whole: Roster, sides: Sequence[Side], sees_others: bool = False) -> Self:
        """A view with a new roster, of the first side's agents. Each side must be in the order of ``whole.agents``.

        :param sees_others: the view's state is what the agents outside a side observe, and not the env's own state.
        """
        others = _others_of(whole, sides[0]) if sees_others else []
        others_size = sum(1 + whole.locate(agent)[0].observation.frame.size for agent in others)
        roster = Roster(
            {agent: whole.agent_spaces[agent] for agent in sides[0]},
            state_size=others_size or whole.state_size,
            n_frames=whole.n_frames,
            has_turns=whole.has_turns,
            state_is_others=bool(others_size),
            mask_keys=whole.mask_keys,
            env_agents=whole.env_agents,
        )
        return cls(whole, sides, roster)

    def observation(self, whole: JointObservation, with_state: bool = True) -> JointObservation:
        """The env's observation in the view's layout, with ``sides * envs`` rows, in new arrays."""
        seen = self._assemble([_by_side(whole[route.env_key], route.env_indices) for route in self._routes])
        if self.reads_neighbors:
            self._rename_neighbors(seen, np.arange(len(self.sides)).repeat(len(whole[ACTING])))
        if with_state and self.roster.state_is_others:
            seen[STATE] = np.concatenate([self._observed_by(others, whole) for others in self._others])
        elif with_state and self.roster.state_size:
            seen[STATE] = self.for_each_side(whole[STATE])
        return seen

    def observation_at(self, whole: JointObservation, env_indices: np.ndarray) -> JointObservation:
        """What actors need in these env copies of the view, which are in ascending order. It has no state."""
        n_envs = len(whole[ACTING])
        if self._has_env_layout:
            rows = slice(None) if len(env_indices) == n_envs else env_indices
            seen = {key: array[rows] for key, array in whole.items() if key != STATE}
            return seen | {key: seen[key] & self._is_shown for key in (ACTING, WAITING) if key in seen}
        sides, rows = np.divmod(env_indices, n_envs)
        seen = self._assemble([whole[route.env_key][rows[:, None], route.env_indices[sides]] for route in self._routes])
        if self.reads_neighbors:
            self._rename_neighbors(seen, sides)
        return seen

    def by_agent(self, values: np.ndarray) -> np.ndarray:
        """From ``[envs, all agents]`` to ``[sides * envs, agents of a side]``."""
        return _by_side(values, self.agent_indices)

    def for_each_side(self, values: np.ndarray) -> np.ndarray:
        """From ``[envs, ...]`` to ``[sides * envs, ...]``."""
        return np.concatenate([values] * len(self.sides))

    def actions(self, whole: np.ndarray) -> np.ndarray:
        """From the env's ``[envs, joint action]`` to the view's ``[sides * envs, joint action]``."""
        actions = np.zeros((len(self.sides) * len(whole), self.roster.action_size), whole.dtype)
        actions[:, self._columns] = _by_side(whole, self._env_columns)
        return actions

    def write_actions(
        self, whole: np.ndarray, env_indices: np.ndarray, actions: np.ndarray, acting: np.ndarray | None = None
    ) -> None:
        """Put the ``actions`` of these env copies of the view into the env's joint actions.

        :param acting: ``[len(env_indices), the view's agents]``. Where it is False, zeros are written.
        """
        sides, rows = np.divmod(env_indices, len(whole))
        shown = actions[:, self._columns]
        if acting is not None:
            shown = np.where(acting[:, self._owners], shown, 0)
        whole[rows[:, None], self._env_columns[sides]] = shown

    def _find_routes(self) -> list[_Route]:
        flags = [key for key in (ACTING, WAITING) if key in self.roster.fields and key in self.whole.fields]
        routes = [_Route(key, key, self.model_indices, self.agent_indices) for key in flags]
        positions_by_blocks: dict[tuple, list[int]] = {}
        for position, (model_agent, agent) in enumerate(zip(self.model_agents, self.sides[0], strict=True)):
            blocks = self.roster.locate(model_agent)[0], self.whole.locate(agent)[0]
            positions_by_blocks.setdefault(blocks, []).append(position)
        for (block, env_block), positions in positions_by_blocks.items():
            indices = self.model_indices[positions] - block.rows.start
            env_indices = self.agent_indices[:, positions] - env_block.rows.start
            routes += [_Route(key, env_block.keys[field], indices, env_indices) for field, key in block.keys.items()]
            if block.mask_key:
                routes.append(_Route(block.mask_key, env_block.mask_key, indices, env_indices))
        return routes

    def _assemble(self, parts: list[np.ndarray]) -> JointObservation:
        """The view's observation without its state, from one array for each route."""
        if self._is_complete:
            return {route.key: part for route, part in zip(self._routes, parts, strict=True)}
        seen = self.roster.blank((len(parts[0]),))
        seen.pop(STATE, None)
        for route, part in zip(self._routes, parts, strict=True):
            seen[route.key][:, route.indices] = part
        return seen

    def _rename_neighbors(self, seen: JointObservation, side_of_row: np.ndarray) -> None:
        """Move each agent's flag to the place of the model's agent that plays it."""
        sources = np.array([self.whole.places_in_env(side) for side in self.sides])[side_of_row]
        targets = self.roster.places_in_env(self.model_agents)
        for block in self.roster.blocks:
            columns = flag_columns(block.observation)[-1]
            if len(columns):
                vectors = seen[block.keys[VECTOR]]
                vectors[..., columns[targets]] = np.take_along_axis(vectors, columns[sources][:, None], axis=2)

    def _observed_by(self, agents: list[AgentID], whole: JointObservation) -> np.ndarray:
        """For each agent, whether it is alive (once for each stacked frame), and its observation without any images."""
        alive = whole[ACTING] | whole[WAITING] if WAITING in whole else whole[ACTING]
        parts = []
        for agent in agents:
            block, index_in_block = self.whole.locate(agent)
            is_alive = alive[:, self.whole.index[agent], None]
            parts += [is_alive] * self.whole.n_frames
            if block.observation.size:
                parts.append(whole[block.keys[VECTOR]][:, index_in_block] * is_alive)
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _others_of(roster: Roster, side: Side) -> list[AgentID]:
    """The agents outside a side, block by block. Each block starts after the side, so like sides get a like order."""
    first = roster.index[side[0]]
    others = [agent for agent in roster.agents[first:] + roster.agents[:first] if agent not in side]
    return sorted(others, key=lambda agent: roster.locate(agent)[0].index)


def _by_side(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """From ``[envs, entries, ...]`` to ``[sides * envs, chosen entries, ...]``, for ``[sides, chosen entries]``."""
    if len(indices) == 1:
        return array.take(indices[0], axis=1)
    return np.concatenate([array.take(chosen, axis=1) for chosen in indices])
