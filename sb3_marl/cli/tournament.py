"""``sb3-marl tournament``"""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sb3_marl.cli.arguments import (
    add_compute_flags,
    add_env_flags,
    add_import_flag,
    add_table_flags,
    count,
    optional_count,
    side_named,
    write_table,
)
from sb3_marl.cli.models import Saved, at_paths, of_zoo
from sb3_marl.contests import tournaments
from sb3_marl.experiments.tables import Table
from sb3_marl.utils.figures import figure_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "players",
        nargs="+",
        metavar="[NAME=]PLAYER",
        help="a checkpoint, a run's folder, a log folder, random, zoo or zoo/ALGO",
    )
    add_env_flags(parser, "; default: that of the runs")
    parser.add_argument("--episodes", type=count, default=200, help="for each pair, on both sides (default: 200)")
    parser.add_argument("--seed", type=optional_count, default=0, help="default: 0")
    parser.add_argument("--side", metavar="AGENTS", help="one side, such as 'red_*'; the other agents are the second")
    parser.add_argument(
        "--paired",
        action=argparse.BooleanOptionalAction,
        help="a game is two episodes with the sides swapped (default: for unlike or one-sided games)",
    )
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions, and not samples")
    parser.add_argument("--load-best", action="store_true", help="each run's best model of --eval-freq, not its last")
    parser.add_argument("-o", "--output", metavar="FILE", help="draw a heat map, as a PNG, SVG or PDF file")
    add_table_flags(parser)
    add_import_flag(parser)
    add_compute_flags(parser, "cpu")
    parser.set_defaults(algo=None, vec_normalize=None)


def main(args: argparse.Namespace) -> int:
    if args.output:
        figure_path(args.output)  # What would prevent the drawing is reported before the games.
    entrants = _find_players(args)
    host = _host(entrants, args)
    with closing(host.make_env((args.episodes + 1) // 2)) as env:
        sides = None
        if args.side:
            first, second = side_named(args.side, env, "--side")
            sides = {"first": first, "second": second}
        result = tournaments.tournament(
            {saved.name: saved.load(env) for saved in entrants},
            env,
            args.episodes,
            sides=sides,
            paired=args.paired,
            deterministic=args.deterministic,
            seed=args.seed,
        )
    print(result)
    pairs = Table(*result._pairs())
    write_table(Table(*result._standings()), args, pairs=pairs.records(), notes=result.notes)
    if args.output:
        print(f"Wrote {result.plot(args.output)}")
    return 0


def _find_players(args: argparse.Namespace) -> list[Saved]:
    players = []
    for text in args.players:
        name, _, source = text.partition("=")
        if not source or Path(text).exists() or Path(f"{text}.zip").exists():  # A path may hold an equals sign.
            players += _players_at(text, args)
            continue
        found = _players_at(source, args)
        if len(found) > 1:
            raise ValueError(f"{source} holds {len(found)} runs, so it cannot have one name. Name each, or none.")
        players.append(replace(found[0], name=name))
    names = [saved.name for saved in players]
    if len(names) < 2:
        raise ValueError("A tournament needs two players or more. Add another, such as random.")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two players are called {name!r}. Name them, as in first={name} second={name}.")
    return players


def _players_at(source: str, args: argparse.Namespace) -> list[Saved]:
    folder, _, algo = source.partition("/")
    if folder == "zoo" and not (Path(source).exists() or Path(f"{source}.zip").exists()):
        if not args.env:
            raise ValueError(f"The player {source} needs to know its game. Add --env.")
        return [replace(of_zoo(args, algo.lower() or None), name=source)]
    return at_paths([source], args)


def _host(players: list[Saved], args: argparse.Namespace) -> Saved:
    """The player whose env and ``env_kwargs`` all play in."""
    trained = [saved for saved in players if saved.env is not None]
    if not trained:
        return players[0]
    host = trained[0]
    for saved in trained:
        if not args.env and (saved.env != host.env or saved.env_kwargs != host.env_kwargs):
            raise ValueError(f"{host.name} and {saved.name} are of different envs. Choose one with --env.")
    return host
