"""The return lower bound, the best episodes, and GASIL's round."""

import math
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete

from sb3_marl import GASIL, IDDPG, MADDPG, evaluate_agents, make_vec_env, zoo
from sb3_marl.algorithms.ddpg.return_bound import with_lower_bounds
from sb3_marl.buffers.episodes import EpisodeBuffer
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.networks.losses import return_bound_loss
from tests.games import Game, clock, one_shot, team
from tests.helpers import ONE, act
from tests.helpers.buffers import episode_buffer, stored, whole_returns
from tests.helpers.networks import critic_losses, last_layer, make_constant
from tests.helpers.training import n_updates, set_episode_count
from tests.learner.on_paper import linear_team, per_agent

QUIET = {"buffer_size": 100, "gamma": 0.5, "seed": 0, "device": "cpu"}


def test_the_bound_pulls_up_and_never_down():
    assert return_bound_loss(th.zeros(4), th.tensor([-3.0, 2.0, 4.0, 10.0])).tolist() == [0, 2, 8, 32]


@pytest.mark.parametrize(("kind", "plain", "factor"), [("mse", [3.5**2, 3**2], 2), ("huber", [3, 2.5], 1)])
def test_the_bound_in_the_critics_loss(kind, plain, factor):
    """Q = (0, 2), and the bounds are 0.7² · (4, 4) = (1.96, 1.96). Half of the samples have no return yet."""
    model, batch = linear_team(critic_loss=kind)
    returns = np.full((4, 2), 4.0), np.array([[2, 2, -1, -1]] * 2).T
    batch = with_lower_bounds(batch, returns, model.policy, 3.0, 0.7, kind)
    expected = [plain[0] + 3 * factor * (1.96**2 / 2) / 2, plain[1]]
    assert per_agent(critic_losses(model, batch)) == pytest.approx(expected, abs=1e-4)


def test_returns_run_to_each_agents_own_end_and_are_unknown_until_the_episodes():
    game = partial(Game, length=3, pay=lambda game, agent: game.t, stays={"b": (0, 2)})
    model = MADDPG("MlpPolicy", make_vec_env(game, 2), return_bound=1, **QUIET).learn(8)
    returns, steps_left = whole_returns(model, stored(model))
    assert returns[:, :6:2].tolist() == [[1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3], [1 + 2 / 2, 2, 0]]
    assert steps_left[:, 1::2].tolist() == [[2, 1, 0, -1], [1, 0, 0, -1]]


def test_an_episode_may_be_longer_than_the_buffer():
    model = MADDPG("MlpPolicy", Game(length=7), return_bound=1, **QUIET | {"buffer_size": 3}).learn(7)
    assert whole_returns(model, stored(model))[0][0].tolist() == [1, 1.75, 1.5]


def test_each_agent_keeps_its_own_best_and_old_scores_fade():
    buffer, rng = EpisodeBuffer(n_agents=2, n_best=2, n_recent=2), np.random.default_rng(0)
    for number, scores in enumerate([(5, 0), (1, 9), (5, 1), (0, 0), (5, 0)]):
        episode = {"dones": np.ones(1, bool), "number": np.array([number])}
        buffer.add(episode, [episode], np.array([scores], float))
    np.testing.assert_allclose(buffer.scores, [[-np.inf, 8.97], [4.98, 0.98], [5, -np.inf]])
    episodes, drawn_for = buffer.draw_best(2, rng)
    assert [sorted(episodes.arrays["number"][flags]) for flags in drawn_for.T] == [[2, 4], [1, 2]]
    assert buffer.draw_best(1, rng)[1].sum(0).tolist() == [1, 1]
    assert sorted(buffer.draw_recent(8, rng).arrays["number"]) == [3, 4]


def test_suffixes_compete_by_discounted_return():
    game = Game(length=3, observe=clock, pay=lambda game, agent: [-8, 4, 2][game.t - 1])
    buffer = episode_buffer(GASIL("MlpPolicy", game, n_suffixes=2, n_best_episodes=1, **QUIET).learn(3))
    assert buffer.scores.tolist() == [[5, 5]]
    assert buffer.best[0]["rewards"][:, 0].tolist() == [4, 2]


@pytest.mark.parametrize(("episode", "ramp"), [(0, math.exp(-6)), (10_000, math.exp(-1)), (50_000, 1)])
def test_a_round_follows_the_schedules(episode, ramp, monkeypatch):
    model = GASIL("MlpPolicy", Game(length=2), n_steps=1, ramp_episodes=12_000, imitation_weight=2, **QUIET).learn(2)
    make_constant(last_layer(model.discriminator), math.log(3))
    set_episode_count(model, episode)
    updates, judged = [], []
    monkeypatch.setattr(model, "update", updates.append)
    monkeypatch.setattr(model.updater, "step", lambda name, loss: judged.append(loss.terms[0].detach()))
    model.train(1, 8)

    # The odds of 3 are measured from 0.45 to 0.55, which a learner gets that is like its best episodes.
    rewarded = 1 + 2 * ramp * math.log((1 + 3 * 0.55 / 0.45) / 2)
    assert [batch.rewards.mean().item() for batch in updates] == pytest.approx([1, rewarded, rewarded])
    # The bound's weight is relative to half the squared error.
    assert ["bound_weights" in batch.columns for batch in updates] == [False, True, False]
    assert updates[1].columns["bound_weights"].unique().item() == pytest.approx(2 * ramp)
    confidence = 0.8 + 0.2 * ramp
    weights = np.array([confidence, 1]) / (1 + confidence)
    sides = -0.9 * math.log(0.75) - 0.1 * math.log(0.25), math.log(4)
    assert len(judged) == 2
    for losses in judged:
        np.testing.assert_allclose(np.sort(losses.view(2, 2)), np.outer(sides, weights), rtol=1e-5)


@pytest.mark.parametrize(("algorithm", "climbs"), [(GASIL, True), (IDDPG, False)])
def test_only_gasil_climbs_to_the_top_of_the_climbing_game(algorithm, climbs):
    payoffs = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
    game = partial(one_shot, team("a", "b", action=Discrete(3)), lambda game, agent: payoffs[*game.actions.values()])
    own = {"ramp_episodes": 1, "return_bound": 10} if algorithm is GASIL else {}
    settings = {"learning_starts": 200, "batch_size": 64, "gradient_steps": 2, "policy_kwargs": {"net_arch": [16]}}

    def reaches_the_top(seed):
        model = algorithm("MlpPolicy", make_vec_env(game, 8), 0.02, **own, **settings, **QUIET | {"seed": seed})
        return act(model.learn(400), {"a": ONE, "b": ONE}) == {"a": 0, "b": 0}

    # At this small size, GASIL climbs in about two seeds of three.
    assert any(map(reaches_the_top, range(3))) == climbs


def test_gasil_with_an_lstm_learns_to_repeat_a_cue():
    """Each agent sees its cue at the first step, and is rewarded for naming it at the second."""

    def observe(game, agent):
        if not game.t:
            game.cue = int(game.rng.integers(2))
        return np.float32([0 if game.t else 2 * game.cue - 1])

    def reward(game, agent):
        return float(game.t == 2 and (game.actions[agent][0] > 0) == game.cue)

    game = partial(Game, team("a"), 2, observe, reward, terminal=True)
    settings = {"learning_starts": 128, "batch_size": 64, "gradient_steps": 2, "buffer_size": 300, "n_steps": 1}
    settings |= {"sequence_length": 2, "burn_in": 1, "ramp_episodes": 100, "n_suffixes": 1}
    settings["policy_kwargs"] = {"net_arch": [16], "lstm_hidden_size": 8}

    def is_always_right(seed):
        model = GASIL("MlpLstmPolicy", make_vec_env(game, 8), 0.02, **QUIET | settings | {"seed": seed}).learn(256)
        return evaluate_agents(model, game, 16).returns["a"].all()

    # In so few updates, it succeeds in about two seeds of three.
    assert any(map(is_always_right, range(3)))


@pytest.mark.parametrize("algorithm", [IDDPG, GASIL])
def test_under_gail_the_bound_is_the_return_of_the_learned_reward(algorithm, monkeypatch):
    env = make_vec_env(partial(Game, length=2), 1)
    env = GAILRewardWrapper(env, record_demonstrations("random", env, n_episodes=2, seed=0), cloning_steps=0, seed=0)
    options = {"return_bound": 1, "return_bound_decay": 1, "policy_kwargs": {"normalize_rewards": False}}
    model = algorithm("MlpPolicy", env, **options, **QUIET).learn(2)
    model.relabel = lambda observation, actions, rewards: -4 * rewards
    updates = []
    monkeypatch.setattr(model, "update", updates.append)
    model.train(1, 16)
    bounds = [batch.columns["return_bounds"] for batch in updates if "return_bounds" in batch.columns]
    assert bounds[0].unique().tolist() == [-4 - 4 / 2, -4]


def test_the_papers_preset_trains_on_rescue():
    model = GASIL("MlpPolicy", "batched/rescue", **zoo.preset("hao2019"), learning_starts=60, buffer_size=200).learn(
        120
    )
    assert (n_updates(model), model.actor.optimizer.param_groups[0]["lr"], len(episode_buffer(model).recent) > 0) == (
        1,
        0.01,
        True,
    )
