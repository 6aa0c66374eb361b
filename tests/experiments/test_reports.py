"""``sb3-marl plot`` and ``eval``, and the statistics behind them."""

import csv
import json
import sys

import numpy as np
import pytest

from sb3_marl import evaluate_agents, load
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.runs import Run
from sb3_marl.experiments.tables import Table
from tests.experiments.envs import hunt

ENV = "tests.experiments.envs:hunt"


def test_the_interquartile_mean_ignores_a_quarter_at_each_end():
    assert interquartile_mean(np.array([900, 1, 2, 3, 6, -50, 0, 7])) == 3
    assert interquartile_mean(np.array([[0, 9], [3, 0], [9, 0]])).tolist() == [4, 3]


def test_the_interval_is_as_wide_as_the_means_spread():
    samples = np.random.default_rng(0).normal(size=(40, 60))
    low, high = bootstrap_interval(samples)
    # On normal data, the interquartile mean has 1.19 times the variance of the mean.
    assert np.mean(high - low) == pytest.approx(2 * 1.96 * (1.19 / 40) ** 0.5, rel=0.06)
    assert np.mean((low < 0) & (high > 0)) > 0.85


def test_a_table_aligns_numbers_and_wide_letters_and_shows_names_as_they_are():
    table = Table(["agent", "unused", "return"], [["[b]:smile:", None, -1.5], ["日本", "", 1234.567], ["a\n", "", 7]])
    assert str(table).splitlines() == [
        "agent        return",
        "----------  -------",
        "[b]:smile:    -1.50",
        "日本        1234.57",
        "'a\\n'             7",
    ]


@pytest.fixture
def finished_unless_seed_9(monkeypatch):
    monkeypatch.setattr(RunFolder, "is_finished", lambda folder: folder.arguments()["seed"] != 9)


def recorded(logs, seed, rows, variant="", **settings):
    Run("maddpg", "chase", seed, settings, variant).describe_in(folder := RunFolder.create(logs, "maddpg", "chase"), {})
    folder.progress.write_text(f"timesteps,seconds,ep_rew_mean,ep_rew/cat_0,ep_rew/cat_1,ep_rew/mouse_0\n{rows}")


def plotted(logs, *flags):
    assert main(["plot", str(logs), "-o", str(logs / "curves.svg"), "--csv", str(logs / "curves.csv"), *flags]) == 0
    return list(csv.DictReader((logs / "curves.csv").open()))


@pytest.mark.usefixtures("finished_unless_seed_9")
def test_curves_pool_seeds_where_all_of_them_ran(tmp_path):
    recorded(tmp_path, 0, "10,1,99,99,99,99\n")  # The next run repeats its seed.
    recorded(tmp_path, 0, "10,1,0,0,2,5\n20,2,1,2,4,5\n30,3,1")
    recorded(tmp_path, 1, "10,2,2,4,nan,7\n30,6,4,8,8,7\n", env_kwargs={})
    recorded(tmp_path, 2, "")
    cats = [row for row in plotted(tmp_path) if row["agents"] == "cat"]
    assert [[float(row[key]) for key in ("steps", "low", "iqm", "high")] for row in (cats[0], cats[-1])] == [
        [10, 1, 2.5, 4],
        [20, 3, 4.5, 6],
    ]
    (row,) = plotted(tmp_path, "--by", "team", "-x", "seconds")
    assert [float(row[key]) for key in ("seconds", "iqm", "runs")] == [2, 1.5, 2]
    assert {row["agents"] for row in plotted(tmp_path, "--by", "agent")} == {"cat_0", "cat_1", "mouse_0"}


@pytest.mark.usefixtures("finished_unless_seed_9")
def test_other_settings_are_other_curves_and_names_stay_text(tmp_path):
    recorded(tmp_path, 0, "1,1,0,0,0,0\n", gamma=0.5)
    recorded(tmp_path, 1, "1,1,0,0,0,0\n")
    recorded(tmp_path, 0, "1,1,0,0,0,0\n", variant=r"=1+$\nonsense$", gamma=0.7)
    recorded(tmp_path, 9, "1,1,0,0,0,0\n")
    assert [row["variant"] for row in plotted(tmp_path, "--by", "team")] == [
        "gamma=0.5",
        "gamma=default",
        r"'=1+$\nonsense$",
        "gamma=default unfinished",
    ]
    assert r"maddpg =1+$\nonsense$" in (tmp_path / "curves.svg").read_text()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for seed in "01":
        assert main(["train", "--env", ENV, "--seed", seed, "-n", "10", "-f", str(folder)]) == 0
    return folder


def test_cross_play_lets_the_row_drive_the_named_side(logs, tmp_path):
    flags = ["--env", ENV, "--episodes", "2", "--cross-play", "prey_*", "--json", str(tmp_path / "table.json")]
    assert main(["eval", str(logs), *flags]) == 0
    models = [load(run.model) for run in RunFolder.within(logs)]
    expected = [
        [
            evaluate_agents({"prey_*": row, "hunter_*": column}, hunt, 2, seed=0).returns["prey_0"].mean()
            for column in models
        ]
        for row in models
    ]
    assert expected[0][1] != expected[1][0]
    table = json.loads((tmp_path / "table.json").read_text())["table"]
    assert [[row["with 1"], row["with 2"]] for row in table] == expected


def test_runs_of_different_envs_stay_apart_in_one_env_and_an_empty_run_hides_nothing(tmp_path, capsys):
    for seed, env in enumerate(("batched/simple_push", "mpe/simple_push-v3")):
        assert main(["train", "--env", env, "--seed", str(seed), "-n", "2", "-f", str(tmp_path)]) == 0
    flags = ["--env", "batched/simple_push", "--episodes", "1", "--json", str(tmp_path / "a.json")]
    assert main(["eval", str(tmp_path), *flags]) == 0
    assert [row["runs"] for row in json.loads((tmp_path / "a.json").read_text())["table"]] == [1] * 4
    assert main(["eval", str(tmp_path), "--algo", "mappo"]) == 1
    RunFolder.create(tmp_path, "maddpg", "batched/simple_push")
    assert main(["eval", "-f", str(tmp_path), *flags]) == 0


def test_one_teams_table_as_files(logs, tmp_path):
    files = ["--csv", str(tmp_path / "a.csv"), "--json", str(tmp_path / "a.json")]
    assert main(["eval", "--env", ENV, "-f", str(logs), "--episodes", "2", *files]) == 0
    expected = evaluate_agents(RunFolder.within(logs)[-1].model, hunt, 2, seed=0).returns["hunter_1"]
    assert json.loads((tmp_path / "a.json").read_text())["runs"][0]["returns"]["hunter_1"] == expected.tolist()
    assert float(list(csv.DictReader((tmp_path / "a.csv").open()))[1]["return"]) == expected.mean()


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("onnx", "onnx", "export --agent agent_0"),
        ("imageio_ffmpeg", "video", "enjoy --mp4 film.mp4"),
        ("optuna", "tune", "tune --env Pendulum-v1"),
        ("distributed", "dask", "sweep sweep.yml --scheduler tcp://127.0.0.1:1"),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(module, extra, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "sweep.yml").write_text("{algos: ddpg, envs: Pendulum-v1, seeds: [0]}")
    assert main(command.split()) == 1
    assert f"pip install 'sb3_marl[{extra}]'" in capsys.readouterr().err
