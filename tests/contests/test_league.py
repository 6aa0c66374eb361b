"""Self-play with a pool of snapshots."""

import gc
import io
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete

from sb3_marl import IDQN, IPPO, MAPPO, League, load, make_vec_env
from sb3_marl.networks.heads import Distribution
from sb3_marl.spaces.layouts import ActionLayout
from tests.games import Game, Timetable, one_shot, team
from tests.helpers import ONE, ROOT, act, capture_logs, same_weights
from tests.helpers.buffers import stored
from tests.helpers.contests import pool_of, snapshot_policies
from tests.helpers.networks import last_layer, make_constant

ROLLOUT = {"n_steps": 8, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [16]}}
REPLAY = {"buffer_size": 500, "learning_starts": 32, "batch_size": 16, "policy_kwargs": {"net_arch": [16]}}
LSTM = {"policy": "MlpLstmPolicy", "sequence_length": 4, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}}


def board(n_envs=8):
    return make_vec_env("batched/tictactoe", n_envs)


def tag():
    return make_vec_env("batched/simple_tag", 4, env_kwargs={"max_cycles": 5})


def models(league):
    return list({id(league.model_for(agent)[0]): league.model_for(agent)[0] for agent in league.agents}.values())


def test_like_sides_share_a_model_and_unlike_roles_have_one_each():
    league = League(IPPO, board(), **ROLLOUT)
    assert league.model_for("player_2") == (league.model_for("player_1")[0], "player_1")
    assert [model.agents for model in models(League(IPPO, tag(), **ROLLOUT))] == [
        ["adversary_0", "adversary_1", "adversary_2"],
        ["agent_0"],
    ]


def test_settings_that_name_agents_reach_the_model_of_each():
    named = {"policy_groups": {"pair": "adversary_[01]"}, "critic_scope": {"agent_*": "self"}}
    hunters, prey = models(League(MAPPO, tag(), **named, **ROLLOUT))
    assert hunters.policy.sharing.actors == [(0, 1), (2,)]
    assert "3 agents and the other sides" in repr(hunters)
    assert not prey.policy.sharing.uses_state
    with pytest.raises(ValueError, match="'wolf', which matches no agent"):
        League(MAPPO, tag(), critic_scope={"wolf": "self"})


def test_one_model_plays_either_of_two_teams():
    """Each agent sees its place in its team, and a team earns 1 for each member that names its place."""

    def pay(game, agent):
        return float(sum(action == int(mate[-1]) for mate, action in game.actions.items() if mate[0] == agent[0]))

    agents = team("red_0", "red_1", "blue_0", "blue_1", action=Discrete(2))
    game = partial(Game, agents, length=1, observe=lambda game, agent: ONE * int(agent[-1]), pay=pay)
    settings = ROLLOUT | {"policy_groups": {"both": "blue_*"}, "learning_rate": 0.02, "share_sides": True}
    league = League(MAPPO, make_vec_env(game, 8), seed=0, snapshot_interval=128, **settings).learn(640)
    assert league.model_for("blue_1") == (models(league)[0], "red_1")
    assert models(league)[0].policy.sharing.actors == [(0, 1)]
    chosen = act(league, {agent: ONE * int(agent[-1]) for agent in agents})
    assert chosen == {"red_0": 0, "red_1": 1, "blue_0": 0, "blue_1": 1}


def test_a_run_that_is_too_short_for_an_update_says_so(recwarn):
    league = League(IPPO, board(), **ROLLOUT)
    with pytest.warns(UserWarning, match="learned yet for 'player_1', 'player_2': the first update needs 64 steps"):
        league.learn(56)
    league.learn(8, reset_num_timesteps=False)
    assert not recwarn


def test_the_learner_learns_only_from_its_own_sides_and_meets_its_snapshots():
    """The snapshot always plays 0, and the learner 1. The higher move wins."""

    def pay(game, agent):
        return 2.0 * game.actions[agent] - sum(game.actions.values())

    games = []

    def make_game():
        games.append(one_shot(team("a_0", "a_1", action=Discrete(2)), pay))
        return games[-1]

    greedy = {"learning_starts": 0, "gradient_steps": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
    matches = {"share_sides": True, "self_play": 0.5, "snapshot_interval": 8}
    league = League(IDQN, make_vec_env(make_game, 8), seed=0, buffer_size=2000, **matches, **greedy)
    layer = last_layer(league.model_for("a_0")[0].policy.actor)
    make_constant(layer, [1.0, 0.0])
    league.learn(8)
    league.snapshot_interval = 10**6
    make_constant(layer, [0.0, 1.0])
    logs = capture_logs(league)
    league.learn(800, reset_num_timesteps=False).dump_logs()

    played = Counter(tuple(actions.values()) for game in games for _, actions in game.history[1:])
    assert [played[pair] / 800 for pair in [(1, 1), (1, 0), (0, 1), (0, 0)]] == pytest.approx(
        [0.5, 0.25, 0.25, 0], abs=0.05
    )
    batch = stored(league.model_for("a_0")[0])
    counted = batch.observations.acting[0, 16:] > 0
    assert counted.sum() == 2 * played[1, 1] + played[1, 0] + played[0, 1]
    assert batch.actions[0][0, 1, 16:][counted].all()
    assert batch.rewards[0, 16:].sum() == played[1, 0] + played[0, 1]
    assert (logs["pool/snapshots"], logs["pool/return_against"], logs["pool/score_against"]) == (1, 1, 1)


def test_a_snapshot_that_the_learner_does_badly_against_is_drawn_more_often():
    pool = pool_of(League(IPPO, board(), snapshot_interval=8, seed=0, **ROLLOUT).learn(24))
    for snapshot, learner_return in zip(pool.snapshots, (0.5, -0.5, 0.0), strict=True):
        snapshot.n_episodes = 0
        snapshot.add_results(np.array([learner_return]), np.ones(1))
    rng = np.random.default_rng(0)
    shares = np.bincount([pool.draw_hard(rng) for _ in range(1400)]) / 1400
    assert shares.tolist() == pytest.approx([1 / 7, 4 / 7, 2 / 7], abs=0.04)


def test_a_full_pool_spans_the_run_and_holds_no_more_networks():
    league = League(IPPO, board(2), pool_size=4, snapshot_interval=2, seed=0, **ROLLOUT | {"n_steps": 50})
    alive = weakref.WeakSet()
    league.learn(200, lambda *_: alive.update(snapshot_policies(league)) or True)
    gc.collect()
    assert 4 <= len(alive) <= 4 + 2  # Each env copy may still be playing against a dropped snapshot.
    numbers = [snapshot.number for snapshot in pool_of(league).snapshots]
    assert (len(numbers), numbers[-1]) == (4, 99)
    assert numbers[0] < 60


@pytest.mark.parametrize(
    ("algorithm", "make_env", "settings"),
    [
        (MAPPO, board, ROLLOUT | LSTM),
        (IDQN, board, REPLAY | {"gradient_steps": 1}),
        (IDQN, board, REPLAY | LSTM | {"gradient_steps": 1}),
        (MAPPO, tag, ROLLOUT),
    ],
)
def test_a_run_resumes_bit_for_bit(algorithm, make_env, settings):
    file = io.BytesIO()
    unbroken = League(algorithm, make_env(), self_play=0.3, pool_size=2, snapshot_interval=24, seed=0, **settings)

    def save_on_the_way(names, _):
        if unbroken.num_timesteps == 104:
            unbroken.save(file, include=["buffers"])
        return True

    unbroken.learn(200, save_on_the_way)
    resumed = load(file, make_env())
    assert not any(map(same_weights, models(resumed), models(unbroken)))
    resumed.learn(96, reset_num_timesteps=False)
    assert all(map(same_weights, models(resumed), models(unbroken)))


def test_the_snapshots_of_a_released_file_keep_their_games_and_their_rnn_state():
    """The file is from the middle of two games, one against a snapshot that has been dropped."""
    league = load(ROOT / "tests/storage/fixtures/v1/league_lstm", board(2))
    pool = pool_of(league)
    assert pool.in_charge.tolist() == [4, -1, -1, 3]
    assert pool.find(3) in pool.leaving
    assert [abs(player.rnn_state[0]).sum() for player in pool.players] == pytest.approx([0.605268] * len(pool.players))
    assert league.learn(16, reset_num_timesteps=False).num_timesteps == 58


def test_a_league_learns_both_sides_of_a_game_of_turns():
    """The first mover wins with 1, unless the second then plays 0. Each sees the number of the step."""

    def pay(game, agent):
        if game.t < 2:
            return 0.0
        first, second = (next(iter(actions.values())) for _, actions in game.history[-2:])
        return (1.0 if agent == "a" else -1.0) * (2 * first - 1 - 0.5 * (second == 0))

    game = partial(Timetable, ["a", "b"], team("a", "b", action=Discrete(2)), pay=pay, has_turns=True)
    league = League(IPPO, make_vec_env(game, 8), seed=0, learning_rate=0.02, snapshot_interval=200, **ROLLOUT).learn(
        900
    )
    assert league.predict({"a": 0 * ONE, "b": ONE}, deterministic=True)[0] == {"a": 1, "b": 0}


def test_the_divergence_from_the_anchor_is_torchs():
    layout = ActionLayout(Dict(move=Box(-1, 1, (1,)), say=Discrete(3)))
    outputs = th.tensor([[0.2, 1.0, 0.0, 5.0, -0.5], [-0.4, 0.0, 2.0, -3.0, 0.3]]).view(2, 1, 5, 1)
    mask = th.tensor([True, True, False]).view(1, 3, 1)
    own, other = (Distribution(layout, output, mask) for output in outputs)
    ours = own.kl_divergence(other)
    normals = [th.distributions.Normal(output[0, 0, 0], output[0, 4, 0].exp()) for output in outputs]
    choices = [th.distributions.Categorical(logits=output[0, 1:3, 0]) for output in outputs]
    assert ours.item() == pytest.approx(
        sum(th.distributions.kl_divergence(*pair).item() for pair in (normals, choices))
    )


def test_an_anchor_holds_its_actor_back_and_follows_it():
    def trained(**anchor):
        game = one_shot(team("a", action=Discrete(2)), lambda game, agent: float(game.actions["a"]))
        model = IPPO("MlpPolicy", game, 0.02, seed=0, **ROLLOUT | {"n_steps": 16}, **anchor).learn(400)
        return model.predict({"a": np.ones((1000, 1))})[0]["a"].mean()

    assert trained(anchor_coef=10.0, anchor_tau=0.0) < 0.65
    assert trained(anchor_coef=10.0, anchor_tau=1.0) > 0.9


@pytest.mark.parametrize(
    ("n_envs", "settings", "batch_size"), [(8, {}, 256), (512, {}, 512), (512, {"batch_size": 64}, 64)]
)
def test_the_default_minibatch_grows_with_the_env_copies(n_envs, settings, batch_size):
    model, _ = League(IPPO, board(n_envs), **settings).model_for("player_1")
    assert model.batch_size == batch_size
