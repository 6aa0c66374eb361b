"""``--algo league`` and ``--algo mixed``."""

import csv
import json

import numpy as np
import pytest
import yaml
from gymnasium import spaces

from sb3_marl import IDDPG, IDQN, IPPO, League, evaluate_agents, load, make_vec_env
from sb3_marl.cli import main
from sb3_marl.experiments.jobs import Ended, jobs_in
from sb3_marl.experiments.sweep_files import read_sweep
from tests.games import one_shot, team
from tests.helpers import same_weights

LEAGUE = "{n_envs: 4, n_steps: 12, batch_size: 48, n_epochs: 1, snapshot_interval: 40, pool_size: 2, ent_coef: 0.1}"
MIXED = """
n_envs: 4
env_kwargs: {max_cycles: 5}
teams:
  adversary_*: {algorithm: ddpg, learning_starts: 20, batch_size: 8, buffer_size: 400, gradient_steps: 1}
  agent_*: {algorithm: IPPO, n_steps: 12, batch_size: 48, n_epochs: 1, policy_kwargs: {activation_fn: Tanh}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "league.yml").write_text(LEAGUE)
    (tmp_path / "mixed.yml").write_text(MIXED)


def train(algo, env, *flags):
    return main(["train", "--algo", algo, "--env", env, "--conf-file", f"{algo}.yml", "--seed", "0", *flags])


@pytest.mark.parametrize(
    ("algo", "task", "classes", "steady"),
    [
        ("league", "tictactoe", [IPPO, IPPO], ["-params", "learning_rate:0.001"]),
        ("mixed", "simple_push", [IDDPG, IPPO], []),
    ],
)
def test_a_run_resumes_exactly_and_the_other_commands_take_it(tmp_path, algo, task, classes, steady):
    flags = [algo, f"batched/{task}", "--eval-freq", "64", "--eval-episodes", "3", *steady]
    assert train(*flags, "-n", "192", "-f", "unbroken") == 0
    assert train(*flags, "-n", "100", "--save-replay-buffer") == 0
    run = f"{algo}/batched-{task}_1"
    assert main(["train", "--resume", f"logs/{run}", "-n", "192"]) == 0

    resumed, unbroken = (load(f"{logs}/{run}/batched-{task}") for logs in ("logs", "unbroken"))
    assert [type(resumed.model_for(agent)[0]) for agent in resumed.agents] == classes
    assert all(same_weights(resumed.model_for(agent)[0], unbroken.model_for(agent)[0]) for agent in resumed.agents)
    results = [np.load(f"{logs}/{run}/evaluations.npz")["results"] for logs in ("logs", "unbroken")]
    assert results[0].shape == (3, 3)
    assert results[0].any()
    assert np.array_equal(*results)

    assert main(["enjoy", f"logs/{run}", "--load-best", "-n", "3", "--gif", "film.gif"]) == 0
    assert main(["export", f"logs/{run}", "--agent", resumed.agents[1]]) == 0
    assert main(["plot"]) == 0
    assert main(["tournament", f"logs/{run}", "random", "--episodes", "2"]) == 0


def higher_number():
    def pay(game, agent):
        return np.sign(2 * game.actions[agent] - sum(game.actions.values()))

    return one_shot(team("p_0", "p_1", action=spaces.Discrete(3)), pay)


def test_a_sweep_scores_a_league_against_a_random_player(tmp_path):
    settings = {"n_timesteps": 400, "n_steps": 20, "batch_size": 40, "learning_rate": 0.02, "ent_coef": 0}
    block = {"algos": "league", "envs": "tests.cli.test_contests:higher_number", "seeds": [0], "settings": settings}
    (tmp_path / "sweep.yml").write_text(yaml.dump(block))
    (job,) = jobs_in(read_sweep("sweep.yml", True), "logs", 150, "cpu", 1)
    assert job.carry_out(bool) == Ended()
    # The highest number beats two of the three, and draws with the third.
    scores = json.loads(job.folder.scores.read_text())
    assert [np.mean(returns) for returns in scores.values()] == pytest.approx([2 / 3, 2 / 3], abs=0.13)

    flags = ["--env", block["envs"], "--episodes", "150", "--seed", "10000", "--csv", "scores.csv"]
    assert main(["eval", "--algo", "league", *flags]) == 0
    first_row = next(csv.DictReader((tmp_path / "scores.csv").open()))
    assert float(first_row["return"]) == pytest.approx(np.mean(scores["p_0"]))


def test_tuned_settings_only_apply_to_the_algorithm_they_were_tuned_for(tmp_path, monkeypatch):
    tuned = {"algorithm": "ippo", "n_envs": 2, "n_epochs": 7}
    monkeypatch.setattr("sb3_marl.experiments.methods.tuned_settings", lambda name, env: dict(tuned))
    (tmp_path / "s.yml").write_text(
        "{algos: league, envs: batched/tictactoe, seeds: [0], grid: {algorithm: [IPPO, idqn]}}"
    )
    assert [run.settings for run in read_sweep("s.yml", True)] == [
        {"algorithm": "IPPO", "n_envs": 2, "n_epochs": 7},
        {"algorithm": "idqn", "n_envs": 2},
    ]
    assert (
        main(["train", "--algo", "league", "--env", "batched/tictactoe", "-n", "2", "-params", "algorithm:idqn"]) == 0
    )
    assert type(load("logs/league/batched-tictactoe_1/batched-tictactoe").model_for("player_2")[0]) is IDQN


@pytest.mark.parametrize(
    ("algo", "setting", "message"),
    [
        ("league", "pool_sise:3", "Did you mean 'pool_size'"),
        ("league", "gamma:2", "gamma must be"),
        ("league", "self_play:2", "self_play must be"),
        ("league", "algorithm:league", "must name one algorithm"),
        ("mixed", "teams:ippo", "needs the setting teams"),
        ("mixed", "gamma:0.9", "MixedTeams has no argument 'gamma'"),
        ("mixed", "teams:{'*': {gamma: 0.9}}", "The algorithm of teams['*'] must name"),
        ("mixed", "teams:{'*': {algorithm: ippo, gama: 0.9}}", "teams['*']: IPPO has no argument 'gama'"),
        ("mixed", "teams:{agent_0: ippo}", "no algorithm for 'adversary_0'"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(tmp_path, capsys, algo, setting, message):
    assert train(algo, "batched/simple_push", "-params", setting) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "logs").exists()


def test_a_runs_settings_cannot_import_an_algorithm(tmp_path, capsys):
    assert train("league", "batched/tictactoe", "-n", "4") == 0
    run = tmp_path / "logs/league/batched-tictactoe_1"
    (tmp_path / "intruder.py").write_text("raise SystemExit('imported')")
    (run / "batched-tictactoe/config.yml").write_text("algorithm: intruder:Class")
    for command in (["train", "--resume"], ["eval"], ["play"]):
        assert main([*command, str(run)]) == 1
        assert "add --import intruder" in capsys.readouterr().err


def test_a_league_is_driven_through_its_model_in_either_seat():
    env = make_vec_env("batched/connect_four")
    league = League(IPPO, env, policy="MlpLstmPolicy", seed=0)
    model, seat = league.model_for("player_1")
    as_league, as_model = (evaluate_agents(policy, env, 5, False, 0) for policy in (league, (model, seat)))
    assert as_league.lengths.tolist() == as_model.lengths.tolist()
