"""Runs whatever is not done yet, and prints the tables: ``python -m benchmarks.offline [--parts ...] [--tasks ...]``.

Several processes share the work. After a change to learning, delete the JSON files in ``logs/offline``.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from filelock import FileLock, Timeout

from benchmarks.offline.logs import FOLDER, GRADED_TASKS, KINDS, RULED_TASKS, TASKS, logs_of, snapshots
from sb3_marl import ImplicitQLearning, evaluate_offline
from sb3_marl.algorithms import find_algorithm
from sb3_marl.imitation import Demonstrations, behavior_cloning

SEEDS = (0, 1, 2)
#: The online steps between scorings, which come soonest where a fall is likeliest.
ONLINE_STRETCHES = (1500, 1500, 3000, 6000, 8000)
OTHER_FAMILIES = {"heating": ("maddpg", "masac"), "restocking": ("maddpg", "masac", "idqn", "qmix")}
#: Ten settings of each rule, on both sides of the one that acted in the logs.
RULE_VARIANTS = {
    "heating": [{"margin": margin} for margin in np.linspace(1.6, 4.3, 10)],
    "restocking": [{"days_of_cover": days} for days in np.linspace(4.5, 7.2, 10)],
}
Result = dict[str, Any]


def clone_of(logs: Demonstrations, seed: int) -> ImplicitQLearning:
    """The same actors, for as many updates as implicit Q-learning gives them."""
    model = ImplicitQLearning("MlpPolicy", logs, seed=seed, device="cpu")
    return behavior_cloning(model, logs, gradient_steps=model.default_n_updates() // model.policy_delay)


def from_a_csv(name: str, algo: str, seed: int) -> Result:
    """The model learns from the file alone. Then it goes on in the env."""
    task = TASKS[name]
    path = FOLDER / name / "rule.csv"
    logs_of(name, "rule").to_table(path)
    logs = Demonstrations.from_table(path)
    if algo == "cloning":
        return {"score": task.score(clone_of(logs, seed))}
    model = find_algorithm(algo)("MlpPolicy", logs, seed=seed, device="cpu").learn_offline()
    result: Result = {"score": task.score(model)}
    if algo == "implicitqlearning":
        model.set_env(task.make_env())
        online = [task.score(model.learn(n_steps, reset_num_timesteps=False)) for n_steps in ONLINE_STRETCHES]
        result |= {"online": online, "lowest online": min(online), "last online": online[-1]}
    return result


def against_cloning(name: str, kind: str, seed: int) -> Result:
    task = TASKS[name]
    logs = logs_of(name, kind)
    ends = references(name)
    teams = {
        "cloning": clone_of(logs, seed),
        "score": ImplicitQLearning("MlpPolicy", logs, seed=seed, device="cpu").learn_offline(),
    }
    return {
        key: 100 * (task.score(team) - ends["random"]) / (ends["best"] - ends["random"]) for key, team in teams.items()
    }


def ranking(name: str, seed: int) -> Result:
    task = TASKS[name]
    if task.rule:
        logs = logs_of(name, "rule")
        teams = [partial(task.rule, **variant) for variant in RULE_VARIANTS[name]]
    else:
        logs = logs_of(name, "mixed")
        teams = [snapshots(name)[number] for number in (0, 1, 2, 4, 7, 11, 16, 22, 30, -1)]
    estimates = [evaluate_offline(team, logs, deterministic=not task.is_sampled, seed=seed) for team in teams]
    table = pd.DataFrame({"true": map(task.score, teams), "estimate": (estimate.mean for estimate in estimates)})
    table["is_reliable"] = [estimate.is_reliable for estimate in estimates]
    table["is_inside"] = [
        each.interval[0] <= true <= each.interval[1] for each, true in zip(estimates, table["true"], strict=True)
    ]
    return {
        "spearman": table["true"].rank().corr(table["estimate"].rank()),
        "reliable": int(table["is_reliable"].sum()),
        "reliable and inside": int((table["is_reliable"] & table["is_inside"]).sum()),
        "teams": table.to_dict("list"),
    }


def references(name: str) -> Result:
    """The scores of a random team, and of the rule or the expert."""
    task = TASKS[name]
    path = FOLDER / name / "references.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            scores = {"random": task.score("random"), "best": task.score(task.rule or snapshots(name)[-1])}
            path.write_text(json.dumps(scores))
    return dict(json.loads(path.read_text()))


def runs_of(name: str) -> Iterator[tuple[str, str, Callable[[int], Result]]]:
    """Each run's part, its label, and its function of the seed."""
    if name in RULED_TASKS:
        for algo in ("implicitqlearning", "cloning"):
            yield "csv", algo, partial(from_a_csv, name, algo)
        for algo in OTHER_FAMILIES[name]:
            yield "families", algo, partial(from_a_csv, name, algo)
    else:
        for kind in KINDS:
            yield "graded", kind, partial(against_cloning, name, kind)
    yield "ranking", "ranking", partial(ranking, name)


def cell(name: str, label: str, key: str = "score", digits: int = 2) -> str:
    """Each seed's figure."""
    results = [json.loads(path.read_text()) for path in sorted((FOLDER / name).glob(f"{label}-*.json"))]
    return "; ".join(f"{result[key]:,.{digits}f}" for result in results)


def print_tables() -> None:
    print("| Task | Team | Return |\n|---|---|---|")
    for name, digits in zip(RULED_TASKS, (2, 0), strict=True):
        for team, score in zip(("random", "rule"), references(name).values(), strict=True):
            print(f"| {name} | {team} | {score:,.{digits}f} |")
        for algo in ("cloning", "implicitqlearning", *OTHER_FAMILIES[name]):
            print(f"| {name} | {algo} | {cell(name, algo, digits=digits)} |")
        for key in ("lowest online", "last online"):
            print(f"| {name} | {key} | {cell(name, 'implicitqlearning', key, digits)} |")
    print("\n| Task | Logs | Cloning | Implicit Q-learning |\n|---|---|---|---|")
    for name in GRADED_TASKS:
        for kind in KINDS:
            print(f"| {name} | {kind} | {cell(name, kind, 'cloning', 0)} | {cell(name, kind, digits=0)} |")
    print("\n| Task | Spearman | Called reliable | Of those, inside the interval |\n|---|---|---|---|")
    for name in TASKS:
        counts = (cell(name, "ranking", key, 0) for key in ("reliable", "reliable and inside"))
        print(f"| {name} | {cell(name, 'ranking', 'spearman')} | {' | '.join(counts)} |")


def main() -> None:
    parts = ["csv", "families", "graded", "ranking"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts, help="none only prints")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    th.set_num_threads(1)
    runs = [(name, label, run) for name in args.tasks for part, label, run in runs_of(name) if part in args.parts]
    for seed in args.seeds:
        for name, label, run in runs:
            path = FOLDER / name / f"{label}-{seed}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):  # Another process may be at it.
                if not path.is_file():
                    path.write_text(json.dumps(run(seed), indent=1))
    print_tables()


if __name__ == "__main__":
    main()
