"""The benchmarks' twin of lbforaging follows the real one step for step."""

import numpy as np

from benchmarks.foraging import LOAD, STEPS, Foraging
from sb3_marl import make_vec_env
from sb3_marl.envs.contract import roster_of


def test_same_observations_rewards_and_ends():
    real, twin = make_vec_env("lbforaging:Foraging-8x8-2p-2f-coop-v3", seed=0), Foraging(1)
    assert roster_of(real).difference(roster_of(twin)) is None
    rng, seen, done, cleared = np.random.default_rng(0), real.reset()["block0.vector"], True, 0
    for _ in range(500):
        if done:
            twin.reset()
            twin.food[0], twin.players[0] = seen[0, 0].reshape(2, 2, 3)
        distances = np.abs(twin.players[0, :, None, :2] + STEPS - twin.food[0, 0, :2] - STEPS[[1, 3], None]).sum(2)
        actions = np.where(
            rng.random(2) < 0.2, rng.integers(6, size=2), np.where(distances[:, 0] == 0, LOAD, distances.argmin(1))
        )
        (observation, _, (done,), (info,)), (own, _, _, (own_info,)) = (
            real.step(actions[None]),
            twin.step(actions[None]),
        )
        seen, cleared = observation["block0.vector"], cleared + info["agent_terminated"][0]
        np.testing.assert_equal(
            own_info.get("terminal_observation", own), info.get("terminal_observation", observation)
        )
        for key in ("agent_rewards", "agent_terminated", "agent_truncated"):
            np.testing.assert_allclose(own_info[key], info[key])
    assert cleared > 3
