"""``sb3-marl eval`` and ``sb3-marl enjoy``"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import load
from sb3_marl.cli.arguments import (
    ENV_HELP,
    add_command,
    add_compute_flags,
    algorithm,
    check_trusted,
    count,
    optional_count,
    parse_pairs,
    use_threads,
)
from sb3_marl.envs.contract import team_of
from sb3_marl.envs.viewer import Window, shrink, write_gif
from sb3_marl.evaluation import evaluate_agents, play
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.registry import make_vec_env

_GIF_SIDE = 360


def add_commands(commands: Any) -> None:
    scoring = add_command(commands, "eval", "Score a trained team, agent by agent.", score)
    watching = add_command(commands, "enjoy", "Watch a trained team, in a window or as a GIF.", enjoy)
    for parser, n_episodes in ((scoring, 100), (watching, 5)):
        parser.add_argument(
            "model", nargs="?", help="a checkpoint or a run's folder; default: found by --algo and --env"
        )
        parser.add_argument("--algo", type=algorithm, default="maddpg", help="the algorithm (default: maddpg)")
        parser.add_argument("--env", help=f"{ENV_HELP}; with a model given, the env to play in")
        parser.add_argument("-f", "--folder", "--log-folder", default="logs", help="where runs are (default: logs)")
        parser.add_argument("--exp-id", type=int, default=0, help="the run's number (default: the latest)")
        parser.add_argument("--load-best", action="store_true", help="the best model of --eval-freq, not the last")
        parser.add_argument("--episodes", type=count, default=n_episodes, help=f"default: {n_episodes}")
        parser.add_argument(
            "--seed", type=optional_count, default=0, help="episode i starts from seed + i (default: 0)"
        )
        parser.add_argument("--stochastic", action="store_true", help="sample the actions")
        add_compute_flags(parser, "cpu")
    watching.add_argument("-n", "--n-timesteps", type=count, help="stop after this many steps")
    output = watching.add_mutually_exclusive_group()
    output.add_argument("--gif", help="write this file, and open no window")
    output.add_argument("--no-render", action="store_true", help="only print the returns")


def score(args: argparse.Namespace) -> int:
    model, env = _open(args, {})
    try:
        print(evaluate_agents(model, env, args.episodes, not args.stochastic, args.seed))
    finally:
        env.close()
    return 0


def enjoy(args: argparse.Namespace) -> int:
    on_screen = not (args.gif or args.no_render)
    if (
        on_screen
        and sys.platform == "linux"
        and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & set(os.environ)
    ):
        print("There is no screen to show this on. Add --gif FILE to record it.", file=sys.stderr)
        on_screen = False
    model, env = _open(args, {"render_mode": "rgb_array"} if on_screen or args.gif else {})
    rate: Any = env.metadata.get("render_fps") or 10
    window, frames, steps = Window(rate) if on_screen else None, [], 0

    def show() -> bool:
        nonlocal steps
        steps += 1
        if args.n_timesteps and steps > args.n_timesteps:
            return False
        if args.gif:
            frames.append(shrink(_frame(env), _GIF_SIDE))
        return window is None or window.show(_frame(env))

    try:
        result = play(model, env, args.n_timesteps or args.episodes, not args.stochastic, args.seed, show)
    finally:
        env.close()
    print(result if len(result.lengths) else "No episode was finished.")
    if args.gif:
        write_gif(args.gif, frames, rate)
        print(f"Wrote {args.gif}")
    return 0


def _frame(env: VecEnv) -> Any:
    if env.render_mode != "rgb_array" or (frame := env.get_images()[0]) is None:
        raise ValueError("The env draws no pictures in render_mode='rgb_array'. Use --no-render.")
    return frame


def _open(args: argparse.Namespace, extra_kwargs: dict[str, Any]) -> tuple[Any, VecEnv]:
    use_threads(args)
    path, folder = _find_model(args)
    model = load(path, device=args.device)
    name = args.env or (str(folder.arguments()["env"]) if folder else None)
    if name is None:
        raise ValueError(f"{path} is not in a run's folder, so its env is unknown. Add --env.")
    check_trusted(name, args.env)
    recorded = (folder.settings().get("env_kwargs") if folder else None) or {}
    kwargs = {**recorded, **parse_pairs(args.env_kwargs, "--env-kwargs"), **extra_kwargs}
    env = make_vec_env(name, env_kwargs=kwargs)
    if model.policy.reads_entities and model.team.difference(team_of(env)) is not None:
        model = load(path, env, args.device)
    return model, env


def _find_model(args: argparse.Namespace) -> tuple[Path, RunFolder | None]:
    if args.model and not Path(args.model).is_dir():
        return Path(args.model), RunFolder.at(Path(args.model).parent)
    if args.model:
        if (folder := RunFolder.at(args.model)) is None:
            raise ValueError(f"{args.model} is not a run's folder. Those look like logs/maddpg/ENV_1.")
    elif not args.env:
        raise ValueError("Name a checkpoint or a run's folder, or give --algo and --env.")
    else:
        known = RunFolder.existing(args.folder, args.algo, args.env)
        if (folder := known.get(args.exp_id or max(known, default=0))) is None:
            found = f"It has the runs {list(known)}." if known else "Train one, or point -f at the right folder."
            raise ValueError(f"{args.folder} holds no such {args.algo} run on {args.env}. {found}")
    if args.load_best:
        if not folder.best_model.is_file():
            raise ValueError(f"{folder.path} has no best model. Train with --eval-freq to keep one.")
        return folder.best_model, folder
    saved = [path for path in (folder.model, folder.checkpoint) if path.is_file()]
    return max(saved, key=lambda path: path.stat().st_mtime, default=folder.model), folder
