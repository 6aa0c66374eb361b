"""Spaces and network specs that several test modules use."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.games import UNIT

IMAGE = Box(0, 255, (8, 6, 3), np.uint8)
#: One agent for each kind of space, all in one team.
MENAGERIE = {
    "speaker": (Box(-1, 1, (3,)), Discrete(3)),
    "listener": (Box(-1, 1, (11,)), Box(0, 1, (5,))),
    "doubles": (Box(-1, 1, (2, 3), np.float64), Box(-0.1, 0.3, (2, 2), np.float64)),
    "scalars": (Box(-1, 1, ()), Box(-1, 1, ())),
    "integers": (Box(-5, 5, (2,), np.int32), Box(-3, 3, (2,), np.int64)),
    "offset": (Discrete(3, start=-1), Discrete(4, start=5)),
    "multi": (MultiDiscrete([[2, 3], [4, 5]]), MultiDiscrete([2, 3], start=[1, -1])),
    "binary": (MultiBinary([2, 2]), MultiBinary(3)),
    "hunter": (Dict(position=UNIT, mood=Discrete(2)), Dict(move=UNIT, say=Discrete(2))),
    "nested": (Dict(eyes=IMAGE, inner=Tuple([Discrete(2), Dict(x=UNIT)])), Tuple([Discrete(2), Dict(x=UNIT)])),
    "pixels": (IMAGE, Discrete(1)),
    "planes": (Box(0, 255, (2, 7, 7), np.uint8), UNIT),
}

#: An observation with entities, and a network spec that uses most kinds of layer on it.
SCENE = Dict(
    own=Box(-9, 9, (2,)),
    food=Box(-9, 9, (4, 3)),
    food_mask=MultiBinary(4),
    food_exists=MultiBinary(4),
    lidar=Box(0, 1, (5,)),
)
EVERY_LAYER = [
    {"type": "circ_conv1d", "input": "lidar", "output": "rays", "kernel_size": 4},
    {"type": "flatten_outer", "input": "rays", "output": "rays"},
    {"type": "concat", "input": ["own", "rays"], "output": "me"},
    {"type": "concat", "input": ["me", "food"], "output": "food"},
    {"type": "dense", "input": "food", "output": "food", "units": 8, "name": "embed"},
    {"type": "dense", "input": "me", "output": "me", "units": 8, "activation": "tanh"},
    {"type": "entity_concat", "input": ["food", "me"]},
    {"type": "residual_sa_block", "post_layer_norm": True, "mlp_layers": 1},
    {"type": "layernorm"},
    {"type": "entity_pooling", "pool": "max"},
]
