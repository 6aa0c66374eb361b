"""``--track`` and the output formats, with W&B offline and MLflow on a local store."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.logger import Logger

from sb3_marl import evaluate_agents, evaluate_offline, load
from sb3_marl.cli import main, sweep
from sb3_marl.imitation import record_demonstrations
from sb3_marl.tracking import MLflowOutputFormat, WandbOutputFormat
from tests.games import Game, team
from tests.sharing.wandb_files import offline_runs

ENV = "batched/simple_spread"
RUN = Path("logs/mappo/batched-simple_spread_1")
TRAIN = f"train --algo mappo --env {ENV} --seed 3 -n 100 -params n_envs:2 n_steps:20 n_epochs:1 gamma:0.5".split()
EVALUATING = ["--eval-freq", "50", "--eval-episodes", "2"]


def runs_in(client, experiment="sb3-marl"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def curve(client, run, key):
    return {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, key)}


def check_against_the_folder(curve_of):
    """All that ``progress.csv`` and ``evaluations.npz`` hold is in the tracked run too, and so is the final score."""
    progress = pd.read_csv(RUN / "progress.csv", index_col="timesteps")
    logged = [name for name in progress if "/" in name and not name.startswith("ep_rew")]
    assert any(name.startswith("train/") for name in logged)
    for column, key in [("ep_rew_mean", "rollout/ep_rew_mean"), *zip(logged, logged, strict=True)]:
        written = progress[column].dropna()
        # An evaluation dumps the logs between two rows of the file, which then shows them at its next row.
        tracked = pd.Series(curve_of(key)).sort_index()
        assert tracked.asof(written.index).tolist() == pytest.approx(written.tolist(), rel=1e-5), key
    with np.load(RUN / "evaluations.npz") as file:
        evaluations = dict(zip(file["timesteps"].tolist(), file["results"].mean(axis=1), strict=True))
    assert len(evaluations) == 3
    assert curve_of("eval/mean_reward") == pytest.approx(evaluations)
    final = evaluate_agents(load(RUN), ENV, 2, seed=10_000)
    assert curve_of("final/mean_reward")[150] == pytest.approx(final.mean)


def test_mlflow_gets_a_run_that_goes_on_when_it_is_resumed(mlflow_store):
    flags = ["--track", "mlflow", "--track-project", "mine", "--track-group", "seeds", "--track-tags", "first"]
    assert main([*TRAIN, *EVALUATING, *flags]) == 0
    assert main(["train", "--resume", str(RUN), "-n", "150"]) == 0
    (run,) = runs_in(mlflow_store, "mine")
    assert (run.info.status, run.info.run_name) == ("FINISHED", f"{ENV}__mappo__3")
    settings = {"algo": "mappo", "env": ENV, "seed": "3", "gamma": "0.5", "policy_kwargs.optimizer_class": "Adam"}
    assert settings.items() | {("n_timesteps", "100")} <= run.data.params.items()
    assert {"group": "seeds", "first": "", "n_timesteps": "150"}.items() <= run.data.tags.items()
    check_against_the_folder(lambda key: curve(mlflow_store, run, key))

    assert main(["train", "--resume", str(RUN), "-n", "160", "--track-project", "other"]) == 1
    assert main(["train", "--resume", str(RUN), "-n", "200", "--track", "none"]) == 0
    assert max(curve(mlflow_store, run, "rollout/ep_rew_mean")) == 150


@pytest.mark.usefixtures("offline_wandb")
def test_wandb_takes_rl_zoos_flags_and_goes_on_under_the_same_id():
    flags = ["--track", "--wandb-project-name", "mine", "--wandb-entity", "us", "--wandb-group", "seeds", "-tags", "a"]
    assert main([*TRAIN, *EVALUATING, *flags]) == 0
    assert main([*TRAIN, *flags, "--resume", "-n", "150"]) == 0
    first, second = offline_runs()
    for part in (first, second):
        run = part.run
        assert (run.run_id, run.project, run.entity, run.run_group) == (first.run.run_id, "mine", "us", "seeds")
        assert (list(run.tags), part.exit_code, part.x_axes) == (["a"], 0, {"*": "global_step"})
    assert (first.config["gamma"], first.config["n_timesteps"], second.config["n_timesteps"]) == (0.5, 100, 150)
    check_against_the_folder(lambda key: first.curve(key) | second.curve(key))


def test_a_missing_login_is_refused_before_training(offline_wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    assert main([*TRAIN, "--track", "wandb"]) == 1
    assert "Run wandb login" in capsys.readouterr().err
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--track wandb", "pip install 'sb3_marl[wandb]'"),
        ("--track mlflow", "pip install 'sb3_marl[mlflow]'"),
        ("--wandb-project-name mine", "Add --track"),
        ("--track mlflow --wandb-entity us", "Only W&B has entities"),
    ],
)
def test_a_missing_library_or_a_stray_flag_is_refused_before_training(flags, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    Path("sweep.yml").write_text(f"algos: [mappo]\nenvs: [{ENV}]\nseeds: [0]")
    for command in (TRAIN, ["sweep", "sweep.yml"], ["train", "--table", "logs.csv"]):
        assert main([*command, *flags.split()]) == 1
        assert message in capsys.readouterr().err
    assert not Path("logs").exists()


def test_a_server_that_refuses_the_user_is_reported_before_training(mlflow_store, server, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    assert main([*TRAIN, "--track", "mlflow"]) == 1
    assert "MLFLOW_TRACKING_TOKEN" in capsys.readouterr().err
    assert not Path("logs").exists()


def ending(how):
    """An env whose third step ends the run."""

    def pay(game, agent):
        if len(game.history) == 3 and agent == "a":
            if how == "error":
                raise ValueError("The simulator has crashed.")
            signal.raise_signal(signal.SIGTERM)
        return 1.0

    return Game(pay=pay)


@pytest.mark.parametrize(("how", "code", "status"), [("signal", 143, "KILLED"), ("error", 1, "FAILED")])
def test_the_status_says_how_a_run_has_ended(how, code, status, mlflow_store):
    assert main(f"train --env {__name__}:ending --env-kwargs how:{how} -n 50 --track mlflow".split()) == code
    (run,) = runs_in(mlflow_store)
    assert run.info.status == status
    assert "final/mean_reward" not in run.data.metrics


def test_the_final_score_has_the_envs_numbers(mlflow_store):
    assert main(["train", "--env", "tests.sharing.test_cards:costly", "-n", "5", "--track", "mlflow"]) == 0
    (run,) = runs_in(mlflow_store)
    assert (run.data.metrics["final/mean_reward"], run.data.metrics["final/env/_b_cost"]) == (5, 10)


def test_a_sweep_tracks_each_run_with_its_score_and_groups_the_seeds(mlflow_store, monkeypatch):
    monkeypatch.setattr(sweep, "in_processes", lambda jobs, _: ((n, job.carry_out(bool)) for n, job in enumerate(jobs)))
    settings = "{n_timesteps: 50, n_envs: 2}"
    Path("sweep.yml").write_text(f"algos: [mappo]\nenvs: [{ENV}]\nseeds: [0, 1]\nname: short\nsettings: {settings}")
    assert main(["sweep", "sweep.yml", "--episodes", "3", "--track", "mlflow"]) == 0
    runs = {run.data.params["seed"]: run for run in runs_in(mlflow_store)}
    assert [run.data.tags["group"] for run in runs.values()] == [f"{ENV}__mappo__short"] * 2
    returns = json.loads((RUN / "scores.json").read_text())
    assert runs["0"].data.metrics["final/mean_reward"] == pytest.approx(np.mean(list(returns.values())))


def test_a_run_from_logs_is_tracked_by_update_with_its_estimate(mlflow_store, monkeypatch):
    monkeypatch.setitem(evaluate_offline.__kwdefaults__, "n_updates", 2)
    record_demonstrations("random", Game(), 6).save("steps.npz")
    assert main(["train", "--table", "steps.npz", "-n", "3", "--track", "mlflow", "--verbose", "0"]) == 0
    (run,) = runs_in(mlflow_store)
    assert list(curve(mlflow_store, run, "train/critic_loss")) == [1, 2, 3]
    assert (run.info.status, run.data.metrics["final/logged_mean"]) == ("FINISHED", 5)


def test_the_format_serves_a_logger_whatever_the_agents_are_called(mlflow_store, make_model):
    agents = ["..", "a b", "a?b", "a_b_1", "x" * 300]
    model = make_model(Game(team(*agents)))
    with MLflowOutputFormat({"rate": model.learning_rate, "kwargs": {"..": Path("a")}, "x(y)": lambda: 0}) as output:
        model.set_logger(Logger(None, [output]))
        model.logger.record("secret", 1.0, exclude="mlflow")
        model.logger.record("text", "skipped")
        model.learn(10, log_interval=1)
    (run,) = runs_in(mlflow_store)
    returns = [value for key, value in run.data.metrics.items() if key.startswith("rollout/ep_rew/")]
    assert (run.info.run_id, run.info.status, returns) == (output.run_id, "FINISHED", [5] * len(agents))
    assert not {"secret", "text"} & run.data.metrics.keys()
    assert f"start={model.learning_rate}" in run.data.params["rate"]


def test_a_store_that_fails_for_a_while_neither_ends_training_nor_loses_a_row(mlflow_store):
    with MLflowOutputFormat() as output:
        Path("mlruns").rename("away")
        with pytest.warns(UserWarning, match="Training goes on") as warned:
            [output.write({"x": step}, {}, step) for step in (1, 2)]
        Path("away").rename("mlruns")
        output.write({"x": 3}, {}, 3)
    assert len(warned) == 1
    assert curve(mlflow_store, runs_in(mlflow_store)[0], "x") == {1: 1, 2: 2, 3: 3}


def test_wandb_keeps_timesteps_that_go_back_and_leaves_the_users_run_alone(offline_wandb):
    with offline_wandb.init(project="own") as own:
        with pytest.raises(KeyError), WandbOutputFormat() as output:  # noqa: PT012
            output.write({"x": 1}, {}, 200)
            output.write({"x": 2}, {}, 100)
            raise KeyError
        assert offline_wandb.run is own
        own.define_metric("y")
    ours = next(part for part in offline_runs() if part.run.run_id == output.run_id)
    assert (ours.run.project, ours.curve("x"), ours.exit_code) == ("sb3-marl", {200: 1, 100: 2}, 1)
