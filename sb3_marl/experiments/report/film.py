"""An env's frames, and a short film of a team that is small enough to sit inside a page."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.viewer import shrink, write_gif
from sb3_marl.evaluation.evaluate import play
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

_N_EPISODES = 3
_MOST_FRAMES = 200
_LONGEST_SIDE = 320


def frame_of(env: VecEnv, advice: str = "") -> np.ndarray:
    frame = env.get_images()[0] if env.render_mode == "rgb_array" else None
    if frame is None:
        raise ValueError(f"The env draws no pictures in render_mode='rgb_array'.{advice}")
    return frame


def frame_rate(env: VecEnv) -> float:
    metadata: dict[str, Any] = env.unwrapped.metadata
    return float(metadata.get("render_fps") or 10)


def film_of(model: object, env: VecEnv) -> bytes:
    """A GIF of the first episodes."""
    frames: list[Image.Image] = []

    def add_frame() -> bool:
        frames.append(shrink(frame_of(env), _LONGEST_SIDE))
        return len(frames) < _MOST_FRAMES

    play(model, env, _N_EPISODES, deterministic=True, seed=FIRST_SCORING_SEED, before_step=add_frame)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "film.gif")
        write_gif(path, frames, frame_rate(env))
        return path.read_bytes()
