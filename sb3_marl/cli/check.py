"""``sb3-marl check``"""

import argparse

from sb3_marl.cli.arguments import ENV_HELP, Commands, add_command, count, parse_pairs
from sb3_marl.envs.make import make_env
from sb3_marl.evaluation.env_checker import check_env


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "check", "Describe an env, and list what would go wrong in training.", check)
    parser.add_argument("--env", required=True, help=ENV_HELP)
    parser.add_argument("-n", "--n-timesteps", type=count, default=1000, help="random steps at most (default: 1000)")


def check(args: argparse.Namespace) -> int:
    env = make_env(args.env, parse_pairs(args.env_kwargs, "--env-kwargs"))
    return 1 if check_env(env, args.n_timesteps).errors else 0
