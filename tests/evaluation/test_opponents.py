"""Agents that a checkpoint or a function drives, and whose reward is logged and scored."""

import random
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import EvalCallback

from sb3_marl import evaluate_agents
from sb3_marl.wrappers import FixedAgents, ScoreBy
from tests.families import each_base
from tests.games import Game, one_shot, team
from tests.helpers import ONE, act, capture_logs, same_weights, weights


@each_base
def test_opponents_stay_as_they_are_and_can_be_swapped(make_model, tmp_path):
    rival, older = make_model(Game(), seed=1), make_model(Game(), seed=2)
    older.save(tmp_path / "older")
    before, game = weights(rival), Game()
    env = FixedAgents(game, {"b": rival})
    model = make_model(env).learn(20)
    for policy in (tmp_path / "older.zip", lambda observations: {"b": -observations["b"]}):
        env.set_policies({"b": policy})
        model.learn(20, reset_num_timesteps=False)

    assert model.agents == ["a"]
    assert same_weights(rival, before)
    expected = [act(rival, {"b": ONE})["b"], act(older, {"b": ONE})["b"], [-1]]
    np.testing.assert_allclose(game.actions_of("b"), np.repeat(expected, 20, axis=0), atol=1e-6)


@each_base
def test_cross_play_takes_each_side_from_its_own_model(make_model):
    first, second = make_model(Game(), seed=1), make_model(Game(), seed=2)
    game = Game(pay=lambda game, agent: game.actions[agent][0])
    returns = evaluate_agents({"a": first, "b": second}, game, 1).returns
    assert returns["a"] == pytest.approx(5 * act(first, {"a": ONE})["a"])
    assert returns["b"] == pytest.approx(5 * act(second, {"b": ONE})["b"])


@each_base
def test_loading_leaves_the_global_generators_alone(make_model, algorithm, tmp_path):
    make_model(Game()).learn(20).save(tmp_path / "rival")

    def draws(load):
        random.seed(5), np.random.seed(5), th.manual_seed(5)
        if load:
            FixedAgents(Game(), {"b": tmp_path / "rival"})
            algorithm.load(tmp_path / "rival", Game())
        return random.random(), np.random.rand(), th.rand(1).item()

    assert draws(load=True) == draws(load=False)


BOTH = {"a": ONE, "b": ONE}


@each_base
def test_returns_are_logged_per_agent_as_a_mean_and_as_a_sum(make_model):
    model = make_model(Game(team("a", "b", "c")))
    logs = capture_logs(model)
    model.learn(24)
    returns = {key.removeprefix("rollout/"): value for key, value in logs.items() if "rollout/ep_rew" in key}
    assert returns == {"ep_rew/a": 5, "ep_rew/b": 5, "ep_rew/c": 5, "ep_rew_mean": 5, "ep_rew_sum": 15}


@each_base
def test_eval_callback_keeps_the_best_model_of_one_side(make_model, algorithm, tmp_path):
    game = partial(one_shot, team("a", "b"), lambda game, agent: game.actions["a"][0] * (1 if agent == "a" else -1))
    callback = EvalCallback(ScoreBy(game(), "a"), None, None, 1, 5, str(tmp_path), str(tmp_path), verbose=0)
    make_model(game(), learning_rate=0.1, seed=1).learn(40, callback)
    scores = np.ravel(callback.evaluations_results)
    assert len(set(scores)) > 1
    assert act(algorithm.load(tmp_path / "best_model"), BOTH)["a"] == pytest.approx(scores.max(), abs=1e-5)
