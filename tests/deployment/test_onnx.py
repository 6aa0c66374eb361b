"""An exported actor, run by onnxruntime, acts as ``predict`` does."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, export_onnx, make_vec_env, zoo
from sb3_marl.networks.entities.layers import LAYERS
from sb3_marl.spaces.layouts import leaves_of
from tests.games import Game, noise, team
from tests.helpers import ROOT

NESTED = Dict(seen=Box(-3, 7, (2, 2), np.float64), code=Tuple([Discrete(3, start=2), MultiDiscrete([2, 3])]))
MIXED = Dict(push=Box(np.float32([-2, 0]), np.float32([1, 5])), say=Discrete(4, start=-1), flags=MultiBinary(2))
PIXELS = Box(0, 255, (6, 5, 3), np.uint8)


def game(observed, action):
    return Game(team("a", "b", "c", observed=observed, action=action), observe=noise)


def shaken(model):
    """With statistics that have seen data, and weights that give every input a say."""
    model.learn(12 * model.n_envs)
    generator = th.Generator().manual_seed(0)
    for parameter in model.policy.actor.parameters():
        parameter.data += 0.1 * th.randn(parameter.shape, generator=generator)
    return model


def flat(whole, space, value):
    return {"/".join(map(str, (whole, *leaf.path))): leaf.find(value) for leaf in leaves_of(space)}


def check_export(model, agent, path, masks=None):
    """Over three steps, so that a recurrent state counts, and for two sizes of batch."""
    session = onnxruntime.InferenceSession(export_onnx(model, path / "actor", agent, action_mask=masks is not None))
    block = model.roster.locate(agent)[0]
    for size in (1, 20):
        state, carried = (
            None,
            {
                entry.name: np.zeros((size, entry.shape[1]), "f")
                for entry in session.get_inputs()[1:]
                if entry.name == "state"
            },
        )
        for seed in range(3):
            block.observation.space.seed(seed)
            packed = [block.observation.pack(block.observation.space.sample()) for _ in range(size)]
            seen = block.observation.unpack({key: np.array([each[key] for each in packed]) for key in packed[0]})
            given = {} if masks is None else {"action_mask": masks[:size]}
            actions, state = model.predict({agent: seen}, state, None, True, given and {agent: masks[:size]})
            outputs = session.run(None, flat("observation", block.observation.space, seen) | carried | given)
            outputs = dict(zip((entry.name for entry in session.get_outputs()), outputs, strict=True))
            carried = {"state": outputs.pop("next_state")} if carried else {}
            expected = flat("action", block.action.space, actions[agent])
            assert outputs.keys() == expected.keys()
            for name, values in expected.items():
                np.testing.assert_allclose(outputs[name], values, rtol=0, atol=1e-5, strict=True)
    assert any(np.ptp(values, axis=0).any() for values in expected.values())


OFF = {"learning_starts": 5, "batch_size": 4, "buffer_size": 100, "seed": 0}
ON = {"n_steps": 6, "n_epochs": 1, "seed": 0}


def test_nested_spaces_and_a_shared_actor_that_knows_its_agent(tmp_path):
    options = {"policy_groups": "shared", "policy_kwargs": {"agent_index": True, "batch_norm": True}}
    check_export(shaken(MADDPG("MlpPolicy", game(NESTED, MIXED), **options, **OFF)), "b", tmp_path)


def test_stacked_images(tmp_path):
    env = VecFrameStack(make_vec_env(game(PIXELS, MIXED["push"])), 2)
    check_export(shaken(MASAC("CnnPolicy", env, **OFF)), "c", tmp_path)
    assert str(ROOT).encode() not in (tmp_path / "actor.onnx").read_bytes()


def test_flattened_images_whole_numbers_and_the_target_actor(tmp_path):
    env = game(Tuple([Box(0, 255, (4, 3), np.uint8), PIXELS, Discrete(2)]), Box(-90, 90, (2, 1), np.int32))
    options = {"activation_fn": th.nn.SiLU, "act_with_target": True}
    check_export(shaken(MADDPG("MlpPolicy", env, policy_kwargs=options, **OFF)), "b", tmp_path)


def test_an_image_beside_a_mask(tmp_path):
    observed = Dict(view=Box(0, 255, (2, 6, 6), np.uint8), action_mask=MultiBinary(30))
    check_export(shaken(IDQN("MultiInputPolicy", game(observed, Discrete(30)), **OFF)), "b", tmp_path)


def test_a_memory_unbounded_actions_and_a_mask_of_its_own(tmp_path):
    env = game(Box(-1, 1, (3,)), Tuple([Box(-np.inf, np.inf, (2,)), Discrete(4)]))
    model = shaken(MAPPO("MlpLstmPolicy", env, policy_kwargs={"layer_norm": True}, **ON))
    check_export(model, "a", tmp_path, masks=np.eye(4, dtype=bool)[np.arange(20) % 4])


def test_entities_with_a_memory_lidar_and_picks(tmp_path):
    check_export(zoo.load("mappo", "hide_and_seek"), "hider_1", tmp_path)


def test_every_layer_of_a_spec(tmp_path):
    observed = Dict(own=Box(-1, 1, (2,)), boxes=Box(-1, 1, (3, 2)), boxes_mask=MultiBinary(3), walls=Box(-1, 1, (2, 4)))
    spec = [
        {"type": "entity_pooling", "input": "walls", "output": "walls", "pool": "max"},
        {
            "type": "circ_conv1d",
            "input": "boxes",
            "output": "boxes",
            "filters": 4,
            "kernel_size": 2,
            "activation": "elu",
        },
        {"type": "residual_sa_block", "input": "boxes", "output": "boxes", "post_layer_norm": True, "mlp_layers": 1},
        {"type": "dense", "input": "boxes", "output": "pick", "units": 1},
        {"type": "flatten_outer", "input": "boxes", "output": "flat"},
        {"type": "entity_pooling", "input": "boxes", "output": "largest", "pool": "max"},
        {"type": "slice", "input": "flat", "output": "flat", "start": 1, "stop": 10, "n_entities": 3},
        {"type": "entity_pooling", "input": "flat", "output": "flat", "pool": "max"},
        {"type": "entity_concat", "input": ["walls", "boxes"]},
        {"type": "layernorm"},
        {"type": "entity_pooling"},
        {"type": "concat", "input": ["main", "flat", "largest"]},
        {"type": "dense", "units": 6, "activation": "silu"},
        {"type": "lstm", "units": 2},
        {"type": "auxiliary_loss", "target": "own"},
        {"type": "lstm", "units": 5},
    ]
    assert {layer["type"] for layer in spec} == set(LAYERS)
    env = game(observed, Dict(pick=Discrete(3), push=MIXED["push"]))
    model = shaken(MAPPO("EntityPolicy", env, policy_kwargs={"network_spec": spec}, **ON))
    check_export(model, "c", tmp_path, masks=~np.eye(3, dtype=bool)[np.arange(20) % 3])


def test_a_q_network_over_entities(tmp_path):
    env = make_vec_env("batched/simple_world_comm", env_kwargs={"entity_observations": True})
    check_export(shaken(IDQN("EntityPolicy", env, policy_groups="by_role", **OFF)), "adversary_2", tmp_path)


class CountsItsBatch(FlattenExtractor):
    def forward(self, observations):
        return observations.reshape(len(observations), -1)


def test_refusals(tmp_path, monkeypatch):
    options = {"features_extractor_class": CountsItsBatch}
    with pytest.raises(ValueError, match="only traces for one size of batch"):
        export_onnx(MADDPG("MlpPolicy", game(Box(0, 1, (4,)), PIXELS), policy_kwargs=options), tmp_path / "actor", "a")
    model = MADDPG("MlpPolicy", Game())
    for arguments, message in (
        ({}, "Name the agent to export: one of 'a', 'b'"),
        ({"agent": "x"}, "Unknown agent 'x'"),
        ({"agent": "a", "action_mask": True}, "no discrete actions"),
    ):
        with pytest.raises(ValueError, match=message):
            export_onnx(model, tmp_path / "actor", **arguments)
    with pytest.raises(ValueError, match="only a Box observation"):
        export_onnx(MADDPG("MlpPolicy", VecFrameStack(make_vec_env(game(NESTED, MIXED)), 2)), tmp_path / "actor", "a")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3_marl\[onnx\]'"):
        export_onnx(model, tmp_path / "actor", "a")
    assert not list(tmp_path.iterdir())
