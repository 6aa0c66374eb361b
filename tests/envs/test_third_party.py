"""A short run on each suite that people use, against the real package and with no glue."""

import gymnasium
import mpe2  # noqa: F401
import numpy as np
import pettingzoo
import pytest
import supersuit

from sb3_marl import MADDPG, check_env, evaluate_agents, make_vec_env
from tests.helpers import finite, same_weights, weights
from tests.helpers.buffers import stored
from tests.helpers.training import n_updates

MPE = sorted(name for name in pettingzoo.parallel_registry if name.startswith("mpe/"))


def train(env, steps=24, policy="MlpPolicy", **settings):
    model = MADDPG(policy, env, learning_starts=steps - 8, batch_size=4, buffer_size=steps, seed=0, **settings)
    before = weights(model)
    model.learn(steps)
    assert n_updates(model) == 2
    assert finite(model)
    assert not same_weights(model, before)
    return model


def test_mpe2_has_twelve_tasks():
    assert len(MPE) == 12


@pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])
@pytest.mark.parametrize("name", MPE)
def test_mpe2(name, continuous, caplog):
    env = make_vec_env(name, env_kwargs={"continuous_actions": continuous, "max_cycles": 6})
    model = train(env, 12)
    assert np.isfinite(evaluate_agents(model, env, 1).mean)
    assert not caplog.records


def test_multiwalker_with_real_deaths():
    arguments = {"terminate_on_fall": False, "remove_on_fall": True}
    model = train(make_vec_env("sisl/multiwalker-v10", env_kwargs=arguments), 160)
    batch = stored(model)
    alive = batch.observations.acting.sum(0)
    assert ((alive > 0) & (alive < 3)).any()
    dying = (batch.observations.acting > 0) & (batch.next_observations.acting == 0)
    assert dying.any()
    assert not batch.discounts[dying].any()


def test_pursuit():
    model = train(make_vec_env("sisl/pursuit-v6", env_kwargs={"max_cycles": 8}), 12, policy_groups="shared")
    assert len(model.agents) == 8


def test_knights_archers_zombies():
    model = train("butterfly/knights_archers_zombies-v11", policy_groups="by_role")
    assert len(model.policy.sharing.actors) == 2


def test_pixels_through_supersuit():
    def pong():
        env = pettingzoo.make("parallel", "butterfly/cooperative_pong-v6", max_cycles=8)
        return supersuit.frame_stack_v1(supersuit.resize_v1(supersuit.color_reduction_v0(env, "B"), 42, 42), 3)

    model = train(pong(), 12, "CnnPolicy")
    assert stored(model).observations.images[0]["image0"].shape == (2, 12, 3, 42, 42)
    env = pong()
    actions, _ = model.predict(env.reset(seed=0)[0])
    assert all(env.action_space(agent).contains(action) for agent, action in actions.items())


def test_mamujoco():
    arguments = {"scenario": "HalfCheetah", "agent_conf": "2x3"}
    model = train(
        make_vec_env("gymnasium_robotics:mamujoco_v1.parallel_env", env_kwargs=arguments), critic_scope="state"
    )
    assert stored(model).observations.state.std(2).all()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lbforaging:Foraging-8x8-2p-2f-coop-v3", {"max_episode_steps": 5}),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 5}),
    ],
)
def test_tuple_envs_whose_time_limit_looks_like_a_termination(name, arguments):
    model = train(make_vec_env(name, 2, env_kwargs=arguments))
    assert model.agents == ["agent_0", "agent_1"]
    assert len(model.ep_info_buffer) == 4
    assert stored(model).discounts.all()


def test_lbforagings_own_time_limit():
    model = train(gymnasium.make("lbforaging:Foraging-8x8-2p-2f-coop-v3", disable_env_checker=True), 60)
    assert [episode["l"] for episode in model.ep_info_buffer] == [50]
    assert stored(model).discounts.all()
    assert not check_env("lbforaging:Foraging-8x8-2p-2f-coop-v3", 160).errors
