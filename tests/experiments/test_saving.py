"""Runs on a full disk, with logs that cannot be written, and with damaged files."""

import errno
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from sb3_marl import load
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.jobs import Ended, jobs_in
from sb3_marl.experiments.runs import Run

ENV = "batched/simple_spread"
SETTINGS = ["n_envs:20", "learning_starts:1000", "buffer_size:1000", "policy_kwargs:{net_arch: [4]}"]


def train(folder, *flags):
    return main(["train", "--env", ENV, "--seed", "1", "-f", str(folder), "-n", "600", "-params", *SETTINGS, *flags])


def run_in(folder):
    (run,) = RunFolder.within(folder)
    return run


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    assert train(folder, "--save-replay-buffer") == 0
    run = run_in(folder)
    load(run.model).save(run.model, exclude=["replay_buffer"])  # The least that a full disk must take.
    assert run.checkpoint.stat().st_size > 3 * run.model.stat().st_size
    return run


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Makes ``tmp_path`` a disk with room for ``room(bytes by file name)``. Temporary files are on it too."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def limit(room):
        def sync(descriptor):
            sizes = {path.name: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
            if sum(sizes.values()) > room(sizes):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", sync)

    return limit


@pytest.mark.parametrize("periodic", [[], ["--save-freq", "200"]], ids=["at the end", "periodic"])
def test_with_room_for_the_model_only_it_is_kept_and_the_checkpoint_is_named(periodic, roomy, disk, tmp_path, capsys):
    disk(lambda sizes: 1.5 * roomy.model.stat().st_size)
    assert train(tmp_path, "--save-replay-buffer", *periodic) == 1
    run = run_in(tmp_path)
    assert f"error: Cannot write {run.checkpoint}: No space left on device. The model is" in capsys.readouterr().err
    assert load(run.model).num_timesteps == 600


def test_a_checkpoint_that_has_filled_the_disk_gives_way_to_the_model(roomy, disk, tmp_path, capsys):
    disk(lambda sizes: roomy.checkpoint.stat().st_size + 0.5 * roomy.model.stat().st_size)
    assert train(tmp_path, "--save-freq", "600") == 0
    assert "checkpoint.zip gives way" in capsys.readouterr().err
    assert load(run_in(tmp_path).model).num_timesteps == 600


def test_a_model_that_its_folder_does_not_take_is_saved_elsewhere(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    create = RunFolder.create

    def create_with_a_folder_for_the_model(*args):
        run = create(*args)
        run.model.mkdir()
        return run

    monkeypatch.setattr(RunFolder, "create", create_with_a_folder_for_the_model)
    assert train(tmp_path / "logs") == 1
    assert load(re.search(r"saved as (\S+) instead", capsys.readouterr().err)[1]).num_timesteps == 600


def test_logs_that_cannot_be_written_only_warn_and_catch_up(roomy, tmp_path, monkeypatch, capsys):
    refusals = {"progress.csv": 3, "evaluations.npz": 9, "best_model.zip": 9}
    replace = os.replace

    def replace_unless_open_elsewhere(source, target):
        if refusals.get(Path(target).name, 0) > 0:
            refusals[Path(target).name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", replace_unless_open_elsewhere)
    monkeypatch.setattr(SummaryWriter, "add_scalar", fail)
    assert train(tmp_path, "--eval-freq", "300", "--eval-episodes", "1", "-tb", str(tmp_path / "board")) == 0
    warned = re.findall(r"warning: Cannot write \S+/(\S+):", capsys.readouterr().err)
    assert sorted(warned) == ["best_model.zip", "board", "evaluations.npz", "progress.csv"]
    steps = [np.loadtxt(run.progress, delimiter=",", skiprows=1)[:, 0].tolist() for run in (run_in(tmp_path), roomy)]
    assert steps[0] == steps[1]


def test_a_sweep_goes_on_if_it_cannot_record_an_error(tmp_path, capsys):
    (job,) = jobs_in([Run("maddpg", ENV, 0, {})], tmp_path, 1, "cpu", 1)
    job.folder.error.mkdir()
    assert "FAILED" in job.record(Ended("it broke"))
    assert f"Cannot write {job.folder.error}" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_leads_to_the_good_model(damage, tmp_path, capsys):
    assert train(tmp_path, "--save-replay-buffer") == 0
    run = run_in(tmp_path)
    content = bytearray(run.checkpoint.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 999] = b"\xff" * 999
    run.checkpoint.write_bytes(content[:middle] if damage == "cut" else content)
    assert main(["eval", str(run.path), "--episodes", "1"]) == 0

    resume = ["train", "--resume", str(run.path), "-n", "640"]
    assert main(resume) == 1
    message = capsys.readouterr().err
    assert f"{run.model} is whole, and has taken 600 steps. To go on from it, delete checkpoint.zip" in message
    assert "another copy" not in message
    run.checkpoint.unlink()
    assert main(resume) == 0
    assert load(run.model).num_timesteps == 640


def test_a_checkpoint_that_is_behind_the_model_does_not_undo_its_steps(tmp_path, capsys):
    assert train(tmp_path, "--save-replay-buffer", "-n", "40") == 0
    run = run_in(tmp_path)
    earlier = run.checkpoint.read_bytes()
    assert main(["train", "--resume", str(run.path), "-n", "80"]) == 0
    run.checkpoint.write_bytes(earlier)
    assert run.latest_save() == run.model
    assert main(["train", "--resume", str(run.path), "-n", "120"]) == 0
    printed = capsys.readouterr()
    assert "steps 80 to 120" in printed.out
    assert "older than the model" in printed.err
