"""``sb3-marl check``"""

import argparse

from sb3_marl.cli.arguments import (
    add_env_flags,
    count,
)
from sb3_marl.envs.make import make_env
from sb3_marl.evaluation.env_checker import check_env


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_env_flags(parser, required=True)
    parser.add_argument("-n", "--n-timesteps", type=count, default=1000, help="random steps at most (default: 1000)")


def main(args: argparse.Namespace) -> int:
    return 1 if check_env(make_env(args.env, args.env_kwargs), args.n_timesteps).errors else 0
