"""Reads what a run has recorded, and plays the episodes that the diagnoses need beside that."""

import zipfile
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.diagnostics.diagnoses import lone_habits
from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.diagnostics.history import History
from sb3_marl.diagnostics.trends import known
from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import play
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.progress_files import read_progress_file
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.players.controllers import RANDOM

BASELINE_EPISODES = 100
#: Each of them costs ``BASELINE_EPISODES``, and one idle agent is enough to tell.
_MOST_STAND_INS = 3
#: An episode is given up once it is this many times as long as those of training, and has more steps than this.
_LONGEST_EPISODE_FACTOR = 10
_STEPS_ALWAYS_ALLOWED = 10_000


def read_history(folder: RunFolder) -> History:
    """What the run has recorded so far, which may be nothing."""
    is_league = str(folder.arguments()["algo"]).lower() == "league"
    history = History(read_progress(folder) or {"timesteps": np.zeros(0)}, is_self_play=is_league)
    evaluations = read_evaluations(folder)
    if not evaluations:
        return history
    return replace(history, evaluation_timesteps=evaluations["timesteps"], evaluations=evaluations["results"])


def read_progress(folder: RunFolder, needed: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The columns of ``progress.csv``, with NaN for what is not finite. Empty until that file has a row.

    :param needed: the columns that it must have, beside ``timesteps``.
    """
    names, rows = read_progress_file(folder.progress, needed)
    if not rows:
        return {}
    columns = {name: np.array([row[name] for row in rows]) for name in names}
    return {name: np.where(np.isfinite(column), column, np.nan) for name, column in columns.items()}


def read_evaluations(folder: RunFolder) -> dict[str, np.ndarray]:
    """The ``timesteps`` of ``evaluations.npz``, and its ``[evaluations, episodes]`` ``results``. Empty without any."""
    if not folder.evaluations.is_file():
        return {}
    try:
        with np.load(folder.evaluations, allow_pickle=False) as arrays:
            timesteps = arrays["timesteps"].astype(float).ravel()
            results = arrays["results"].astype(float).reshape(len(timesteps), -1)
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error):
        raise _damaged(folder.evaluations) from None
    return {"timesteps": timesteps, "results": results} if results.size else {}


def with_random_team(history: History, env: VecEnv, n_episodes: int = BASELINE_EPISODES) -> History:
    return replace(history, random_returns=_team_returns(RANDOM, history, env, n_episodes))


def with_stand_ins(history: History, model: object, env: VecEnv, n_episodes: int = BASELINE_EPISODES) -> History:
    """Tries random actions in the place of each agent that always does the same, which may be right or idle."""
    agents = roster_of(env).agents
    habits = lone_habits(history)
    suspects = [(label, agent) for label, agent in zip(log_labels(agents), agents, strict=True) if label in habits]
    if not suspects:
        return history
    own_returns = _team_returns(model, history, env, n_episodes)
    gains = {}
    for label, suspect in suspects[:_MOST_STAND_INS]:
        others = tuple(agent for agent in agents if agent != suspect)
        gains[label] = _team_returns({(suspect,): RANDOM, others: model}, history, env, n_episodes) - own_returns
    return replace(history, stand_in_gains=gains)


def _team_returns(players: object, history: History, env: VecEnv, n_episodes: int) -> np.ndarray:
    """Each episode's mean over agents. All players get the same episodes."""
    # An episode that ends in training may never end under random actions, or without exploration.
    usual_length = known(history.columns.get("rollout/ep_len_mean", np.zeros(0))).max(initial=0)
    most_steps = max(int(_LONGEST_EPISODE_FACTOR * usual_length), _STEPS_ALWAYS_ALLOWED)
    result = play(players, env, n_episodes, deterministic=True, seed=FIRST_SCORING_SEED, most_steps=most_steps)
    return np.asarray(np.mean(list(result.returns.values()), axis=0))


def _damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is not as sb3-marl train wrote it. Restore it, or remove it.")
