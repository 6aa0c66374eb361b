"""``sb3-marl plot``"""

import argparse
from typing import Any

from sb3_marl.cli.arguments import add_baseline_flags, add_table_flags, check_trusted, count, write_table
from sb3_marl.experiments.baselines import find_baselines
from sb3_marl.experiments.curves import EVALUATION, TRAINING, Curve, baseline_runs, curves_of, read_runs, shares_reward
from sb3_marl.experiments.plots import check_panels, draw
from sb3_marl.experiments.pooling import runs_within
from sb3_marl.experiments.tables import Table
from sb3_marl.utils.figures import figure_path


def add_flags(parser: argparse.ArgumentParser) -> None:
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


def main(args: argparse.Namespace) -> int:
    path = figure_path(args.output)
    baselines = find_baselines(args.baselines, with_random=not args.no_random)
    folders = [folder for root in args.runs or [args.folder] for folder in runs_within(root, args.algo, args.env)]
    runs = read_runs(folders)
    by_env = {env: [run for run in runs if run.env == env] for env in sorted({run.env for run in runs})}
    panels_by = {
        env: args.by or ("team" if all(shares_reward(run.history) for run in own) else "role")
        for env, own in by_env.items()
    }
    curves = [curve for env, own in by_env.items() for curve in curves_of(own, args.x_axis, panels_by[env])]
    if not curves:
        raise ValueError("None of these runs has returns in a progress.csv, which sb3-marl writes once episodes end.")
    check_panels(curves)

    played = []
    for env, own in by_env.items():
        for baseline in baselines:
            with baseline.playing(env) as before_step:
                # --env only chooses among runs here, so it vouches for no name but its own.
                check_trusted(env, env if env == args.env else None)
                played += list(baseline_runs(baseline, own, args.episodes, before_step))
    draw(curves, [line for run in played for line in curves_of([run], "steps", panels_by[run.env])], args.x_axis, path)
    print(f"Wrote {path}")

    # Programs read the table, so its rows depend on the flags alone, and not on what the picture adds or merges.
    by = args.by or "role"
    _write_tables(curves_of(runs, args.x_axis, by), [c for run in played for c in curves_of([run], "steps", by)], args)
    return 0


def _write_tables(curves: list[Curve], baselines: list[Curve], args: argparse.Namespace) -> None:
    rows: dict[str, list[list[Any]]] = {TRAINING: [], EVALUATION: []}
    for curve in curves:
        names = [curve.panel.env, curve.panel.agents, curve.algo, curve.variant, curve.n_runs]
        intervals = [[None, None]] * len(curve.x) if curve.interval is None else curve.interval.T.tolist()
        points = zip(curve.x.tolist(), curve.iqm.tolist(), intervals, strict=True)
        rows[curve.panel.phase] += [[*names, x, iqm, *interval] for x, iqm, interval in points]
    levels = [[*line.panel, line.algo, line.variant, line.iqm.item()] for line in baselines]
    for env, agents, phase, algo, variant, value in levels:
        if args.baselines and phase == TRAINING:  # A baseline holds at every x, so its row has none.
            rows[TRAINING].append([env, agents, algo, variant, 1, None, value, None, None])
    header = ["env", "agents", "algo", "variant", "runs", args.x_axis, "iqm", "low", "high"]
    write_table(
        Table(header, rows[TRAINING]),
        args,
        evaluations=Table(header, rows[EVALUATION]).records(),
        baselines=Table(["env", "agents", "phase", "algo", "variant", "return"], levels).records(),
    )
