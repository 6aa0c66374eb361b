"""The ``wrapper_class`` of ``make_vec_env``."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from stable_baselines3.common.vec_env import VecEnv

#: Each API's name, with its base class of envs and that of wrappers.
_APIS = {
    "Gymnasium's API": (gymnasium.Env, gymnasium.Wrapper),
    "PettingZoo's parallel API": (ParallelEnv, BaseParallelWrapper),
    "PettingZoo's AEC API": (AECEnv, BaseWrapper),
}


def read_wrapper(wrapper_class: Any, wrapper_kwargs: object) -> Callable[[Any], Any] | None:
    """The function that wraps one env, if there is a wrapper."""
    if not isinstance(wrapper_kwargs, Mapping | None):
        raise ValueError(f"wrapper_kwargs must be a dict of arguments, not {wrapper_kwargs!r}.")
    if wrapper_class is None:
        if wrapper_kwargs:
            raise ValueError("wrapper_kwargs needs a wrapper_class.")
        return None
    if not callable(wrapper_class):
        raise ValueError(f"wrapper_class must be a class or a function that takes an env, not {wrapper_class!r}.")
    if _derives_from(wrapper_class, VecEnv):
        name = wrapper_class.__name__
        raise ValueError(f"wrapper_class wraps one env, but {name} wraps all. Write {name}(make_vec_env(...)).")
    return partial(_wrap, wrapper_class, dict(wrapper_kwargs or {}))


def wrapper_refused() -> ValueError:
    return ValueError(
        "wrapper_class wraps each env, but a batched task is one object that holds all envs. Subclass the "
        "task, or put a VecEnv wrapper around the result of make_vec_env."
    )


def _wrap(wrapper_class: Any, kwargs: dict[str, Any], env: Any) -> Any:
    env_apis = [api for api, (env_base, _) in _APIS.items() if isinstance(env, env_base)]
    for api, (_, wrapper_base) in _APIS.items():
        if _derives_from(wrapper_class, wrapper_base) and env_apis and api not in env_apis:
            raise ValueError(
                f"The wrapper_class {wrapper_class.__name__} is for {api}, but the env has {env_apis[0]}. "
                "Use a wrapper for that API. SuperSuit's take any of them."
            )
    wrapped = wrapper_class(env, **kwargs)
    if wrapped is None:
        raise ValueError("wrapper_class returned None. Make it return the wrapped env.")
    return wrapped


def _derives_from(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)
