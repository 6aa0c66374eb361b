"""Judges the defaults on unlike tasks, beside those of the first release.

``python -m benchmarks.defaults train [--tasks ...] [--sides old new]`` trains and scores what is not done yet, so
several processes can share the work by task. ``python -m benchmarks.defaults tables`` prints the results.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch as th

from benchmarks.tasks import TASKS
from sb3_marl import load
from sb3_marl.experiments import runs
from sb3_marl.experiments.intervals import interquartile_mean

FOLDER = Path("logs/defaults")
SEEDS = (0, 1, 2)
#: The first release's values, where today's differ.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "maddpg": {"learning_rate": 2e-3, "gamma": 0.95},
    "masac": {"learning_rate": 2e-3, "gamma": 0.95, "policy_delay": 1},
    "qmix": {"learning_rate": 1e-3, "tau": 0.02},
    "mappo": {"learning_rate": 1e-3, "gamma": 0.95, "ent_coef": 0.01},
}
#: Evaluations during a run on a task that has a rule.
N_EVALUATIONS = 10


def result_path(task_name: str, algo: str, side: str, seed: int) -> Path:
    return FOLDER / "scores" / f"{task_name}-{algo}-{side}-{seed}.json"


def train(task_name: str, algo: str, side: str, seed: int) -> None:
    """An ordinary run of ``sb3-marl train``, with nothing set but its length and its number of env copies."""
    task = TASKS[task_name]
    n_timesteps = task.timesteps[algo]
    settings = {"n_timesteps": n_timesteps, "n_envs": task.n_envs, "env_kwargs": task.env_kwargs}
    if side == "old":
        settings |= OLD_DEFAULTS[algo]
    eval_freq = n_timesteps // N_EVALUATIONS if task.rule and side == "new" else None
    options = runs.Options(device="cpu", eval_freq=eval_freq, eval_episodes=5, verbose=0)

    started = time.process_time()
    folder, _ = runs.start(runs.Run(algo, task.env, seed, settings), FOLDER / side, options)
    result: dict[str, Any] = {"seconds": time.process_time() - started, "score": task.score(load(folder.model))}
    if eval_freq:
        with np.load(folder.evaluations) as arrays:
            result["evaluations"] = arrays["results"].mean(axis=1).tolist()
    path = result_path(task_name, algo, side, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result))
    print(f"{task_name}, {algo}, {side} defaults, seed {seed}: {result['score']:.4g} in {result['seconds']:.0f} s")


def results(task_name: str, algo: str, side: str) -> list[dict[str, Any]]:
    return [json.loads(result_path(task_name, algo, side, seed).read_text()) for seed in SEEDS]


def scores(task_name: str, algo: str, side: str) -> np.ndarray:
    return np.array([result["score"] for result in results(task_name, algo, side)])


def verdict(old: np.ndarray, new: np.ndarray) -> str:
    """A difference counts if it is more than twice its standard error."""
    standard_error = np.sqrt((old.var(ddof=1) + new.var(ddof=1)) / len(SEEDS))
    difference = new.mean() - old.mean()
    if abs(difference) <= 2 * standard_error:
        return "even"
    return "better" if difference > 0 else "worse"


def listed(values: Any, form: str = ".4g") -> str:
    return ", ".join(format(value, form) for value in values)


def print_comparison(random_scores: dict[str, float]) -> None:
    print("| Task | Random | Algorithm | Steps | Old defaults | New defaults | |\n|---|---|---|---|---|---|---|")
    #: For each algorithm, ``[tasks, old and new, seeds]``: from 0 for a random team to 1 for the task's best run.
    shares: dict[str, list[np.ndarray]] = {}
    for name, task in TASKS.items():
        random = random_scores[name]
        by_algo = {algo: np.array([scores(name, algo, side) for side in ("old", "new")]) for algo in task.timesteps}
        best = np.max(list(by_algo.values()))
        for algo, (old, new) in by_algo.items():
            shares.setdefault(algo, []).append((by_algo[algo] - random) / (best - random))
            cells = [f"{random:.4g}", algo, f"{task.timesteps[algo]:,}", listed(old), listed(new), verdict(old, new)]
            print(f"| {name}{' (held out)' * task.held_out} |", " | ".join(cells), "|")

    print("\n| Interquartile mean | Old defaults | New defaults |\n|---|---|---|")
    for algo, rows in (shares | {"all": list(itertools.chain(*shares.values()))}).items():
        old, new = (interquartile_mean(np.array(rows)[:, side].ravel()) for side in (0, 1))
        print(f"| {algo} | {old:.2f} | {new:.2f} |")


def print_applied(random_scores: dict[str, float]) -> None:
    print("\n| Task | Rule | Algorithm | Score | CPU seconds | Last below best, % of gain |\n|---|---|---|---|---|---|")
    for name, task in TASKS.items():
        if task.rule is None:
            continue
        rule_score = task.score(task.rule)
        for algo in task.timesteps:
            new = results(name, algo, "new")
            curves = np.array([result["evaluations"] for result in new])
            best = curves.max(axis=1)
            drops = 100 * (best - curves[:, -1]) / (best - random_scores[name])
            seconds = listed([result["seconds"] for result in new], ".0f")
            cells = [f"{rule_score:.4g}", algo, listed(scores(name, algo, "new")), seconds, listed(drops, ".1f")]
            print(f"| {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "tables"))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=("old", "new"), default=("old", "new"))
    args = parser.parse_args()
    th.set_num_threads(1)
    if args.command == "tables":
        random_scores = {name: task.score("random") for name, task in TASKS.items()}
        print_comparison(random_scores)
        print_applied(random_scores)
        return
    for name in args.tasks:
        for algo, side, seed in itertools.product(TASKS[name].timesteps, args.sides, SEEDS):
            if not result_path(name, algo, side, seed).is_file():
                train(name, algo, side, seed)


if __name__ == "__main__":
    main()
