"""``sb3-marl plot``"""

import argparse

from sb3_marl.cli.arguments import (
    Commands,
    add_baseline_flags,
    add_command,
    add_table_flags,
    check_trusted,
    count,
    write_table,
)
from sb3_marl.experiments.baselines import Baseline, find_baselines
from sb3_marl.experiments.curves import (
    TRAINING,
    Curve,
    PlottedRun,
    evaluation_curves,
    points,
    read_runs,
    shares_reward,
    training_curves,
)
from sb3_marl.experiments.levels import BaselineReturns, baseline_returns, level_table
from sb3_marl.experiments.plots import check_panels, draw
from sb3_marl.experiments.pooling import runs_within
from sb3_marl.experiments.tables import Table
from sb3_marl.utils.figures import figure_path


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "plot", "Draw learning curves, with intervals over seeds.", plot, has_env=False)
    parser.add_argument("runs", nargs="*", help="runs' folders or log folders; default: that of -f")
    parser.add_argument("-f", "--folder", "--log-folder", default="logs", help="where runs are (default: logs)")
    parser.add_argument("--algo", help="only the runs of this algorithm")
    parser.add_argument("--env", help="only the runs on this env")
    parser.add_argument("-x", "--x-axis", choices=("steps", "seconds"), default="steps", help="default: steps")
    parser.add_argument(
        "--by",
        choices=("team", "role", "agent"),
        help="what gets a panel (default: role, or team if all share a reward)",
    )
    parser.add_argument("-o", "--output", metavar="FILE", default="curves.png", help="a PNG, SVG or PDF file")
    add_baseline_flags(parser)
    parser.add_argument("--episodes", type=count, default=100, help="that a baseline plays (default: 100)")
    add_table_flags(parser)


def plot(args: argparse.Namespace) -> int:
    path = figure_path(args.output)
    baselines = find_baselines(args.baselines, with_random=not args.no_random)
    folders = [folder for root in args.runs or [args.folder] for folder in runs_within(root, args.algo, args.env)]
    runs = read_runs(folders)
    by_env = {env: [run for run in runs if run.env == env] for env in sorted({run.env for run in runs})}
    panels_by = {env: args.by or ("team" if shares_reward(own) else "role") for env, own in by_env.items()}

    curves: list[Curve] = []
    for env, own in by_env.items():
        curves += training_curves(own, args.x_axis, panels_by[env])
        curves += evaluation_curves(own, args.x_axis)
    if not curves:
        raise ValueError("None of these runs has returns in a progress.csv, which sb3-marl writes once episodes end.")
    check_panels(curves)

    scores = _score(baselines, by_env, args)
    levels = [level for score in scores for level in score.levels(panels_by[score.env])]
    draw(curves, levels, args.x_axis, path)
    print(f"Wrote {path}")
    _write_figures(runs, scores, args)
    return 0


def _score(
    baselines: list[Baseline], by_env: dict[str, list[PlottedRun]], args: argparse.Namespace
) -> list[BaselineReturns]:
    scores = []
    for env, runs in by_env.items():
        for baseline in baselines:
            with baseline.playing(env) as before_step:
                # --env only chooses among runs here, so it vouches for no name but its own.
                check_trusted(env, env if env == args.env else None)
                scores += baseline_returns(baseline, runs, args.episodes, before_step)
    return scores


def _write_figures(runs: list[PlottedRun], scores: list[BaselineReturns], args: argparse.Namespace) -> None:
    """Programs read the table, so its rows depend on the flags alone, and not on what the picture adds or merges."""
    by = args.by or "role"
    table = points(training_curves(runs, args.x_axis, by), args.x_axis)
    levels = [level for score in scores for level in score.levels(by)]
    if args.baselines:
        rows = [level.as_point() for level in levels if level.panel.phase == TRAINING]
        table = Table(table.header, table.rows + rows)
    evaluations = points(evaluation_curves(runs, args.x_axis), args.x_axis)
    write_table(table, args, evaluations=evaluations.records(), baselines=level_table(levels).records())
