"""An env's name, which a checkpoint records. It is only text: nothing is imported or built from it."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.forms.base import innermost
from sb3_marl.envs.layers import all_layers

#: The attribute of a ``VecEnv`` that holds the name that ``make_vec_env`` was given, or that a worker has found.
NAME = "sb3_marl_name"


def name_of(venv: VecEnv) -> str | None:
    """None for the envs of SB3's ``SubprocVecEnv``, which are out of reach, unless their metadata has a name."""
    root = venv.unwrapped
    if NAME in vars(root):
        return str(vars(root)[NAME])
    if isinstance(root, DummyVecEnv):
        return name_of_env(root.envs[0])
    return _name_in_metadata(root) or (type(root).__name__ if isinstance(root, BatchedTask) else None)


def name_of_env(env: Any) -> str:
    """The id of its spec, or else the name in its metadata, or else the name of its class."""
    layers = all_layers(env)
    names = [getattr(getattr(layer, "spec", None), "id", None) for layer in layers]
    own = innermost(layers[-1])
    names += [_name_in_metadata(layer) for layer in (own, *layers)]
    return next((name for name in names if isinstance(name, str) and name), type(own).__name__)


def saved_name(data: Mapping[str, Any]) -> str | None:
    """The name in a checkpoint's JSON. Older files have none."""
    name = data.get("env_name")
    return name if isinstance(name, str) else None


def _name_in_metadata(env: object) -> str | None:
    metadata = getattr(env, "metadata", None)
    name = metadata.get("name") if isinstance(metadata, dict) else None
    return name if isinstance(name, str) else None
