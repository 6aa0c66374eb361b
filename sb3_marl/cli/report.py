"""``sb3-marl report``"""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import load
from sb3_marl.cli.arguments import add_baseline_flag, add_env_flags, add_import_flag, check_trusted, count
from sb3_marl.diagnostics.diagnoses import diagnose
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.baselines import RANDOM_NAME, find_baselines
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import (
    BASELINE_EPISODES,
    is_empty,
    play_as_in,
    read_history,
    with_random_team,
    with_stand_ins,
)
from sb3_marl.experiments.pooling import runs_within
from sb3_marl.experiments.report.film import film_of
from sb3_marl.experiments.report.page import OWN_NAME, report_page
from sb3_marl.experiments.scores import scoring_env
from sb3_marl.messages.muting import losing_messages
from sb3_marl.players.lineup import RANDOM, SeveralModels
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.files import write_file
from sb3_marl.utils.text import MAX_MESSAGE, printable, shortened

_MUTED_NAME = "with its messages muted"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: report.html in that folder")
    add_env_flags(parser, "; default: the run's, unless that imports code")
    parser.add_argument(
        "--episodes",
        type=lambda text: count(text, 2),
        default=BASELINE_EPISODES,
        help=f"episodes that the model and each baseline play (default: {BASELINE_EPISODES})",
    )
    add_baseline_flag(parser)
    add_import_flag(parser)


def main(args: argparse.Namespace) -> int:
    folder = _one_run(args.folder)
    if "table" in folder.arguments():
        raise ValueError(
            f"{folder.path} has learned from a table, and wrote its report itself: open report.html there."
        )
    baselines = [baseline for baseline in find_baselines(args.baselines, False) if baseline.policy is not RANDOM]
    output = _output_path(args.output, folder)
    history = read_history(folder)
    env_name = args.env or str(folder.arguments()["env"])
    env_kwargs = folder.env_kwargs() | args.env_kwargs
    left_out: list[str] = []

    def make_env(n_episodes: int, **more_kwargs: Any) -> closing[VecEnv]:
        check_trusted(env_name, args.env)
        return closing(scoring_env(env_name, n_episodes, env_kwargs | more_kwargs))

    @contextmanager
    def optional(part: str) -> Iterator[None]:
        """A user's env can fail in any way, and the rest of the page is still worth having."""
        try:
            yield
        except Exception as error:
            if args.traceback:
                raise
            left_out.append(f"Left out: {part}. {shortened(str(error) or type(error).__name__, MAX_MESSAGE)}")

    # An env that has never ended an episode in training might not end one now.
    results: dict[str, Evaluation] = {}
    if not is_empty(history):
        with optional("a random team's return"), make_env(args.episodes) as env:
            results[RANDOM_NAME] = play_as_in(history, RANDOM, env, args.episodes)
            history = with_random_team(history, results[RANDOM_NAME])
    for baseline in baselines:
        with make_env(args.episodes) as env, baseline.playing(env_name):
            results[baseline.name] = play_as_in(history, baseline.policy, env, args.episodes)
    model = None
    with optional("the film, and the search for idle agents"):
        model = _latest_model(folder)
    if model is not None and history.random_returns is not None:
        with optional("the search for idle agents"), make_env(args.episodes) as env:
            history = with_stand_ins(history, model, env, args.episodes)
    if model is not None and results:
        with optional("the model's scores"), make_env(args.episodes) as env:
            results = {OWN_NAME: play_as_in(history, model, env, args.episodes), **results}
    if OWN_NAME in results and _has_messages(model):
        with optional("the scores without messages"), make_env(args.episodes) as env, losing_messages():
            muted = play_as_in(history, model, env, args.episodes)
            results = {OWN_NAME: results[OWN_NAME], _MUTED_NAME: muted, **results}
    film = None
    if model is not None:
        with optional("the film"), make_env(1, render_mode="rgb_array") as env:
            film = film_of(model, env)

    write_file(output, report_page(folder, history, results, film, left_out))
    verdicts = results[OWN_NAME].verdicts() if OWN_NAME in results else []
    for line in [*verdicts, *diagnose(history), *left_out]:
        print(printable(line))
    print(f"Wrote {output}")
    return 0


def _has_messages(team: object) -> bool:
    if isinstance(team, SeveralModels):
        return any(_has_messages(team.model_for(agent)[0]) for agent in team.roster.agents)
    return isinstance(team, MultiAgentAlgorithm) and team.policy.channel is not None


def _one_run(path: str) -> RunFolder:
    runs = runs_within(path, None, None)
    if len(runs) > 1:
        raise ValueError(f"{path} holds {len(runs)} runs. Name one, such as {runs[0].path}.")
    return runs[0]


def _output_path(given: str | None, folder: RunFolder) -> Path:
    path = Path(given) if given else folder.path / "report.html"
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give -o the name of a file, such as {path / 'report.html'}.")
    # A downloaded folder must not be able to choose which file is overwritten.
    if not given and path.is_symlink():
        raise ValueError(f"{path} is a link to another file. Remove it, or name a file with -o.")
    return path


def _latest_model(folder: RunFolder) -> object:
    path = folder.latest_save()
    if path is None:
        raise ValueError("The run has saved no model yet.")
    return load(path, device="cpu")
