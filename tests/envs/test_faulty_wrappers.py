"""Wrappers that would corrupt the data are refused, and the fixes that the messages name give the right data."""

from functools import partial

import numpy as np
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.utils import aec_to_parallel, wrappers

from sb3_marl import check_env, make_vec_env
from tests.games import Game

supersuit = pytest.importorskip("supersuit")


@pytest.mark.parametrize(
    "wrap",
    [
        supersuit.frame_stack_v2,
        partial(supersuit.sticky_actions_v0, repeat_action_probability=0.5),
        wrappers.FrameStackV3,
        lambda env: wrappers.MaxObservationV1(env, 2),
        lambda env: wrappers.DelayObservationV1(env, 1),
        lambda env: wrappers.BaseParallelWrapper(aec_to_parallel(supersuit.flatten_v0(wrappers.FrameStackV3(env)))),
    ],
)
def test_a_wrapper_that_observes_at_turns_is_refused(wrap):
    with pytest.raises(ValueError, match="would see the step before. Wrap the parallel env"):
        make_vec_env(wrap(simple_spread_v4.env()))


@pytest.mark.parametrize("stack", [supersuit.frame_stack_v2, wrappers.FrameStackV3])
@pytest.mark.parametrize("outer", [lambda env: env, supersuit.flatten_v0], ids=["bare", "in an AEC wrapper"])
def test_on_the_parallel_env_every_agents_newest_frame_is_the_present(stack, outer):
    stacked = make_vec_env(outer(stack(aec_to_parallel(simple_spread_v4.env()), 2)), seed=0)
    plain = make_vec_env(simple_spread_v4.env(), seed=0)
    stacked.reset()
    before = plain.reset()["block0.vector"]
    action = np.array([[1, 2, 3]])
    now = plain.step(action)[0]["block0.vector"]
    np.testing.assert_array_equal(stacked.step(action)[0]["block0.vector"], np.concatenate([before, now], axis=-1))


def test_a_lone_agent_is_always_first_and_may_be_stacked():
    env = make_vec_env(wrappers.FrameStackV3(simple_spread_v4.env(N=1), 2))
    env.reset()
    older, newer = np.split(env.step(np.array([[1]]))[0]["block0.vector"].ravel(), 2)
    assert not np.array_equal(older, newer)


@pytest.mark.parametrize("make", [simple_spread_v4.env, simple_spread_v4.parallel_env])
def test_supersuits_black_death_is_refused(make):
    with pytest.raises(ValueError, match="black_death.*time limits as terminations. Remove it"):
        make_vec_env(supersuit.flatten_v0(supersuit.black_death_v3(make())))
    (error,) = check_env(supersuit.black_death_v3(make()), verbose=False).errors
    assert "black_death" in error


def test_pettingzoos_black_death_keeps_the_time_limit():
    env = make_vec_env(wrappers.BlackDeathParallelV4(Game(length=2, stays={"a": (0, 1)})))
    env.reset()
    env.step(np.zeros((1, 2)))
    _, _, dones, (info,) = env.step(np.zeros((1, 2)))
    assert dones.all()
    assert (info["agent_terminated"].tolist(), info["agent_truncated"].tolist()) == ([True, False], [False, True])
