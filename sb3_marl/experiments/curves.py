"""Learning curves, from the runs' histories to means and intervals over seeds."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.diagnostics.history import History
from sb3_marl.experiments.baselines import Baseline
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import is_empty, read_progress, with_evaluations
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.pooling import differences, variants_of
from sb3_marl.experiments.scores import EVAL_SEED_OFFSET, BeforeStep, roles, scoring_env

TRAINING = "training"
EVALUATION = "evaluation"

_N_POINTS = 100
_TEAM = "all agents"


class PlottedRun(NamedTuple):
    """One run of a plot, with the names that it is pooled by."""

    folder: RunFolder
    env: str
    algo: str
    variant: str
    history: History


class Panel(NamedTuple):
    env: str
    #: Whose return this is: that of all agents, of a role or of one agent.
    agents: str
    #: ``TRAINING`` or ``EVALUATION``
    phase: str


class Curve(NamedTuple):
    """The interquartile mean of the return, over runs that differ only in their seeds."""

    panel: Panel
    algo: str
    variant: str
    n_runs: int
    x: np.ndarray
    iqm: np.ndarray
    #: ``[2, points]``; None for one run.
    interval: np.ndarray | None

    @property
    def name(self) -> str:
        return f"{self.algo} {self.variant}".rstrip()


def read_runs(folders: Sequence[RunFolder]) -> list[PlottedRun]:
    runs = []
    for folder, variant in variants_of(folders).items():
        history = read_progress(folder, needed=("seconds", "ep_rew_mean"))
        try:
            history = with_evaluations(history, folder)
        except ValueError:  # The training curve does not need them.
            print(f"Leaving out {folder.evaluations}, which is not as sb3-marl train wrote it.", file=sys.stderr)
        if is_empty(history):
            print(f"Leaving out {folder.path}, which has recorded no returns.", file=sys.stderr)
            continue
        arguments = folder.arguments()
        runs.append(PlottedRun(folder, str(arguments["env"]), str(arguments["algo"]), variant, history))
    return runs


def baseline_runs(
    baseline: Baseline, runs: Sequence[PlottedRun], n_episodes: int, before_step: BeforeStep
) -> Iterator[PlottedRun]:
    """The baseline's returns as runs of one point: one for each ``env_kwargs`` among these runs of one env."""
    name = runs[0].env
    all_kwargs = [run.folder.env_kwargs() for run in runs]
    for index, kwargs in enumerate(all_kwargs):
        if kwargs in all_kwargs[:index]:
            continue
        # A run is evaluated on a few episodes of its own, whose luck shifts its whole curve. The line shares that luck.
        episode_sets = {
            (run.history.evaluations.shape[1], run.folder.arguments()["seed"] + EVAL_SEED_OFFSET)
            for run, own in zip(runs, all_kwargs, strict=True)
            if own == kwargs and len(run.history.evaluations)
        }
        with closing(scoring_env(name, n_episodes, kwargs)) as env:
            result = baseline.score(env, n_episodes, 0, before_step)
            means = [baseline.evaluation_return(env, count, seed, before_step) for count, seed in sorted(episode_sets)]
        columns = {"timesteps": np.zeros(1), "ep_rew_mean": np.array([result.mean])}
        for label, returns in zip(log_labels(list(result.returns)), result.returns.values(), strict=True):
            columns[f"ep_rew/{label}"] = returns.mean(keepdims=True)
        evaluations = np.array([[interquartile_mean(np.array(means))]]) if means else np.zeros((0, 0))
        history = History(columns, evaluation_timesteps=np.zeros(len(evaluations)), evaluations=evaluations)
        yield runs[index]._replace(algo=baseline.name, variant=differences(kwargs, all_kwargs), history=history)


def shares_reward(history: History) -> bool:
    """Whether all agents have had equal returns throughout."""
    returns = list(history.by_agent("ep_rew").values())
    return all(np.array_equal(own, returns[0], equal_nan=True) for own in returns)


def curves_of(runs: Sequence[PlottedRun], x_axis: str, by: str) -> list[Curve]:
    """:param by: whose training returns get a curve: those of the ``"team"``, each ``"role"`` or each ``"agent"``."""
    groups: dict[tuple[Panel, str, str], list[np.ndarray]] = {}
    for run in runs:
        for panel, x, returns in _series(run, x_axis, by):
            points = np.stack([x, returns])
            known = ~np.isnan(points).any(axis=0)
            if known.any():
                groups.setdefault((panel, run.algo, run.variant), []).append(points[:, known])
    curves = [Curve(*key, len(group), *_pooled(group)) for key, group in groups.items()]
    return sorted(curves, key=lambda curve: (curve.panel.env, curve.panel.phase == EVALUATION))


def _series(run: PlottedRun, x_axis: str, by: str) -> Iterator[tuple[Panel, np.ndarray, np.ndarray]]:
    """A run's x values and returns, for each panel."""
    history = run.history
    timesteps = history.columns["timesteps"]
    if len(timesteps):
        x = timesteps if x_axis == "steps" else history.columns["seconds"]
        for agents, returns in _returns_by(by, history).items():
            yield Panel(run.env, agents, TRAINING), x, returns
    if len(history.evaluations) and (x_axis == "steps" or len(timesteps)):
        x = history.evaluation_timesteps
        if x_axis == "seconds":  # An evaluation records no time, so that is read off the run's progress.
            x = np.interp(x, [0, *timesteps], [0, *history.columns["seconds"]])
        yield Panel(run.env, _TEAM, EVALUATION), x, history.evaluations.mean(axis=1)


def _returns_by(by: str, history: History) -> dict[str, np.ndarray]:
    if by == "team":
        return {_TEAM: history.columns["ep_rew_mean"]}
    by_agent = history.by_agent("ep_rew")
    if by == "agent":
        return by_agent
    members = {role: np.ma.masked_invalid([by_agent[a] for a in agents]) for role, agents in roles(by_agent).items()}
    return {role: returns.mean(axis=0).filled(np.nan) for role, returns in members.items()}


def _pooled(lines: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The x values, mean and interval over the stretch that every run covers, so no curve jumps where a run ends."""
    if len(lines) == 1:
        x, returns = lines[0]
        return x, returns, None
    first = max(x[0] for x, _ in lines)
    last = min(x[-1] for x, _ in lines)
    grid = np.unique(np.linspace(min(first, last), last, _N_POINTS))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    return grid, interquartile_mean(values), bootstrap_interval(values)
