"""``sb3-marl train`` and ``sb3-marl eval`` with ``--table``, which need no env."""

import argparse
import inspect
import re
import secrets
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.algorithms import AUTO
from sb3_marl.cli.arguments import count, write_table
from sb3_marl.cli.models import find_models
from sb3_marl.cli.settings import chosen_settings
from sb3_marl.cli.tracking import chosen_tracking
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.experiments.baselines import find_baselines
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.logs import say
from sb3_marl.experiments.offline_runs import train_offline
from sb3_marl.experiments.runs import Options, Run
from sb3_marl.experiments.tables import Table
from sb3_marl.experiments.tracked_runs import TrackedRun
from sb3_marl.offline.evaluation import evaluate_offline
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import check_keys, listing

_DEFAULT_ALGO = "implicitqlearning"
#: The flags that say how to read a table. A run records them.
_READING_FLAGS = ("columns", "action_range", "n_choices")
_LISTS_OF_COLUMNS = ("observation", "action", "action_mask")
_ENV_FLAGS = ("env", "env_kwargs", "resume", "minutes", "eval_freq", "save_freq", "save_replay_buffer", "cross_play")
_ENV_SETTINGS = ("n_envs", "n_workers")


def add_log_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    group = parser.add_argument_group("logs in place of an env")
    group.add_argument("--table", metavar="FILE", help=f"a CSV or Parquet file, or saved Demonstrations: {purpose}")
    group.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY:VALUE",
        help="arguments of from_table, such as step:time observation:load,price action:power reward:profit",
    )
    space = group.add_mutually_exclusive_group()
    space.add_argument("--action-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="of continuous actions")
    space.add_argument("--n-choices", type=count, metavar="N", help="discrete actions run from 0 to N - 1")


def uses_logs(args: argparse.Namespace) -> bool:
    """Whether the command has a table. Flags that do not go with the answer are refused."""
    misplaced = _ENV_FLAGS if args.table else _READING_FLAGS
    for name in misplaced:
        if getattr(args, name, None) or (name == "resume" and getattr(args, name, None) == ""):
            fix = "needs an env, and --table takes the place of one" if args.table else "only goes with --table"
            raise ValueError(f"--{name.replace('_', '-')} {fix}. Leave it out.")
    return bool(args.table)


def train_from_logs(args: argparse.Namespace) -> int:
    algo = _DEFAULT_ALGO if args.algo in (None, AUTO) else args.algo
    if algo in ("league", "mixed"):
        raise ValueError(f"--algo {algo} learns from games that it plays. With --table, leave --algo out.")
    name = Path(args.table).name.partition(".")[0]
    settings = chosen_settings(args, algo, name, base={})
    unused = [key for key in _ENV_SETTINGS if key in settings]
    if unused:
        raise ValueError(f"With --table there is no env for {listing(unused)}. Leave that out.")
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    flags = _reading_flags(args)
    options = Options(args.device, args.tensorboard_log, progress_bar=bool(args.verbose), verbose=args.verbose)
    tracking = chosen_tracking(args)
    if tracking is not None:
        tracking.prepare()
    logs = _read_logs(args.table, **flags)
    # A pattern might match in another order in a later export, so the run records the names that it has matched.
    for part in _LISTS_OF_COLUMNS:
        if flags.get("columns", {}).get(part):
            flags["columns"][part] = logs.column_names[part]
    source = {"table": args.table, **flags}
    run = Run(algo, name, seed, settings)
    with TrackedRun(run, tracking, args.verbose) as tracked:
        folder, signal_number = train_offline(run, logs, source, args.log_folder, options, tracked)
    if signal_number is not None:
        say(f"Stopped, and saved {folder.model}")
        return 128 + signal_number
    if args.verbose:
        say(f"Saved {folder.model} and {folder.path / 'report.html'}")
    return 0


def evaluate_from_logs(args: argparse.Namespace) -> int:
    if not (args.model or args.baselines):
        raise ValueError("Name the checkpoint or the run's folder whose return to estimate, or a --baseline.")
    models = find_models(args, args.model) if args.model else []
    # The table is read as the first model's was, as far as the flags do not say otherwise.
    folder = RunFolder.at(models[0].path.parent) if models and models[0].path else None
    arguments = folder.arguments() if folder else {}
    recorded = {name: arguments[name] for name in _READING_FLAGS if name in arguments}
    given = _reading_flags(args)
    if _holds_demonstrations(args.table):
        recorded = {}
    elif "columns" in recorded:
        given["columns"] = recorded["columns"] | given.get("columns", {})
    if "action_range" in given or "n_choices" in given:
        recorded = {}
    logs = _read_logs(args.table, **(recorded | given))

    teams = [(saved.name, saved.load()) for saved in models]
    teams += [(baseline.name, baseline.policy) for baseline in find_baselines(args.baselines, with_random=False)]
    rows = []
    for name, team in teams:
        estimate = evaluate_offline(team, logs, deterministic=not args.stochastic, seed=args.seed or 0)
        print(f"{printable(name)}\n{estimate}\n", flush=True)
        low, high = (bound if np.isfinite(bound) else None for bound in estimate.interval)
        coverage = min(estimate.coverage.values())
        rows.append([name, estimate.mean, low, high, estimate.logged_mean, coverage, estimate.is_reliable])
    write_table(Table(["team", "estimate", "low", "high", "logged", "least coverage", "reliable"], rows), args)
    return 0


def _reading_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Those that are given, with ``--columns`` as arguments of ``from_table``."""
    flags = {name: getattr(args, name) for name in _READING_FLAGS} | {"columns": dict(map(_argument, args.columns))}
    return {name: value for name, value in flags.items() if value}


def _holds_demonstrations(path: str) -> bool:
    return Path(path).suffix.lower() == ".npz"


def _read_logs(
    path: str,
    columns: dict[str, Any] | None = None,
    action_range: list[float] | None = None,
    n_choices: int | None = None,
) -> Demonstrations:
    if _holds_demonstrations(path):
        if columns or action_range or n_choices:
            raise ValueError(f"{path} is no table. Leave out --columns, --action-range and --n-choices.")
        return Demonstrations.load(path)
    arguments = columns or {}
    known = inspect.signature(Demonstrations.from_table).parameters.keys() - {
        "table",
        "observation_space",
        "action_space",
    }
    check_keys("--columns", arguments, sorted(known))
    if action_range and not action_range[0] < action_range[1]:
        raise ValueError(f"--action-range takes the lower bound first, not {action_range[0]:g}.")
    logs = Demonstrations.from_table(path, **arguments)
    if not (action_range or n_choices):
        return logs

    def action_space(size: int) -> spaces.Space:
        if action_range:
            return spaces.Box(action_range[0], action_range[1], (size,))
        assert n_choices is not None
        return spaces.Discrete(n_choices) if size == 1 else spaces.MultiDiscrete([n_choices] * size)

    # The first reading has told each agent's number of columns. The second names a cell that is outside its space.
    given = {agent: action_space(block.action.size) for block in logs.roster.blocks for agent in block.agents}
    return Demonstrations.from_table(path, action_space=given, **arguments)


def _argument(pair: str) -> tuple[str, Any]:
    """A column's name stays text, whatever it looks like."""
    match = re.fullmatch(r"(\w+)[:=](.+)", str(pair), re.DOTALL)
    if match is None:
        raise ValueError(f"--columns takes KEY:VALUE with no space, such as observation:load,price, and not {pair!r}.")
    key, value = match.groups()
    if value.lower() == "none":
        return key, None
    return key, [name.strip() for name in value.split(",")] if key in _LISTS_OF_COLUMNS else value
