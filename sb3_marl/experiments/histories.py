"""Reads what a run has recorded, and plays the episodes that the diagnoses need beside that."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.diagnostics.diagnoses import lone_habits
from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.diagnostics.history import History
from sb3_marl.diagnostics.trends import known
from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import Evaluation, play
from sb3_marl.experiments.evaluations import read_evaluations
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.progress_files import read_progress_file
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.players.lineup import RANDOM

BASELINE_EPISODES = 100
#: The most agents that are tested for being idle. Each test costs ``BASELINE_EPISODES``, and one idle agent is enough.
_MOST_STAND_INS = 3
#: An episode is given up once it is this many times as long as those of training, and has more steps than this.
_LONGEST_EPISODE_FACTOR = 10
_STEPS_ALWAYS_ALLOWED = 10_000


def read_history(folder: RunFolder) -> History:
    """What the run has recorded so far, which may be nothing."""
    is_league = str(folder.arguments()["algo"]).lower() == "league"
    history = with_evaluations(read_progress(folder), folder)
    return replace(history, is_self_play=is_league, has_limits=bool(history.by_agent("multiplier")))


def read_progress(folder: RunFolder, needed: Collection[str] = ()) -> History:
    """The columns of ``progress.csv``, with NaN for what is not finite.

    :param needed: the columns that it must have, beside ``timesteps``.
    """
    columns = read_progress_file(folder.progress, needed) or {"timesteps": np.zeros(0)}
    return History({name: np.where(np.isfinite(column), column, np.nan) for name, column in columns.items()})


def with_evaluations(history: History, folder: RunFolder) -> History:
    rows = read_evaluations(folder.evaluations)
    if not rows:
        return history
    timesteps = np.array([row["timesteps"] for row in rows], float)
    return replace(history, evaluation_timesteps=timesteps, evaluations=np.array([row["results"] for row in rows]))


def is_empty(history: History) -> bool:
    return not (len(history.columns["timesteps"]) or len(history.evaluations))


def with_random_team(history: History, result: Evaluation) -> History:
    return replace(history, random_returns=_mean_over_agents(result))


def with_stand_ins(history: History, model: object, env: VecEnv, n_episodes: int = BASELINE_EPISODES) -> History:
    """An agent that always takes one action may be right or idle. Measure what random actions in its place cost."""
    agents = roster_of(env).agents
    habits = lone_habits(history)
    suspects = [(label, agent) for label, agent in zip(log_labels(agents), agents, strict=True) if label in habits]
    if not suspects:
        return history
    own_returns = _mean_over_agents(play_as_in(history, model, env, n_episodes))
    gains = {}
    for label, suspect in suspects[:_MOST_STAND_INS]:
        others = tuple(agent for agent in agents if agent != suspect)
        result = play_as_in(history, {(suspect,): RANDOM, others: model}, env, n_episodes)
        gains[label] = _mean_over_agents(result) - own_returns
    return replace(history, stand_in_gains=gains)


def play_as_in(history: History, players: object, env: VecEnv, n_episodes: int = BASELINE_EPISODES) -> Evaluation:
    """All players get the same episodes, which may not be far longer than those of this run."""
    # An episode that ends in training may never end under random actions, or without exploration.
    usual_length = known(history.columns.get("rollout/ep_len_mean", np.zeros(0))).max(initial=0)
    most_steps = max(int(_LONGEST_EPISODE_FACTOR * usual_length), _STEPS_ALWAYS_ALLOWED)
    return play(players, env, n_episodes, deterministic=True, seed=FIRST_SCORING_SEED, most_steps=most_steps)


def _mean_over_agents(result: Evaluation) -> np.ndarray:
    return np.asarray(np.mean(list(result.returns.values()), axis=0))
