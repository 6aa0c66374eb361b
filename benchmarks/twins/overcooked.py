"""A batched twin of ``jaxmarl/overcooked`` (Carroll et al. 2019): two cooks make and serve onion soups.

A cell is an index into the flattened grid.
"""

from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.utils.validation import check_choice

#: ``#`` is a counter, ``P`` a pot, ``O`` the onions, ``D`` the plates, ``S`` the serving hatch, and a digit a cook.
LAYOUTS = {
    "cramped_room": ("##P##", "O0 1O", "#   #", "#D#S#"),
    "coord_ring": ("###P#", "# 0 P", "D1# #", "O   #", "#OS##"),
}
#: What a cell shows. The last three are items: in a cook's hands, or on a counter, which they hide.
NOTHING, COUNTER, POT, ONION_PILE, PLATE_PILE, HATCH, ONION, PLATE, SOUP = range(9)
SYMBOLS = {"#": COUNTER, "P": POT, "O": ONION_PILE, "D": PLATE_PILE, "S": HATCH}
#: The actions before these two go up, down, right and left.
STAY, INTERACT = 4, 5

N_AGENTS = 2
MAX_CYCLES = 400
#: The first step at which the observations warn of the time limit.
URGENT_FROM = MAX_CYCLES - 39
SOUP_REWARD = 20
#: A pot counts down: by one for each of its three onions, and then by one a step.
POT_EMPTY, POT_FULL, POT_READY = 23, 20, 0

N_CHANNELS = 26
#: The channel that marks each thing above. Channels 0 to 9 hold the two cooks' cells and directions.
CHANNELS = np.array([-1, 11, 10, 12, 14, 15, 23, 22, 21])
RAW_ONIONS, COOKED_ONIONS, TIME_LEFT, SOUP_READY, URGENCY = 16, 18, 20, 21, 25


class Overcooked(BatchedTask):
    """Both cooks earn 20 for each soup that is served. Only their directions are random at the start."""

    def __init__(self, n_envs: int, layout: str = "cramped_room") -> None:
        check_choice("layout", layout, LAYOUTS)
        rows = LAYOUTS[layout]
        plan = "".join(rows)
        width = len(rows[0])
        shape = (len(rows), width, N_CHANNELS)
        cooks = Role(N_AGENTS, spaces.Box(-np.inf, np.inf, shape), spaces.Discrete(6))
        super().__init__(n_envs, {"agent": cooks}, MAX_CYCLES, state_size=len(plan) * N_CHANNELS)
        # Tuples, as an array that happened to have n_envs rows would be saved with the episodes.
        self._ahead = (-width, width, 1, -1)
        self._start_grid = tuple(SYMBOLS.get(symbol, NOTHING) for symbol in plan)
        self._start_cells = (plan.index("0"), plan.index("1"))
        self.cells = np.zeros((n_envs, N_AGENTS), np.int64)
        self.directions = np.zeros((n_envs, N_AGENTS), np.int64)
        self.held = np.zeros((n_envs, N_AGENTS), np.int64)
        self.grid = np.zeros((n_envs, len(plan)), np.int8)
        #: The countdown of each cell that is a pot.
        self.pots = np.zeros((n_envs, len(plan)), np.int8)
        self.steps = np.zeros(n_envs, np.int64)
        self.observations = np.zeros((n_envs, N_AGENTS, *shape), np.float32)

    def restart(self, copies: np.ndarray) -> None:
        self.cells[copies] = self._start_cells
        self.directions[copies] = self.rng.integers(4, size=(len(copies), N_AGENTS))
        self.held[copies] = NOTHING
        self.grid[copies] = self._start_grid
        self.pots[copies] = POT_EMPTY
        self.steps[copies] = 0

    def observe(self) -> dict[str, np.ndarray]:
        self.observations.fill(0)
        by_cell = self.observations.reshape(self.num_envs, N_AGENTS, -1, N_CHANNELS)
        _show(self.cells, self.directions, self.held, self.grid, self.pots, self.steps, by_cell)
        return {"agent": self.observations}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        chosen = np.ascontiguousarray(actions["agent"], np.int64)
        rewards = np.zeros((self.num_envs, 1))
        _walk(self.cells, self.directions, self.grid, chosen, self._ahead)
        _cook(self.cells, self.directions, self.held, self.grid, self.pots, chosen, self._ahead, rewards)
        self.steps += 1
        return {"agent": rewards}

    def state(self) -> np.ndarray:
        """The first cook's latest observation, which covers the whole kitchen."""
        return self.observations[:, 0].reshape(self.num_envs, -1)


@numba.njit(cache=True)
def _walk(
    cells: np.ndarray, directions: np.ndarray, grid: np.ndarray, actions: np.ndarray, ahead: tuple[int, ...]
) -> None:
    for env in range(len(cells)):
        first = cells[env, 0]
        second = cells[env, 1]
        for agent in range(N_AGENTS):
            action = actions[env, agent]
            if action < STAY:
                directions[env, agent] = action
                if grid[env, cells[env, agent] + ahead[action]] == NOTHING:
                    cells[env, agent] += ahead[action]
        # Cooks that would meet or swap both stay where they were, but still turn.
        if cells[env, 0] == cells[env, 1] or (cells[env, 0] == second and cells[env, 1] == first):
            cells[env, 0] = first
            cells[env, 1] = second


@numba.njit(cache=True)
def _cook(
    cells: np.ndarray,
    directions: np.ndarray,
    held: np.ndarray,
    grid: np.ndarray,
    pots: np.ndarray,
    actions: np.ndarray,
    ahead: tuple[int, ...],
    rewards: np.ndarray,
) -> None:
    """The cooks use what they face, one after the other. Then the full pots cook."""
    for env in range(len(cells)):
        for agent in range(N_AGENTS):
            if actions[env, agent] != INTERACT:
                continue
            cell = cells[env, agent] + ahead[directions[env, agent]]
            faced = grid[env, cell]
            item = held[env, agent]
            if item == NOTHING:
                if faced == ONION_PILE:
                    held[env, agent] = ONION
                elif faced == PLATE_PILE:
                    held[env, agent] = PLATE
                elif faced >= ONION:
                    held[env, agent] = faced
                    grid[env, cell] = COUNTER
            elif faced == COUNTER:
                grid[env, cell] = item
                held[env, agent] = NOTHING
            elif faced == POT and item == ONION and pots[env, cell] > POT_FULL:
                pots[env, cell] -= 1
                held[env, agent] = NOTHING
            elif faced == POT and item == PLATE and pots[env, cell] == POT_READY:
                pots[env, cell] = POT_EMPTY
                held[env, agent] = SOUP
            elif faced == HATCH and item == SOUP:
                rewards[env, 0] += SOUP_REWARD
                held[env, agent] = NOTHING
        for cell in range(pots.shape[1]):
            if POT_READY < pots[env, cell] <= POT_FULL:
                pots[env, cell] -= 1


@numba.njit(cache=True)
def _show(
    cells: np.ndarray,
    directions: np.ndarray,
    held: np.ndarray,
    grid: np.ndarray,
    pots: np.ndarray,
    steps: np.ndarray,
    out: np.ndarray,
) -> None:
    """:param out: zeros, ``[envs, agents, cells, channels]``."""
    for env in range(len(cells)):
        for viewer in range(N_AGENTS):
            for cell in range(grid.shape[1]):
                thing = grid[env, cell]
                for agent in range(N_AGENTS):
                    if cells[env, agent] == cell:
                        thing = held[env, agent]
                        slot = int(agent != viewer)  # The viewer's own channels come first.
                        out[env, viewer, cell, slot] = 1
                        out[env, viewer, cell, 2 + 4 * slot + directions[env, agent]] = 1
                if thing != NOTHING:
                    out[env, viewer, cell, CHANNELS[thing]] = 1
                countdown = pots[env, cell]
                if thing == SOUP:
                    out[env, viewer, cell, COOKED_ONIONS] = POT_EMPTY - POT_FULL
                elif thing == POT and countdown >= POT_FULL:
                    out[env, viewer, cell, RAW_ONIONS] = POT_EMPTY - countdown
                elif thing == POT:
                    out[env, viewer, cell, COOKED_ONIONS] = POT_EMPTY - POT_FULL
                    out[env, viewer, cell, TIME_LEFT] = countdown
                    out[env, viewer, cell, SOUP_READY] = countdown == POT_READY
                if steps[env] >= URGENT_FROM:
                    out[env, viewer, cell, URGENCY] = 1
