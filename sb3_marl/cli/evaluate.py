"""``sb3-marl eval``"""

import argparse
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np

from sb3_marl.cli.arguments import Commands, add_command, add_playing_flags, add_table_flags, use_threads, write_table
from sb3_marl.cli.models import Saved, add_model_flags, find_models
from sb3_marl.contests.league import League
from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import Evaluation, copies_for, evaluate_agents
from sb3_marl.experiments.scores import Scores, score_model, summary
from sb3_marl.experiments.tables import Table
from sb3_marl.spaces.groups import select


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "eval", "Score one team, or compare many runs.", evaluate)
    add_model_flags(parser, several=True)
    add_playing_flags(parser, n_episodes=100)
    parser.add_argument(
        "--cross-play", metavar="AGENTS", help="let each model drive these agents, such as 'adversary_*', against each"
    )
    add_table_flags(parser)


def evaluate(args: argparse.Namespace) -> int:
    use_threads(args)
    paths = args.model
    if not paths and args.folder and not (args.env or args.exp_id or args.zoo):
        paths = [args.folder]
    models = find_models(args, paths)
    if args.env and len({saved.env for saved in models}) > 1:
        # All play in one env, but runs that were trained in different ones must not be pooled.
        models = [replace(saved, variant=f"{saved.variant} from {saved.env}".strip()) for saved in models]
    if args.cross_play:
        print(f"The return of {args.cross_play} when the row's model drives them, and the column's the others:")
        table = _cross_play(models, args)
        print(table)
        write_table(table, args)
        return 0

    results = [_score(saved, args) for saved in models]
    runs = [
        Scores.of(result, saved.name, saved.algo, saved.env_name(args), saved.variant, saved.seed)
        for saved, result in zip(models, results, strict=True)
    ]
    if len(runs) > 1:
        table = summary(runs)
        print(table)
    else:
        table = Table(*results[0]._rows())
        print(results[0])
    write_table(table, args, runs=[vars(run) for run in runs])
    return 0


def _score(saved: Saved, args: argparse.Namespace) -> Evaluation:
    with closing(saved.make_env(args, copies_for(saved.env_name(args), args.episodes))) as env:
        model = saved.model(args, args.device, env)
        if isinstance(model, League):
            print(f"{saved.name} is a league, so it plays each side against random agents.", file=sys.stderr)
        return score_model(model, env, args.episodes, args.seed, deterministic=not args.stochastic)


def _cross_play(models: list[Saved], args: argparse.Namespace) -> Table:
    first = models[0]
    for saved in models:
        if saved.env_name(args) != first.env_name(args) or saved.env_kwargs != first.env_kwargs:
            raise ValueError(
                f"{first.name} and {saved.name} are of different envs. Choose the runs of one, with --env."
            )

    rows = []
    with closing(first.make_env(args, copies_for(first.env_name(args), args.episodes))) as env:
        agents = roster_of(env).agents
        side = select(agents, args.cross_play, "--cross-play")
        if len(side) == len(agents):
            raise ValueError("--cross-play names every agent. Name one side, and leave the others to the second model.")
        loaded = [saved.model(args, args.device, env) for saved in models]
        for number, (saved, own) in enumerate(zip(models, loaded, strict=True), 1):
            means = []
            for other in loaded:
                policies = {agent: own if agent in side else other for agent in agents}
                result = evaluate_agents(policies, env, args.episodes, not args.stochastic, args.seed)
                means.append(float(np.mean([result.returns[agent] for agent in side])))
            rows.append([number, saved.name, saved.variant, *means])
    columns = [f"with {number}" for number in range(1, len(models) + 1)]
    return Table(["model", "run", "variant", *columns], rows)
