"""``sb3-marl eval``"""

import argparse
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_marl.cli.arguments import add_command, add_playing_flags, add_table_flags, use_threads, write_table
from sb3_marl.cli.models import Saved, add_model_flags, find_models
from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import Evaluation, evaluate_agents
from sb3_marl.experiments.scores import Scores, copies_for, summary
from sb3_marl.experiments.tables import Table
from sb3_marl.spaces.groups import select


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "eval", "Score one team, or compare many runs.", evaluate)
    add_model_flags(parser, several=True)
    add_playing_flags(parser, n_episodes=100)
    parser.add_argument(
        "--cross-play", metavar="AGENTS", help="let each model drive these agents, such as 'adversary_*', against each"
    )
    add_table_flags(parser)


def evaluate(args: argparse.Namespace) -> int:
    use_threads(args)
    whole_folder = args.folder and not (args.env or args.exp_id or args.zoo)
    models = find_models(args, args.model or ([args.folder] if whole_folder else []))
    if args.env and len({saved.env for saved in models}) > 1:  # All play in one env, but are not seeds of one thing.
        models = [replace(saved, variant=f"{saved.variant} from {saved.env}".strip()) for saved in models]
    if args.cross_play:
        print(f"The return of {args.cross_play} when the row's model drives them, and the column's the others:")
        print(table := _cross_play(models, args))
        write_table(table, args)
        return 0
    results = [_score(saved, args) for saved in models]
    runs = [
        Scores.of(result, saved.name, saved.algo, saved.env_name(args), saved.variant, saved.seed)
        for saved, result in zip(models, results, strict=True)
    ]
    table = summary(runs) if len(runs) > 1 else Table(*results[0]._rows())
    print(table if len(runs) > 1 else results[0])
    write_table(table, args, runs=[vars(run) for run in runs])
    return 0


def _score(saved: Saved, args: argparse.Namespace) -> Evaluation:
    with closing(saved.make_env(args, copies_for(saved.env_name(args), args.episodes))) as env:
        return evaluate_agents(saved.model(args, args.device, env), env, args.episodes, not args.stochastic, args.seed)


def _cross_play(models: list[Saved], args: argparse.Namespace) -> Table:
    first, rows = models[0], []
    task = first.env_name(args), first.env_kwargs
    if odd := [saved for saved in models if (saved.env_name(args), saved.env_kwargs) != task]:
        raise ValueError(f"{first.name} and {odd[0].name} are of different envs. Choose the runs of one, with --env.")
    with closing(first.make_env(args, copies_for(first.env_name(args), args.episodes))) as env:
        agents, teams = roster_of(env).agents, [saved.model(args, args.device, env) for saved in models]
        if len(side := tuple(select(agents, args.cross_play, "--cross-play"))) == len(agents):
            raise ValueError("--cross-play names every agent. Name one side, and leave the others to the second model.")
        for number, (saved, own) in enumerate(zip(models, teams, strict=True), 1):
            pairings = ({agent: own if agent in side else other for agent in agents} for other in teams)
            results = [evaluate_agents(pair, env, args.episodes, not args.stochastic, args.seed) for pair in pairings]
            means = [float(np.mean([result.returns[agent] for agent in side])) for result in results]
            rows.append([number, saved.name, saved.variant, *means])
    return Table(["model", "run", "variant", *(f"with {number}" for number, *_ in rows)], rows)
