"""The env's own numbers, wherever teams are compared."""

import json

import numpy as np
import pytest
from pettingzoo import AECEnv
from stable_baselines3.common.vec_env import VecFrameStack

from examples.charging import Depot
from sb3_marl import MAPPO, evaluate_agents, make_vec_env
from sb3_marl.cli import main
from tests.games import LINE, UNIT, Game

DEPOT = "examples.charging:Depot"


def test_sums_largest_values_and_shares_on_paper():
    """Only a reports a loss, and only in every other episode. Agent b leaves after two steps."""

    def inform(game, agent):
        is_odd = (len(game.history) - 1) // 3 % 2
        return {"step": game.t} | ({"loss": -game.t} if agent == "a" and is_odd else {})

    result = evaluate_agents("random", Game(length=3, inform=inform, stays={"b": (0, 2)}), 4)
    assert {agent: own.tolist() for agent, own in result.infos["step"].items()} == {"a": [6] * 4, "b": [3] * 4}
    assert {agent: own.tolist() for agent, own in result.infos["loss"].items()} == {"a": [0, -6, 0, -6]}
    assert result.info_maxima["step"]["b"].tolist() == [2] * 4
    assert [line.split() for line in repr(result).splitlines()[-2:]] == [
        ["step", "4.5", "3", "100.0%"],
        ["loss", "-3", "0", "50.0%"],
    ]
    assert result.keeps_limits


class StandingInfos(AECEnv):
    """Each of four moves costs its mover 1, which stays in its info while the other moves."""

    metadata = {}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return UNIT

    def observe(self, agent):
        return np.ones(1, np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.agent_selection = "a"
        self.n_moves = 0
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.infos[self.agent_selection] = {"cost": 1}
        self.n_moves += 1
        self.terminations = dict.fromkeys("ab", self.n_moves == 4)
        self.agent_selection = "ab"[self.n_moves % 2]


def test_a_number_that_stands_while_its_agent_waits_counts_once():
    sums = evaluate_agents("random", StandingInfos(), 2).infos["cost"]
    assert [own.tolist() for own in sums.values()] == [[2, 2], [2, 2]]


def test_a_batched_tasks_numbers_are_the_same_through_a_wrapper():
    plain, wrapped = (
        evaluate_agents("random", wrap(make_vec_env(Depot, 2)), 2, seed=0).infos["overload"]["charger_1"]
        for wrap in (lambda env: env, lambda env: VecFrameStack(env, 2))
    )
    assert plain.tolist() == wrapped.tolist() != [0, 0]


@pytest.mark.parametrize(
    ("infos", "message"),
    [
        ({"overload": np.zeros((2, 6))}, "must return .role: .key: array"),
        ({"charger": {"overload": np.zeros(2)}}, "agent_infos.. returned shape"),
        ({"charger": {"overload": np.full((2, 6), np.nan)}}, "holds NaN"),
    ],
)
def test_a_batched_tasks_faulty_infos_are_refused(infos, message):
    env = make_vec_env(Depot, 2)
    env.unwrapped.agent_infos = lambda: infos
    with pytest.raises(ValueError, match=message):
        evaluate_agents("random", env, 1)


def test_a_limit_on_a_cost_that_the_env_lacks_is_not_called_kept():
    result = evaluate_agents(MAPPO("MlpPolicy", Game(), cost_limits={"cost": 1}), Game(), 1)
    assert not result.keeps_limits
    assert "NOT CHECKED: no agent's info holds 'cost'" in repr(result)


def test_the_commands_show_the_numbers_and_a_broken_limit(tmp_path, capsys):
    settings = ["--hyperparams", "cost_limits:{overload: 0.001}", "n_envs:4", "n_steps:48", "n_epochs:1"]
    start = ["--algo", "ippo", "--env", DEPOT, "-f", str(tmp_path), "-n", "600"]
    assert main(["train", *start, *settings, "--seed", "0", "--eval-freq", "300", "--eval-episodes", "2"]) == 0
    printed = capsys.readouterr()
    assert "The limit on overload was NOT KEPT" in printed.out
    assert "There is no best model" in printed.out + printed.err
    (run,) = tmp_path.glob("ippo/*")
    assert not (run / "best_model.zip").exists()

    compared = [str(run), "--env", DEPOT, "--episodes", "2", "--baseline", "examples.charging:equal_shares"]
    assert main(["eval", *compared, "--json", str(tmp_path / "scores.json")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len([line for line in lines if " overload " in line and "%" in line]) == 3
    assert len([line for line in lines if "NOT KEPT" in line]) == 1
    records = json.loads((tmp_path / "scores.json").read_text())
    assert [records[kind][0]["infos"]["limits"][0]["is_kept"] for kind in ("runs", "baselines")] == [False, True]

    assert main(["report", *compared]) == 0
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("NOT KEPT", "equal_shares", "overload: largest", "overload: multiplier"))

    (tmp_path / "space.yml").write_text("gamma: [0.9, 0.99]")
    tuning = ["--space", str(tmp_path / "space.yml"), "--n-trials", "1", "--eval-episodes", "1", "--n-evaluations", "1"]
    assert main(["tune", *start, *settings, *tuning]) == 1
    printed = capsys.readouterr()
    assert "; overload " in printed.out
    assert "No trial has kept the cost_limits" in printed.err
