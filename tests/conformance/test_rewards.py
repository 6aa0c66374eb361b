"""Whose reward is logged, learned and scored."""

from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback

from sb3_marl import IDQN, make_vec_env
from sb3_marl.wrappers import ScoreBy, TeamReward
from tests.games import Game, one_shot, team
from tests.helpers import ONE, act, capture_logs, values_of

BOTH = {"a": ONE, "b": ONE}


@pytest.mark.every_variant
def test_returns_are_logged_per_agent_as_a_mean_and_as_a_sum(make_model):
    model = make_model(Game(team("a", "b", "c")))
    logs = capture_logs(model)
    model.learn(24)
    returns = {key.removeprefix("rollout/"): value for key, value in logs.items() if "rollout/ep_rew" in key}
    assert returns == {"ep_rew/a": 5, "ep_rew/b": 5, "ep_rew/c": 5, "ep_rew_mean": 5, "ep_rew_sum": 15}


@pytest.mark.only("with critics")
def test_under_a_shared_critic_each_agent_learns_its_own_reward(solve):
    def pay(game, agent):
        return {"a": 1 + game.actions["a"][0], "b": -3 - game.actions["b"][0]}[agent]

    model = solve(partial(one_shot, team("a", "b"), pay), critic_groups="shared", replay={"actor_learning_rate": 0.02})
    (a,), (b,) = act(model, BOTH).values()
    np.testing.assert_allclose([a, b], [1, -1], atol=0.3)
    assert values_of(model, BOTH) == pytest.approx({"a": 1 + a, "b": -3 - b}, abs=0.25)


def test_a_team_reward_reaches_the_agent_that_earns_it(solve, algorithm):
    def pay(game, agent):
        return -game.actions["b"][0] if agent == "a" else 0

    quick = {} if issubclass(algorithm, IDQN) else {"actor_learning_rate": 0.02}
    model = solve(TeamReward(make_vec_env(partial(one_shot, team("a", "b"), pay), 8)), updates=90, replay=quick)
    assert act(model, BOTH)["b"] == pytest.approx(-1, abs=0.3)
    assert values_of(model, BOTH, {"a": ONE, "b": -ONE})["b"] == pytest.approx(0.5, abs=0.1)


def test_eval_callback_keeps_the_best_model_of_one_side(make_model, algorithm, tmp_path):
    game = partial(one_shot, team("a", "b"), lambda game, agent: game.actions["a"][0] * (1 if agent == "a" else -1))
    callback = EvalCallback(ScoreBy(game(), "a"), None, None, 1, 5, str(tmp_path), str(tmp_path), verbose=0)
    make_model(game(), learning_rate=0.1, seed=1).learn(40, callback)
    scores = np.ravel(callback.evaluations_results)
    assert len(set(scores)) > 1
    assert act(algorithm.load(tmp_path / "best_model"), BOTH)["a"] == pytest.approx(scores.max(), abs=1e-5)


@pytest.mark.only("Q-learning")
def test_agents_that_share_a_q_network_learn_their_own_rewards_if_it_knows_them(solve):
    def pay(game, agent):
        return {"a": 1 + game.actions["a"][0], "b": -3 - game.actions["b"][0]}[agent]

    sharing = {"policy_groups": "shared", "policy_kwargs": {"net_arch": [32], "agent_index": True}}
    model = solve(partial(one_shot, team("a", "b"), pay), updates=90, critic_scope="self", **sharing)
    assert model.q_values(BOTH, act(model, BOTH)) == pytest.approx({"a": 2, "b": -2}, abs=0.25)
