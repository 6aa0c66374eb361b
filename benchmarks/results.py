"""The tables of docs/results.md, from the runs of its sweep: ``python -m benchmarks.results [LOG_FOLDER]``.

Particle tasks are scored on the real mpe2, unless they have the original physics, which mpe2 lacks. A run's figures
are kept in its folder, and are not measured twice.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch as th

from sb3_marl import load, make_vec_env
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.evaluation.evaluate import moves
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.jobs import Job, jobs_in
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.experiments.sweep_files import read_sweep

N_EPISODES = 200
REAL = {
    "batched/simple_spread": "mpe/simple_spread-v4",
    "batched/simple_speaker_listener": "mpe/simple_speaker_listener-v4",
    "batched/simple_adversary": "mpe/simple_adversary-v3",
    "batched/simple_tag": "mpe/simple_tag-v4",
}
#: The radii of an agent and of a landmark together: nearer than this, they touch.
LISTENER_RADIUS, DECEPTION_RADIUS = 0.115, 0.23


def measure(job: Job) -> dict[str, float]:
    """All figures follow from the rewards, which are distances or count touches."""
    env_kwargs = job.run.settings.get("env_kwargs", {})
    is_original = env_kwargs.get("physics") == "original"
    env = make_vec_env(job.run.env if is_original else REAL.get(job.run.env, job.run.env), 20, env_kwargs=env_kwargs)
    returns, last = np.zeros((2, N_EPISODES, len((model := load(job.folder.model)).agents)))
    for move in moves(model, EnvDriver(env), N_EPISODES, True, FIRST_SCORING_SEED):
        last[move.episodes] = move.step.rewards[move.env_indices]
        returns[move.episodes] += last[move.episodes]
    match job.run.env:
        case "batched/simple_speaker_listener":
            # The original pays each of the two agents the sum of both squared distances.
            distance = np.sqrt(-last[:, 0] / (2 if is_original else 1))
            return {"reached, %": 100 * np.mean(distance < LISTENER_RADIUS), "distance": distance.mean()}
        case "batched/simple_adversary":
            adversary_distance = np.sqrt(-last[:, 0]) if is_original else -last[:, 0]
            distances = {"agents": adversary_distance - last[:, 1], "adversary": adversary_distance}
            return {f"{side} on the goal, %": 100 * np.mean(d < DECEPTION_RADIUS) for side, d in distances.items()}
        case "batched/simple_tag":
            return {"touches": returns[:, 0].mean() / 10}
    return {"return": returns.mean()}


def main(log_folder: str = "logs/results") -> None:
    th.set_num_threads(1)
    rows: dict[tuple[str, ...], list[float]] = {}
    for job in jobs_in(read_sweep(Path(__file__).with_suffix(".yml"), True), log_folder, N_EPISODES, "cpu", 1):
        if not job.folder.is_finished():
            print(f"{job.folder.path} is not finished.", file=sys.stderr)
            continue
        if not (path := job.folder.path / "figures.json").is_file():
            path.write_text(json.dumps(measure(job)))
        for name, value in json.loads(path.read_text()).items():
            rows.setdefault((job.run.env, job.run.algo, job.run.variant, name), []).append(value)
    for names, values in sorted(rows.items()):
        middle, (low, high) = interquartile_mean(np.array(values)), bootstrap_interval(np.array(values))
        each = ", ".join(f"{value:.4g}" for value in values)
        print(f"| {' | '.join(names)} | {middle:.4g} ({low:.4g} to {high:.4g}) | {each} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
