"""An exported actor, run by onnxruntime, acts as ``predict`` does.

torch's exporter takes seconds, so the many kinds of actor are tested as modules, in ``test_actor_module.py``.
"""

import os
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_marl import IDQN, MADDPG, MAPPO, export_onnx
from sb3_marl.cli import main
from tests.deployment.actors import MIXED, NESTED, OFF, ON, PIXELS, check_actor, game, shaken, with_every_layer
from tests.games import Game, team
from tests.helpers import ROOT


def check_file(model, agent, path, masks=None):
    session = onnxruntime.InferenceSession(path)
    names = [entry.name for entry in session.get_outputs()]
    check_actor(model, agent, lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), masks)
    return {entry.name: (entry.type, entry.shape) for entry in (*session.get_inputs(), *session.get_outputs())}


def test_nested_spaces_an_image_a_state_a_mask_and_a_users_module(tmp_path, capfd):
    env = game(Dict(**NESTED, view=PIXELS), MIXED)
    options = {"actor_class": nn.Linear, "agent_index": True, "lstm_hidden_size": 8}
    model = shaken(MAPPO("MlpLstmPolicy", env, policy_groups="shared", policy_kwargs=options, **ON))
    with warnings.catch_warnings(record=True, action="always") as caught:
        path = export_onnx(model, tmp_path / "actor", "b", action_mask=True)
    assert (caught, *capfd.readouterr()) == ([], "", "")
    assert str(ROOT).encode() not in path.read_bytes()
    masks = ~np.eye(8, dtype=bool)[np.arange(20) % 8]
    assert check_file(model, "b", path, masks) == {
        "observation/seen": ("tensor(double)", ["batch", 2, 2]),
        "observation/code/0": ("tensor(int64)", ["batch"]),
        "observation/code/1": ("tensor(int64)", ["batch", 2]),
        "observation/view": ("tensor(uint8)", ["batch", 6, 5, 3]),
        "action_mask": ("tensor(bool)", ["batch", 8]),
        "state": ("tensor(float)", ["batch", 16]),
        "next_state": ("tensor(float)", ["batch", 16]),
        "action/push": ("tensor(float)", ["batch", 2]),
        "action/say": ("tensor(int64)", ["batch"]),
        "action/flags": ("tensor(int8)", ["batch", 2]),
    }


@pytest.mark.skipif("EXPORT_EVERY_LAYER" not in os.environ, reason="Slow. Set EXPORT_EVERY_LAYER=1 to run it.")
def test_every_layer_of_a_spec(tmp_path):
    model = with_every_layer()
    path = export_onnx(model, tmp_path / "actor", "c", action_mask=True)
    check_file(model, "c", path, masks=~np.eye(3, dtype=bool)[np.arange(20) % 3])


def test_an_agent_that_was_trained_with_masks_takes_one_unless_that_is_declined(tmp_path):
    def export(*flags):
        assert main(["export", str(tmp_path / "model.zip"), "-o", str(tmp_path / "actor.onnx"), *flags]) == 0
        return onnxruntime.InferenceSession(tmp_path / "actor.onnx")

    env = Game(team("a", action=Discrete(2)), inform=lambda game, agent: {"action_mask": np.int8([0, 1])})
    IDQN("MlpPolicy", env, policy_kwargs={"net_arch": []}, **OFF).learn(2).save(tmp_path / "model")
    inputs = {"observation": np.ones((2, 1), np.float32), "action_mask": np.eye(2, dtype=bool)}
    assert export().run(None, inputs)[0].tolist() == [0, 1]
    assert [entry.name for entry in export("--no-action-mask").get_inputs()] == ["observation"]


class CountsItsBatch(FlattenExtractor):
    def forward(self, observations):
        return observations.reshape(len(observations), -1)


def test_refusals(tmp_path, monkeypatch):
    options = {"features_extractor_class": CountsItsBatch, "net_arch": []}
    model = MADDPG("MlpPolicy", game(Box(0, 1, (4,)), MIXED["push"]), policy_kwargs=options)
    for arguments, message in (
        ({}, "Name the agent to export: one of 'a', 'b'"),
        ({"agent": "x"}, "Unknown agent 'x'"),
        ({"agent": "a", "action_mask": True}, "no discrete actions"),
        ({"agent": "a"}, r"for a batch of any size.*x\.shape\[0\] for len\(x\)"),
    ):
        with pytest.raises(ValueError, match=message):
            export_onnx(model, tmp_path / "actor", **arguments)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3_marl\[onnx\]'"):
        export_onnx(model, tmp_path / "actor", "a")
    assert not list(tmp_path.iterdir())


def test_a_shared_actor_is_exported_for_a_further_agent(tmp_path):
    model = shaken(MAPPO("MlpPolicy", Game(team("charger_0", "charger_1")), policy_groups="shared", **ON))
    session = onnxruntime.InferenceSession(export_onnx(model, tmp_path / "actor", "charger_9"))
    seen = np.float32([[-1], [0.5]])
    expected = model.predict({"charger_0": seen}, deterministic=True)[0]["charger_0"]
    np.testing.assert_allclose(session.run(None, {"observation": seen})[0], expected, atol=1e-5)
