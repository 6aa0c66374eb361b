"""The return lower bound, the best episodes, and GASIL's round."""

import math
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete

from sb3_marl import GASIL, IDDPG, MADDPG, make_vec_env, zoo
from sb3_marl.buffers.episodes import EpisodeBuffer
from sb3_marl.networks.losses import return_bound_loss
from tests.games import Game, clock, one_shot, team
from tests.helpers import ONE, act
from tests.helpers.buffers import episode_buffer, stored, with_return_bound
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
    batch = batch._replace(returns=th.full((2, 4), 4.0), steps_left=th.tensor([[2.0, 2.0, -1.0, -1.0]] * 2))
    expected = [plain[0] + 3 * factor * (1.96**2 / 2) / 2, plain[1]]
    assert per_agent(critic_losses(model, with_return_bound(model, batch, 3.0))) == pytest.approx(expected, abs=1e-4)


def test_returns_run_to_each_agents_own_end_and_are_unknown_until_the_episodes():
    game = partial(Game, length=3, pay=lambda game, agent: game.t, stays={"b": (0, 2)})
    batch = stored(MADDPG("MlpPolicy", make_vec_env(game, 2), return_bound=1, **QUIET).learn(8))
    assert batch.returns[:, :6:2].tolist() == [[1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3], [1 + 2 / 2, 2, 0]]
    assert batch.steps_left[:, 1::2].tolist() == [[2, 1, 0, -1], [1, 0, 0, -1]]


def test_an_episode_may_be_longer_than_the_buffer():
    model = MADDPG("MlpPolicy", Game(length=7), return_bound=1, **QUIET | {"buffer_size": 3}).learn(7)
    assert stored(model).returns[0].tolist() == [1, 1.75, 1.5]


def test_each_agent_keeps_its_own_best_and_old_scores_fade():
    buffer, rng = EpisodeBuffer(n_agents=2, n_best=2, n_recent=2), np.random.default_rng(0)
    for number, scores in enumerate([(5, 0), (1, 9), (5, 1), (0, 0), (5, 0)]):
        episode = {"following": np.zeros(1, int), "number": np.array([number])}
        buffer.add(episode, [episode], np.array([scores], float))
    np.testing.assert_allclose(buffer.scores, [[-np.inf, 8.97], [4.98, 0.98], [5, -np.inf]])
    episodes, drawn_for = buffer.draw_best(2, rng)
    assert [sorted(episodes["number"][flags]) for flags in drawn_for.T] == [[2, 4], [1, 2]]
    assert episodes["following"].tolist() == [0, 1, 2]
    assert buffer.draw_best(1, rng)[1].sum(0).tolist() == [1, 1]
    assert sorted(buffer.draw_recent(8, rng)["number"]) == [3, 4]


def test_suffixes_compete_by_discounted_return():
    game = Game(length=3, observe=clock, pay=lambda game, agent: [-8, 4, 2][game.t - 1])
    buffer = episode_buffer(GASIL("MlpPolicy", game, n_suffixes=2, n_best_episodes=1, **QUIET).learn(3))
    assert buffer.scores.tolist() == [[5, 5]]
    assert (buffer.best[0]["rewards"][:, 0].tolist(), buffer.best[0]["following"].tolist()) == ([4, 2], [1, 1])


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
    paid = 1 + 2 * ramp * math.log((1 + 3 * 0.55 / 0.45) / 2)
    assert [batch.rewards.mean().item() for batch in updates] == pytest.approx([1, paid, paid])
    # The bound's weight is relative to half the squared error.
    assert [batch.return_bound and batch.return_bound.weight for batch in updates] == [
        None,
        pytest.approx(2 * ramp),
        None,
    ]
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


def test_the_papers_preset_trains_on_rescue():
    model = GASIL("MlpPolicy", "batched/rescue", **zoo.preset("hao2019"), learning_starts=60, buffer_size=200).learn(
        120
    )
    assert (n_updates(model), model.actor.optimizer.param_groups[0]["lr"], len(episode_buffer(model).recent) > 0) == (
        1,
        0.01,
        True,
    )
