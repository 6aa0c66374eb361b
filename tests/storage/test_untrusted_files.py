"""Loading runs no code, keeps to its limits, and notices damage."""

import io
import json
import os
import sys
import zipfile

import numpy as np
import pytest
import stable_baselines3
import torch as th

from benchmarks.durability import corruption_outcomes
from sb3_marl import MADDPG, CheckpointError, load
from sb3_marl.storage import archive
from tests.games import Game
from tests.helpers import ONE, act, rewrite, same_weights


class Squash(th.nn.Tanh):
    pass


def small(**policy_kwargs):
    return MADDPG("MlpPolicy", Game(), buffer_size=100, policy_kwargs={"net_arch": [4], **policy_kwargs}).learn(100)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.zip"
    small().save(path, include=["replay_buffer"])
    return path


def with_activation(saved, target, module, name):
    with zipfile.ZipFile(saved) as file:
        settings = json.loads(file.read("data"))["settings"]
    settings["policy_kwargs"]["activation_fn"] = {"$type": "class", "module": module, "name": name}
    return rewrite(saved, target, data={"settings": settings})


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("member", ["policy.pth", "arrays/0.npy"])
def test_a_pickle_in_a_member_is_not_run(saved, tmp_path, member):
    payload, content = MakesFolder(tmp_path / "ran"), io.BytesIO()
    th.save(payload, content) if member.endswith(".pth") else np.save(content, np.array([payload]))
    with pytest.raises(CheckpointError, match="more than tensors|Object arrays"):
        load(rewrite(saved, tmp_path / "bad.zip", members={member: content.getvalue()}))
    assert not (tmp_path / "ran").exists()


def test_a_class_is_never_imported_and_must_have_the_right_base(saved, tmp_path):
    assert "this" not in sys.modules
    with pytest.raises(CheckpointError, match="class this.Zen.*Import that class first.*custom_objects"):
        load(with_activation(saved, tmp_path / "a.zip", "this", "Zen"))
    assert "this" not in sys.modules
    with pytest.raises(CheckpointError, match="not a subclass of Module"):
        load(with_activation(saved, tmp_path / "b.zip", "collections", "OrderedDict"))
    assert load(tmp_path / "a.zip", custom_objects={"activation_fn": Squash}).policy_kwargs["activation_fn"] is Squash


def test_an_imported_class_is_found_and_a_lambda_must_be_passed_again(tmp_path):
    model = small(activation_fn=Squash)
    model.save(tmp_path / "class")
    np.testing.assert_equal(act(load(tmp_path / "class"), {"a": ONE}), act(model, {"a": ONE}))
    model = small(activation_fn=lambda: Squash())
    with pytest.warns(UserWarning, match="holds no code.*activation_fn"):
        model.save(tmp_path / "lambda")
    with pytest.raises(CheckpointError, match="Pass custom_objects={'activation_fn'"):
        load(tmp_path / "lambda")
    assert same_weights(load(tmp_path / "lambda", custom_objects={"activation_fn": Squash}), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"members": {"data": "[" * 200 + "]" * 200}}, "nested deeper than the limit of 100"),
        ({"members": {"data": "[" * 10**6}}, "nested deeper than the limit of 100"),
        ({"claimed_sizes": {"data": 65 * 2**20}}, "larger than the limit of 64 MiB"),
        ({"data": {"format": "sb3_marl replay buffer"}}, "its format is 'sb3_marl replay buffer'"),
        ({"data": {"algorithm": "FUTURE"}}, "holds a FUTURE model.*Upgrade"),
    ],
)
def test_limits_and_kinds(saved, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(rewrite(saved, tmp_path / "bad.zip", **change))


def test_too_many_members(saved, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 3)
    with pytest.raises(CheckpointError, match="members, more than the limit of 3"):
        load(saved)


def test_a_single_agent_sb3_model_is_told_apart(tmp_path):
    stable_baselines3.A2C("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "a2c")
    with pytest.raises(CheckpointError, match="saved by Stable-Baselines3"):
        MADDPG.load(tmp_path / "a2c")


def test_damage_gives_a_named_error_or_the_same_model(saved):
    outcomes = corruption_outcomes(saved.read_bytes(), range(100))
    assert outcomes.keys() <= {"refused", "unchanged"}
    assert outcomes["refused"] > 80
