"""Rebuilds the pretrained teams: ``python -m benchmarks.zoo [LOG_FOLDER]``. Runs that are finished there are reused."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.learning import random_team
from benchmarks.untuned import __main__ as untuned
from benchmarks.untuned.tasks import TASKS
from sb3_marl import League, evaluate_agents, load
from sb3_marl.cli import main as sb3_marl
from sb3_marl.envs.contract import roster_of
from sb3_marl.experiments.jobs import jobs_in
from sb3_marl.experiments.runs import Run
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, roles, score_model
from sb3_marl.experiments.sweep_files import read_sweep
from sb3_marl.zoo.catalogue import tuned_settings
from sb3_marl.zoo.teams import FOLDER, task_name, without_library

SWEEP = Path(__file__).with_suffix(".yml")
N_EPISODES = 100
UNTUNED = ("overcooked-cramped-room", "smax-6h-vs-8z")


def at_random(model: Any, env: Any, agents: list[str]) -> float:
    """The return of these agents if they act at random, against the opponents that the team's score is against."""
    has_masks = any(block.observation.has_mask for block in roster_of(env).blocks)  # Only "random" obeys those.
    if isinstance(model, League) or has_masks:
        players: dict[str, Any] = dict.fromkeys(model.agents, "random")
    else:
        players = dict.fromkeys(model.agents, model) | dict.fromkeys(agents, random_team(model))
    result = evaluate_agents(players, env, N_EPISODES, seed=FIRST_SCORING_SEED)
    return float(np.mean([result.returns[agent] for agent in agents]))


def training_command(run: Run) -> str:
    command = f"sb3-marl train --algo {run.algo} --env {run.env} --seed {run.seed}"
    is_tuned_length = run.n_timesteps == tuned_settings(run.algo, run.env)["n_timesteps"]
    return command if is_tuned_length else f"{command} -n {run.n_timesteps}"


def publish(run: Run, model: Any, command: str) -> str:
    """Put the model's actors and its record into the package, and return its row of the manual's table."""
    env = run.make_scoring_env(N_EPISODES)
    returns = score_model(model, env, N_EPISODES, FIRST_SCORING_SEED).returns
    members = roles(model.agents)
    scores = {role: float(np.mean([returns[agent] for agent in agents])) for role, agents in members.items()}
    settings = dict(run.settings)
    env_kwargs = settings.pop("env_kwargs", {})
    record = {
        "env": run.env,
        "env_kwargs": env_kwargs,
        "settings": settings,
        "seed": run.seed,
        "command": command,
        "score": {role: round(score, 2) for role, score in scores.items()},
    }
    path = FOLDER / run.algo / without_library(task_name(run.env))
    model.save(path, exclude=["critic"])
    path.with_suffix(".yml").write_text(yaml.safe_dump(record, sort_keys=False))

    is_continuous = any(block.action.n_continuous for block in roster_of(env).blocks)
    actions = "continuous" if is_continuous else "discrete"
    by_role = [f"{role} {scores[role]:.1f} ({at_random(model, env, agents):.1f})" for role, agents in members.items()]
    return f"| `{path.name}` | `{run.algo}` | {actions} | {run.n_timesteps:,} | {'; '.join(by_role)} |"


def publish_untuned(name: str) -> str:
    """The same for the first seed's team from ``recommend`` in the benchmark without tuning."""
    untuned.run_if_missing(name, "recommend", 0)
    path = untuned.FOLDER / name / "recommend-0.json"
    result = json.loads(path.read_text())
    task = TASKS[name]
    settings = result["settings"] | {"env_kwargs": task.env_kwargs, "n_timesteps": result["steps"]}
    model = load(path.with_suffix(".zip"))
    model.env_name = task.env  # It has trained on a twin.
    command = f"python -m benchmarks.untuned --tasks {name} --methods recommend --seeds 0"
    return publish(Run(result["algo"], task.env, 0, settings), model, command)


def main(log_folder: str = "logs/results") -> None:
    status = sb3_marl(["sweep", str(SWEEP), "-f", log_folder, "--episodes", str(N_EPISODES)])
    if status:
        sys.exit(status)
    shutil.rmtree(FOLDER, ignore_errors=True)
    print("| Task | Algorithm | Actions | Steps | Return by role (and if it acts at random) |\n" + "|---" * 5 + "|")
    for job in sorted(jobs_in(read_sweep(SWEEP, True), log_folder, N_EPISODES, "cpu", 1), key=lambda job: job.run.env):
        print(publish(job.run, load(job.folder.model), training_command(job.run)), flush=True)
    untuned.use_one_core()
    for name in UNTUNED:
        print(publish_untuned(name), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
