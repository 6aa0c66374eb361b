"""``--algo module:Class``, and registered names."""

import csv
import shutil
import sys

import pytest

from sb3_marl import load
from sb3_marl.cli import main
from sb3_marl.experiments.jobs import jobs_in
from sb3_marl.experiments.sweep_files import read_sweep
from tests.helpers import same_weights

MODULE = """
from sb3_marl import IPPO
from sb3_marl.algorithms import register_algorithm

class Patient(IPPO):
    def __init__(self, policy, env, patience=1, **settings):
        self.patience = patience
        super().__init__(policy, env, **settings)

register_algorithm(Patient, "patient")
"""
ALGO = "cli_plugin:Patient"
ENV = ["--env", "batched/simple_push"]
SMALL = ["--seed", "0", "--env-kwargs", "max_cycles:4", "-params", "n_steps:8", "batch_size:8", "n_epochs:1"]
RUN = "logs/cli_plugin-Patient/batched-simple_push_1"


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "cli_plugin.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("cli_plugin", None)


def train(*flags):
    return main(["train", "--algo", ALGO, *ENV, *SMALL, "patience:3", "--save-replay-buffer", *flags])


def test_a_users_class_trains_resumes_plays_exports_and_plots(tmp_path):
    assert train("-n", "16") == 0
    assert train("-n", "32", "--resume") == 0
    assert train("-n", "32", "-f", "unbroken") == 0
    model = load(f"{RUN}/batched-simple_push")
    assert (type(model).__name__, model.patience) == ("Patient", 3)
    assert same_weights(model, load(RUN.replace("logs", "unbroken") + "/batched-simple_push"))

    assert main(["eval", "--algo", ALGO, *ENV, "--episodes", "1"]) == 0
    assert main(["enjoy", RUN, "--algo", ALGO, "--no-render", "-n", "2"]) == 0
    assert main(["export", RUN, "--import", "cli_plugin", "--agent", "agent_0"]) == 0
    assert main(["plot", "--algo", ALGO, "--csv", "points.csv"]) == 0
    assert {row["algo"] for row in csv.DictReader((tmp_path / "points.csv").open())} == {ALGO}
    assert not [path for path in tmp_path.rglob("*") if ":" in path.name]


def test_a_runs_folder_cannot_import_its_algorithm(tmp_path, capsys):
    assert train("-n", "8") == 0
    del sys.modules["cli_plugin"]
    for command in (["eval", RUN], ["eval", "logs"], ["enjoy", RUN], ["export", RUN], ["train", "--resume", RUN]):
        assert main(command) == 1
        assert "If you trust it, add --import cli_plugin" in capsys.readouterr().err
    assert main(["plot"]) == 0

    # A sweep looks through the folders of its algorithm for runs that it can skip.
    shutil.copytree(RUN, "logs/ippo/batched-simple_push_1")
    (tmp_path / "s.yml").write_text("{algos: ippo, envs: batched/simple_push, seeds: [0], settings: {n_timesteps: 1}}")
    assert len(jobs_in(read_sweep("s.yml", True), "logs", 1, "cpu", 1)) == 1
    assert "cli_plugin" not in sys.modules
    assert main(["train", "--resume", RUN, "--import", "cli_plugin", "-n", "16"]) == 0


def test_a_sweeps_processes_and_a_search_find_it_by_either_name(tmp_path, capsys):
    settings = "{n_timesteps: 8, n_steps: 8, batch_size: 8, n_epochs: 1, patience: 2}"
    (tmp_path / "s.yml").write_text(
        f"{{algos: ['{ALGO}', patient], envs: batched/simple_push, seeds: [0], settings: {settings}}}"
    )
    assert main(["sweep", "s.yml", "--import", "cli_plugin", "--episodes", "1", "-j", "1"]) == 0
    assert {row["algo"] for row in csv.DictReader((tmp_path / "logs/s-scores.csv").open())} == {ALGO, "patient"}

    (tmp_path / "space.yml").write_text("patience: [4]")
    flags = ["-n", "8", "--n-trials", "1", "--eval-episodes", "1", "--space", "space.yml"]
    assert main(["tune", "--algo", ALGO, *ENV, *flags, *SMALL]) == 0
    assert "patience: 4" in (tmp_path / "logs/cli_plugin-Patient/batched-simple_push_tuning/study/best.yml").read_text()
