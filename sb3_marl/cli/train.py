"""``sb3-marl train``"""

import argparse
import secrets
from dataclasses import fields, replace

from sb3_marl.algorithms import AUTO, algorithm_key
from sb3_marl.cli.arguments import ALGO_HELP, add_compute_flags, add_env_flags, check_trusted, count, optional_count
from sb3_marl.cli.from_logs import add_log_flags, train_from_logs, uses_logs
from sb3_marl.cli.settings import add_settings_flags, chosen_settings, recommendation
from sb3_marl.cli.tracking import add_tracking_flags, chosen_tracking
from sb3_marl.experiments import runs
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.followers import follow
from sb3_marl.experiments.launches import folder_of_launch, has_other_ranks, launch_id
from sb3_marl.experiments.logs import say
from sb3_marl.experiments.runs import Options, Plan, Run
from sb3_marl.experiments.tracked_runs import TrackedRun
from sb3_marl.experiments.user_algorithms import import_named


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--algo", type=algorithm_key, help=f"auto, which chooses one and its settings for the env, or {ALGO_HELP}"
    )
    add_env_flags(parser)
    add_log_flags(parser, "learn from these logs, with no env. -n then counts updates")
    parser.add_argument("--seed", type=optional_count, help="default: a random one, which is recorded")
    add_settings_flags(parser)
    parser.add_argument("--minutes", type=float, help="with --algo auto: race candidates, and train for about so long")
    parser.add_argument(
        "--resume", nargs="?", const="", metavar="RUN", help="go on with this run folder, or with the latest that fits"
    )
    parser.add_argument("--save-freq", type=optional_count, help="steps between checkpoints (default: every minute)")
    parser.add_argument("--save-replay-buffer", action="store_true", help="keep the checkpoint when the run is done")
    parser.add_argument("--eval-freq", type=optional_count, help="steps between evaluations, which keep a best model")
    parser.add_argument("--eval-episodes", type=count, default=10, help="episodes in each (default: 10)")
    parser.add_argument("-tb", "--tensorboard-log", help="a folder for TensorBoard logs")
    parser.add_argument("-P", "--progress", dest="progress_bar", action="store_true", help="show a progress bar")
    parser.add_argument("--verbose", type=int, default=1, help="0 prints nothing")
    add_compute_flags(parser, "auto")
    add_tracking_flags(parser)


def main(args: argparse.Namespace) -> int:
    if uses_logs(args):
        return train_from_logs(args)
    args.launch = launch_id(vars(args)) if has_other_ranks() else None
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    if not (args.env or args.resume):
        raise ValueError("Name an env, such as --env batched/simple_spread, or logs with --table.")
    if args.minutes is not None and (args.algo != AUTO or args.launch is not None or args.resume is not None):
        raise ValueError("--minutes is the budget of --algo auto, for a new run in one process. Otherwise, pass -n.")
    if options.ranks().rank:
        return _follow(args, options)
    restarted = None if args.launch is None else folder_of_launch(args.log_folder, args.launch)
    if restarted is not None:
        args.resume = str(restarted.path)
    resumed = None if args.resume is None else _folder_to_resume(args)
    tracking = chosen_tracking(args, resumed)
    if tracking is not None:
        tracking.prepare()  # Before the race of --algo auto, which trains too.
    run = _new_run(args) if resumed is None else _resumed_run(args, resumed)
    with TrackedRun(run, tracking, args.verbose) as tracked:
        if resumed is None:
            folder, signal_number = runs.start(run, args.log_folder, options, tracked.start)
        else:
            folder = resumed
            signal_number = runs.resume(run, folder, options, on_start=tracked.start)
        if signal_number is not None:
            say(runs.how_to_resume(run, folder))
            return 128 + signal_number
        if args.verbose:
            say(f"Saved {folder.model}")
        tracked.score_and_finish(folder, options)
    return 0


def _new_run(args: argparse.Namespace) -> Run:
    algo = args.algo or "maddpg"
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    recommended = None
    if algo == AUTO:
        advice = recommendation(args, seed)
        algo = advice.algo
        recommended = advice.settings
        if args.verbose:
            say(f"{advice}\n")
    return Run(algo, args.env, seed, chosen_settings(args, algo, args.env, recommended))


def _follow(args: argparse.Namespace, options: Options) -> int:
    import_named(None if args.algo == AUTO else args.algo)
    plan = Plan.receive(options)
    check_trusted(plan.run.env, args.env)
    signal_number = follow(plan)
    return 0 if signal_number is None else 128 + signal_number


def _folder_to_resume(args: argparse.Namespace) -> RunFolder:
    if args.resume:
        folder = RunFolder.at(args.resume)
        if folder is None:
            raise ValueError(f"{args.resume} is not a run's folder. Those look like logs/maddpg/ENV_1.")
        return folder
    if args.algo == AUTO:
        raise ValueError("Runs of --algo auto lie under the algorithm that it chose. Name the folder: --resume RUN.")
    algo = args.algo or "maddpg"
    for folder in reversed(RunFolder.existing(args.log_folder, algo, args.env).values()):
        if RunFolder.at(folder.path) and args.seed in (None, folder.arguments()["seed"]):
            return folder
    with_seed = "" if args.seed is None else f" with seed {args.seed}"
    raise ValueError(f"{args.log_folder} holds no {algo} run on {args.env}{with_seed}. Start one without --resume.")


def _resumed_run(args: argparse.Namespace, folder: RunFolder) -> Run:
    """The recorded run. Repeating its flags is fine, but only its length may change."""
    if args.algo == AUTO:  # The run has recorded what was chosen.
        args.algo = None
    import_named(args.algo)
    if "table" in folder.arguments():
        raise ValueError(f"{folder.path} has learned from a table, and cannot be resumed. Train anew with a larger -n.")
    run = Run.read(folder)
    check_trusted(run.env, args.env)
    settings = {"n_timesteps": run.n_timesteps} | chosen_settings(args, run.algo, run.env, run.settings)
    changed = [
        key for key in {*settings, *run.settings} - {"n_timesteps"} if settings.get(key) != run.settings.get(key)
    ]
    changed += [key for key in ("algo", "env", "seed") if getattr(args, key) not in (None, getattr(run, key))]
    if changed:
        raise ValueError(
            f"--resume goes on with the run's own settings, but these flags change {', '.join(sorted(changed))}. "
            "Leave them out, or start a new run."
        )
    return replace(run, settings=settings)
