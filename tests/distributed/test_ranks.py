"""Training in several processes."""

import runpy
import time

import psutil
import pytest
import torch as th

from sb3_marl import MADDPG, MAPPO, load, make_vec_env
from sb3_marl.backends.distributed.ranks import own_device
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder, timesteps_in
from tests.distributed import on_each_rank
from tests.distributed.launching import finished, restarting_command, torchrun
from tests.games import Game
from tests.helpers import ROOT, same_weights, weights


def test_two_ranks(tmp_path, monkeypatch):
    """Starting ranks takes seconds, so the later parts use the files of this one launch."""
    output = finished(torchrun("-m", on_each_rank.__name__, tmp_path))
    assert output.count("passed: ") == 2 * sum(name.startswith("check_") for name in vars(on_each_rank))
    assert [path.name for path in (tmp_path / "rank_1").iterdir()] == ["plain.zip"]
    assert_the_command_goes_on_exactly_after_a_rank_is_killed(tmp_path)
    assert_the_files_go_on_in_one_process(tmp_path, monkeypatch)


def assert_the_files_go_on_in_one_process(tmp_path, monkeypatch):
    # A scheduler may set these for jobs that have nothing to do with each other.
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("MAPPO", "MADDPG"):
        model = load(tmp_path / "rank_0" / name, make_vec_env("batched/simple_spread", 2))
        assert (model.distributed, model.num_timesteps) == (False, 84)
        before = weights(model)
        assert model.learn(24, reset_num_timesteps=False).num_timesteps == 108
        assert not same_weights(before, model)


def assert_the_command_goes_on_exactly_after_a_rank_is_killed(tmp_path):
    process = restarting_command(*on_each_rank.train_command(tmp_path / "killed"))
    while process.poll() is None and not list(tmp_path.glob("killed/*/*/checkpoint.zip")):
        time.sleep(0.01)
    ranks = psutil.Process(process.pid).children()
    max(ranks, key=lambda rank: rank.pid).kill()
    output = finished(process)

    assert output.count("2 ranks, each with 4 env copies") == 2
    assert not any(rank.is_running() for rank in ranks)
    (unbroken,) = RunFolder.within(tmp_path / "rank_0" / "unbroken")
    (killed,) = RunFolder.within(tmp_path / "killed")
    assert same_weights(load(unbroken.model), load(killed.model))
    assert timesteps_in(killed.model) == 4000
    assert killed.evaluations.read_bytes() == unbroken.evaluations.read_bytes()
    assert main(["train", "--resume", str(killed.path), "-n", "4200"]) == 0
    assert timesteps_in(killed.model) == 4200


def test_what_cannot_be_distributed_is_refused(monkeypatch, capsys):
    with pytest.raises(ValueError, match="needs a launcher.*torchrun --nproc-per-node"):
        MAPPO("MlpPolicy", Game(), distributed=True)
    assert main(["train", "--env", "batched/simple_spread", "-params", "distributed:true"]) == 1
    assert "start sb3-marl train with torchrun" in capsys.readouterr().err


def test_one_rank_trains_as_a_plain_model_does(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    models = [on_each_rank.spread(MADDPG, distributed=distributed).learn(40) for distributed in (True, False)]
    assert same_weights(*models)


def test_a_torch_without_distributed_imports_and_trains(monkeypatch):
    """Such a build has the package, with little more than ``is_available``."""
    for name in ("Store", "PrefixStore", "group", "is_initialized", "init_process_group", "all_reduce", "broadcast"):
        monkeypatch.delattr(th.distributed, name)
    monkeypatch.setattr(th.distributed, "is_available", lambda: False)
    users = [path for path in (ROOT / "sb3_marl").rglob("*.py") if "import distributed" in path.read_text()]
    assert users
    for path in users:
        runpy.run_path(path, run_name=__name__)
    assert MAPPO("MlpPolicy", Game(), n_steps=4, n_epochs=1).learn(4).updater.n_updates
    with pytest.raises(ValueError, match="torch was built without"):
        MAPPO("MlpPolicy", Game(), distributed=True)


def test_a_ranks_gpu_does_not_become_the_default_device(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(th.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(th.cuda, "set_device", pytest.fail)
    assert own_device(th.device("cuda")) == th.device("cuda:1")
    assert own_device(th.device("cuda:0")) == th.device("cuda:0")
