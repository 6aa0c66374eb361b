"""The benchmarks' twin of rware follows the real one step for step."""

from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.twins.warehouse import AHEAD, FLOOR, FORWARD, GOALS, RACKS, REQUESTED, SHELF, STRIDE, Warehouse, X, Y
from sb3_marl import make_vec_env
from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED, roster_of
from tests.helpers.envs import redraw_rware_grid


class Pair:
    """One real warehouse and one twin."""

    def __init__(self):
        import gymnasium

        self.rware = gymnasium.make("rware:rware-tiny-4ag-v2", disable_env_checker=True).unwrapped
        self.real = make_vec_env(lambda: self.rware, seed=0)
        self.twin = Warehouse(1)
        self.twin.seed(0)
        self.real.reset()
        self.twin.reset()

    def real_arrays(self):
        agents = self.rware.agents
        shelves = np.zeros(len(X), np.int8)
        for shelf in self.rware.shelfs:
            shelves[cell_of(shelf)] = REQUESTED if shelf in self.rware.request_queue else SHELF
        return {
            "cells": np.array([cell_of(agent) for agent in agents]),
            "directions": np.array([agent.dir.value for agent in agents]),
            "loaded": np.array([agent.carrying_shelf is not None for agent in agents]),
            "shelves": shelves,
        }

    def copy_state(self):
        for name, array in self.real_arrays().items():
            getattr(self.twin, name)[0] = array

    def stage(self, cells, directions, loaded, rng):
        """Put the robots there. A loaded one takes the shelf of its cell, or else one that is likely requested."""
        from rware.warehouse import Direction

        self.real.reset()
        self.twin.reset()
        standing = {cell_of(shelf): shelf for shelf in self.rware.shelfs}
        spare = [s for s in [*self.rware.request_queue, *self.rware.shelfs[:4]] if cell_of(s) not in cells]
        spare = list(dict.fromkeys(spare))
        for agent, cell, direction, is_loaded in zip(self.rware.agents, cells, directions, loaded, strict=True):
            agent.x, agent.y, agent.dir = int(X[cell]), int(Y[cell]), Direction(direction)
            if is_loaded:
                agent.carrying_shelf = standing.get(cell) or spare.pop(rng.integers(len(spare)))
                agent.carrying_shelf.x, agent.carrying_shelf.y = agent.x, agent.y
        redraw_rware_grid(self.rware)
        self.copy_state()

    def step(self, actions):
        """Step both with the same draws and compare them. Return the real info, or None after a tie."""
        draws = iter(deepcopy(self.twin.rng).random(len(GOALS)))
        generator = self.rware.np_random

        def choice(options, **kwargs):
            if kwargs:  # A reset.
                return generator.choice(options, **kwargs)
            return sorted(options, key=cell_of)[int(next(draws) * len(options))]

        before = self.twin.cells[0].copy()
        self.rware.np_random = SimpleNamespace(choice=choice)
        observation, _, (done,), (info,) = self.real.step(actions[None])
        self.rware.np_random = generator
        own, _, (own_done,), (own_info,) = self.twin.step(actions[None])
        assert own_done == done
        if not done:
            cells = self.real_arrays()["cells"]
            if (cells != self.twin.cells[0]).any():
                # Either chain may win a tie, but it is as long as the other, and ends in the same free cell.
                assert (cells != before).sum() == (self.twin.cells[0] != before).sum()
                assert set(cells) - set(before) == set(self.twin.cells[0]) - set(before)
                self.copy_state()
                return None
            np.testing.assert_array_equal(self.twin.shelves[0], self.real_arrays()["shelves"])
        np.testing.assert_equal(
            own_info.get("terminal_observation", own), info.get("terminal_observation", observation)
        )
        for key in (REWARDS, TERMINATED, TRUNCATED):
            np.testing.assert_array_equal(own_info[key], info[key])
        return info


def cell_of(entity):
    return int((entity.y + 1) * STRIDE + entity.x + 1)


@pytest.fixture
def pair():
    return Pair()


def test_same_roster_and_starts(pair):
    assert roster_of(pair.real).difference(roster_of(pair.twin)) is None
    assert roster_of(pair.real).state_size == roster_of(pair.twin).state_size
    start = pair.real_arrays()
    twin = Warehouse(500)
    twin.seed(0)
    twin.reset()
    assert ((twin.shelves > 0) == (start["shelves"] > 0)).all()
    assert ((twin.shelves == REQUESTED).sum(axis=1) == len(pair.rware.request_queue)).all()
    assert set((twin.shelves == REQUESTED).nonzero()[1]) == set(RACKS)
    assert all(len(set(cells)) == 4 for cells in twin.cells)
    assert len(np.unique(twin.cells)) == np.prod(pair.rware.grid_size)
    assert set(twin.directions.flat) == {0, 1, 2, 3}


def test_same_episode_up_to_its_time_limit(pair):
    rng = np.random.default_rng(0)
    pair.copy_state()
    for _ in range(500):
        info = pair.step(rng.choice(5, size=4, p=[0.05, 0.5, 0.15, 0.15, 0.15]))
    assert info[TRUNCATED].all()


def test_same_collisions_and_deliveries_in_a_crowd(pair):
    rng = np.random.default_rng(0)
    seen = Counter()
    for centre in [GOALS[0], GOALS[1], RACKS[5]] * 100:
        nearby = FLOOR[(abs(X[FLOOR] - X[centre]) <= 1) & (abs(Y[FLOOR] - Y[centre]) <= 1)]
        cells = rng.choice(nearby, 4, replace=False)
        inwards = np.hypot(X[cells[:, None] + AHEAD] - X[centre], Y[cells[:, None] + AHEAD] - Y[centre]).argmin(axis=1)
        directions = np.where(rng.random(4) < 0.7, inwards, rng.integers(4, size=4))
        pair.stage(cells, directions, rng.random(4) < 0.5, rng)
        actions = np.where(rng.random(4) < 0.8, FORWARD, rng.integers(5, size=4))
        info = pair.step(actions)
        if info is None:
            seen["other winner"] += 1
            continue
        moved = pair.twin.cells[0] != cells
        seen["blocked"] += (~moved & (actions == FORWARD)).any()
        seen["chain"] += np.isin(pair.twin.cells[0, moved], cells).any()
        seen["delivery"] += info[REWARDS].sum() == 1
        seen["two deliveries"] += info[REWARDS].sum() == 2
    assert all(seen[event] > 3 for event in ("blocked", "chain", "delivery", "two deliveries")), seen
    assert seen["other winner"] < 15


@pytest.mark.parametrize(
    ("offsets", "directions", "moves"),
    [
        pytest.param([0, 1, STRIDE + 1, STRIDE], [3, 1, 2, 0], [1, 1, 1, 1], id="cycle"),
        pytest.param([0, 1, 2, STRIDE], [3, 2, 2, 1], [0, 0, 0, 1], id="swap"),
        pytest.param([-1, 1, 2, STRIDE], [3, 2, 2, 0], [0, 1, 1, 0], id="longest chain"),
    ],
)
def test_who_moves(pair, offsets, directions, moves):
    cells = GOALS[0] - 5 * STRIDE + np.array(offsets)
    pair.stage(cells, directions, [True] * 4, np.random.default_rng(0))
    assert pair.step(np.full(4, FORWARD)) is not None
    np.testing.assert_array_equal(pair.twin.cells[0] != cells, moves)
