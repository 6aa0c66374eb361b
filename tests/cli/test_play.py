"""``sb3-marl play``, with typed moves."""

import io
import re

import numpy as np
import pytest
import yaml
from gymnasium import spaces

from sb3_marl import IPPO, make_vec_env, zoo
from sb3_marl.cli import main
from tests.games import Game, team


@pytest.fixture
def play(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def play(typed, *flags, code=0):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        assert main(["play", *flags, "--seed", "0"]) == code
        # A terminal would echo the Enter.
        return "".join(capsys.readouterr()).replace("Your move: ", "Your move: \n")

    return play


def first_free_cell(path, env="batched/tictactoe"):
    """Saves a model that prefers each action to all later ones."""
    model = IPPO("MlpPolicy", make_vec_env(env), policy_groups="shared", policy_kwargs={"net_arch": []})
    for name, parameter in model.policy.actor.named_parameters():
        parameter.data.zero_()
        if name.endswith("bias"):
            parameter.data.view(-1).copy_(parameter.new_tensor(-50.0 * np.arange(parameter.numel())))
    model.save(path, exclude=["critic"])


def test_a_person_wins_after_mistyped_and_illegal_moves(play):
    first_free_cell("model")
    printed = play(["6", "", "x", "9", "-1", "0", "6", "7.0", " 7 ", "8"], "model", "--env", "tictactoe")
    assert printed.count("is not a legal move") == 7
    assert re.findall(r"player_2 plays (\d)", printed) == ["0", "1"]
    assert printed.endswith("O 3 X\nO 4 X\n2 5 X\nYou win. Your return is 1.\n")


def test_the_seat_can_be_chosen_and_games_add_up(play):
    first_free_cell("model")
    for seat in ("second", "player_2"):
        printed = play("8787", "model", "--env", "batched/tictactoe", "--seat", seat, "--episodes", "2")
        assert printed.count("You lose. Your return is -1.") == 2
        assert printed.endswith("Your return over 2 games: -2\n")
    assert "Choose from 'first', 'second', 'player_1'" in play(
        "", "random", "--env", "tictactoe", "--seat", "0", code=1
    )


def test_quitting_the_end_of_input_and_ctrl_c_end_it_cleanly(play, monkeypatch):
    assert play("3", "random", "--env", "connect_four").endswith("The game is left unfinished.\n")
    assert play("q3", "random", "--env", "connect_four").count("Your move") == 1

    def interrupt(prompt):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", interrupt)
    assert "Traceback" not in play("", "random", "--env", "connect_four", code=130)


def test_the_opponents_card_is_only_shown_at_a_showdown(play):
    typed = ["raise", "CALL"] * 200
    printed = play(typed, "random", "--env", "openspiel/leduc_poker", "--seat", "second", "--episodes", "30")
    games = re.findall(r"(?s)(.*?)\n\n(Your card(?:(?!\n\n).)*?)Your return is (\S+)\.", printed)
    assert len(games) == 30
    ranks = ["jack", "queen", "king"]
    for before, end, paid in games:
        assert "Their card" not in before
        assert ("Their card" in end) == ("fold" not in end)
        if "Their card" in end:
            own, public, other = re.findall(r"card: (\w+)", end)
            own_hand, other_hand = ((card == public, ranks.index(card)) for card in (own, other))
            assert np.sign(float(paid)) == (own_hand > other_hand) - (own_hand < other_hand)
        else:
            assert "they fold" in end
            assert float(paid) > 0
    assert 5 < printed.count("Their card") < 30


def test_the_opponents_hidden_moves_are_not_told(play):
    printed = play("4q", "random", "--env", "openspiel/phantom_ttt", "--seat", "second")
    assert "plays" not in printed
    assert "\n...\n...\n...\n" in printed


class Ladder(Game):
    metadata = {"name": "ladder", "render_modes": ["ansi"]}

    def __init__(self, render_mode=None):
        moves = spaces.Discrete(2, start=5)
        super().__init__(team("a", "b", action=moves), 2, pay=lambda game, agent: game.actions["a"] * (agent == "a"))
        self.render_mode = render_mode

    def render(self):
        return f"rung {self.t}"


def test_other_envs_show_their_text_or_else_the_observation(play):
    printed = play("056", "random", "--env", "tests.cli.test_play:Ladder")
    assert re.findall(r"rung \d", printed) == ["rung 0", "rung 1", "rung 2"]
    assert "You win. Your return is 11." in printed
    assert re.search(r"\n[.O ]{6}X", play("3", "random", "--env", "classic/connect_four-v3"))
    assert "only type Discrete actions" in play("", "random", "--env", "tests.games:Game", code=1)


@pytest.mark.parametrize(
    ("task", "env", "other_names"),
    [("tictactoe", "batched/tictactoe", ["classic/tictactoe-v3"]), ("kuhn_poker", "openspiel/kuhn_poker", [])],
)
def test_the_zoos_player_is_found_by_each_name_of_its_game(play, monkeypatch, tmp_path, task, env, other_names):
    monkeypatch.setattr(zoo.teams, "FOLDER", tmp_path / "pretrained")
    first_free_cell(tmp_path / "pretrained/league" / task, env)
    record = {"env": env, "env_kwargs": {}, "seed": 0, "command": "its command"}
    (tmp_path / f"pretrained/league/{task}.yml").write_text(yaml.dump(record))
    for name in (task, env, *other_names):
        printed = play("", "--env", name)
        assert f"the zoo's league team for {task}" in printed
        assert "Your move" in printed
