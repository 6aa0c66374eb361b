"""Each kind of model learns from demonstrations."""

from functools import partial

import numpy as np

from sb3_marl import GASIL, IDQN, MADDPG, MAPPO, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from tests.families import action_for, each_family, each_of
from tests.games import Game, one_shot, team
from tests.helpers import ONE, act, finite
from tests.helpers.imitation import NO_CLONING
from tests.helpers.training import n_updates


def sign(game, agent):
    return game.rng.choice([-1, 1]) * ONE


def expert(observations):
    return {agent: seen if agent == "a" else -seen for agent, seen in observations.items()}


def assert_expert(model, seen):
    np.testing.assert_allclose(list(act(model, {"a": seen, "b": seen}).values()), [seen, -seen], atol=0.3)


@each_of(MADDPG, GASIL, MAPPO)
def test_demonstrations_of_3_and_7_steps_train(make_model):
    demos = [{"a": (np.ones(length), np.zeros(length))} for length in (3, 7)]
    env = GAILRewardWrapper(Game(), demos, batch_size=8, cloning_steps=2)
    assert finite(model := make_model(env).learn(20))
    assert n_updates(model)


@each_of(MADDPG, IDQN, MAPPO)
def test_gail_copies_a_script_although_the_hidden_reward_favours_the_opposite(solve, algorithm):
    game = partial(
        one_shot,
        team("a", "b", action=action_for(algorithm)),
        lambda game, agent: 100 * (game.actions["b"] - game.actions["a"])[0],
    )
    demos = record_demonstrations(expert, game, 2)
    env = GAILRewardWrapper(make_vec_env(game, 8), demos, learning_rate=0.01, **NO_CLONING)
    assert_expert(
        solve(env, updates=105, replay={} if issubclass(algorithm, IDQN) else {"actor_learning_rate": 0.02}), ONE
    )


@each_family
def test_cloning_copies_a_script(make_model, algorithm):
    spaces = team("a", "b", action=action_for(algorithm))
    demos = record_demonstrations(expert, Game(spaces, observe=sign), 4, seed=0)
    model = behavior_cloning(make_model(Game(spaces)), demos, gradient_steps=40, batch_size=16, learning_rate=0.02)
    assert_expert(model, ONE), assert_expert(model, -ONE)
    if model.extras == ("replay_buffer",):
        model.learning_starts = 30
        assert np.mean(model.learn(30).env.env_method("actions_of", "a")[0]) > 0.5
