"""The benchmarks' twin of ``jaxmarl/6h_vs_8z`` follows the real one step for step, given the same random draws."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.twins.smax import ATTACK, N_ALLIES, N_ENEMIES, N_TICKS, N_UNITS, STOP, Smax
from sb3_marl import make_vec_env
from sb3_marl.envs.contract import roster_of
from tests.helpers.envs import jaxmarl_episodes, report_state

N_ENVS = 8
#: The enemies' share of their health at the start, by copy. Weak enemies lose even to simple play.
ENEMY_HEALTH = np.array([1, 1, 1, 1, 0.2, 0.2, 0.4, 1])[:, None]
#: In these copies the allies move at random, walk into the western edge, and hide until the time limit.
WANDERS, RETREATS, HIDES = 0, 1, 7


@pytest.fixture(scope="module")
def real(quick_compiling):
    return make_vec_env("jaxmarl/6h_vs_8z", N_ENVS, seed=0).unwrapped


def units_of(real):
    return jaxmarl_episodes(real).env_state.state


def next_draws(key):
    """The uniform numbers that the real env's next step takes from its key: for the chase, and for the cooldowns."""
    import jax
    from jax.random import split, uniform

    def tick(key, _):
        key, tick_key = split(key)
        return key, jax.vmap(uniform)(split(tick_key, N_UNITS))

    world_key, enemies_key = split(split(key)[1])
    chase = jax.vmap(lambda key: uniform(split(key)[0]))(split(enemies_key, N_ENEMIES))
    return chase, jax.lax.scan(tick, world_key, length=N_TICKS)[1]


def replaying(draws, rng):
    """A generator whose ``random`` returns the one of these draws that has the right shape."""
    by_shape = {array.shape: np.array(array, float) for array in draws}
    return SimpleNamespace(random=by_shape.get, uniform=rng.uniform)


def share_start(real, twin, copies):
    units = units_of(real)
    units.unit_health[copies, N_ALLIES:] *= ENEMY_HEALTH[copies]
    twin.health[copies, N_ALLIES:] *= ENEMY_HEALTH[copies]
    if HIDES in copies:
        units.unit_positions[HIDES, :N_ALLIES, 1] += 12.5
        units.unit_positions[HIDES, :N_ALLIES, 0] += 19
    twin.position[copies] = units.unit_positions[copies]
    # A new waypoint mirrors the start, which is checked against the twin's own starts below.
    twin.waypoint[copies] = 32 - twin.position[copies, N_ALLIES:]


def choose(masks, rng):
    """Allowed actions, which are mostly attacks where one is possible."""
    scores = rng.random(masks.shape)
    scores[..., ATTACK:] += 0.7
    scores[WANDERS, :, ATTACK:] -= 0.7
    scores[RETREATS, :, 3] = 2
    scores[HIDES, :, STOP] = 2
    return (scores * masks).argmax(axis=2)


def assert_same(own, expected):
    assert own.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(own[key], expected[key], atol=2e-4, err_msg=key)


def test_same_observations_masks_states_rewards_and_ends(real):
    import jax

    twin = Smax(N_ENVS)
    assert roster_of(real).difference(roster_of(twin)) is None
    draws_of = jax.jit(jax.vmap(next_draws))
    rng = np.random.default_rng(0)
    for task in (real, twin):
        report_state(task)
        task.seed(0)
        task.reset()
    ends = Counter()
    dones = np.ones(N_ENVS, bool)
    for _ in range(101):
        share_start(real, twin, np.flatnonzero(dones))
        # Collisions magnify the rounding of the real env's float32, so the positions are shared at every step.
        twin.position[:] = units_of(real).unit_positions
        twin.rng = replaying(draws_of(jaxmarl_episodes(real).key), rng)
        actions = choose(twin.observe()["ally"]["action_mask"], rng)
        observation, _, dones, infos = real.step(actions)
        own, _, own_dones, own_infos = twin.step(actions)
        np.testing.assert_array_equal(own_dones, dones)
        assert_same(*({key: array[~dones] for key, array in each.items()} for each in (own, observation)))
        for own_info, info in zip(own_infos, infos, strict=True):
            np.testing.assert_allclose(own_info["agent_rewards"], info["agent_rewards"], atol=1e-6)
            for key in ("agent_terminated", "agent_truncated", "TimeLimit.truncated", "is_success"):
                np.testing.assert_equal(own_info.get(key), info.get(key))
            if "is_success" in info:
                assert_same(own_info["terminal_observation"], info["terminal_observation"])
                ends["timeout" if info["TimeLimit.truncated"] else "win" if info["is_success"] else "loss"] += 1
    assert ends["win"] >= 3
    assert ends["loss"] >= 3
    assert ends["timeout"] == 1


def test_same_distribution_of_starts(real):
    starts = []
    real.seed(0)
    for _ in range(100):
        real.reset()
        starts.append(units_of(real).unit_positions.copy())
    expected = np.concatenate(starts)
    twin = Smax(len(expected))
    twin.rng = np.random.default_rng(0)
    twin.reset()
    np.testing.assert_array_equal(twin.waypoint, 32 - twin.position[:, N_ALLIES:])

    def quantiles(position):
        """Of the coordinates, and of the gap to the nearest unit, which shows that overlapping units were parted."""
        gaps = np.sort(np.linalg.norm(position[:, :, None] - position[:, None], axis=3))[..., 1:2]
        return np.quantile(np.concatenate([position, gaps], axis=2), [0.02, 0.25, 0.5, 0.75, 0.98], axis=(0, 1))

    for army in (slice(N_ALLIES), slice(N_ALLIES, None)):
        np.testing.assert_allclose(quantiles(twin.position[:, army]), quantiles(expected[:, army]), atol=0.12)

    # A first observation is the same too, if the units stand in the same places.
    twin.position[:N_ENVS] = starts[-1]
    assert_same({key: array[:N_ENVS] for key, array in twin.observe()["ally"].items()}, real.observe()["ally"])
    np.testing.assert_allclose(twin.state()[:N_ENVS], real.state(), atol=1e-6)


@pytest.mark.parametrize("action", [-1, ATTACK + N_ENEMIES])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(ValueError, match="from 0 to 12"):
        Smax(1).advance({"ally": np.full((1, N_ALLIES), action)})
