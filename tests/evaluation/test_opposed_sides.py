"""Evaluations of zero-sum games, by our callback, SB3's, sb3-contrib's and the commands."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks as sb3_callbacks

from sb3_marl import IPPO, League, MixedTeams, load, make_vec_env
from sb3_marl.callbacks import EvalCallback
from sb3_marl.cli import main
from sb3_marl.experiments.baselines import Baseline
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.scoring.opposed_sides import cancelling_sides
from sb3_marl.wrappers import ScoreBy
from tests.games import one_shot, team
from tests.helpers import capture_logs
from tests.helpers.networks import last_layer, make_constant

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Nothing has been learned")

BUILDERS = {
    "plain": lambda env: IPPO("MlpPolicy", env, policy_groups="shared"),
    "league": lambda env: League(IPPO, env),
    "mixed": lambda env: MixedTeams({"p_0": IPPO, "p_1": IPPO}, env),
}


def duel():
    """The higher of two bits wins 1. Against a random bit, 1 wins half of the games, and 0 loses half."""

    def pay(game, agent):
        return 2.0 * game.actions[agent] - sum(game.actions.values())

    return one_shot(team("p_0", "p_1", action=Discrete(2)), pay)


def always_play(model, action):
    for agent in model.agents:
        own = model.model_for(agent)[0] if hasattr(model, "model_for") else model
        make_constant(last_layer(own.policy.actor), np.eye(own.roster.blocks[0].action.n_logits)[action].tolist())


def scores_of(model, callback, actions):
    """One evaluation for each of these constant policies."""
    scores = []
    for action in actions:
        always_play(model, action)
        model.learn(1, [callback], reset_num_timesteps=False)
        scores.append(callback.last_mean_reward)
    return scores


@pytest.mark.parametrize(
    ("kind", "callback_class"),
    [
        *((kind, EvalCallback) for kind in BUILDERS),
        ("plain", sb3_callbacks.EvalCallback),
        ("league", sb3_callbacks.EvalCallback),
        ("mixed", MaskableEvalCallback),
    ],
)
def test_the_best_model_is_the_one_that_beats_random_agents(kind, callback_class, tmp_path):
    options = {"n_eval_episodes": 100, "eval_freq": 1, "best_model_save_path": str(tmp_path), "verbose": 0}
    callback = callback_class(make_vec_env(duel, 10), log_path=str(tmp_path), **options)
    assert scores_of(BUILDERS[kind](duel()), callback, [0, 1, 0]) == pytest.approx([-0.5, 0.5, -0.5], abs=0.12)
    assert load(tmp_path / "best_model").num_timesteps == 2
    assert np.load(tmp_path / "evaluations.npz")["results"].shape == (3, 100)


def test_each_agents_log_is_from_the_games_that_the_model_played_for_it_and_a_tie_goes_to_the_later(tmp_path):
    model = BUILDERS["plain"](duel())
    logs = capture_logs(model)
    callback = EvalCallback(make_vec_env(duel, 10), None, None, 100, 1, None, str(tmp_path), verbose=0)
    scores_of(model, callback, [1, 1])
    assert [logs["eval/ep_rew/p_0"], logs["eval/ep_rew/p_1"]] == pytest.approx([0.5, 0.5], abs=0.15)
    assert logs["eval/mean_ep_length"] == 1
    assert load(tmp_path / "best_model").num_timesteps == 2


def test_score_by_picks_the_side_that_meets_random_agents():
    game = duel()
    callback = EvalCallback(ScoreBy(game, "p_1"), n_eval_episodes=50, eval_freq=1, verbose=0)
    (score,) = scores_of(BUILDERS["league"](duel()), callback, [1])
    assert set(game.actions_of("p_1")) == {1}
    assert score == pytest.approx(1 - np.mean(game.actions_of("p_0")))
    assert 0.3 < score < 0.7


def test_a_game_whose_first_rewards_come_late_changes_to_random_agents_then(tmp_path):
    game = duel()
    pay = game.pay
    game.pay = lambda game, agent: 0.0
    model = BUILDERS["plain"](duel())
    callback = EvalCallback(game, n_eval_episodes=20, eval_freq=1, best_model_save_path=str(tmp_path), verbose=0)
    assert scores_of(model, callback, [0]) == [0]
    game.pay = lambda game, agent: pay(game, agent) + (1 if agent == "p_0" else -1)
    assert scores_of(model, callback, [0])[0] < -0.2
    assert load(tmp_path / "best_model").num_timesteps == 2


@pytest.mark.parametrize("n_actions", [2, 200], ids=["random play is paid", "it is not"])
def test_a_team_that_always_collects_everything_is_still_scored_as_a_team(n_actions):
    """One of the two gets a point at random, but only if both play 1."""

    def pay(game, agent):
        return float(set(game.actions.values()) == {1} and len(game.history) % 2 == int(agent[-1]))

    game = partial(one_shot, team("p_0", "p_1", action=Discrete(n_actions)), pay)
    assert scores_of(BUILDERS["plain"](game()), EvalCallback(game, eval_freq=1, verbose=0), [1]) == [0.5]


@pytest.mark.parametrize(
    ("returns", "sides"),
    [
        ([[1, -1, 1], [-1, 1, -1]], (("a", "c"), ("b",))),
        ([[2, -1, -1], [-1, 2, -1]], (("a",), ("b",), ("c",))),
        ([[1, 0, 0], [0.5, 0.5, 0.5]], ()),
        ([[0.95, -1.05, -1.05], [-1.02, 0.98, 0.98]], (("a",), ("b", "c"))),
        ([[1, 1, 1], [2, 2, 2]], ()),
        ([[1, 2, 3], [4, 2, 5]], ()),
        ([[0, 0, 0], [0, 0, 0]], None),
        ([[1, 0, 0], [1, 0, 0]], None),
    ],
    ids=["teams", "each alone", "a constant sum", "a cost of steps", "a team", "unrelated", "no rewards", "one result"],
)
def test_which_returns_cancel(returns, sides):
    assert cancelling_sides(Roster(team("a", "b", "c")), np.array(returns, float)) == sides


def test_the_commands_score_a_plain_model_against_random_agents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = ["--algo", "ippo", "--env", f"{__name__}:duel"]
    settings = ["-params", "n_envs:4", "n_steps:8", "learning_rate:0.02", "--seed", "0"]
    assert main(["train", *task, *settings, "-n", "128", "--eval-freq", "64", "--eval-episodes", "60"]) == 0
    (folder,) = RunFolder.within(tmp_path / "logs")
    assert np.load(folder.evaluations)["results"][-1].mean() == pytest.approx(0.5, abs=0.15)
    assert load(folder.best_model).num_timesteps == 128
    assert main(["eval", *task, "--json", "scores.json"]) == 0
    (run,) = json.loads((tmp_path / "scores.json").read_text())["runs"]
    assert np.mean(list(run["returns"].values()), axis=1) == pytest.approx([0.5, 0.5], abs=0.15)


def test_so_is_the_rule_that_a_plot_shows_beside_it():
    rule = Baseline("high", lambda seen: dict.fromkeys(seen, 1))
    assert rule.evaluation_return(make_vec_env(duel), 60, 0, lambda: True) == pytest.approx(0.5, abs=0.15)
