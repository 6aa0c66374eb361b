"""An error says whose fault it is, and names the file."""

import errno
import io
import json
import zipfile

import numpy as np
import pytest

from sb3_marl import MADDPG, CheckpointError
from sb3_marl.storage.archive import read_archive
from tests.games import Game
from tests.helpers import rewrite


@pytest.fixture(scope="module")
def model():
    return MADDPG("MlpPolicy", Game(), buffer_size=100, policy_kwargs={"net_arch": [4]}).learn(100)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.zip", include=["replay_buffer"])
    return tmp_path / "model.zip"


@pytest.mark.parametrize("error", [KeyError("mine"), TypeError("mine"), ZeroDivisionError("mine")])
def test_the_callers_error_is_not_called_damage(saved, error):
    with pytest.raises(CheckpointError, match="mine.*check the arguments") as caught, read_archive(saved, "checkpoint"):
        raise error
    assert "damaged" not in str(caught.value)
    assert caught.value.__cause__ is error


def test_a_wrong_argument_of_load_is_not_called_damage(saved):
    with pytest.raises(ValueError, match="NoSuchPolicy") as caught:
        MADDPG.load(saved, custom_objects={"policy": "NoSuchPolicy"})
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        {"members": {"data": "{"}},
        {"members": {"data": json.dumps({"format": "sb3_marl checkpoint", "format_version": 1})}},
        {"members": {"arrays/0.npy": b"text"}},
        {"members": {"policy.pth": b"PK, cut short"}},
        {"data": {"tensors": ["absent"]}},
        {"data": {"team": {"$type": "Team"}}},
    ],
    ids=["no JSON", "missing entries", "no array", "no tensors", "missing member", "missing fields"],
)
def test_the_files_own_faults_are_called_damage(saved, tmp_path, change):
    with pytest.raises(CheckpointError, match="bad.zip: it is damaged"):
        MADDPG.load(rewrite(saved, tmp_path / "bad.zip", **change))


def test_a_full_disk_names_the_file_and_keeps_the_old_one(model, saved, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    with pytest.raises(OSError, match="No space left on device.*model.zip'$") as caught:
        model.save(saved.with_suffix(""), include=["replay_buffer"])
    assert caught.value.errno == errno.ENOSPC
    assert saved.read_bytes() == before
    with pytest.raises(OSError, match="No space left on device.*steps.npz'$"):
        model.save_replay_buffer(saved.parent / "steps")


def test_an_open_file_that_cannot_be_written_keeps_its_own_error(model, saved):
    with saved.open("rb") as file, pytest.raises(io.UnsupportedOperation):
        model.save(file)
    assert zipfile.is_zipfile(saved)
