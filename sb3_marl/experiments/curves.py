"""Learning curves, from the runs' progress files to means and intervals over seeds."""

import csv
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.pooling import variants_of
from sb3_marl.experiments.scores import roles
from sb3_marl.experiments.tables import Table

_N_POINTS = 100
_AGENT_PREFIX = "ep_rew/"


class Curve(NamedTuple):
    env: str
    #: The team, a role or an agent.
    agents: str
    algo: str
    variant: str
    n_runs: int
    x: np.ndarray
    iqm: np.ndarray
    #: ``[2, points]``; None for one run.
    interval: np.ndarray | None


def curves_of(folders: Sequence[RunFolder], x_axis: str, by: str) -> list[Curve]:
    groups: dict[tuple[str, str, str, str], list[np.ndarray]] = {}
    for folder, variant in variants_of(folders).items():
        if not (columns := _read(folder)):
            print(f"Leaving out {folder.path}, which has recorded no returns.", file=sys.stderr)
            continue
        arguments, x = folder.arguments(), columns["timesteps" if x_axis == "steps" else "seconds"]
        for name, y in _returns(columns, by).items():
            if (known := ~np.isnan(y)).any():
                key = str(arguments["env"]), name, str(arguments["algo"]), variant
                groups.setdefault(key, []).append(np.stack([x, y])[:, known])
    if not groups:
        raise ValueError("None of these runs has returns in a progress.csv, which sb3-marl writes once episodes end.")
    return [Curve(*key, len(lines), *_pooled(lines)) for key, lines in sorted(groups.items(), key=lambda g: g[0][0])]


def points(curves: Sequence[Curve], x_axis: str) -> Table:
    rows = []
    for curve in curves:
        low, high = [[None] * len(curve.x)] * 2 if curve.interval is None else curve.interval.tolist()
        rows += [[*curve[:5], *point] for point in zip(curve.x.tolist(), curve.iqm.tolist(), low, high, strict=True)]
    return Table(["env", "agents", "algo", "variant", "runs", x_axis, "iqm", "low", "high"], rows)


def _read(folder: RunFolder) -> dict[str, np.ndarray]:
    text = folder.progress.read_text("utf-8-sig") if folder.progress.is_file() else ""
    # A run may be in the middle of writing its last line.
    if len(lines := list(csv.reader(text[: text.rfind("\n") + 1].splitlines()))) < 2:
        return {}
    try:
        columns = dict(zip(lines[0], np.array(list(filter(None, lines[1:])), float).T, strict=True))
    except ValueError:
        columns = {}
    if not {"timesteps", "seconds", "ep_rew_mean"} <= columns.keys():
        raise ValueError(f"{folder.progress} is not as sb3-marl train wrote it. Restore it, or leave that run out.")
    return columns


def _returns(columns: dict[str, np.ndarray], by: str) -> dict[str, np.ndarray]:
    if by == "team":
        return {"all agents": columns["ep_rew_mean"]}
    by_agent = {name.removeprefix(_AGENT_PREFIX): y for name, y in columns.items() if name.startswith(_AGENT_PREFIX)}
    if by == "agent":
        return by_agent
    members = {role: np.ma.masked_invalid([by_agent[a] for a in agents]) for role, agents in roles(by_agent).items()}
    return {role: returns.mean(axis=0).filled(np.nan) for role, returns in members.items()}


def _pooled(lines: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Over the stretch that every run covers, so that no curve jumps where a run ends."""
    if len(lines) == 1:
        return lines[0][0], lines[0][1], None
    last = min(x[-1] for x, _ in lines)
    grid = np.unique(np.linspace(min(max(x[0] for x, _ in lines), last), last, _N_POINTS))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    return grid, interquartile_mean(values), bootstrap_interval(values)
