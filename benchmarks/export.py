"""Exports against ``predict``: ``python -m benchmarks.export [teams] [actors]``, on Linux.

``teams`` serves exported teams from a new virtual environment, into which it installs NumPy and onnxruntime alone.
``actors`` times one agent's ONNX file on one observation, and needs a quiet machine.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import Env, spaces
from mpe2 import simple_spread_v4

from benchmarks import export_server
from benchmarks.export_server import EPISODE_LENGTH, as_array, by_agent, play
from benchmarks.speed import compare, timer
from sb3_marl import MAPPO, export_onnx, export_team, make_vec_env, zoo
from sb3_marl.export.onnx_files import name_of
from sb3_marl.spaces.layouts import leaves_of
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.validation import check_choice

PIXELS = spaces.Box(0, 255, (84, 84, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (18,))
#: The policy, ``policy_groups``, the number of agents, and whether actions are continuous.
TEAMS = {
    "3 own actors": ("MlpPolicy", "independent", 3, True),
    "3 own actors, discrete": ("MlpPolicy", "independent", 3, False),
    "10 own actors": ("MlpPolicy", "independent", 10, True),
    "a shared actor": ("MlpPolicy", "shared", 3, True),
    "a shared LSTM": ("MlpLstmPolicy", "shared", 3, True),
}
SEEDS = 0, 1, 2
N_TRAINING_STEPS = 10_000
N_EPISODES = 8
N_TURNS = 41


class Spaces(Env):
    action_space = spaces.Box(0, 1, (5,))

    def __init__(self, observation_space: spaces.Space) -> None:
        self.observation_space = observation_space


def observations_of_play(model: MultiAgentAlgorithm, env_kwargs: dict) -> np.ndarray:
    """``[steps, agents, features]``, from the model's own episodes in mpe2."""
    env = simple_spread_v4.parallel_env(max_cycles=EPISODE_LENGTH, **env_kwargs)
    steps = []
    for seed in range(N_EPISODES):
        observations, _ = env.reset(seed=seed)
        state = None
        while env.agents:
            steps.append([observations[agent] for agent in model.agents])
            actions, state = model.predict(observations, state)
            observations, *_ = env.step(actions)
    return np.array(steps)


def measure_team(name: str, seed: int, python: Path, folder: Path) -> None:
    policy, groups, n_agents, continuous = TEAMS[name]
    env_kwargs = {"N": n_agents, "continuous_actions": continuous}
    env = make_vec_env("batched/simple_spread", 16, seed=seed, env_kwargs=env_kwargs)
    model = MAPPO(policy, env, policy_groups=groups, seed=seed, device="cpu").learn(N_TRAINING_STEPS)
    export_team(model, folder / "team")
    observations = observations_of_play(model, env_kwargs)
    np.save(folder / "observations.npy", observations)
    steps = by_agent(model.agents, observations)

    turns = []
    command = [python, "-I", export_server.__file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for _ in range(N_TURNS):
            print(file=server.stdin, flush=True)
            served_seconds, megabytes = map(float, server.stdout.readline().split())
            actions, seconds = play(model, steps)
            turns.append((served_seconds, seconds))
    difference = np.abs(np.load(folder / "actions.npy") - as_array(actions)).max()
    served, predicted = np.array(turns).T
    low, median, high = np.percentile(predicted / served, [25, 50, 75])
    print(
        f"{name}, seed {seed}: {median:.2f}x (quartiles {low:.2f} and {high:.2f}); runtime "
        f"{np.median(served) * 1e6:.0f} us, predict {np.median(predicted) * 1e6:.0f} us; "
        f"largest difference {difference:.1e}; {megabytes:.0f} MB",
        flush=True,
    )


def teams(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv" / "bin" / "python"
    pins = ["--constraint", Path(__file__).parents[1] / "constraints.txt"]
    subprocess.run([python, "-I", "-m", "pip", "install", "-q", *pins, "numpy", "onnxruntime"], check=True)
    for name in TEAMS:
        for seed in SEEDS:
            measure_team(name, seed, python, folder)


def measure_actor(policy: str, model: MultiAgentAlgorithm, folder: Path) -> None:
    import onnxruntime  # Only now that its telemetry is off.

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


def actors(folder: Path) -> None:
    untrained = {"MlpLstmPolicy": VECTOR, "CnnPolicy": PIXELS, "MultiInputPolicy": spaces.Dict(view=PIXELS, own=VECTOR)}
    models = {
        "MlpPolicy": zoo.load("maddpg", "simple_spread"),
        "EntityPolicy": zoo.load("mappo", "simple_spread"),
        "EntityLstmPolicy": zoo.load("mappo", "hide_and_seek"),
        **{policy: MAPPO(policy, Spaces(space), n_steps=2, seed=0) for policy, space in untrained.items()},
    }
    for policy, model in models.items():
        measure_actor(policy, model, folder)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    th.set_num_threads(1)
    parts = {"teams": teams, "actors": actors}
    for name in sys.argv[1:] or parts:
        check_choice("The part", name, parts)
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
