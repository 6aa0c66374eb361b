"""``--eval-freq`` in a run that stops and goes on."""

import os
import signal

import numpy as np
import pytest

from sb3_marl import evaluate_agents, load, make_vec_env
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.tasks.mpe.spread import Spread
from tests.helpers import same_weights
from tests.processes import fork_env_workers

SETTINGS = {
    "maddpg": ["learning_starts:8", "batch_size:4", "buffer_size:100", "gradient_steps:1", "train_freq:1"],
    "mappo": ["n_steps:2", "n_epochs:1", "batch_size:8"],
}


class Killed(BaseException):
    """Nothing is saved after it."""


def train(folder, algo, *flags):
    settings = ["n_envs:4", "learning_rate:0.05", *SETTINGS[algo]]
    task = ["--env", "batched/simple_spread", "--env-kwargs", "max_cycles:3", "--algo", algo, "--seed", "1"]
    (folder / "settings.yml").write_text("policy_kwargs: {net_arch: [8]}")
    task += ["--conf-file", str(folder / "settings.yml")]
    evaluating = ["--eval-freq", "8", "--eval-episodes", "2", "--save-freq", "12"]
    return main(["train", *task, *evaluating, "-n", "48", "-f", str(folder), "-params", *settings, *flags])


@pytest.fixture(scope="module")
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(folder, request.param) == 0
    return RunFolder.within(folder)[0]


# There are two steps of training, then three of an evaluation, and so on.
@pytest.mark.parametrize(
    ("unbroken", "how", "at_steps"),
    [
        pytest.param("maddpg", "signal", [16], id="between evaluations"),
        pytest.param("maddpg", "signal", [19, 24], id="in the same evaluation twice"),
        pytest.param("mappo", "signal", [19], id="in an evaluation that an update follows"),
        pytest.param("mappo", "kill", [21], id="killed with a later evaluation logged"),
    ],
    indirect=["unbroken"],
    scope="module",
)
def test_evaluations_and_best_model_are_those_of_the_unbroken_run(how, at_steps, unbroken, tmp_path, monkeypatch):
    advance = Spread.advance
    steps = []

    def advance_or_stop(task, actions):
        steps.append(task.num_envs)
        if len(steps) in at_steps and how == "kill":
            raise Killed
        if len(steps) in at_steps:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(task, actions)

    monkeypatch.setattr(Spread, "advance", advance_or_stop)
    algo = unbroken.arguments()["algo"]
    if how == "kill":
        with pytest.raises(Killed):
            train(tmp_path, algo)
    else:
        assert train(tmp_path, algo) == 143
    for _ in at_steps[1:]:
        assert train(tmp_path, algo, "--resume") == 143
    assert train(tmp_path, algo, "--resume") == 0

    (run,) = RunFolder.within(tmp_path)
    with np.load(run.evaluations) as ours, np.load(unbroken.evaluations) as theirs:
        assert ours["timesteps"].tolist() == [8, 16, 24, 32, 40, 48]
        assert {name: ours[name].tolist() for name in ours} == {name: theirs[name].tolist() for name in theirs}
        best_at = ours["timesteps"][ours["results"].mean(axis=1).argmax()]
    assert load(run.best_model).num_timesteps == best_at
    assert same_weights(load(run.best_model), load(unbroken.best_model))
    assert same_weights(load(run.model), load(unbroken.model))


@pytest.mark.parametrize(
    ("name", "is_damaged"), [("best_model.zip", True), ("evaluations.npz", True), ("evaluations.npz", False)]
)
def test_a_file_that_a_resumed_run_cannot_go_on_with_is_kept(name, is_damaged, tmp_path):
    assert train(tmp_path, "mappo", "-n", "8") == 0
    path = RunFolder.within(tmp_path)[0].path / name
    if is_damaged:
        path.write_bytes(path.read_bytes()[:-30])
    before = path.read_bytes()
    assert train(tmp_path, "mappo", "-n", "16", "--resume", "--eval-episodes", "2" if is_damaged else "3") == 0
    assert path.with_name(name.replace(".", ".old1.")).read_bytes() == before != path.read_bytes()


def test_an_evaluation_plays_the_episodes_of_evaluate_agents(tmp_path):
    assert train(tmp_path, "mappo", "-n", "8") == 0
    (run,) = RunFolder.within(tmp_path)
    env = make_vec_env("batched/simple_spread", env_kwargs=run.env_kwargs())
    returns = evaluate_agents(run.best_model, env, 2, seed=1 + 1_000_000).returns
    with np.load(run.evaluations) as saved:
        assert saved["results"][0] == pytest.approx(np.mean(list(returns.values()), axis=0))
        assert saved["ep_lengths"].tolist() == [[3, 3]]


def test_the_evaluation_env_gets_a_process_of_its_own_too(tmp_path, monkeypatch):
    fork_env_workers(monkeypatch)
    monkeypatch.setattr("tests.experiments.envs.games", ["a copy that this process holds"])
    flags = ["-n", "5", "--eval-freq", "5", "--eval-episodes", "1", "-params", "n_workers:1", "-f", str(tmp_path)]
    assert main(["train", "--env", "tests.experiments.envs:alone", *flags]) == 0
    assert RunFolder.within(tmp_path)[0].best_model.is_file()
