"""A signal ends a command whose env does not answer, with its model saved and no process left."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from sb3_marl import load
from sb3_marl.cli import main
from sb3_marl.experiments import signals
from sb3_marl.experiments.folders import RunFolder
from tests.processes import FORK_SERVER

ENV = "tests.experiments.envs:sticking"
SETTINGS = "n_timesteps: 40, learning_starts: 100, buffer_size: 100"


def command_in_this_process(folder, command, flags, env_kwargs):
    """The env must know whom to signal, so the files are written here."""
    signals.SECONDS_FOR_THE_ENV = 0.3
    # This process has imported torch and done nothing else, so its children are forks, which start at once.
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method: fork
    env_kwargs = {"trainer": os.getpid(), "folder": str(folder), **env_kwargs}
    settings = f"{{{SETTINGS}, env_kwargs: {env_kwargs}}}"
    file = folder / "file.yml"
    if command == "sweep":
        file.write_text(f"{{algos: maddpg, envs: ['{ENV}'], seeds: [0], settings: {settings}}}")
        flags = [str(file), *flags]
    else:
        file.write_text(settings)
        flags = ["--env", ENV, "--conf-file", str(file), *flags]
    raise SystemExit(main([command, "-f", str(folder), *flags]))


def run_until_stuck(folder, command, *flags, **env_kwargs):
    """Returns the exit code, once the env's processes have ended too."""
    process = FORK_SERVER.Process(target=command_in_this_process, args=(folder, command, flags, env_kwargs))
    process.start()
    process.join(90)
    exit_code = process.exitcode
    process.kill()
    ids = [int(text) for text in (folder / "processes").read_text().split()]
    deadline = time.monotonic() + 20
    while any(map(is_running, ids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    orphans = list(filter(is_running, ids))
    for orphan in orphans:
        os.kill(orphan, signal.SIGKILL)
    assert not orphans
    return exit_code


def is_running(process_id):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    return False


def saved_steps(folder):
    (run,) = RunFolder.within(folder)
    checkpoint = load(run.checkpoint)
    assert load(run.model).num_timesteps == checkpoint.num_timesteps
    return checkpoint.num_timesteps


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_train_saves_without_its_env(number, tmp_path):
    assert run_until_stuck(tmp_path, "train", at_step=8, number=int(number)) == 128 + number
    assert saved_steps(tmp_path) == 7
    assert main(["train", "--env", ENV, "-f", str(tmp_path), "--resume", "-n", "10", "--save-replay-buffer"]) == 0
    assert saved_steps(tmp_path) == 10


def test_train_saves_without_its_evaluation(tmp_path):
    assert run_until_stuck(tmp_path, "train", "--eval-freq", "10", at_step=3, only_in_evaluation=True) == 143
    assert saved_steps(tmp_path) == 10


def test_train_saves_without_its_worker(tmp_path):
    assert run_until_stuck(tmp_path, "train", "-params", "n_workers:1", at_step=8) == 143
    assert saved_steps(tmp_path) == 7


def test_a_stuck_worker_does_not_outlive_a_killed_trainer(tmp_path):
    assert run_until_stuck(tmp_path, "train", "-params", "n_workers:1", at_step=8, number=int(signal.SIGKILL)) == -9


def test_a_sweep_saves_its_stuck_run(tmp_path):
    assert run_until_stuck(tmp_path, "sweep", at_step=8) == 130
    assert saved_steps(tmp_path) == 7


def test_tune_ends(tmp_path):
    (tmp_path / "space.yml").write_text("gamma: [0.9]")
    flags = ["--space", str(tmp_path / "space.yml")]
    assert run_until_stuck(tmp_path, "tune", *flags, at_step=8, only_in_evaluation=True) == 143
