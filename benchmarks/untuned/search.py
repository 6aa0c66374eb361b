"""What tuning would gain: a search over the family and its settings, whose trials are as long as one run."""

import json
from pathlib import Path
from typing import Any

import optuna

from benchmarks.untuned.tasks import Task
from sb3_marl import make_vec_env
from sb3_marl.advice.time_budget import TimedRun
from sb3_marl.algorithms import find_algorithm
from sb3_marl.envs.contract import roster_of
from sb3_marl.experiments.search_spaces import default_space, suggested
from sb3_marl.zoo.settings import algorithm_arguments

N_TRIALS = 20
N_ENVS = 8
#: The trials' seeds and scoring episodes start here, apart from those of the runs that are reported.
FIRST_TRIAL_SEED = 100
FIRST_TRIAL_EPISODE = 5000
#: A trial that is below the median after this share of its time ends there.
FIRST_LOOK = 1 / 3


def suggest_settings(trial: optuna.Trial, task: Task) -> dict[str, Any]:
    """The space of ``sb3-marl tune``, with the family, sharing, width, LayerNorm and update ratio beside it."""
    roster = roster_of(make_vec_env(task.env, env_kwargs=task.env_kwargs))
    is_discrete = all(block.action.categories for block in roster.blocks)
    algo = trial.suggest_categorical("algo", ["mappo", "maddpg", "idqn" if is_discrete else "masac"])
    # Families give the same names to different settings, so each has its own copy of a dimension.
    point = suggested(trial, {f"{algo}.{key}": each for key, each in default_space(algo, {}).items()})
    settings = {key.removeprefix(f"{algo}."): value for key, value in point.items()}
    settings["learning_rate"] = f"lin_{settings['learning_rate']}"
    settings["policy_groups"] = trial.suggest_categorical("policy_groups", ["by_role", "independent"])
    if len(roster.blocks) > 1:
        settings["policy_groups"] = "independent"
    settings["policy_kwargs"] = {
        "net_arch": [trial.suggest_categorical("width", [64, 128])] * 2,
        "layer_norm": trial.suggest_categorical("layer_norm", [False, True]),
    }
    if algo != "mappo":
        settings["gradient_steps"] = trial.suggest_categorical("gradient_steps", [1, 2])
    return {"algo": algo, **settings}


def build(task: Task, settings: dict[str, Any], seed: int) -> Any:
    arguments = algorithm_arguments(settings)
    env = make_vec_env(task.training_env, N_ENVS, seed, task.env_kwargs)
    return find_algorithm(arguments.pop("algo"))("MlpPolicy", env, seed=seed, device="cpu", **arguments)


def best_settings(task: Task, journal: Path) -> dict[str, Any]:
    """Run the trials that the journal lacks."""
    seconds = 60 * task.minutes

    def objective(trial: optuna.Trial) -> float:
        settings = suggest_settings(trial, task)
        trial.set_user_attr("settings", json.dumps(settings))
        model = build(task, settings, FIRST_TRIAL_SEED + trial.number)
        TimedRun(FIRST_LOOK * seconds, (0, FIRST_LOOK)).train(model)
        trial.report(task.score(model, seed=FIRST_TRIAL_EPISODE), 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        TimedRun((1 - FIRST_LOOK) * seconds, (FIRST_LOOK, 1)).train(model)
        return task.score(model, seed=FIRST_TRIAL_EPISODE)

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal)))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=5)
    study = optuna.create_study(
        storage=storage, study_name="search", direction="maximize", pruner=pruner, load_if_exists=True
    )
    n_ended = sum(trial.state.is_finished() for trial in study.trials)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    study.optimize(objective, N_TRIALS - n_ended, catch=[FloatingPointError])
    return dict(json.loads(study.best_trial.user_attrs["settings"]))
