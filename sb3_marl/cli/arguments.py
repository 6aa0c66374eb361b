"""Flags that several commands share."""

import argparse
import re
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.contract import roster_of
from sb3_marl.experiments.tables import Table
from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import AgentID
from sb3_marl.utils.validation import check_count
from sb3_marl.zoo.settings import parse_value

ENV_HELP = "a batched task, a PettingZoo or Gymnasium id, or module:callable"
ALGO_HELP = "a name, module:Class, league or mixed (default: maddpg)"


def add_env_flags(parser: argparse.ArgumentParser, remark: str = "", required: bool = False) -> None:
    parser.add_argument("--env", required=required, help=f"{ENV_HELP}{remark}")
    add_pairs(parser, "--env-kwargs", help="arguments for the env, such as N:5")


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first: it defines or registers an algorithm; may be repeated",
    )


def add_pairs(parser: argparse.ArgumentParser, *flags: str, help: str) -> None:
    parser.add_argument(*flags, nargs="+", action="extend", default=[], metavar="KEY:VALUE", help=help)


def add_compute_flags(parser: argparse.ArgumentParser, device: str) -> None:
    parser.add_argument("--device", type=_device, default=device, help=f"cpu, cuda or auto (default: {device})")
    parser.add_argument("--num-threads", type=count, help="torch threads (default: one, or all for large networks)")


def add_playing_flags(parser: argparse.ArgumentParser, n_episodes: int) -> None:
    parser.add_argument("--episodes", type=count, default=n_episodes, help=f"default: {n_episodes}")
    parser.add_argument("--seed", type=optional_count, default=0, help="episode i starts from seed + i (default: 0)")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions")
    add_compute_flags(parser, "cpu")


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        dest="baselines",
        action="append",
        default=[],
        metavar="RULE",
        help="also score random, or a module:function from {agent: observation} to {agent: action}; may be repeated",
    )


def add_baseline_flags(parser: argparse.ArgumentParser) -> None:
    add_baseline_flag(parser)
    parser.add_argument("--no-random", action="store_true", help="do not score a random team unasked")


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--csv", metavar="FILE", help="write the table to this file too")
    parser.add_argument("--json", metavar="FILE", help="the same as JSON")


def write_table(table: Table, args: argparse.Namespace, **details: Any) -> None:
    """:param details: what only the JSON file holds."""
    if args.csv:
        table.write_csv(args.csv)
    if args.json:
        table.write_json(args.json, **details)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|mps)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no device. Use cpu, cuda or auto.")
    return text


def side_named(pattern: str, env: VecEnv, flag: str) -> tuple[list[AgentID], list[AgentID]]:
    """The agents that a flag names, and the others."""
    agents = roster_of(env).agents
    side = list(select(agents, pattern, flag))
    if len(side) == len(agents):
        raise ValueError(f"{flag} names every agent. Name one side, and the others are the second.")
    return side, [agent for agent in agents if agent not in side]


def check_trusted(recorded_env: str, given_env: str | None) -> None:
    """A name with a colon runs a module's code, and a downloaded run folder must not be able to choose that."""
    if given_env is None and ":" in recorded_env:
        raise ValueError(f"This run's env is {recorded_env!r}, which imports code. If you trust it, pass it as --env.")


def count(text: str, minimum: int = 1) -> int:
    try:
        return check_count("the value", parse_value(text), minimum)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def optional_count(text: str) -> int | None:
    """A count, or None for -1, with which RL Zoo switches things off."""
    return None if text == "-1" else count(text, 0)


def parse_pairs(pairs: list[str], flag: str) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        match = re.fullmatch(r"(\w+)[:=](.+)", pair, re.DOTALL)
        if match is None:
            raise ValueError(f"{flag} takes KEY:VALUE with no space, such as gamma:0.9, and not {pair!r}.")
        values[match[1]] = parse_value(match[2])
    return values
