"""The ``sb3-marl`` command. Its flags are public; its functions are internal."""

import argparse
import os
import sys
from collections.abc import Sequence

from sb3_marl.backends.distributed.ranks import RankError
from sb3_marl.cli import check, enjoy, evaluate, export, play, plot, report, sweep, tournament, train, tune
from sb3_marl.experiments.user_algorithms import import_modules
from sb3_marl.utils.typed_text import shortened
from sb3_marl.version import __version__
from sb3_marl.zoo.settings import MAX_MESSAGE

#: A shell's exit code for Ctrl-C.
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sb3-marl", description="Train, watch, play, compare and export teams of agents.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"sb3-marl {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (train, enjoy, play, evaluate, tournament, plot, report, export, sweep, tune, check):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    # As under ``python -m``, "module:callable" finds a module in the working folder.
    sys.path.append(os.getcwd())
    try:
        import_modules(args.imports)
        return int(args.run(args))
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError, RankError) as error:
        if args.traceback:
            raise
        print(f"sb3-marl: error: {shortened(error, MAX_MESSAGE)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
