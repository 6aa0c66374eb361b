"""Small trained models, and a comparison of an actor in another form with ``predict``."""

import numpy as np
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Tuple

from sb3_marl import MAPPO
from sb3_marl.networks.entities.layers import LAYERS
from sb3_marl.spaces.layouts import leaves_of, nest
from tests.games import Game, noise, team

NESTED = Dict(seen=Box(-3, 7, (2, 2), np.float64), code=Tuple([Discrete(3, start=2), MultiDiscrete([2, 3])]))
MIXED = Dict(push=Box(np.float32([-2, 0]), np.float32([1, 5])), say=Discrete(4, start=-1), flags=MultiBinary(2))
PIXELS = Box(0, 255, (6, 5, 3), np.uint8)
OFF = {"learning_starts": 5, "batch_size": 4, "buffer_size": 100, "seed": 0}
ON = {"n_steps": 6, "n_epochs": 1, "seed": 0}


def game(observed, action):
    return Game(team("a", "b", "c", observed=observed, action=action), observe=noise)


def shaken(model):
    """The model, with statistics that have seen data, and weights that give every input a say."""
    return shake(model.learn(12 * model.n_envs))


def shake(model):
    generator = th.Generator().manual_seed(0)
    for parameter in model.policy.actor.parameters():
        parameter.data += 0.1 * th.randn(parameter.shape, generator=generator)
    return model


def with_every_layer():
    """A model whose spec has each type of layer, and whose action picks an entity."""
    observed = Dict(own=Box(-1, 1, (2,)), boxes=Box(-1, 1, (3, 2)), boxes_mask=MultiBinary(3), walls=Box(-1, 1, (2, 4)))
    observed["roads"] = Graph(Box(-1, 1, (2,)), Discrete(2))
    on_roads = {"input": ["roads", "roads/edges"], "output": "roads"}
    on_boxes = {"input": "boxes", "output": "boxes"}
    spec = [
        {"type": "entity_pooling", "input": "walls", "output": "walls", "pool": "max"},
        {"type": "circ_conv1d", **on_boxes, "filters": 4, "kernel_size": 2, "activation": "elu"},
        {"type": "residual_sa_block", **on_boxes, "post_layer_norm": True, "mlp_layers": 1},
        {"type": "dense", "input": "boxes", "output": "pick", "units": 1},
        {"type": "flatten_outer", "input": "boxes", "output": "flat"},
        {"type": "entity_pooling", "input": "boxes", "output": "largest", "pool": "max"},
        {"type": "slice", "input": "flat", "output": "flat", "start": 1, "stop": 10, "n_entities": 3},
        {"type": "entity_pooling", "input": "flat", "output": "flat", "pool": "max"},
        {"type": "message_passing", **on_roads, "pool": "mean"},
        {"type": "message_passing", **on_roads, "pool": "max"},
        {"type": "entity_pooling", "input": "roads", "output": "roads"},
        {"type": "entity_concat", "input": ["walls", "boxes"]},
        {"type": "layernorm"},
        {"type": "entity_pooling"},
        {"type": "concat", "input": ["main", "flat", "largest", "roads"]},
        {"type": "dense", "units": 6, "activation": "silu"},
        {"type": "lstm", "units": 2},
        {"type": "auxiliary_loss", "target": "own"},
        {"type": "lstm", "units": 5},
    ]
    assert {layer["type"] for layer in spec} == set(LAYERS)
    env = game(observed, Dict(pick=Discrete(3), push=MIXED["push"]))
    env.metadata = {"max_nodes": 10, "max_edges": 90}  # As large as Gymnasium's samples get.
    return shaken(MAPPO("EntityPolicy", env, policy_kwargs={"network_spec": spec}, **ON))


def flat(whole, space, value):
    """The arrays within a nested value, under the names that an ONNX file gives them."""
    return {"/".join(map(str, (whole, *leaf.path))): leaf.find(value) for leaf in leaves_of(space)}


def check_actor(model, agent, run, masks=None, varies=True):
    """Compare over three steps, so that a recurrent state counts, and for two sizes of batch.

    :param run: from named arrays to named arrays, as an ONNX file has them.
    :param varies: require that the actions depend on the observation.
    """
    block = model.roster.locate(agent)[0]
    layout = block.observation
    state_size = model.policy.rnn_size
    for size in (1, 20):
        state = None
        inputs = {"state": np.zeros((size, state_size), np.float32)} if state_size else {}
        given_masks = None
        if masks is not None:
            inputs["action_mask"] = masks[:size]
            given_masks = {agent: masks[:size]}
        for seed in range(3):
            layout.space.seed(seed)
            packed = [layout.pack(layout.space.sample()) for _ in range(size)]
            seen = layout.unpack({key: np.array([each[key] for each in packed]) for key in packed[0]})
            actions, state = model.predict({agent: seen}, state, deterministic=True, action_masks=given_masks)
            outputs = run(flat("observation", layout.padding.space, seen) | inputs)
            if state_size:
                inputs["state"] = outputs.pop("next_state")
                np.testing.assert_allclose(inputs["state"], state[0][:, model.agents.index(agent)], atol=1e-5)
            expected = flat("action", block.action.space, actions[agent])
            assert outputs.keys() == expected.keys()
            for name, values in expected.items():
                np.testing.assert_allclose(outputs[name], values, rtol=0, atol=1e-5, strict=True)
    assert not varies or any(np.ptp(values, axis=0).any() for values in expected.values())


def check_module(model, agent, masks=None, module=None, varies=True):
    module = module or model.actor_module(agent)

    @th.no_grad()
    def run(inputs):
        tensors = {name: th.as_tensor(array) for name, array in inputs.items()}
        observation = nest(module.observation_space, iter(tensors.values()))
        result = module(observation, tensors.get("state"), tensors.get("action_mask"))
        if not module.state_size:
            return flat("action", module.action_space, result)
        actions, next_state = result
        return flat("action", module.action_space, actions) | {"next_state": next_state.numpy()}

    check_actor(model, agent, run, masks, varies)
