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
    #: Whose return this is: that of all agents, of a role or of one agent.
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
        columns = _read(folder)
        if not columns:
            print(f"Leaving out {folder.path}, which has recorded no returns.", file=sys.stderr)
            continue
        arguments = folder.arguments()
        x = columns["timesteps" if x_axis == "steps" else "seconds"]
        for agents, returns in _returns(columns, by).items():
            known = ~np.isnan(returns)
            if known.any():
                key = (str(arguments["env"]), agents, str(arguments["algo"]), variant)
                groups.setdefault(key, []).append(np.stack([x, returns])[:, known])
    if not groups:
        raise ValueError("None of these runs has returns in a progress.csv, which sb3-marl writes once episodes end.")
    curves = [Curve(*key, len(lines), *_pooled(lines)) for key, lines in groups.items()]
    return sorted(curves, key=lambda curve: curve.env)


def points(curves: Sequence[Curve], x_axis: str) -> Table:
    rows = []
    for curve in curves:
        names = [curve.env, curve.agents, curve.algo, curve.variant, curve.n_runs]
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


def _returns(columns: dict[str, np.ndarray], by: str) -> dict[str, np.ndarray]:
    if by == "team":
        return {"all agents": columns["ep_rew_mean"]}
    by_agent = {name.removeprefix(_AGENT_PREFIX): y for name, y in columns.items() if name.startswith(_AGENT_PREFIX)}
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
