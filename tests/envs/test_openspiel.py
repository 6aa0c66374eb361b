"""``"openspiel/<game>"`` against plain calls to OpenSpiel."""

from collections import Counter

import numpy as np
import pyspiel
import pytest

from sb3_marl import check_env, make_vec_env
from sb3_marl.envs.contract import roster_of
from tests.envs.forms import legal_moves

#: Played from tables: the first two. With observation tensors only: connect four. Moves at once: goofspiel.
GAMES = [
    ("kuhn_poker", {"players": 3}),
    ("leduc_poker", {}),
    ("liars_dice", {}),
    ("connect_four", {}),
    ("goofspiel", {"num_cards": 4}),
]


def assert_shows(roster, observation, copy, state):
    has_information_states = state.get_game().get_type().provides_information_state_tensor
    for player in range(state.num_players()):
        seen = roster.unpack(observation, f"player_{player}", copy)
        tensor = state.information_state_tensor(player) if has_information_states else state.observation_tensor(player)
        acts = state.is_simultaneous_node() or state.current_player() == player
        assert seen["observation"].ravel().tolist() == tensor
        assert np.flatnonzero(seen["action_mask"]).tolist() == state.legal_actions(player)
        assert observation["team.present"][copy, player] == acts
        assert observation["team.waiting"][copy, player] != acts
        assert observation["block0.mask"][copy, player].tolist() == ((seen["action_mask"] == 1) | (not acts)).tolist()


@pytest.mark.parametrize(("name", "parameters"), GAMES)
def test_every_step_matches_openspiel(name, parameters):
    env = make_vec_env(f"openspiel/{name}", 3, seed=0, env_kwargs=parameters)
    roster = roster_of(env)
    assert roster.agents == tuple(f"player_{player}" for player in range(parameters.get("players", 2)))
    observation = env.reset()
    rng = np.random.default_rng(0)
    n_endings = 0
    for _ in range(40):
        states = [env.state_of(copy) for copy in range(3)]
        actions = legal_moves(observation, rng)
        for copy, state in enumerate(states):
            assert_shows(roster, observation, copy, state)
        observation, _, dones, infos = env.step(actions)
        for copy, state in enumerate(states):
            returns_before = np.array(state.returns())
            if state.is_simultaneous_node():
                state.apply_actions(actions[copy].tolist())
            else:
                state.apply_action(actions[copy, state.current_player()])
            assert infos[copy]["agent_terminated"].tolist() == [state.is_terminal()] * len(roster)
            assert infos[copy]["agent_rewards"].tolist() == (state.returns() - returns_before).tolist()
            if not dones[copy]:
                assert env.state_of(copy).history()[: len(state.history())] == state.history()
        n_endings += dones.sum()
    assert n_endings >= 3


@pytest.mark.parametrize(("name", "n_deals"), [("kuhn_poker", 6), ("liars_dice", 36)])
def test_chance_is_fair_and_follows_the_seed(name, n_deals):
    env = make_vec_env(f"openspiel/{name}", 720)

    def deals(seed):
        env.seed(seed)
        env.reset()
        return [tuple(env.state_of(copy).history()) for copy in range(720)]

    first = deals(0)
    assert first == deals(0) != deals(1000)
    counts = np.array(list(Counter(first).values()))
    assert len(counts) == n_deals
    assert np.abs(counts - 720 / n_deals).max() < 4 * np.sqrt(720 / n_deals)


def test_the_description_hides_the_other_players_card():
    env = make_vec_env("openspiel/kuhn_poker", seed=0)
    env.reset()
    assert env.describe(0) == f"{env.state_of(0).history()[0]}\n0: Pass, 1: Bet"


@pytest.mark.parametrize("name", ["leduc_poker", "liars_dice"])
def test_a_forbidden_move_is_refused(name):
    env = make_vec_env(f"openspiel/{name}")
    forbidden = env.reset()["block0.mask"][0, 0].argmin()
    with pytest.raises(ValueError, match=f"'player_0' took the action {forbidden} in env 0.*only allows"):
        env.step(np.array([[forbidden, 0]]))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("kuhn_pokre", {}, "Did you mean 'kuhn_poker'"),
        ("kuhn_poker", {"player": 3}, "'players'"),
        ("kuhn_poker", {"players": 1}, "cannot load 'kuhn_poker' with the parameters"),
        ("kuhn_poker", {"players": [2]}, "cannot load 'kuhn_poker' with the parameters"),
        ("kuhn_poker", {"render_mode": "human"}, "no pictures"),
        ("mfg_crowd_modelling", {}, "mean-field"),
    ],
)
def test_refusals(name, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_vec_env(f"openspiel/{name}", env_kwargs=parameters)


def test_a_loaded_game_is_refused_with_the_name_to_use():
    assert "make_vec_env('openspiel/kuhn_poker'" in check_env(pyspiel.load_game("kuhn_poker"), verbose=False).errors[0]
