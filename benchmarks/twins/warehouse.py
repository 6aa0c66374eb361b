"""A batched twin of ``rware:rware-tiny-4ag-v2`` (Papoudakis et al. 2021): robots bring requested shelves to a goal.

A cell is an index into the flattened grid. The grid has an empty border, so that sensors need no bounds checks.
"""

from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role

N_AGENTS = 4
N_REQUESTS = 4
HEIGHT = 11
WIDTH = 10
STRIDE = WIDTH + 2
NOOP, FORWARD, TURN_LEFT, TURN_RIGHT, TOGGLE_LOAD = range(5)
NO_SHELF, SHELF, REQUESTED = range(3)
NOBODY = -1

#: For the directions up, down, left and right: the step ahead, and the direction after each turn.
AHEAD = np.array([-STRIDE, STRIDE, -1, 1])
LEFT_OF = np.array([2, 3, 1, 0])
RIGHT_OF = np.array([3, 2, 0, 1])

Y, X = np.indices((HEIGHT + 2, STRIDE)).reshape(2, -1) - 1
IS_INSIDE = (X >= 0) & (X < WIDTH) & (Y >= 0) & (Y < HEIGHT)
#: Shelves start in the racks, and can be put down only there. All other cells are highways.
IS_RACK = np.isin(X, [1, 2, 7, 8]) & (Y >= 1) & (Y <= 8)
FLOOR = np.flatnonzero(IS_INSIDE)
RACKS = np.flatnonzero(IS_RACK)
GOALS = np.flatnonzero(np.isin(X, [4, 5]) & (Y == HEIGHT - 1))
#: The 3 x 3 cells that a robot senses, row by row, relative to its own.
SENSED = np.array([row * STRIDE + column for row in (-1, 0, 1) for column in (-1, 0, 1)])

OWN_FEATURES = 8
CELL_FEATURES = 7
N_FEATURES = OWN_FEATURES + len(SENSED) * CELL_FEATURES


class Warehouse(BatchedTask):
    """Four robots. The one that delivers a requested shelf earns 1, and another shelf is then requested."""

    def __init__(self, n_envs: int) -> None:
        robots = Role(N_AGENTS, spaces.Box(-np.inf, np.inf, (N_FEATURES,)), spaces.Discrete(5))
        super().__init__(n_envs, {"agent": robots}, max_cycles=500)
        self.cells = np.zeros((n_envs, N_AGENTS), np.int64)
        self.directions = np.zeros((n_envs, N_AGENTS), np.int64)
        self.loaded = np.zeros((n_envs, N_AGENTS), bool)
        #: What each cell holds, whether it stands or is carried. Shelves differ only in being requested.
        self.shelves = np.zeros((n_envs, len(X)), np.int8)
        self.observations = np.zeros((n_envs, N_AGENTS, N_FEATURES), np.float32)

    def restart(self, copies: np.ndarray) -> None:
        self.cells[copies] = self._distinct(FLOOR, len(copies), N_AGENTS)
        self.directions[copies] = self.rng.integers(4, size=(len(copies), N_AGENTS))
        self.loaded[copies] = False
        self.shelves[copies] = np.where(IS_RACK, SHELF, NO_SHELF)
        self.shelves[copies[:, None], self._distinct(RACKS, len(copies), N_REQUESTS)] = REQUESTED

    def observe(self) -> dict[str, np.ndarray]:
        self.observations.fill(0)
        _sense(self.cells, self.directions, self.loaded, self.shelves, self.observations)
        return {"agent": self.observations}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        chosen = np.ascontiguousarray(actions["agent"], np.int64)
        draws = self.rng.random((self.num_envs, len(GOALS)))
        rewards = np.zeros(self.cells.shape)
        scratch = np.empty((4, N_AGENTS), np.int64)
        _move(self.cells, self.directions, self.loaded, self.shelves, chosen, *scratch)
        _deliver(self.cells, self.shelves, draws, rewards)
        return {"agent": rewards}

    def _distinct(self, cells: np.ndarray, n_rows: int, count: int) -> np.ndarray:
        """Rows of ``count`` cells, drawn without replacement."""
        return self.rng.permuted(np.tile(cells, (n_rows, 1)), axis=1)[:, :count]


@numba.njit(cache=True)
def _move(
    cells: np.ndarray,
    directions: np.ndarray,
    loaded: np.ndarray,
    shelves: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
    leaders: np.ndarray,
    queues: np.ndarray,
    cargo: np.ndarray,
) -> None:
    """Turn, load and drive. The last four arrays are room for one env's robots."""
    for env in range(len(cells)):
        # A robot's leader is the one in its target cell, so a robot that stays leads itself.
        for agent in range(N_AGENTS):
            cell = cells[env, agent]
            target = cell + AHEAD[directions[env, agent]]
            if actions[env, agent] != FORWARD or not IS_INSIDE[target]:
                target = cell
            leader = NOBODY
            for other in range(N_AGENTS):
                if cells[env, other] == target:
                    leader = other
            # A standing shelf stops a loaded robot. A carried one may move out of its way.
            if loaded[env, agent] and shelves[env, target] and (leader == NOBODY or not loaded[env, leader]):
                target = cell
                leader = agent
            targets[agent] = target
            leaders[agent] = leader
            queues[agent] = 0
            cargo[agent] = shelves[env, cell]

        # The length of the longest chain behind each robot.
        for agent in range(N_AGENTS):
            leader = leaders[agent]
            for length in range(1, N_AGENTS):
                if leader == NOBODY:
                    break
                queues[leader] = max(queues[leader], length)
                leader = leaders[leader]

        # Of those that want one cell, the robot with the longest chain gets it. The others stay, as do two that
        # would swap. Between equal chains the lowest index wins, where rware may go by the order of a Python set.
        for agent in range(N_AGENTS):
            for other in range(N_AGENTS):
                has_priority = queues[other] > queues[agent] or (queues[other] == queues[agent] and other < agent)
                swaps = targets[agent] == cells[env, other] and targets[other] == cells[env, agent]
                if swaps or (targets[other] == targets[agent] and has_priority):
                    leaders[agent] = agent

        # A robot drives unless its chain ends in one that stays. So a cycle of all four drives too.
        for agent in range(N_AGENTS):
            head = agent
            for _ in range(N_AGENTS):
                if leaders[head] != NOBODY:
                    head = leaders[head]
            if leaders[head] == head:
                targets[agent] = cells[env, agent]
            if loaded[env, agent]:
                shelves[env, cells[env, agent]] = NO_SHELF

        for agent in range(N_AGENTS):
            cell = targets[agent]
            cells[env, agent] = cell
            if loaded[env, agent]:
                shelves[env, cell] = cargo[agent]
            action = actions[env, agent]
            if action == TURN_LEFT:
                directions[env, agent] = LEFT_OF[directions[env, agent]]
            elif action == TURN_RIGHT:
                directions[env, agent] = RIGHT_OF[directions[env, agent]]
            elif action == TOGGLE_LOAD and IS_RACK[cell]:
                loaded[env, agent] = cargo[agent] != NO_SHELF and not loaded[env, agent]


@numba.njit(cache=True)
def _deliver(cells: np.ndarray, shelves: np.ndarray, draws: np.ndarray, rewards: np.ndarray) -> None:
    """:param draws: uniform in [0, 1), one for each delivery that a step can have."""
    for env in range(len(cells)):
        n_delivered = 0
        for goal in GOALS:
            if shelves[env, goal] != REQUESTED:
                continue
            # The next request is for any shelf that was not requested, so never for the delivered one.
            rank = int(draws[env, n_delivered] * (len(RACKS) - N_REQUESTS))
            for cell in FLOOR:
                if shelves[env, cell] == SHELF:
                    if rank == 0:
                        shelves[env, cell] = REQUESTED
                    rank -= 1
            shelves[env, goal] = SHELF
            n_delivered += 1
            for agent in range(N_AGENTS):
                if cells[env, agent] == goal:
                    rewards[env, agent] = 1


@numba.njit(cache=True)
def _sense(cells: np.ndarray, directions: np.ndarray, loaded: np.ndarray, shelves: np.ndarray, out: np.ndarray) -> None:
    """:param out: zeros, ``[envs, agents, features]``."""
    for env in range(len(cells)):
        for agent in range(N_AGENTS):
            own = cells[env, agent]
            out[env, agent, 0] = X[own]
            out[env, agent, 1] = Y[own]
            out[env, agent, 2] = loaded[env, agent]
            out[env, agent, 3 + directions[env, agent]] = 1
            out[env, agent, 7] = not IS_RACK[own]
            for sensor in range(len(SENSED)):
                cell = own + SENSED[sensor]
                start = OWN_FEATURES + sensor * CELL_FEATURES
                direction = 0  # A cell without a robot shows the first direction.
                for other in range(N_AGENTS):
                    if cells[env, other] == cell:
                        out[env, agent, start] = 1
                        direction = directions[env, other]
                out[env, agent, start + 1 + direction] = 1
                out[env, agent, start + 5] = shelves[env, cell] != NO_SHELF
                out[env, agent, start + 6] = shelves[env, cell] == REQUESTED
