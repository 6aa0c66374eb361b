"""Learning curves, from the runs' progress and evaluation files to means and intervals over seeds."""

import csv
import sys
import zipfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.pooling import variants_of
from sb3_marl.experiments.scores import roles
from sb3_marl.experiments.tables import Table
from sb3_marl.training.episode_stats import log_labels

TRAINING = "training"
EVALUATION = "evaluation"

_N_POINTS = 100
_AGENT_PREFIX = "ep_rew/"
_TEAM = "all agents"


class History(NamedTuple):
    """What one run has recorded."""

    folder: RunFolder
    env: str
    algo: str
    variant: str
    #: The columns of ``progress.csv``. Empty without that file.
    progress: dict[str, np.ndarray]
    #: Those of ``evaluations.npz``: ``timesteps``, and the ``[evaluations, episodes]`` ``results``. Empty without it.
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


def read_histories(folders: Sequence[RunFolder]) -> list[History]:
    histories = []
    for folder, variant in variants_of(folders).items():
        progress = _read(folder)
        evaluations = _read_evaluations(folder)
        if not (progress or evaluations):
            print(f"Leaving out {folder.path}, which has recorded no returns.", file=sys.stderr)
            continue
        arguments = folder.arguments()
        histories.append(History(folder, str(arguments["env"]), str(arguments["algo"]), variant, progress, evaluations))
    return histories


def training_curves(histories: Sequence[History], x_axis: str, by: str) -> list[Curve]:
    lines = []
    for history in histories:
        if history.progress:
            x = history.progress["timesteps" if x_axis == "steps" else "seconds"]
            for agents, returns in returns_by(by, history.progress).items():
                lines.append((history, Panel(history.env, agents, TRAINING), np.stack([x, returns])))
    return _curves(lines)


def evaluation_curves(histories: Sequence[History], x_axis: str) -> list[Curve]:
    """An evaluation records the mean over agents, and no time. Its seconds are read off the run's progress."""
    lines = []
    for history in histories:
        if history.evaluations and (x_axis == "steps" or history.progress):
            x = history.evaluations["timesteps"]
            if x_axis == "seconds":
                x = np.interp(x, [0, *history.progress["timesteps"]], [0, *history.progress["seconds"]])
            returns = history.evaluations["results"].mean(axis=1)
            lines.append((history, evaluation_panel(history.env), np.stack([x, returns])))
    return _curves(lines)


def evaluation_panel(env: str) -> Panel:
    return Panel(env, _TEAM, EVALUATION)


def shares_reward(histories: Sequence[History]) -> bool:
    """Whether all agents of each run have had equal returns throughout."""
    for history in histories:
        returns = list(returns_by("agent", history.progress).values())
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


def _read(folder: RunFolder) -> dict[str, np.ndarray]:
    text = folder.progress.read_text("utf-8-sig") if folder.progress.is_file() else ""
    # A run may be in the middle of writing its last line.
    whole_lines = text[: text.rfind("\n") + 1].splitlines()
    if len(whole_lines) < 2:
        return {}
    header, *rows = csv.reader(whole_lines)
    try:
        values = np.array([row for row in rows if row], float)
        columns = dict(zip(header, values.T, strict=True))
    except ValueError:
        columns = {}
    if not {"timesteps", "seconds", "ep_rew_mean"} <= columns.keys():
        raise ValueError(f"{folder.progress} is not as sb3-marl train wrote it. Restore it, or leave that run out.")
    return columns


def _read_evaluations(folder: RunFolder) -> dict[str, np.ndarray]:
    """A file that cannot be read is left out, since the run's training curve does not need it."""
    if not folder.evaluations.is_file():
        return {}
    try:
        with np.load(folder.evaluations, allow_pickle=False) as arrays:
            timesteps = arrays["timesteps"].astype(float).ravel()
            results = arrays["results"].astype(float).reshape(len(timesteps), -1)
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error):
        print(f"Leaving out {folder.evaluations}, which is not as sb3-marl train wrote it.", file=sys.stderr)
        return {}
    return {"timesteps": timesteps, "results": results} if results.size else {}


def returns_by(by: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The returns of the ``"team"``, of each ``"role"`` or of each ``"agent"``, from a progress file's columns."""
    if by == "team":
        return {_TEAM: columns["ep_rew_mean"]}
    by_agent = {name.removeprefix(_AGENT_PREFIX): y for name, y in columns.items() if name.startswith(_AGENT_PREFIX)}
    if by == "agent":
        return by_agent
    members = {role: np.ma.masked_invalid([by_agent[a] for a in agents]) for role, agents in roles(by_agent).items()}
    return {role: returns.mean(axis=0).filled(np.nan) for role, returns in members.items()}


def _curves(lines: list[tuple[History, Panel, np.ndarray]]) -> list[Curve]:
    """:param lines: each has a run's x values and returns, as ``[2, points]``."""
    groups: dict[tuple[Panel, str, str], list[np.ndarray]] = {}
    for history, panel, line in lines:
        known = ~np.isnan(line[1])
        if known.any():
            groups.setdefault((panel, history.algo, history.variant), []).append(line[:, known])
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
