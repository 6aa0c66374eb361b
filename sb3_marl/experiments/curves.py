"""Learning curves, from the runs' progress and evaluation files to means and intervals over seeds."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import read_evaluations, read_progress
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.pooling import variants_of
from sb3_marl.experiments.scores import roles
from sb3_marl.experiments.tables import Table

TRAINING = "training"
EVALUATION = "evaluation"

_N_POINTS = 100
_AGENT_PREFIX = "ep_rew/"
_TEAM = "all agents"


class PlottedRun(NamedTuple):
    """One run of a plot, with the names that it is pooled by."""

    folder: RunFolder
    env: str
    algo: str
    variant: str
    #: From ``read_progress`` and ``read_evaluations``. One of the two may be empty.
    progress: dict[str, np.ndarray]
    evaluations: dict[str, np.ndarray]


class Panel(NamedTuple):
    env: str
    #: Whose return this is: that of all agents, of a role or of one agent.
    agents: str
    #: ``TRAINING`` or ``EVALUATION``
    phase: str


class Curve(NamedTuple):
    panel: Panel
    algo: str
    variant: str
    n_runs: int
    x: np.ndarray
    iqm: np.ndarray
    #: ``[2, points]``; None for one run.
    interval: np.ndarray | None


def read_runs(folders: Sequence[RunFolder]) -> list[PlottedRun]:
    runs = []
    for folder, variant in variants_of(folders).items():
        progress = read_progress(folder, needed=("seconds", "ep_rew_mean"))
        evaluations = _evaluations_if_readable(folder)
        if not (progress or evaluations):
            print(f"Leaving out {folder.path}, which has recorded no returns.", file=sys.stderr)
            continue
        arguments = folder.arguments()
        runs.append(PlottedRun(folder, str(arguments["env"]), str(arguments["algo"]), variant, progress, evaluations))
    return runs


def training_curves(runs: Sequence[PlottedRun], x_axis: str, by: str) -> list[Curve]:
    lines = []
    for run in runs:
        if run.progress:
            x = run.progress["timesteps" if x_axis == "steps" else "seconds"]
            for agents, returns in returns_by(by, run.progress).items():
                lines.append((run, Panel(run.env, agents, TRAINING), np.stack([x, returns])))
    return _curves(lines)


def evaluation_curves(runs: Sequence[PlottedRun], x_axis: str) -> list[Curve]:
    """An evaluation records the mean over agents, and no time. Its seconds are read off the run's progress."""
    lines = []
    for run in runs:
        if run.evaluations and (x_axis == "steps" or run.progress):
            x = run.evaluations["timesteps"]
            if x_axis == "seconds":
                x = np.interp(x, [0, *run.progress["timesteps"]], [0, *run.progress["seconds"]])
            returns = run.evaluations["results"].mean(axis=1)
            lines.append((run, evaluation_panel(run.env), np.stack([x, returns])))
    return _curves(lines)


def evaluation_panel(env: str) -> Panel:
    return Panel(env, _TEAM, EVALUATION)


def shares_reward(runs: Sequence[PlottedRun]) -> bool:
    """Whether all agents of each run have had equal returns throughout."""
    for run in runs:
        returns = list(returns_by("agent", run.progress).values())
        if not all(np.array_equal(own, returns[0], equal_nan=True) for own in returns):
            return False
    return True


def as_progress(result: Evaluation) -> dict[str, np.ndarray]:
    """A result's mean returns, as the columns of a ``progress.csv`` with one row."""
    columns = {"ep_rew_mean": np.array([result.mean])}
    for label, returns in zip(log_labels(list(result.returns)), result.returns.values(), strict=True):
        columns[_AGENT_PREFIX + label] = returns.mean(keepdims=True)
    return columns


def points(curves: Sequence[Curve], x_axis: str) -> Table:
    rows = []
    for curve in curves:
        names = [curve.panel.env, curve.panel.agents, curve.algo, curve.variant, curve.n_runs]
        for index in range(len(curve.x)):
            interval = [None, None] if curve.interval is None else curve.interval[:, index].tolist()
            rows.append([*names, float(curve.x[index]), float(curve.iqm[index]), *interval])
    return Table(["env", "agents", "algo", "variant", "runs", x_axis, "iqm", "low", "high"], rows)


def _evaluations_if_readable(folder: RunFolder) -> dict[str, np.ndarray]:
    """The run's training curve does not need them."""
    try:
        return read_evaluations(folder)
    except ValueError:
        print(f"Leaving out {folder.evaluations}, which is not as sb3-marl train wrote it.", file=sys.stderr)
        return {}


def returns_by(by: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The returns of the ``"team"``, of each ``"role"`` or of each ``"agent"``, from a progress file's columns."""
    if by == "team":
        return {_TEAM: columns["ep_rew_mean"]}
    by_agent = {name.removeprefix(_AGENT_PREFIX): y for name, y in columns.items() if name.startswith(_AGENT_PREFIX)}
    if by == "agent":
        return by_agent
    members = {role: np.ma.masked_invalid([by_agent[a] for a in agents]) for role, agents in roles(by_agent).items()}
    return {role: returns.mean(axis=0).filled(np.nan) for role, returns in members.items()}


def _curves(lines: list[tuple[PlottedRun, Panel, np.ndarray]]) -> list[Curve]:
    """:param lines: each has a run's x values and returns, as ``[2, points]``."""
    groups: dict[tuple[Panel, str, str], list[np.ndarray]] = {}
    for run, panel, line in lines:
        known = ~np.isnan(line).any(axis=0)
        if known.any():
            groups.setdefault((panel, run.algo, run.variant), []).append(line[:, known])
    curves = [Curve(*key, len(group), *_pooled(group)) for key, group in groups.items()]
    return sorted(curves, key=lambda curve: curve.panel.env)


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
