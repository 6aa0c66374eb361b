"""Baselines in ``eval`` and ``plot``, and the panels of ``plot``."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from sb3_marl.cli import main
from sb3_marl.experiments import baselines, plots
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.runs import Run
from tests.games import Game, one_shot, team

HERE = "tests.experiments.test_baselines"
ENV = f"{HERE}:wages"
RULE = f"{HERE}:works"
LOTTERY = f"{HERE}:lottery"


def wages(bonus=0):
    """In each of five steps, a cat gets its action plus the bonus, and the mouse loses its own action."""

    def pay(game, agent):
        action = float(game.actions[agent][0])
        return -action if agent == "mouse" else action + bonus

    return Game(team("cat_0", "cat_1", "mouse"), pay=pay)


def lottery():
    """Returns depend on the episode alone, so all teams score the same if they play the same episodes."""
    return Game(pay=lambda game, agent: game.rng.random())


def duel():
    return one_shot(team("p_0", "p_1", action=spaces.Discrete(2)), lambda game, agent: lead(game.actions, agent))


def lead(actions, agent):
    return float(2 * actions[agent] - sum(actions.values()))


class Maze(Game):
    """An episode only ends when an agent repeats its action, which a random one never does."""

    def __init__(self):
        super().__init__(team("a"))

    def step(self, actions):
        self.length = self.t + 1 if actions["a"] == self.actions.get("a") else np.inf
        return super().step(actions)


def works(observations):
    print("A rule may talk.")
    return dict.fromkeys(observations, [0.5])


def high(observations):
    return dict.fromkeys(observations, 1)


def crashes(observations):
    return observations["nobody"]


def forgets(observations):
    return {}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def panels(monkeypatch):
    """For each panel of the last plot, by title and y label, the y values of its lines, by label."""
    drawn = {}

    def record(figure, path):
        drawn.clear()
        for axes in figure.axes:
            labels = [text.get_text().replace("\n", " ") for text in axes.get_legend().texts]
            values = [list(line.get_ydata()) for line in axes.lines]
            drawn[axes.get_title().rpartition(": ")[2], axes.get_ylabel()] = dict(zip(labels, values, strict=True))

    monkeypatch.setattr(plots, "save_figure", record)
    return drawn


def train(env, *flags):
    assert main(["train", "--env", env, "-n", "10", *flags]) == 0


def tables(command, *flags):
    assert main([command, "logs", "--csv", "out.csv", "--json", "out.json", *flags]) == 0
    return list(csv.DictReader(Path("out.csv").read_text().splitlines())), json.loads(Path("out.json").read_text())


def test_eval_scores_a_rule_once_for_each_form_of_the_env(capsys):
    train(ENV, "--seed", "0")
    train(ENV, "--seed", "1")
    train(ENV, "--seed", "0", "--env-kwargs", "bonus:2")
    rows, content = tables("eval", "--env", ENV, "--episodes", "2", "--baseline", RULE, "--baseline", RULE)
    assert [(row["variant"], row["role"], row["runs"], float(row["iqm"])) for row in rows if row["algo"] == RULE] == [
        ("bonus=default", "cat", "1", 2.5),
        ("bonus=default", "mouse", "1", -2.5),
        ("bonus=2", "cat", "1", 12.5),
        ("bonus=2", "mouse", "1", -2.5),
    ]
    assert [row["variant"] for row in rows if row["algo"] == "random"] == ["bonus=default"] * 2 + ["bonus=2"] * 2
    assert [run["algo"] for run in content["runs"]] == ["maddpg"] * 3
    assert "may talk" not in capsys.readouterr().out


def test_unasked_the_random_team_plays_the_same_episodes_and_changes_no_table(capsys):
    train(LOTTERY)
    flags = ["--env", LOTTERY, "--episodes", "3", "--seed", "4"]
    capsys.readouterr()
    rows, content = tables("eval", *flags)
    printed = capsys.readouterr()
    assert content["baselines"][0]["returns"] == content["runs"][0]["returns"]
    assert f"A random team on the same episodes of {LOTTERY}: a {float(rows[0]['return']):.2f}, b " in printed.err

    assert tables("eval", *flags, "--no-random") == (rows, content | {"baselines": []})
    assert capsys.readouterr() == (printed.out, "")
    asked, _ = tables("eval", *flags, "--baseline", "random")
    assert asked == [{"algo": algo, **row} for algo in ("maddpg", "random") for row in rows]


def test_a_random_team_that_never_ends_an_episode_is_left_out(monkeypatch, capsys):
    monkeypatch.setattr(baselines, "SECONDS_UNASKED", 0.0)
    train(f"{HERE}:Maze")
    _, content = tables("eval", "--env", f"{HERE}:Maze", "--episodes", "1")
    assert content["baselines"] == []
    assert "add --baseline random" in capsys.readouterr().err


def test_beside_a_league_a_rule_too_plays_against_random_agents():
    train(f"{HERE}:duel", "--algo", "league")
    _, content = tables("eval", "--env", f"{HERE}:duel", "--baseline", f"{HERE}:high", "--no-random")
    (rule,) = content["baselines"]
    assert rule["variant"] == "against random"
    # Against itself it would always draw. A random agent plays 0 half of the time.
    assert [np.mean(returns) for returns in rule["returns"].values()] == pytest.approx([0.5, 0.5], abs=0.15)


@pytest.mark.parametrize("command", ["eval", "plot"])
def test_a_bad_baseline_is_named_and_nothing_is_written(command, capsys):
    train(ENV)
    for name, message in [
        ("greedy", "takes random or module:function"),
        ("rules.py:greedy", "takes random or module:function"),
        ("no_such_module:rule", "No module named 'no_such_module'"),
        (f"{HERE}:missing", "has no attribute 'missing'"),
        (f"{HERE}:ENV", "is no function"),
        (f"{HERE}:crashes", f"--baseline {HERE}:crashes failed on {ENV}. It raised KeyError('nobody')"),
        (f"{HERE}:forgets", "gave no action for agent 'cat_0'"),
    ]:
        assert main([command, "logs", "--env", ENV, "--baseline", name, "--csv", "out.csv"]) == 1
        assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["logs"]


def test_cross_play_refuses_baselines(capsys):
    assert main(["eval", "logs", "--cross-play", "mouse", "--baseline", "random"]) == 1
    assert "a command of its own" in capsys.readouterr().err


def recorded(seed, rows, env=ENV, evaluations=None, **settings):
    folder = RunFolder.create("logs", "maddpg", env)
    Run("maddpg", env, seed, settings).describe_in(folder, {})
    folder.progress.write_text(f"timesteps,seconds,ep_rew_mean,ep_rew/cat_0,ep_rew/cat_1,ep_rew/mouse\n{rows}")
    if evaluations:
        np.savez(folder.evaluations, timesteps=list(evaluations), results=list(evaluations.values()))
    return folder


def test_plot_draws_a_rule_for_each_role_and_form_of_the_env(panels):
    recorded(0, "10,1,0,1,2,3\n", evaluations={10: [0]})
    recorded(0, "10,1,0,1,2,3\n", env_kwargs={"bonus": 2})
    rows, content = tables("plot", "--env", ENV, "--episodes", "1", "--baseline", RULE, "--no-random")
    lines = {panel: {name.split()[-1]: y for name, y in own.items() if RULE in name} for panel, own in panels.items()}
    assert lines == {
        ("cat", "return while exploring"): {"bonus=default": [2.5] * 2, "bonus=2": [12.5] * 2},
        ("mouse", "return while exploring"): {"bonus=default": [-2.5] * 2, "bonus=2": [-2.5] * 2},
        ("all agents", "return in evaluation"): {"bonus=default": pytest.approx([2.5 / 3] * 2)},
    }
    assert [(row["steps"], float(row["iqm"])) for row in rows if row["algo"] == RULE] == [
        ("", value) for value in (2.5, -2.5, 12.5, -2.5)
    ]
    assert len(content["baselines"]) == 5


def test_the_line_beside_evaluations_is_of_their_episodes(panels):
    for seed in "01":
        train(LOTTERY, "--seed", seed, "--eval-freq", "5", "--eval-episodes", "3")
    rows, _ = tables("plot", "--env", LOTTERY, "--episodes", "1")
    lines = panels["all agents", "return in evaluation"]
    assert lines["random"] == pytest.approx(lines["maddpg (2 runs)"][:2])
    assert {row["algo"] for row in rows} == {"maddpg"}


def test_plot_imports_no_env_that_a_folder_names(tmp_path, panels, capsys):
    (tmp_path / "strangers_env.py").write_text("from tests.games import Game")
    folder = recorded(0, "10,1,0,1,2,3\n", env="strangers_env:Game")
    assert main(["plot", "logs"]) == 0
    assert "Leaving out the random team" in capsys.readouterr().err
    for flags in ([], ["--env", "Pendulum-v1"]):
        assert main(["plot", str(folder.path), "--baseline", "random", *flags]) == 1
        assert "If you trust it, pass it as --env" in capsys.readouterr().err
    assert "strangers_env" not in sys.modules


def test_evaluations_are_pooled_over_seeds_by_steps_or_seconds(panels):
    recorded(0, "20,2,0,0,0,0\n40,6,0,0,0,0\n", evaluations={10: [0, 2], 30: [4, 6], 40: [9, 9]})
    recorded(1, "20,2,0,0,0,0\n40,6,0,0,0,0\n", evaluations={10: [3, 3], 30: [6, 8]})
    for x_axis, ends in (("steps", [10, 30]), ("seconds", [1, 4])):
        rows, content = tables("plot", "-x", x_axis)
        first, *_, last = content["evaluations"]
        assert [[point[key] for key in (x_axis, "low", "iqm", "high")] for point in (first, last)] == [
            [ends[0], 1, 2, 3],
            [ends[1], 5, 6, 7],
        ]
        assert {float(row["iqm"]) for row in rows} == {0}
    (curve,) = panels["all agents", "return in evaluation"].values()
    assert (curve[0], curve[-1]) == (2, 6)


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_damaged_or_pickled_evaluations_are_left_out(panels, capsys):
    recorded(0, "10,1,0,0,0,0\n", evaluations={10: [LeavesATrace()]})
    recorded(1, "10,1,0,0,0,0\n").evaluations.write_bytes(b"PK\x03\x04 and no more")
    tables("plot")
    assert capsys.readouterr().err.count("evaluations.npz, which is not as") == 2
    assert list(panels) == [("all agents", "return while exploring")]
    assert not Path("unpickled").exists()


def test_a_shared_reward_gets_one_panel_and_keeps_its_rows(panels):
    recorded(0, "10,1,3,3,3,3\n20,2,4,4,4,4\n")
    rows, _ = tables("plot")
    assert [agents for agents, _ in panels] == ["all agents"]
    assert tables("plot", "--by", "role")[0] == rows
    assert [agents for agents, _ in panels] == ["cat", "mouse"]
    recorded(1, "10,1,3,3,3,3\n20,2,4,3,3,6\n")
    tables("plot")
    assert [agents for agents, _ in panels] == ["cat", "mouse"]
