"""The observation statistics of a ``VecNormalize``, and where RL Zoo keeps them."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_marl.storage.archive import MAX_DATA_BYTES, CheckpointError
from sb3_marl.storage.sb3.pickles import Rebuilder, describe
from sb3_marl.utils.yaml_reader import read_yaml


class Statistics(NamedTuple):
    """An observation becomes ``clip((x - mean) / deviation, -limit, limit)``."""

    mean: np.ndarray
    deviation: np.ndarray
    limit: float


#: By the key of a Dict observation, or under None for the whole of another one.
StatisticsByKey = dict[str | None, Statistics]


def read_statistics(path: str | os.PathLike, observation_space: spaces.Space) -> StatisticsByKey:
    with open(path, "rb") as file:
        pickled = file.read(MAX_DATA_BYTES)
    try:
        fields, value = describe(pickled).state, Rebuilder().value
        if not fields["norm_obs"]:
            return {}
        by_key, result = fields["obs_rms"] if isinstance(fields["obs_rms"], dict) else {None: fields["obs_rms"]}, {}
        for key, moments in by_key.items():
            space: Any = observation_space if key is None else observation_space[key]  # type: ignore[index]
            mean, variance = (value(moments.state[name]) for name in ("mean", "var"))
            if mean.shape != space.shape:
                raise ValueError(f"they have the shape {mean.shape}, and frames cannot be stacked after them")
            result[key] = Statistics(
                mean, np.sqrt(variance + value(fields["epsilon"])), float(value(fields["clip_obs"]))
            )
        return result
    except Exception as error:
        raise CheckpointError(
            f"{path} does not hold VecNormalize's statistics for the observations {observation_space} "
            f"({type(error).__name__}: {error}). Pass the file that was saved with the model"
        ) from error


def find_statistics(model_path: Path) -> Path | None:
    """Those that SB3's ``CheckpointCallback`` has put beside this zip, or those of its RL Zoo run."""
    if step := re.fullmatch(r"(.+)(_\d+_steps)", model_path.stem):
        beside = model_path.with_name(f"{step[1]}_vecnormalize{step[2]}.pkl")
        if beside.is_file():
            return beside
    of_any_env = model_path.stem == "best_model" or model_path.stem.startswith("rl_model_")
    folders = [path.parent for path in model_path.parent.glob("*/args.yml")] if of_any_env else []
    folder = folders[0] if len(folders) == 1 else model_path.with_suffix("")
    config = read_yaml(folder / "config.yml") if (folder / "config.yml").is_file() else {}
    config = config if isinstance(config, Mapping) else {}
    if wrappers := {key: config[key] for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if config.get(key)}:
        warnings.warn(f"This model was trained with {wrappers}. Wrap your env in the same way.", stacklevel=2)
    if (path := folder / "vecnormalize.pkl").is_file():
        return path
    if config.get("normalize"):
        raise CheckpointError(
            f"it was trained on normalised observations, but {path} is missing. Put it back, or pass vec_normalize="
        )
    return None
