"""``sb3-marl card``"""

import argparse
import io
import re
import shlex
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_marl.algorithms import load
from sb3_marl.cards.checkpoint import PublicCheckpoint
from sb3_marl.cards.paths import without_paths
from sb3_marl.cards.readme import FILM_FILE, Card, CardScores, hub_name, readme
from sb3_marl.cli.arguments import add_baseline_flags, add_compute_flags, check_trusted, count
from sb3_marl.cli.models import Saved, add_model_flags, find_model
from sb3_marl.contests.league import League
from sb3_marl.envs.make import check_env_name
from sb3_marl.experiments.baselines import Baseline, find_baselines
from sb3_marl.experiments.methods import Model
from sb3_marl.experiments.report.film import film_of
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, score_model, sides_of
from sb3_marl.experiments.shown_settings import shown_settings
from sb3_marl.hub.download import MODEL_FILE, is_hub_address
from sb3_marl.training.subclasses.classes import is_built_in
from sb3_marl.utils.files import write_file
from sb3_marl.utils.text import MAX_MESSAGE, printable, shortened
from sb3_marl.utils.validation import listing


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("-o", "--output", metavar="FOLDER", default="card", help="a new or empty one (default: card)")
    parser.add_argument("--repo-id", type=_repo_id, metavar="OWNER/NAME", help="where it will be, for the card's code")
    parser.add_argument("--license", type=_license, help="the Hub's id of a license, such as mit (default: none)")
    parser.add_argument("--episodes", type=count, default=100, help="episodes to score it on (default: 100)")
    parser.add_argument("--no-film", action="store_true", help="do not render the env")
    parser.add_argument(
        "--attributes", choices=["drop", "keep"], help="what to do with attributes that you have put on the model"
    )
    add_baseline_flags(parser)
    add_compute_flags(parser, "cpu")


def main(args: argparse.Namespace) -> int:
    output = Path(args.output)
    # Whatever else lies in the folder would be uploaded with it.
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists, and is no empty folder. Remove it, or name another with -o.")
    baselines = find_baselines(args.baselines, with_random=not args.no_random)
    saved = find_model(args)
    original = saved.load()
    if not isinstance(original, Model):
        raise ValueError(f"{saved.name} is no model of sb3_marl. Name a run's folder, or a checkpoint of one.")
    trained_on = None if saved.env is None else (saved.env, saved.env_kwargs)
    saved = _with_env(saved, original)
    checkpoint = PublicCheckpoint(original, keep_attributes=args.attributes == "keep")
    if checkpoint.attributes and args.attributes is None:
        raise ValueError(
            f"This model has attributes of your own: {listing(checkpoint.attributes)}. They may hold training data, or "
            "be needed to act. Add --attributes drop or --attributes keep."
        )

    # What is scored and filmed is the file that others will get.
    files = {MODEL_FILE: checkpoint.content}
    scores = None
    if args.env or saved.env:
        scores, model = _score(saved, checkpoint.content, baselines)
        files |= {} if args.no_film else _film(saved, model)
    card = _card(saved, original, trained_on, scores, FILM_FILE in files)
    for name, content in (files | {"README.md": readme(card).encode()}).items():
        write_file(output / name, content)
    print(
        f"Wrote {output}. Read its README.md, and then upload it: hf upload {card.repo_id} {shlex.quote(str(output))} ."
    )
    return 0


def _with_env(saved: Saved, model: Model) -> Saved:
    """A run's own record comes first, and then the name in the checkpoint. A model from logs needs no env."""
    # A stranger's file never chooses what is imported.
    named_in_file = None if is_hub_address(saved.name) else getattr(model, "env_name", None)
    env = saved.env or named_in_file
    if saved.args.env or (env is None and model.roster.from_logs):
        return saved
    if env is None:
        raise ValueError(f"{saved.name} does not say in which env it was trained. Add --env.")
    check_trusted(env, None)
    try:
        check_env_name(env)
    except ValueError:  # An env that was passed as an object may have any name.
        raise ValueError(f"{saved.name} was trained in {env!r}, which is no known env's name. Add --env.") from None
    return replace(saved, env=env)


def _score(saved: Saved, checkpoint: bytes, baselines: list[Baseline]) -> tuple[CardScores, Any]:
    """The scores, and the model that has got them."""
    n_episodes = saved.args.episodes
    model = load(io.BytesIO(checkpoint), device=saved.args.device)
    with closing(saved.make_env(n_episodes)) as env:
        sides = sides_of(model, env, FIRST_SCORING_SEED)
        started = time.monotonic()
        team = score_model(model, env, n_episodes, FIRST_SCORING_SEED, sides=sides)
        seconds = time.monotonic() - started
        others = {}
        for baseline in baselines:
            with baseline.playing(saved.env_name, 2 * seconds) as before_step:
                others[baseline.name] = baseline.score(env, n_episodes, FIRST_SCORING_SEED, before_step, sides)
    return CardScores(team, others, bool(sides), deterministic=not isinstance(model, League)), model


def _film(saved: Saved, model: Model) -> dict[str, bytes]:
    try:
        with closing(saved.make_env(1, render_mode="rgb_array")) as env:
            return {FILM_FILE: film_of(model, env)}
    except Exception as error:  # An env that does not render can fail in any way.
        if saved.args.traceback:
            raise
        print(f"Leaving out the film. {printable(shortened(error, MAX_MESSAGE))}", file=sys.stderr)
        return {}


def _card(
    saved: Saved, model: Model, trained_on: tuple[str, dict[str, Any]] | None, scores: CardScores | None, has_film: bool
) -> Card:
    """:param trained_on: the env and its arguments, as the run has recorded them."""

    def public(value: object) -> Any:
        return without_paths(value, model.agents)

    env = None if scores is None else saved.env_name
    is_other_env = trained_on not in (None, (env, saved.all_env_kwargs))
    # A contest's file does not say how many env copies it has had, and neither does a file of only the actors.
    knows_n_envs = hasattr(model, "n_envs") and model.num_timesteps and not model.roster.from_logs
    n_envs = {"n_envs": model.n_envs} if knows_n_envs else {}
    cls = type(model)
    name = hub_name(f"{cls.__name__.lower()}-{public(env) or 'team'}")
    return Card(
        repo_id=saved.args.repo_id or f"OWNER/{name}",
        license=saved.args.license,
        algorithm=cls.__name__,
        subclass=None if is_built_in(cls) else f"{cls.__module__}.{cls.__name__}",
        n_agents=len(model.agents),
        n_timesteps=model.num_timesteps,
        seed=model.seed,
        settings=public(n_envs | shown_settings(model)),
        env=public(env),
        env_kwargs=public(saved.all_env_kwargs),
        trained_on=public(trained_on) if is_other_env else None,
        from_logs=model.roster.from_logs,
        scores=scores,
        has_film=has_film,
    )


def _repo_id(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no repository's id. Write owner/name.")
    return text


def _license(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no id of a license. Write one such as mit or apache-2.0.")
    return text.lower()
