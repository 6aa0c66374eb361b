"""The ``sb3-marl`` command. Its flags are public; its functions are internal.

Each subcommand is a module with ``add_flags(parser)``, and ``main(args)``, which returns the exit code.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from sb3_marl.backends.distributed.ranks import RankError
from sb3_marl.backends.threads import set_threads
from sb3_marl.cli import card, check, enjoy, evaluate, export, play, plot, report, sweep, tournament, train, tune
from sb3_marl.cli.arguments import parse_pairs
from sb3_marl.experiments.user_algorithms import import_modules
from sb3_marl.utils.text import MAX_MESSAGE, shortened
from sb3_marl.version import __version__

_COMMANDS = {
    "train": (train, "Train a team, with tuned settings where there are any."),
    "enjoy": (enjoy, "Watch a team of yours or of the zoo, in a window or as a film."),
    "play": (play, "Play a game in the terminal, against a model or the zoo's player."),
    "eval": (evaluate, "Score one team, or compare many runs."),
    "tournament": (tournament, "Let every pair of players meet, and rate them."),
    "plot": (plot, "Draw learning curves, with intervals over seeds."),
    "report": (report, "Write one HTML page on a run, with what is going wrong in it."),
    "export": (export, "Write a team as a folder that runs without torch, or one agent as an ONNX file."),
    "card": (card, "Write a team, its scores and a film as a folder for the Hugging Face Hub."),
    "sweep": (sweep, "Train and score every run of a YAML file."),
    "tune": (tune, "Search for settings with Optuna, and write the best to a file."),
    "check": (check, "Describe an env, and list what would go wrong in training."),
}
#: A shell's exit code for Ctrl-C.
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sb3-marl", description="Train, watch, play, compare and export teams of agents.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"sb3-marl {__version__}")
    parser.set_defaults(imports=[], env_kwargs=[], hyperparams=[], num_threads=None)  # For commands without these.
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(main=module.main)
        module.add_flags(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    # As under ``python -m``, "module:callable" finds a module in the working folder.
    sys.path.append(os.getcwd())
    try:
        import_modules(args.imports)
        set_threads(args.num_threads)
        args.env_kwargs = parse_pairs(args.env_kwargs, "--env-kwargs")
        args.hyperparams = parse_pairs(args.hyperparams, "--hyperparams")
        return int(args.main(args))
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError, RankError) as error:
        if args.traceback:
            raise
        print(f"sb3-marl: error: {shortened(error, MAX_MESSAGE)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
