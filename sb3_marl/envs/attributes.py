"""Reads and sets the attributes of a user's env through any chain of wrappers and adapters.

Wrappers pass a read on at best. None passes on a write: it would land on the outermost layer, where nothing uses it.
"""

import inspect
from contextlib import suppress
from typing import Any

import gymnasium

from sb3_marl.envs.forms.base import env_layers

_MISSING = object()


def user_layers(env: Any) -> list[Any]:
    """The user's wrappers from the outside in and then the env, without the adapters of this library."""
    layers = [layer for layer in _layers(env) if not type(layer).__module__.startswith("sb3_marl.")]
    return layers or [env]


def get_env_attr(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it."""
    for layer in _layers(env):
        with suppress(AttributeError):
            return getattr(layer, name)
    raise AttributeError(f"Neither the env nor any of its wrappers has an attribute {name!r}.")


def set_env_attr(env: Any, name: str, value: Any) -> None:
    """Set the attribute on every layer that has it, since a wrapper may hold a copy. A new one goes to the env."""
    layers = user_layers(env)
    owners = [layer for layer in layers if _can_set(layer, name)]
    for owner in owners:
        setattr(owner, name, value)
    if owners:
        return
    outermost = layers[0]
    if isinstance(outermost, gymnasium.Env):
        outermost.set_wrapper_attr(name, value)
    else:
        setattr(getattr(outermost, "unwrapped", outermost), name, value)


def _layers(env: Any) -> list[Any]:
    """A wrapper may hold its env under any name. Its ``unwrapped`` then still leads to the innermost layer."""
    layers = env_layers(env)
    unwrapped = getattr(layers[-1], "unwrapped", layers[-1])
    if any(unwrapped is layer for layer in layers):
        return layers
    return layers + env_layers(unwrapped)


def _can_set(layer: Any, name: str) -> bool:
    # ``hasattr`` would also be true of every wrapper that passes reads on.
    attribute = inspect.getattr_static(layer, name, _MISSING)
    is_read_only = isinstance(attribute, property) and attribute.fset is None
    return attribute is not _MISSING and not is_read_only
