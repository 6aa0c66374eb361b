"""Trains with ``recommend``'s settings: ``python -m benchmarks.advice NAME [--seeds 0 1 2]``.

Each run is as long as that of the tuned settings, and is scored on the real env.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.foraging import Foraging
from benchmarks.learning import MULTIWALKER, SPEAKER_LISTENER, SPREAD, Env, score
from benchmarks.runner import FOLDER, Result, main
from sb3_marl import recommend
from sb3_marl.envs.make import make_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

MULTIWALKER_STEPS = 640_000


def trained(env: Any, env_kwargs: dict[str, Any], n_steps: int, seed: int) -> Any:
    advice = recommend(env, env_kwargs, n_steps)
    print(advice.algo, advice.settings, flush=True)
    return advice.build(seed, device="cpu").learn(n_steps, log_interval=None)


def on_twin(twin: Any, real_env: Env, n_steps: int, seed: int) -> Result:
    model = trained(twin, real_env[1], n_steps, seed)
    return {"return per agent": score(model, real_env, 200), "random": score("random", real_env, 200)}


def multiwalker(seed: int, n_episodes: int = 20) -> Result:
    model = trained(*MULTIWALKER, MULTIWALKER_STEPS, seed)
    model.save(FOLDER / "multiwalker" / f"{seed}.zip")
    env = make_env(*MULTIWALKER)
    returns = np.zeros(n_episodes)
    distances = np.zeros(n_episodes)
    for episode in range(n_episodes):
        observations, _ = env.reset(seed=FIRST_SCORING_SEED + episode)
        package = env.unwrapped.env.package
        start = package.position.x
        while env.agents:
            observations, rewards, *_ = env.step(model.predict(observations, deterministic=True)[0])
            returns[episode] += np.mean(list(rewards.values()))
        distances[episode] = package.position.x - start
    return {"return": returns.mean(), "package moved by": distances.mean()}


BENCHMARKS = {
    "spread": partial(on_twin, "batched/simple_spread", SPREAD, 672_000),
    "spread-discrete": partial(on_twin, "batched/simple_spread", (SPREAD[0], {}), 672_000),
    "speaker-listener": partial(
        on_twin, "batched/simple_speaker_listener", (SPEAKER_LISTENER[0], {"continuous_actions": True}), 600_000
    ),
    "foraging": partial(on_twin, Foraging, ("lbforaging:Foraging-8x8-2p-2f-coop-v3", {}), 2_560_000),
    "multiwalker": multiwalker,
}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 3)
