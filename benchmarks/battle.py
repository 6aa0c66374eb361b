"""MAgent2's battle, 81 against 81: ``python -m benchmarks.battle battle [--seeds 0 1 2]``. It needs ``magent2``.

Red learns against a random blue, in short episodes. It is scored on the env as it comes, with 1,000 steps.
"""

from functools import partial
from typing import Any

import numpy as np
from magent2.environments import battle_v4
from PIL import Image

from benchmarks.runner import FOLDER, Result, main
from sb3_marl import IDQN, make_vec_env
from sb3_marl.envs.viewer import write_gif
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.wrappers import FixedAgents

N_GAMES = 30
SETTINGS: dict[str, Any] = {
    "policy_groups": "shared",
    "batch_size": 8,  # Each joint step holds 81 samples.
    "buffer_size": 3000,
    "learning_starts": 200,
    "gradient_steps": 1,
    "learning_rate": 1e-3,
    "gamma": 0.95,
    "exploration_fraction": 0.5,
    # Its cells are flags and shares of health. Standardised, the rare ones would be huge.
    "policy_kwargs": {"normalize_observations": False, "layer_norm": False},
}


def play(model: IDQN, seed: int, frames: list | None = None) -> tuple[int, int]:
    """The survivors of red and of blue."""
    env = battle_v4.parallel_env(render_mode=None if frames is None else "rgb_array")
    observations, _ = env.reset(seed=seed)
    rng = np.random.default_rng(seed)
    while env.agents:
        red = {agent: observations[agent] for agent in env.agents if agent.startswith("red")}
        blue = {agent: rng.integers(21) for agent in env.agents if agent.startswith("blue")}
        observations, *_ = env.step(model.predict(red, deterministic=True)[0] | blue)
        if frames is not None:
            frames.append(Image.fromarray(env.render()))
    n_red, n_blue = (env.env.get_num(side) for side in env.handles)
    return n_red, n_blue


def battle(seed: int, n_steps: int = 4000) -> Result:
    env = FixedAgents(make_vec_env(partial(battle_v4.parallel_env, max_cycles=100)), {"blue_*": "random"})
    model = IDQN("MlpPolicy", env, seed=seed, device="cpu", **SETTINGS).learn(n_steps, log_interval=None)
    model.save(FOLDER / "battle" / f"{seed}.zip")
    red, blue = np.transpose([play(model, FIRST_SCORING_SEED + game) for game in range(N_GAMES)])

    frames: list[Image.Image] = []
    play(model, FIRST_SCORING_SEED, frames)
    write_gif(FOLDER / "battle" / f"{seed}.gif", frames[:150:2], 10)
    return {
        "won": np.mean(red > blue),
        "wiped out": np.mean(blue == 0),
        "red left": red.mean(),
        "blue left": blue.mean(),
    }


if __name__ == "__main__":
    main(__doc__, {"battle": battle}, 3)
