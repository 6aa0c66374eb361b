"""Train and score, one seed after another: ``python -m benchmarks.learning NAME [--seeds 0 1 2]``.

Scores come from the real env's reset seeds 10000 and up, which no tuning has seen.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch as th

from sb3_marl import MADDPG, evaluate_agents, load, make_vec_env
from sb3_marl.envs.make import make_env
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

SPREAD = "mpe/simple_spread-v4", {"continuous_actions": True}
SPEAKER_LISTENER = "mpe/simple_speaker_listener-v4", {}
MULTIWALKER = "sisl/multiwalker-v10", {}
Env = tuple[str, dict[str, Any]]


def score(team: Any, env: Env, n_episodes: int) -> float:
    venv = make_vec_env(env[0], min(n_episodes, 10), env_kwargs=env[1])
    return evaluate_agents(team, venv, n_episodes, seed=FIRST_SCORING_SEED).mean


def random_team(model: MADDPG) -> Callable[[dict], dict]:
    spaces = {agent: action_space for agent, (_, action_space) in model.roster.agent_spaces.items()}
    for seed, space in enumerate(spaces.values()):
        space.seed(seed)
    return lambda observations: {agent: spaces[agent].sample() for agent in observations}


class Mpe2Clock:
    """Times mpe2 alone, on random actions that are drawn beforehand."""

    def __init__(self) -> None:
        self.env, self.rng, self.timings = make_env(*SPREAD), np.random.default_rng(0), list[float]()
        self.env.reset(seed=0)

    def seconds_per_step(self) -> float:
        actions, started = self.rng.random((250, 3, 5), np.float32), time.process_time()
        for joint in actions:
            self.env.step(dict(zip(self.env.agents, joint, strict=True)))
            if not self.env.agents:
                self.env.reset()
        self.timings.append((time.process_time() - started) / len(actions))
        return self.timings[-1]

    def allowance(self) -> float:
        """Seconds for 200,000 steps. Timings are evenly spaced in time, so it is the speeds that are averaged."""
        return 200_000 * statistics.harmonic_mean(self.timings)


def train_by_command(
    algo: str, env: str, seed: int, flags: Sequence[str] = (), meanwhile: Callable[[], object] = lambda: None
) -> tuple[Any, Any]:
    """``sb3-marl train`` in a process of its own: the model, and the resources used."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "--algo", algo, "--env", env, "--seed", str(seed), "-f", folder, "--verbose", "0"]
        process = subprocess.Popen([sys.executable, "-m", "sb3_marl", *command, *flags])
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            meanwhile()
            time.sleep(5)
        if result[1]:
            raise RuntimeError("Training failed.")
        (run,) = RunFolder.existing(folder, algo, env).values()
        return load(run.model), result[2]


def spread(algo: str, continuous: bool, seed: int) -> str:
    """Start-up counts. A shared machine's speed drifts, so mpe2 is timed throughout, and on the same core."""
    os.sched_setaffinity(0, [psutil.Process().cpu_num()])
    clock = Mpe2Clock()
    flags = ["--env-kwargs", f"continuous_actions:{continuous}"]
    model, usage = train_by_command(algo, "batched/simple_spread", seed, flags, clock.seconds_per_step)
    team_score = score(model, (SPREAD[0], {"continuous_actions": continuous}), 200)
    seconds = usage.ru_utime + usage.ru_stime
    return (
        f"{team_score:.2f} after {seconds:.0f} s of CPU, {seconds / clock.allowance():.2f} times mpe2's "
        f"{clock.allowance():.0f} s; peak memory {usage.ru_maxrss / 1e3:.0f} MB"
    )


def speaker_listener(seed: int) -> str:
    model = MADDPG("MlpPolicy", make_env(*SPEAKER_LISTENER), learning_rate=2e-3, gamma=0.95, seed=seed).learn(100_000)
    random_score = score(random_team(model), SPEAKER_LISTENER, 200)
    return f"{score(model, SPEAKER_LISTENER, 200):.1f} (random: {random_score:.1f}){communication(model)}"


def communication(model: MADDPG) -> str:
    """The speaker's word for each goal, and the score when it says the same whatever the goal."""
    words = model.predict({"speaker_0": 0.15 + 0.5 * np.eye(3)}, deterministic=True)[0]["speaker_0"]
    muted = {"speaker_0": lambda observations: {"speaker_0": 0}, "listener_0": model}
    return f"; words {words.tolist()}; muted {score(muted, SPEAKER_LISTENER, 200):.1f}"


BENCHMARKS: dict[str, Callable[[int], str]] = {
    "spread": partial(spread, "ippo", True),
    "spread-discrete": partial(spread, "ippo", False),
    "spread-maddpg": partial(spread, "maddpg", True),
    "speaker-listener": speaker_listener,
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
