"""The observation statistics of a ``VecNormalize``, and where RL Zoo keeps them."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_marl.sb3_files.pickles import Rebuilder, describe
from sb3_marl.storage.archive import MAX_DATA_BYTES, CheckpointError
from sb3_marl.utils.yaml_reader import read_yaml

#: The value of ``vec_normalize`` which says that a model needs no statistics.
NO_STATISTICS = "none"


class Statistics(NamedTuple):
    """An observation becomes ``clip((x - mean) / deviation, -limit, limit)``."""

    mean: np.ndarray
    deviation: np.ndarray
    limit: float


#: Statistics by the key of a Dict observation. Those of any other observation are under None.
StatisticsByKey = dict[str | None, Statistics]


def read_statistics(path: str | os.PathLike, observation_space: spaces.Space) -> StatisticsByKey:
    with open(path, "rb") as file:
        pickled = file.read(MAX_DATA_BYTES)
    try:
        return _statistics_in(pickled, observation_space)
    except Exception as error:
        raise CheckpointError(
            f"{path} does not hold VecNormalize's statistics for the observations {observation_space} "
            f"({type(error).__name__}: {error}). Pass the file that was saved with the model"
        ) from error


def _statistics_in(pickled: bytes, observation_space: spaces.Space) -> StatisticsByKey:
    fields = describe(pickled).state
    if not fields["norm_obs"]:
        return {}
    rebuilder = Rebuilder()
    epsilon = rebuilder.value(fields["epsilon"])
    limit = float(rebuilder.value(fields["clip_obs"]))
    by_key = fields["obs_rms"] if isinstance(fields["obs_rms"], dict) else {None: fields["obs_rms"]}
    result = {}
    for key, moments in by_key.items():
        space = observation_space if key is None else observation_space[key]  # type: ignore[index]
        mean = rebuilder.value(moments.state["mean"])
        variance = rebuilder.value(moments.state["var"])
        if mean.shape != space.shape:
            raise ValueError(f"they have the shape {mean.shape}, and frames cannot be stacked after them")
        result[key] = Statistics(mean, np.sqrt(variance + epsilon), limit)
    return result


def looks_normalized(seen: Any, original: Any, space: spaces.Space) -> bool:
    """Whether the last observation that a model saw cannot have come from its env, as the ``original`` one has."""
    if isinstance(space, spaces.Dict):
        return any(looks_normalized(seen[key], original[key], part) for key, part in space.spaces.items())
    if not (isinstance(space, spaces.Box) and isinstance(seen, np.ndarray) and isinstance(original, np.ndarray)):
        return False
    if seen.dtype != original.dtype:  # VecNormalize returns float32.
        return True

    def is_inside(batch: np.ndarray) -> bool:
        return batch.shape[1:] == space.shape and bool(np.all((space.low <= batch) & (batch <= space.high)))

    return is_inside(original) and not is_inside(seen)


def stray_statistics(model_path: Path) -> Path | None:
    """A file beside the model that is named as SB3's docs name the statistics."""
    paths = [model_path.with_name(name) for name in ("vec_normalize.pkl", "vecnormalize.pkl")]
    return next((path for path in paths if path.is_file()), None)


def _settings_folder(model_path: Path) -> Path:
    """RL Zoo names this folder like the final model. The best model and checkpoints lie beside it under other names."""
    if model_path.stem == "best_model" or model_path.stem.startswith("rl_model_"):
        folders = [path.parent for path in model_path.parent.glob("*/args.yml")]
        if len(folders) == 1:
            return folders[0]
    return model_path.with_suffix("")


def find_statistics(model_path: Path) -> Path | None:
    """Find the statistics that SB3's ``CheckpointCallback`` has put beside this zip, or those of its RL Zoo run."""
    checkpoint_name = re.fullmatch(r"(?P<prefix>.+)(?P<steps>_\d+_steps)", model_path.stem)
    if checkpoint_name:
        beside = model_path.with_name(f"{checkpoint_name['prefix']}_vecnormalize{checkpoint_name['steps']}.pkl")
        if beside.is_file():
            return beside
    folder = _settings_folder(model_path)
    config = read_yaml(folder / "config.yml") if (folder / "config.yml").is_file() else {}
    config = config if isinstance(config, Mapping) else {}
    wrappers = {key: config[key] for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if config.get(key)}
    if wrappers:
        warnings.warn(f"This model was trained with {wrappers}. Wrap your env in the same way.", stacklevel=2)
    path = folder / "vecnormalize.pkl"
    if path.is_file():
        return path
    if config.get("normalize"):
        raise CheckpointError(
            f"it was trained on normalised observations, but {path} is missing. Put it back, or pass vec_normalize="
        )
    return None
