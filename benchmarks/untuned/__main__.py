"""Trains and scores whatever is not done yet, and prints the tables: ``python -m benchmarks.untuned``.

A run's minutes are CPU time on one core, so other work on the machine does not shorten it. Several processes share
the work. After a change to learning, delete ``logs/untuned``.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from filelock import FileLock, Timeout

from benchmarks.untuned import search
from benchmarks.untuned.sb3_ppo import sb3_ppo
from benchmarks.untuned.tasks import TASKS, Task
from sb3_marl import make_vec_env, recommend
from sb3_marl.advice import choices, time_budget
from sb3_marl.advice.time_budget import TimedRun
from sb3_marl.algorithms import find_algorithm
from sb3_marl.envs.make import is_batched
from sb3_marl.utils.files import write_file

FOLDER = Path("logs/untuned")
SEEDS = (0, 1, 2)
Result = dict[str, Any]


def methods_of(task: Task) -> Iterator[str]:
    yield from ("random", "recommend", *task.minutes_of_defaults)
    if task.rule:
        yield "rule"
    if task.is_pettingzoo:
        yield "sb3-ppo"
    if task.is_held_out:
        yield "search"


def scored(task: Task, model: Any) -> Result:
    result = {"score": task.score(model), "steps": model.num_timesteps}
    if task.is_sampled:
        result["deterministic score"] = task.score(model, deterministic=True)
    return result


def run(task: Task, method: str, seed: int, path: Path) -> Result:
    """:param path: where the result will lie. A recommended team is kept beside it."""
    if method in ("random", "rule"):
        return {"score": task.score(task.rule if method == "rule" else "random")}
    if method == "sb3-ppo":
        return sb3_ppo(task, seed)
    if method == "recommend":
        started = time_budget.now()
        advice = recommend(task.training_env, task.env_kwargs, minutes=task.minutes, seed=seed)
        print(advice, flush=True)
        model = advice.learn()
        minutes = (time_budget.now() - started) / 60
        model.save(path.with_suffix(".zip"), exclude=["critic"])
        chosen = {"algo": advice.algo, "settings": advice.settings, "advice": str(advice)}
        return scored(task, model) | {"minutes": minutes} | chosen
    if method == "search":
        with FileLock(path.with_name("search.lock")):
            settings = search.best_settings(task, path.with_name("trials.log"))
        model = search.build(task, settings, seed)
        TimedRun(60 * task.minutes, (0, 1)).train(model)
        return scored(task, model) | {"settings": settings}
    # An algorithm's pure defaults.
    env = make_vec_env(task.training_env, 32 if is_batched(task.training_env) else 8, seed, task.env_kwargs)
    model = find_algorithm(method)("MlpPolicy", env, seed=seed, device="cpu")
    TimedRun(60 * task.minutes_of_defaults[method], (0, 1)).train(model)
    return scored(task, model)


def run_if_missing(name: str, method: str, seed: int) -> None:
    path = FOLDER / name / f"{method}-{0 if method in ('random', 'rule') else seed}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):  # Another process may be at it.
        if not path.is_file():
            result = run(TASKS[name], method, seed, path)
            write_file(path, json.dumps(result, indent=1))
            print(f"{name}, {method}, seed {seed}: {result['score']:.4g}", flush=True)


def cell(name: str, method: str, key: str = "score") -> str:
    """The median, and each seed's figure."""
    paths = [FOLDER / name / f"{method}-{seed}.json" for seed in SEEDS]
    results = [json.loads(path.read_text()) for path in paths if path.is_file()]
    figures = [result[key] for result in results if key in result]
    texts = [f"{figure:,.0f}" if abs(figure) >= 1000 else f"{figure:.3g}" for figure in figures]
    if len(figures) < len(SEEDS):
        return "; ".join(texts)
    return f"**{texts[np.argsort(figures)[len(figures) // 2]]}** ({'; '.join(texts)})"


def print_tables() -> None:
    print("| Task | Minutes | Random | `recommend` | Deterministic | Rule | Search | SB3's PPO |")
    print("|---" * 8 + "|")
    for name, task in TASKS.items():
        cells = [cell(name, "random"), cell(name, "recommend")]
        cells.append(cell(name, "recommend", "deterministic score"))
        cells += [cell(name, method) for method in ("rule", "search", "sb3-ppo")]
        print(f"| {name} | {task.minutes} |", " | ".join(cells), "|")
    print("\n| Task | Pure defaults of | Minutes | Score |\n" + "|---" * 4 + "|")
    for name, task in TASKS.items():
        for algo, minutes in task.minutes_of_defaults.items():
            print(f"| {name} | {algo} | {minutes} | {cell(name, algo)} |")


def cpu_seconds() -> float:
    """Those of finished child processes count too, such as the C++ compiler's."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def use_one_core() -> None:
    th.set_num_threads(1)
    time_budget.now = cpu_seconds
    choices.usable_cores = lambda: 1  # Or recommend would take workers, whose time would not count.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=list(TASKS), default=list(TASKS), help="none only prints")
    methods = sorted({method for task in TASKS.values() for method in methods_of(task)})
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    use_one_core()
    for seed in args.seeds:
        for name in args.tasks:
            for method in methods_of(TASKS[name]):
                if method in args.methods:
                    run_if_missing(name, method, seed)
    print_tables()


if __name__ == "__main__":
    main()
