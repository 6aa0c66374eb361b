"""The example of on-policy Q-learning. The conformance suite runs ``check_algorithm`` on it."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from examples import pqn
from tests.games import Game, team
from tests.helpers.networks import last_layer, make_constant


def test_it_learns_spread():
    assert pqn.main(20_000) > -23.5


def test_its_targets_are_pengs_q_lambda_returns_of_the_best_allowed_action():
    """Q is 1, 2 and 9, and the last action is forbidden. The game has three steps, each with the reward 1."""
    returns = []

    class Watched(pqn.PQN):
        def update(self, batch):
            returns.extend(batch.returns[0, batch.steps.argsort()].tolist())

    game = Game(team("a", action=Discrete(3)), 3, inform=lambda *_: {"action_mask": np.array([1, 1, 0])}, terminal=True)
    model = Watched(
        "MlpPolicy", game, gamma=0.5, gae_lambda=0.5, n_steps=3, n_epochs=1, policy_kwargs={"normalize_values": False}
    )
    make_constant(last_layer(model.policy.actor), [1.0, 2.0, 9.0])
    model.learn(3)
    # G = 1 + 0.5 * (0.5 * 2 + 0.5 * G')
    assert returns == pytest.approx([1.9375, 1.75, 1])


def test_training_explores_by_the_schedule_and_predict_by_its_floor():
    game = Game(team("a", action=Discrete(2)))
    model = pqn.PQN("MlpPolicy", game, n_steps=500, exploration_initial_eps=0.6, exploration_final_eps=0.2, seed=0)
    make_constant(last_layer(model.policy.actor), [0.0, 1.0])
    with pytest.warns(UserWarning, match="Nothing has been learned"):
        model.learn(400)
    assert np.mean([actions["a"] for _, actions in game.history]) == pytest.approx(0.7, abs=0.06)
    assert model.predict({"a": np.ones((4000, 1))})[0]["a"].mean() == pytest.approx(0.9, abs=0.02)
