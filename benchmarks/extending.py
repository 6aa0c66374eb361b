"""HAPPO beside MAPPO, and the example FACMAC: ``python -m benchmarks.extending NAME [--seeds 0 1 2]``, then ``draw``.

Each trains on a batched task. Its final score is from mpe2's env, over the 200 reset seeds from 10000 on.
"""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.families import batched_score
from benchmarks.learning import SPEAKER_LISTENER, SPREAD, score
from benchmarks.runner import Result, draw, learn_with_curve, main, tuned_model
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo.catalogue import tuned_settings
from sb3_marl.zoo.settings import plain_settings

FACMAC_SETTINGS = Path(__file__).parent.parent / "examples" / "facmac.yml"


def trained(algo: str, task: str, settings: dict[str, Any], real_env: tuple[str, dict], seed: int) -> Result:
    model, n_steps = tuned_model(algo, task, seed, **settings)
    curve = learn_with_curve(model, n_steps, partial(batched_score, task=task, env_kwargs=real_env[1]))
    return {"curve": curve, "on mpe2": score(model, real_env, 200)}


def speaker_listener(algo: str, seed: int) -> Result:
    """Both algorithms get the settings that MAPPO has for the reference game, with fewer steps."""
    settings = tuned_settings("mappo", "batched/simple_reference") | {"n_timesteps": 256_000}
    return trained(algo, "batched/simple_speaker_listener", settings, SPEAKER_LISTENER, seed)


def facmac(seed: int) -> Result:
    task = "batched/simple_spread"
    settings = plain_settings(read_yaml(FACMAC_SETTINGS)[task], FACMAC_SETTINGS.name)
    return trained("examples.facmac:FACMAC", task, settings, SPREAD, seed)


BENCHMARKS = {
    "speaker-listener-happo": partial(speaker_listener, "happo"),
    "speaker-listener-mappo": partial(speaker_listener, "mappo"),
    "spread-facmac": facmac,
}
PANELS = {"speaker-listener": ["speaker-listener-happo", "speaker-listener-mappo"], "spread": ["spread-facmac"]}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 3, partial(draw, "extending.png", PANELS, "score"))
