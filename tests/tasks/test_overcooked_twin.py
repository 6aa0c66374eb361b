"""The benchmarks' twin of JaxMARL's Overcooked follows the real one step for step."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.twins.overcooked import (
    HATCH,
    INTERACT,
    LAYOUTS,
    MAX_CYCLES,
    NOTHING,
    ONION,
    ONION_PILE,
    PLATE,
    PLATE_PILE,
    POT,
    POT_FULL,
    SOUP,
    STAY,
    Overcooked,
)
from sb3_marl import make_vec_env
from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED, roster_of
from tests.helpers.envs import jaxmarl_episodes, report_state

N_ENVS = 32

pytestmark = pytest.mark.usefixtures("quick_compiling")


def clumsy_actions(twin, width, rng):
    """A random walk, in which a cook uses what it faces if that helps, and seldom otherwise. It serves a few soups."""
    faced_cells = twin.cells + np.array([-width, width, 1, -1])[twin.directions]
    faced = np.take_along_axis(twin.grid, faced_cells, axis=1)
    has_soup_coming = ((twin.grid == POT) & (twin.pots <= POT_FULL)).any(axis=1, keepdims=True)
    pile = np.where(has_soup_coming, PLATE_PILE, ONION_PILE)
    helps = np.where(twin.held == NOTHING, (faced == pile) | (faced == SOUP), np.isin(faced, [POT, HATCH]))
    uses = rng.random(faced.shape) < np.where(helps, 0.7, 0.05)
    return np.where(uses, INTERACT, rng.integers(INTERACT, size=faced.shape))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_kitchen(layout):
    from jaxmarl.environments import overcooked_layouts

    theirs = overcooked_layouts[layout]
    twin = Overcooked(1, layout=layout)
    twin.reset()
    assert twin.observations.shape[2:4] == (theirs["height"], theirs["width"])
    assert twin.cells[0].tolist() == theirs["agent_idx"].tolist()
    assert np.flatnonzero(twin.grid != NOTHING).tolist() == theirs["wall_idx"].tolist()
    for name, fixture in {"pot": POT, "goal": HATCH, "onion_pile": ONION_PILE, "plate_pile": PLATE_PILE}.items():
        assert np.flatnonzero(twin.grid == fixture).tolist() == theirs[f"{name}_idx"].tolist()


def test_same_observations_states_rewards_and_ends():
    """The layouts share their rules, and JAX compiles for seconds for each, so only the one with two pots is played."""
    layout = "coord_ring"
    real = make_vec_env("jaxmarl/overcooked", N_ENVS, seed=0, env_kwargs={"layout": layout})
    twin = Overcooked(N_ENVS, layout=layout)
    assert roster_of(real).difference(roster_of(twin)) is None
    assert roster_of(real).state_size == roster_of(twin).state_size
    report_state(real.unwrapped)
    report_state(twin)
    twin.seed(0)
    real.reset()
    twin.reset()
    assert set(twin.directions.flat) == {0, 1, 2, 3}
    twin.directions[:] = jaxmarl_episodes(real).env_state.agent_dir_idx
    np.testing.assert_array_equal(twin.observe()["agent"], real.unwrapped.observe()["agent"])

    rng = np.random.default_rng(0)
    width = len(LAYOUTS[layout][0])
    seen = Counter()
    for step in range(MAX_CYCLES + 5):
        actions = clumsy_actions(twin, width, rng)
        wanted = twin.cells + np.array([-width, width, 1, -1, 0, 0])[actions]
        seen["meeting"] += ((wanted[:, 0] == wanted[:, 1]) & (actions < STAY).all(axis=1)).sum()
        seen["swap"] += (wanted == twin.cells[:, ::-1]).all(axis=1).sum()
        observation, rewards, dones, infos = real.step(actions)
        own, own_rewards, own_dones, own_infos = twin.step(actions)
        np.testing.assert_array_equal(own_rewards, rewards)
        np.testing.assert_array_equal(own_dones, dones)
        for key in (REWARDS, TERMINATED, TRUNCATED):
            np.testing.assert_array_equal([info[key] for info in own_infos], [info[key] for info in infos])
        if dones.any():
            assert step == MAX_CYCLES - 1
            for own_info, info in zip(own_infos, infos, strict=True):
                np.testing.assert_equal(own_info["terminal_observation"], info["terminal_observation"])
            twin.directions[:] = jaxmarl_episodes(real).env_state.agent_dir_idx
        else:
            np.testing.assert_equal(own, observation)
        seen["end"] += dones.sum()
        seen["delivery"] += (rewards > 0).sum()
        for item in (ONION, PLATE, SOUP):
            seen[f"item {item} on a counter"] += (twin.grid == item).sum()
    assert min(seen.values()) > 0, seen
