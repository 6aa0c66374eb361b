"""``sb3-marl tune``"""

import argparse
import shlex
from pathlib import Path

from sb3_marl.algorithms import algorithm_key
from sb3_marl.cli.arguments import ALGO_HELP, add_compute_flags, add_env_flags, count, optional_count
from sb3_marl.cli.settings import add_settings_flags, chosen_settings
from sb3_marl.experiments.folders import folder_name
from sb3_marl.experiments.runs import Run
from sb3_marl.experiments.search_spaces import default_space, read_space
from sb3_marl.experiments.signals import StopSignals
from sb3_marl.experiments.tuning import Search, Study
from sb3_marl.zoo.settings import plain_settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--algo", type=algorithm_key, default="maddpg", help=ALGO_HELP)
    add_env_flags(parser, required=True)
    parser.add_argument("--seed", type=optional_count, default=0, help="seeds the search and its trials (default: 0)")
    add_settings_flags(parser)
    parser.add_argument("--space", metavar="FILE", help="the settings to search, in place of the usual ones")
    parser.add_argument("--score-by", metavar="AGENTS", help="raise these agents' return, and not the mean of all")
    parser.add_argument("--study-name", default="study", help="a study goes on if it exists (default: study)")
    parser.add_argument("--n-trials", type=count, default=50, help="trials in all (default: 50)")
    parser.add_argument("--n-startup-trials", type=count, default=5, help="random and unpruned ones (default: 5)")
    parser.add_argument("--n-evaluations", type=count, default=5, help="in a trial; pruning follows each (default: 5)")
    parser.add_argument("--eval-episodes", type=count, default=50, help="episodes in each (default: 50)")
    add_compute_flags(parser, "auto")


def main(args: argparse.Namespace) -> int:
    run = Run(args.algo, args.env, args.seed or 0, chosen_settings(args, args.algo, args.env))
    space = read_space(args.space) if args.space else default_space(args.algo, run.settings)
    fixed = plain_settings(args.hyperparams, "--hyperparams")
    space = {key: dimension for key, dimension in space.items() if key not in fixed}
    search = Search(run, space, args.n_evaluations, args.eval_episodes, args.score_by)
    folder = Path(
        args.log_folder, folder_name(args.algo), f"{folder_name(args.env)}_tuning", folder_name(args.study_name)
    )
    with StopSignals():
        study = Study(search, folder, args.n_startup_trials, args.device)
        study.go_on(args.n_trials)
    command = ["sb3-marl", "train", "--algo", args.algo, "--env", args.env, "--conf-file", str(study.best_file)]
    for module in args.imports:
        command += ["--import", module]
    print(f"To train with the best settings: {shlex.join(command)}")
    return 0
