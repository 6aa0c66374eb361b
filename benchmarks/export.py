"""ONNX against ``predict``, for one agent and one observation: ``python -m benchmarks.export``, on a quiet machine."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch as th
from gymnasium import Env, spaces

from benchmarks.speed import compare, timer
from sb3_marl import MAPPO, export_onnx, zoo
from sb3_marl.export.onnx_files import name_of
from sb3_marl.spaces.layouts import leaves_of
from sb3_marl.training.algorithm import MultiAgentAlgorithm

PIXELS = spaces.Box(0, 255, (84, 84, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (18,))


class Spaces(Env):
    action_space = spaces.Box(0, 1, (5,))

    def __init__(self, observation_space: spaces.Space) -> None:
        self.observation_space = observation_space


def measure(policy: str, model: MultiAgentAlgorithm, folder: str) -> None:
    agent = model.agents[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export_onnx(model, Path(folder, policy), agent), options)
    observed, chosen = model.roster.agent_spaces[agent]
    state = None
    largest = 0.0
    inputs = {"state": np.zeros((1, model.policy.rnn_size), np.float32)} if model.policy.rnn_size else {}
    observed.seed(0)
    for _ in range(200):
        seen = observed.sample()
        inputs |= {name_of("observation", leaf): leaf.find(seen)[None] for leaf in leaves_of(observed)}
        actions, state = model.predict({agent: seen}, state, deterministic=True)
        outputs = session.run(None, inputs)
        inputs |= {"state": outputs.pop()} if state else {}
        pairs = zip(outputs, leaves_of(chosen), strict=True)
        largest = max(largest, *(np.abs(ours[0] - leaf.find(actions[agent])).max() for ours, leaf in pairs))
    calls = {
        "ONNX": partial(session.run, None, inputs),
        "predict": partial(model.predict, {agent: seen}, state, None, True),
    }
    compare(f"{policy}, largest difference {largest:.1e}", {name: timer(call, 100) for name, call in calls.items()})


def main() -> None:
    th.set_num_threads(1)
    untrained = {"MlpLstmPolicy": VECTOR, "CnnPolicy": PIXELS, "MultiInputPolicy": spaces.Dict(view=PIXELS, own=VECTOR)}
    models = {
        "MlpPolicy": zoo.load("maddpg", "simple_spread"),
        "EntityPolicy": zoo.load("mappo", "simple_spread"),
        "EntityLstmPolicy": zoo.load("mappo", "hide_and_seek"),
        **{policy: MAPPO(policy, Spaces(space), n_steps=2, seed=0) for policy, space in untrained.items()},
    }
    with tempfile.TemporaryDirectory() as folder:
        for policy, model in models.items():
            measure(policy, model, folder)


if __name__ == "__main__":
    main()
