"""``sb3-marl eval``"""

import argparse
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.cli.arguments import add_baseline_flags, add_playing_flags, add_table_flags, side_named, write_table
from sb3_marl.cli.from_logs import add_log_flags, evaluate_from_logs, uses_logs
from sb3_marl.cli.models import Saved, add_model_flags, find_models
from sb3_marl.contests.league import League
from sb3_marl.diagnostics.limits import Limit
from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import Evaluation, evaluate_agents
from sb3_marl.experiments.baselines import Baseline, find_baselines
from sb3_marl.experiments.infos import plain_infos
from sb3_marl.experiments.pooling import differences
from sb3_marl.experiments.scores import Scores, info_summary, plain_returns, score_model, sides_of, summary
from sb3_marl.experiments.tables import Table
from sb3_marl.players.limits import limits_of
from sb3_marl.training.scoring.opposed_sides import Sides
from sb3_marl.utils.text import printable


class _Team(NamedTuple):
    """A model or a baseline that has played."""

    scores: Scores
    result: Evaluation

    @classmethod
    def of(cls, result: Evaluation, run: str, algo: str, env: str, variant: str, seed: int | None) -> "_Team":
        return cls(Scores(run, algo, env, variant, seed, plain_returns(result), plain_infos(result)), result)

    def record(self) -> dict[str, Any]:
        """Its entry in the JSON."""
        successes = self.result.successes.tolist()
        return self.scores.record() | ({"successes": successes} if successes else {})


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, several=True)
    add_playing_flags(parser, n_episodes=100)
    parser.add_argument(
        "--cross-play", metavar="AGENTS", help="let each model drive these agents, such as 'adversary_*', against each"
    )
    add_log_flags(parser, "estimate the returns from these logs, with no env")
    add_baseline_flags(parser)
    add_table_flags(parser)


def main(args: argparse.Namespace) -> int:
    if uses_logs(args):
        return evaluate_from_logs(args)
    if args.cross_play and args.baselines:
        raise ValueError("--cross-play compares models with each other. Score --baseline in a command of its own.")
    baselines = find_baselines(args.baselines, with_random=not args.no_random)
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

    runs, others = _score(models, baselines, args)
    # Programs read the table and the files, so those gain rows only on request.
    shown = runs + others if args.baselines else runs
    if len(shown) == 1:
        table = Table(*runs[0].result._rows())
        print(replace(runs[0].result, infos={}, limits=()), flush=True)  # It ends with its success rate.
    else:
        table = summary([team.scores for team in shown]) if len(runs) > 1 else _side_by_side(shown)
        print(table, flush=True)
    if infos := str(info_summary([team.scores for team in runs + others])):
        print(f"\n{infos}", flush=True)
    for scores, _ in [] if args.baselines else others:
        env = printable(f"{scores.env} {scores.variant}".strip())
        print(f"A random team on the same episodes of {env}: {scores._replace(infos={})}", file=sys.stderr)
    for scores, result in runs + others:
        if len(shown) > 1 and result.success_rate is not None:
            print(f"Success rate of {printable(scores.run)}: {result.success_rate:.2%}", file=sys.stderr)
    write_table(table, args, runs=[team.record() for team in runs], baselines=[team.record() for team in others])
    return 0


def _score(models: list[Saved], baselines: list[Baseline], args: argparse.Namespace) -> tuple[list[_Team], list[_Team]]:
    """The models' results, and the baselines'.

    Baselines play once for each env, ``env_kwargs`` and sides, in a model's env, since a simulator may not start twice.
    """
    runs = []
    others = []
    setups = []
    for saved in models:
        with closing(saved.make_env(args.episodes)) as env:
            model = saved.load(env)
            sides = sides_of(model, env, args.seed)
            if sides:
                cause = "is a league" if isinstance(model, League) else "is in a zero-sum game"
                print(f"{saved.name} {cause}, so it plays each side against random agents.", file=sys.stderr)
            setup = (saved.env_name, saved.all_env_kwargs, sides)
            due = [] if setup in setups else baselines
            setups.append(setup)

            # A rule that fails does so before the model has played. What was not asked for cannot disturb the model.
            score_baselines = partial(_score_baselines, saved, models, env, sides, limits_of(model, roster_of(env)))
            others += score_baselines([baseline for baseline in due if baseline.is_asked])
            started = time.monotonic()
            result = score_model(model, env, args.episodes, args.seed, not args.stochastic, sides)
            seconds = time.monotonic() - started
            others += score_baselines([baseline for baseline in due if not baseline.is_asked], 2 * seconds)
        runs.append(_Team.of(result, saved.name, saved.algo, saved.env_name, saved.variant, saved.seed))
    return runs, others


def _score_baselines(
    host: Saved,
    models: list[Saved],
    env: VecEnv,
    sides: Sides,
    limits: list[Limit],
    baselines: list[Baseline],
    extra_seconds: float = 0.0,
) -> list[_Team]:
    """They play in ``host``'s env, under its limits. Their variant says how that differs from the other models'."""
    all_kwargs = [saved.all_env_kwargs for saved in models if saved.env_name == host.env_name]
    variant = f"{differences(host.all_env_kwargs, all_kwargs)} {'against random' if sides else ''}".strip()
    teams = []
    for baseline in baselines:
        with baseline.playing(host.env_name, extra_seconds) as before_step:
            result = baseline.score(env, host.args.episodes, host.args.seed, before_step, sides)
            result = replace(result, limits=limits if baseline.is_asked else ())
            teams.append(_Team.of(result, baseline.name, baseline.name, host.env_name, variant, None))
    return teams


def _side_by_side(teams: list[_Team]) -> Table:
    """The table of one team, for several."""
    rows = []
    lengths = []
    for scores, result in teams:
        name = scores.algo or scores.run
        header, own_rows = result._rows()
        rows += [[name, *row] for row in own_rows]
        lengths.append(f"{result.lengths.mean():.1f} for {printable(name)}")
    note = f"{len(result.lengths)} episodes each. Steps on average: {', '.join(lengths)}"
    return Table(["algo", *header], rows, note)


def _cross_play(models: list[Saved], args: argparse.Namespace) -> Table:
    first = models[0]
    for saved in models:
        if saved.env_name != first.env_name or saved.env_kwargs != first.env_kwargs:
            raise ValueError(
                f"{first.name} and {saved.name} are of different envs. Choose the runs of one, with --env."
            )

    rows = []
    with closing(first.make_env(args.episodes)) as env:
        side, rest = side_named(args.cross_play, env, "--cross-play")
        loaded = [saved.load(env) for saved in models]
        for number, (saved, own) in enumerate(zip(models, loaded, strict=True), 1):
            means = []
            for other in loaded:
                policies = dict.fromkeys(side, own) | dict.fromkeys(rest, other)
                result = evaluate_agents(policies, env, args.episodes, not args.stochastic, args.seed)
                means.append(float(np.mean([result.returns[agent] for agent in side])))
            rows.append([number, saved.name, saved.variant, *means])
    columns = [f"with {number}" for number in range(1, len(models) + 1)]
    return Table(["model", "run", "variant", *columns], rows)
