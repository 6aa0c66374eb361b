"""``sb3-marl plot``"""

import argparse

from sb3_marl.cli.arguments import Commands, add_command, add_table_flags, write_table
from sb3_marl.experiments.curves import curves_of, points
from sb3_marl.experiments.plots import draw
from sb3_marl.experiments.pooling import runs_within


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "plot", "Draw learning curves, with intervals over seeds.", plot, has_env=False)
    parser.add_argument("runs", nargs="*", help="runs' folders or log folders; default: that of -f")
    parser.add_argument("-f", "--folder", "--log-folder", default="logs", help="where runs are (default: logs)")
    parser.add_argument("--algo", help="only the runs of this algorithm")
    parser.add_argument("--env", help="only the runs on this env")
    parser.add_argument("-x", "--x-axis", choices=("steps", "seconds"), default="steps", help="default: steps")
    parser.add_argument(
        "--by", choices=("team", "role", "agent"), default="role", help="what gets a panel (default: role)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", default="curves.png", help="a PNG, SVG or PDF file")
    add_table_flags(parser)


def plot(args: argparse.Namespace) -> int:
    folders = [folder for path in args.runs or [args.folder] for folder in runs_within(path, args.algo, args.env)]
    curves = curves_of(folders, args.x_axis, args.by)
    print(f"Wrote {draw(curves, args.x_axis, args.output)}")
    write_table(points(curves, args.x_axis), args)
    return 0
