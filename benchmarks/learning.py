"""Train and score, one seed after another: ``python -m benchmarks.learning NAME [--seeds 0 1 2]``.

Scores come from the real env's reset seeds 10000 and up, which no tuning has seen.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch as th

from sb3_marl import DDPG, MADDPG, evaluate_agents, load, make_vec_env
from sb3_marl.registry import make_env

FIRST_SCORING_SEED = 10_000
SPREAD = "mpe/simple_spread-v4", {"continuous_actions": True}
SPEAKER_LISTENER = "mpe/simple_speaker_listener-v4", {}
MULTIWALKER = "sisl/multiwalker-v10", {}
HALF_CHEETAH = "gymnasium_robotics:mamujoco_v1.parallel_env", {"scenario": "HalfCheetah", "agent_conf": "2x3"}
PENDULUM = "Pendulum-v1", {}
Env = tuple[str, dict[str, Any]]


def score(team: Any, env: Env, n_episodes: int) -> float:
    venv = make_vec_env(env[0], min(n_episodes, 10), env_kwargs=env[1])
    return evaluate_agents(team, venv, n_episodes, seed=FIRST_SCORING_SEED).mean


def random_team(model: MADDPG) -> Callable[[dict], dict]:
    spaces = {agent: action_space for agent, (_, action_space) in model.team.agent_spaces.items()}
    for seed, space in enumerate(spaces.values()):
        space.seed(seed)
    return lambda observations: {agent: spaces[agent].sample() for agent in observations}


def mpe2_seconds(n_steps: int = 200_000, n_timed: int = 10_000) -> float:
    """The CPU time that mpe2 alone needs for ``n_steps`` random steps, scaled up from ``n_timed``."""
    env, rng = make_env(*SPREAD), np.random.default_rng(0)
    env.reset(seed=0)
    started = time.process_time()
    for actions in rng.random((n_timed, 3, 5), np.float32):
        env.step(dict(zip(env.agents, actions, strict=True)))
        if not env.agents:
            env.reset()
    return (time.process_time() - started) * n_steps / n_timed


def spread(seed: int, *flags: str) -> str:
    """The command line with its tuned settings, start-up included, between two timings of mpe2."""
    before = mpe2_seconds()
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "--algo", "maddpg", "--env", "batched/simple_spread", "--seed", str(seed), "-f", folder]
        process = subprocess.Popen([sys.executable, "-m", "sb3_marl", *command, "--verbose", "0", *flags])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError("Training failed.")
        (run,) = Path(folder, "maddpg").iterdir()
        model = load(run / "batched-simple_spread")
        curve = np.loadtxt(run / "progress.csv", delimiter=",", skiprows=1)[9::10, 1:3]
    seconds, allowed = usage.ru_utime + usage.ru_stime, (before + mpe2_seconds()) / 2
    return (
        f"{score(model, SPREAD, 200):.2f} after {seconds:.0f} s of CPU, {seconds / allowed:.2f} times mpe2's "
        f"{allowed:.0f} s; peak memory {usage.ru_maxrss / 1e3:.0f} MB; curve {curve.round(1).tolist()}"
    )


def with_defaults(algorithm: type[MADDPG], env: Env, n_steps: int, n_episodes: int) -> Callable[[int], str]:
    def run(seed: int) -> str:
        model = algorithm("MlpPolicy", make_env(*env), seed=seed).learn(n_steps)
        result = f"{score(model, env, n_episodes):.1f} (random: {score(random_team(model), env, n_episodes):.1f})"
        return result + communication(model) if env is SPEAKER_LISTENER else result

    return run


def communication(model: MADDPG) -> str:
    """The speaker's word for each goal, and the score when it says the same whatever the goal."""
    words = model.predict({"speaker_0": 0.15 + 0.5 * np.eye(3)}, deterministic=True)[0]["speaker_0"]
    muted = {"speaker_0": lambda observations: {"speaker_0": 0}, "listener_0": model}
    return f"; words {words.tolist()}; muted {score(muted, SPEAKER_LISTENER, 200):.1f}"


BENCHMARKS: dict[str, Callable[[int], str]] = {
    "spread": spread,
    "spread-long": lambda seed: spread(seed, "--conf-file", str(Path(__file__).with_name("spread-long.yml"))),
    "spread-defaults": with_defaults(MADDPG, SPREAD, 100_000, 200),
    "speaker-listener": with_defaults(MADDPG, SPEAKER_LISTENER, 100_000, 200),
    "pendulum": with_defaults(DDPG, PENDULUM, 20_000, 50),
    "multiwalker": with_defaults(MADDPG, MULTIWALKER, 30_000, 10),
    "half-cheetah": with_defaults(MADDPG, HALF_CHEETAH, 30_000, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    th.set_num_threads(1)
    for seed in args.seeds:
        print(f"{args.name}, seed {seed}: {BENCHMARKS[args.name](seed)}", flush=True)


if __name__ == "__main__":
    main()
