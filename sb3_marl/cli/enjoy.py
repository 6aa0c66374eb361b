"""``sb3-marl enjoy``"""

import argparse
import os
import sys
from contextlib import closing

from sb3_marl.cli.arguments import add_playing_flags, count
from sb3_marl.cli.models import add_model_flags, find_model
from sb3_marl.envs.viewer import Window, mp4_writer, shrink, write_gif, write_mp4
from sb3_marl.evaluation.evaluate import play
from sb3_marl.experiments.report.film import frame_of, frame_rate

#: The longer side of a film, in pixels.
_GIF_SIDE = 360
_MP4_SIDE = 720


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_playing_flags(parser, n_episodes=5)
    parser.add_argument("-n", "--n-timesteps", type=count, help="stop after this many steps")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--gif", metavar="FILE", help="write this file, and open no window")
    output.add_argument("--mp4", metavar="FILE", help="the same as a video")
    output.add_argument("--no-render", action="store_true", help="only print the returns")


def main(args: argparse.Namespace) -> int:
    if args.mp4:
        mp4_writer()  # A missing extra is reported now, and not after the episodes.
    saved = find_model(args)
    film = args.gif or args.mp4
    on_screen = not (film or args.no_render) and _has_screen()
    render_kwargs = {"render_mode": "rgb_array"} if on_screen or film else {}
    frames = []
    n_steps = 0
    with closing(saved.make_env(1, **render_kwargs)) as env:
        fps = frame_rate(env)
        model = saved.load(env)
        window = Window(fps) if on_screen else None

        def show() -> bool:
            nonlocal n_steps
            n_steps += 1
            if args.n_timesteps and n_steps > args.n_timesteps:
                return False
            if not render_kwargs:
                return True
            frame = frame_of(env, " Use --no-render.")
            if window is None:
                frames.append(shrink(frame, _GIF_SIDE if args.gif else _MP4_SIDE))
            return window is None or window.show(frame)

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
