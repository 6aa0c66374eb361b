"""``sb3-marl enjoy``"""

import argparse
import os
import sys
from contextlib import closing
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.cli.arguments import Commands, add_command, add_playing_flags, count, use_threads
from sb3_marl.cli.models import add_model_flags, find_model
from sb3_marl.envs.viewer import Window, mp4_writer, shrink, write_gif, write_mp4
from sb3_marl.evaluation.evaluate import play

#: The longer side of a film, in pixels.
_GIF_SIDE = 360
_MP4_SIDE = 720


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "enjoy", "Watch a team of yours or of the zoo, in a window or as a film.", enjoy)
    add_model_flags(parser)
    add_playing_flags(parser, n_episodes=5)
    parser.add_argument("-n", "--n-timesteps", type=count, help="stop after this many steps")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--gif", metavar="FILE", help="write this file, and open no window")
    output.add_argument("--mp4", metavar="FILE", help="the same as a video")
    output.add_argument("--no-render", action="store_true", help="only print the returns")


def enjoy(args: argparse.Namespace) -> int:
    use_threads(args)
    if args.mp4:
        mp4_writer()  # A missing extra is reported now, and not after the episodes.
    saved = find_model(args)
    film = args.gif or args.mp4
    on_screen = not (film or args.no_render) and _has_screen()
    render_kwargs = {"render_mode": "rgb_array"} if on_screen or film else {}
    frames = []
    n_steps = 0
    with closing(saved.make_env(args, 1, **render_kwargs)) as env:
        metadata: dict[str, Any] = env.unwrapped.metadata
        fps = metadata.get("render_fps") or 10
        model = saved.model(args, args.device, env)
        window = Window(fps) if on_screen else None

        def show() -> bool:
            nonlocal n_steps
            n_steps += 1
            if args.n_timesteps and n_steps > args.n_timesteps:
                return False
            if film:
                frames.append(shrink(_frame(env), _GIF_SIDE if args.gif else _MP4_SIDE))
            return window is None or window.show(_frame(env))

        # An episode has at least one step, so with -n the steps run out before the episodes do.
        n_episodes = args.n_timesteps or args.episodes
        result = play(model, env, n_episodes, not args.stochastic, args.seed, before_step=show)
    print(result if len(result.lengths) else "No episode was finished.")
    if film:
        write_film = write_gif if args.gif else write_mp4
        write_film(film, frames, fps)
        print(f"Wrote {film}")
    return 0


def _has_screen() -> bool:
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & set(os.environ):
        print("There is no screen to show this on. Add --gif FILE to record it.", file=sys.stderr)
        return False
    return True


def _frame(env: VecEnv) -> np.ndarray:
    frame = env.get_images()[0] if env.render_mode == "rgb_array" else None
    if frame is None:
        raise ValueError("The env draws no pictures in render_mode='rgb_array'. Use --no-render.")
    return frame
