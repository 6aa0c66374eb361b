"""Agents that a checkpoint or a function drives."""

import random

import numpy as np
import pytest
import torch as th

from sb3_marl import evaluate_agents
from sb3_marl.wrappers import FixedAgents
from tests.games import Game
from tests.helpers import ONE, act, same_weights, weights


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


def test_cross_play_takes_each_side_from_its_own_model(make_model):
    first, second = make_model(Game(), seed=1), make_model(Game(), seed=2)
    game = Game(pay=lambda game, agent: game.actions[agent][0])
    returns = evaluate_agents({"a": first, "b": second}, game, 1).returns
    assert returns["a"] == pytest.approx(5 * act(first, {"a": ONE})["a"])
    assert returns["b"] == pytest.approx(5 * act(second, {"b": ONE})["b"])


def test_loading_leaves_the_global_generators_alone(make_model, algorithm, tmp_path):
    make_model(Game()).learn(20).save(tmp_path / "rival")

    def draws(load):
        random.seed(5), np.random.seed(5), th.manual_seed(5)
        if load:
            FixedAgents(Game(), {"b": tmp_path / "rival"})
            algorithm.load(tmp_path / "rival", Game())
        return random.random(), np.random.rand(), th.rand(1).item()

    assert draws(load=True) == draws(load=False)
