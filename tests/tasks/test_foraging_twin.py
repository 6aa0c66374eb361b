"""The benchmarks' twin of lbforaging follows the real one step for step."""

import numpy as np
import pytest

from benchmarks.twins.foraging import LEVEL, LOAD, MOVES, Foraging, real_foraging
from sb3_marl import make_vec_env
from sb3_marl.envs.contract import roster_of

COOPERATIVE = {"side": 8, "n_players": 2, "n_food": 2, "cooperative": True}
CROWDED = {"side": 7, "n_players": 4, "n_food": 3}


def towards_first_food(twin, rng):
    """Each player walks to the first piece of food and loads it, with random actions in between."""
    distances = np.abs(twin.players[0, :, None, :2] + MOVES - twin.food[0, 0, :2]).sum(2)
    actions = np.where(distances[:, 0] == 1, LOAD, distances.argmin(1))
    return np.where(rng.random(len(actions)) < 0.2, rng.integers(6, size=len(actions)), actions)


@pytest.mark.parametrize("kwargs", [COOPERATIVE, CROWDED])
def test_same_observations_rewards_and_ends(kwargs):
    real = make_vec_env(real_foraging, seed=0, env_kwargs=kwargs)
    twin = Foraging(1, **kwargs)
    assert roster_of(real).difference(roster_of(twin)) is None
    rng = np.random.default_rng(0)
    observation = real.reset()
    done = True
    n_cleared = 0
    for _ in range(800):
        if done:
            twin.reset()
            twin.food[0], twin.players[0] = np.split(
                observation["block0.vector"][0, 0].reshape(-1, 3), [kwargs["n_food"]]
            )
            twin.total_food[0] = twin.food[0, :, LEVEL].sum()
        actions = towards_first_food(twin, rng)[None]
        observation, _, (done,), (info,) = real.step(actions)
        own, _, _, (own_info,) = twin.step(actions)
        n_cleared += info["agent_terminated"][0]
        np.testing.assert_equal(
            own_info.get("terminal_observation", own), info.get("terminal_observation", observation)
        )
        for key in ("agent_rewards", "agent_terminated", "agent_truncated"):
            np.testing.assert_allclose(own_info[key], info[key])
    assert n_cleared > 1


@pytest.mark.parametrize("kwargs", [COOPERATIVE, CROWDED])
def test_same_starts(kwargs):
    n_starts = 600
    real = real_foraging(**kwargs)
    real_starts = np.array([real.reset(seed=seed)[0][0] for seed in range(n_starts)])
    twin = Foraging(n_starts, **kwargs)
    twin.seed(0)
    starts = twin.reset()["block0.vector"][:, 0]
    standard_error = real_starts.std(0) * np.sqrt(2 / n_starts)
    assert (np.abs(starts.mean(0) - real_starts.mean(0)) < 4 * standard_error).all()
    np.testing.assert_allclose(starts.std(0), real_starts.std(0), rtol=0.15)
