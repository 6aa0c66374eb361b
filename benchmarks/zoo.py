"""Rebuilds the pretrained teams: ``python -m benchmarks.zoo [LOG_FOLDER]``. Runs that are finished there are reused."""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.learning import random_team
from sb3_marl import evaluate_agents, load, make_vec_env
from sb3_marl.cli import main as sb3_marl
from sb3_marl.experiments.jobs import jobs_in
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, Scores, roles
from sb3_marl.experiments.sweep_files import read_sweep
from sb3_marl.zoo.teams import FOLDER, task_name

SWEEP, N_EPISODES = Path(__file__).with_suffix(".yml"), 100


def at_random(model: Any, env: Any, agents: list[str]) -> float:
    """The return of these agents if they act at random, and the others as they were trained to."""
    drivers = dict.fromkeys(model.agents, model) | dict.fromkeys(agents, random_team(model))
    result = evaluate_agents(drivers, env, N_EPISODES, seed=FIRST_SCORING_SEED)
    return float(np.mean([result.returns[agent] for agent in agents]))


def main(log_folder: str = "logs/results") -> None:
    if status := sb3_marl(["sweep", str(SWEEP), "-f", log_folder, "--episodes", str(N_EPISODES)]):
        sys.exit(status)
    shutil.rmtree(FOLDER, ignore_errors=True)
    print("| Task | Algorithm | Actions | Steps | Return by role (and if it acts at random) |\n" + "|---" * 5 + "|")
    for job in sorted(jobs_in(read_sweep(SWEEP, True), log_folder, N_EPISODES, "cpu", 1), key=lambda job: job.run.env):
        run, model, scores = job.run, load(job.folder.model), Scores.read(job.folder).by_role()
        settings = dict(run.settings)
        record = {
            "env": run.env,
            "env_kwargs": (env_kwargs := settings.pop("env_kwargs", {})),
            "settings": settings,
            "seed": run.seed,
            "command": f"sb3-marl train --algo {run.algo} --env {run.env} --seed {run.seed}",
            "score": {role: round(score, 2) for role, score in scores.items()},
        }
        model.save(path := FOLDER / run.algo / task_name(run.env), exclude=["critic"])
        path.with_suffix(".yml").write_text(yaml.safe_dump(record, sort_keys=False))

        env = make_vec_env(run.env, N_EPISODES, env_kwargs=env_kwargs)
        actions = "continuous" if any(block.action.n_continuous for block in model.roster.blocks) else "discrete"
        returns = (f"{r} {scores[r]:.1f} ({at_random(model, env, own):.1f})" for r, own in roles(model.agents).items())
        print(f"| `{path.name}` | `{run.algo}` | {actions} | {run.n_timesteps:,} | {'; '.join(returns)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
