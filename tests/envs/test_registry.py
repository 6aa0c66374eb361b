"""What ``make_vec_env`` takes, and what it refuses."""

import re

import gymnasium
import numpy as np
import pytest
import supersuit
from mpe2 import simple_spread_v4
from stable_baselines3.common.env_util import make_vec_env as make_sb3_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_marl import DDPG, MADDPG, check_env, evaluate_agents, make_vec_env
from tests.games import LINE, Game, team
from tests.helpers import same_weights
from tests.helpers.buffers import stored

SMALL = {"learning_starts": 10, "batch_size": 8, "buffer_size": 300, "seed": 0}


def test_every_way_to_name_an_env_gives_the_same_worlds():
    sources = [simple_spread_v4.parallel_env, "mpe/simple_spread-v4", "mpe2.simple_spread_v4:parallel_env"]
    first, *others = (
        make_vec_env(source, 2, seed=1, env_kwargs={"N": 2}).reset() for source in [*sources, "batched/simple_spread"]
    )
    for other in others:
        np.testing.assert_equal(other, first)


def test_a_gymnasium_env_is_a_team_of_one_with_arrays_in_and_out():
    sources = ("Pendulum-v1", gymnasium.make("Pendulum-v1"), make_sb3_vec_env("Pendulum-v1"))
    model, *others = (DDPG("MlpPolicy", source, **SMALL).learn(20) for source in sources)
    assert all(same_weights(model, other) for other in others)
    env = gymnasium.make("Pendulum-v1")
    assert model.action_space == env.action_space
    assert env.action_space.contains(model.predict(env.reset(seed=0)[0])[0])
    assert model.predict(np.zeros((4, 3)))[0].shape == (4, 1)
    assert isinstance(model.q_values(np.zeros(3), np.zeros(1)), float)


def test_a_gymnasium_env_keeps_time_limits_apart_from_terminations():
    limited = DDPG("MlpPolicy", gymnasium.make("Pendulum-v1", max_episode_steps=4), **SMALL).learn(8)
    assert stored(limited).discounts.all()
    falling = DDPG("MlpPolicy", "CartPole-v1", **SMALL).learn(100)
    assert (stored(falling).discounts == 0).sum() == len(falling.ep_info_buffer) > 0
    assert evaluate_agents(falling, "CartPole-v1", 2, seed=0).mean > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["batched/simple_sprad"], "Did you mean 'batched/simple_spread'"),
        (["mpe/simple_spread-v9"], "Did you mean 'mpe/simple_spread-v4'"),
        (["no_such_module:env"], "needs the module 'no_such_module'.*Install it"),
        (["tests.games:Gme"], "Did you mean 'Game'"),
        ([Game(), 2], "already built cannot be copied"),
        ([lambda game=Game(): game, 2], "returned the same env twice"),  # noqa: B008
        ([simple_spread_v4], r"Call its parallel_env\(\)"),
        ([Game, 1, None, None, 2], "n_workers=2 is more than n_envs=1"),
        (["batched/simple_spread", 2, None, None, 1], "Use n_workers=0"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env(*arguments)


def test_vector_envs_that_would_spoil_the_data_are_refused():
    with pytest.raises(ValueError, match="VecNormalize is not supported.*normalize_observations"):
        MADDPG("MlpPolicy", VecNormalize(make_vec_env(Game)))
    with pytest.raises(ValueError, match="SuperSuit's vector envs.*Pass the ParallelEnv"):
        MADDPG("MlpPolicy", supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env()))


def test_a_gymnasium_env_with_tuple_spaces_is_a_team_of_one_too():
    env = gymnasium.make("Blackjack-v1")
    assert env.action_space.contains(DDPG("MlpPolicy", env, **SMALL).learn(20).predict(env.reset()[0])[0])
    with pytest.raises(ValueError, match="Tuple or nested spaces.*sb3_marl.make_vec_env"):
        DDPG("MlpPolicy", make_sb3_vec_env("Blackjack-v1"))


def test_a_gymnasium_envs_masks_are_obeyed():
    batch = stored(DDPG("MlpPolicy", "Taxi-v4", **SMALL).learn(40))
    assert batch.observations.masks[0][batch.actions[0] > 0].tolist() == [True] * 40
    with pytest.raises(ValueError, match="action masks.*sb3_marl.make_vec_env"):
        DDPG("MlpPolicy", make_sb3_vec_env("Taxi-v4"), **SMALL).learn(1)


def foreign(module="elsewhere", base=object, **attributes):
    """An env of another library, with only the attributes that give it away."""
    return type("Env", (base,), {"__module__": module, "reset": lambda self: 0, "step": lambda self: 0} | attributes)()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (foreign("gym.core"), "old gym package.*GymV21CompatibilityV0"),
        (Game(team("a", action=foreign("gym.spaces.box"))), "action space of agent 'a' comes from the old gym"),
        (foreign(base=gymnasium.Env, observation_space=[LINE], action_space=[LINE]), "list of spaces.*spaces.Tuple"),
        (foreign(base=gymnasium.Env), "lacks an observation_space"),
        (foreign(observation_spec=dict), "dm_env.*Shimmy"),
        (foreign(observation_spec=None, rollout=dict, __call__=dict), "TorchRL.*that it wraps"),
        (foreign(reset=lambda self, key: 0, action_spaces={"a": LINE}), "JAX-style.*ParallelEnv"),
        (foreign(behavior_specs={}), "UnityParallelEnv"),
        (foreign(num_envs=8), "vector env.*make_vec_env"),
        (foreign(base=gymnasium.Env, num_envs=8, single_action_space=LINE), "vector env.*make_vec_env"),
        (foreign(get_avail_actions=list), r"SMAC.*get_env_info\(\)"),
        ([Game, Game], "one env, but got a list"),
        (foreign(), "no form that is known"),
    ],
)
def test_other_forms_are_refused_with_their_conversion(env, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env(env)
    assert re.search(message, check_env(env, verbose=False).errors[0])
