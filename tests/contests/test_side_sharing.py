"""When a league's sides share a model, and when each has its own."""

import io
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from sb3_marl import GASIL, IDQN, IPPO, League, evaluate_agents, load, make_vec_env, recommend
from tests.games import Timetable, one_shot, team
from tests.helpers import ONE, act, capture_logs, same_weights
from tests.helpers.buffers import episode_buffer

SMALL = {"policy_kwargs": {"net_arch": [16]}, "learning_rate": 0.02, "seed": 0}
ROLLOUT = SMALL | {"n_steps": 8, "batch_size": 32, "n_epochs": 2}
REPLAY = SMALL | {"buffer_size": 500, "learning_starts": 32, "batch_size": 32}
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"net_arch": [16], "lstm_hidden_size": 4}}


def tug(game, agent):
    """Every action 1 moves a point from the second agent to the first."""
    pull = float(sum(game.history[-1][1].values()))
    return pull if agent == game.possible_agents[0] else -pull


def tug_by_turns(observe, observed=None, rounds=1):
    spaces = team("a", "b", observed=observed or Box(-9, 9, (1,)), action=Discrete(2))
    return partial(Timetable, ["a", "b"] * rounds, spaces, pay=tug, observe=observe, has_turns=True)


def shares(league):
    return len({id(league.model_for(agent)[0]) for agent in league.agents}) == 1


@pytest.mark.parametrize("agents", [("attacker", "defender"), ("player_0", "player_1")])
def test_opposed_roles_that_see_the_same_learn_opposite_moves(agents):
    advice = recommend(partial(one_shot, team(*agents, action=Discrete(2)), tug))
    league = advice.build(**ROLLOUT)
    assert not shares(league)
    logs = capture_logs(league)
    league.snapshot_interval = 64
    league.learn(400).dump_logs()
    assert list(act(league, dict.fromkeys(agents, ONE)).values()) == [1, 0]
    assert f"pool.{agents[1]}/score_against" in logs


@pytest.mark.parametrize(
    ("algorithm", "settings", "observe", "observed"),
    [
        (IPPO, ROLLOUT, lambda game, agent: ONE, None),
        (IDQN, REPLAY, lambda game, agent: ONE, None),
        (IPPO, ROLLOUT | LSTM, lambda game, agent: ONE * (1 + 1e-4 * (agent == "b")), None),
        (IPPO, ROLLOUT, lambda game, agent: game.rng.random(20, np.float32), Box(0, 1, (20,))),
        (IPPO, ROLLOUT, lambda game, agent: np.zeros((2, 2, 3), np.uint8), Box(0, 255, (2, 2, 3), np.uint8)),
    ],
    ids=["the same", "off-policy", "nearly the same", "noise", "an image"],
)
def test_so_do_roles_that_take_turns(algorithm, settings, observe, observed):
    game = tug_by_turns(observe, observed)
    league = League(algorithm, make_vec_env(game, 8), **settings).learn(384)
    league.save(file := io.BytesIO())
    for model in (league, load(file)):
        assert not shares(model)
        played = game()
        evaluate_agents(model, played, 1)
        assert (played.actions_of("a"), played.actions_of("b")) == ([1], [0])


def test_sides_part_once_their_observations_stop_showing_them_also_after_a_load():
    """Each agent sees a flag for its side, except in the last round."""
    game = tug_by_turns(lambda game, agent: ONE * (agent == "b" and game.t < 18), rounds=10)
    league = League(IPPO, make_vec_env(game, 2), snapshot_interval=8, self_play=0.3, **ROLLOUT).learn(36)
    assert shares(league)
    league.save(file := io.BytesIO())
    resumed = load(file, make_vec_env(game, 2))
    assert shares(resumed)
    assert not shares(resumed.learn(44, reset_num_timesteps=False))
    logs = capture_logs(league)
    league.learn(44, reset_num_timesteps=False).dump_logs()
    assert logs["pool.a/snapshots"] == logs["pool.b/snapshots"] == 10
    assert not same_weights(*(league.model_for(agent)[0] for agent in "ab"))


def test_after_the_sides_part_neither_replays_the_others_steps():
    game = tug_by_turns(lambda game, agent: ONE * (agent == "b" and game.t < 18), rounds=10)
    league = League(IDQN, game(), **REPLAY | {"learning_starts": 400}).learn(40)
    for agent, sign in [("a", 1), ("b", -1)]:
        rewards = sign * league.model_for(agent)[0].replay_buffer.arrays["rewards"]
        assert (rewards.min(), rewards.max()) == (0, 1)


def test_nor_does_gasil_imitate_the_episodes_from_before():
    hides_side = []
    game = tug_by_turns(lambda game, agent: ONE * (agent == "b" and not hides_side), rounds=10)
    league = League(GASIL, game(), **REPLAY | {"learning_starts": 400}).learn(24)
    assert shares(league)
    assert episode_buffer(league.model_for("a")[0]).best
    hides_side.append(True)
    league.learn(16, reset_num_timesteps=False)
    assert not shares(league)
    assert not any(episode_buffer(league.model_for(agent)[0]).best for agent in "ab")


@pytest.mark.parametrize("game", ["batched/tictactoe", "batched/connect_four"])
def test_a_board_shows_the_side_so_its_players_go_on_sharing(game):
    assert shares(League(IPPO, make_vec_env(game, 128), n_steps=32, batch_size=4096, n_epochs=1, seed=0).learn(4096))


def test_the_user_can_decide():
    assert shares(League(IPPO, tug_by_turns(lambda game, agent: ONE)(), share_sides=True, **ROLLOUT).learn(16))
    assert not shares(League(IPPO, "batched/tictactoe", share_sides=False))
    with pytest.raises(ValueError, match="share_sides must be True or False"):
        League(IPPO, "batched/tictactoe", share_sides="no")


def test_sides_with_different_settings_do_not_share():
    scopes = {"player_1": "self", "player_2": "all"}
    league = League(IPPO, "batched/tictactoe", critic_scope=scopes)
    assert [league.model_for(agent)[0].policy.sharing.uses_state for agent in scopes] == [False, True]
    assert shares(League(IPPO, "batched/tictactoe", critic_scope=dict.fromkeys(scopes, "all")))
    with pytest.raises(ValueError, match="cannot share a model"):
        League(IPPO, "batched/tictactoe", critic_scope=scopes, share_sides=True)
