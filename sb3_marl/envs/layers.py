"""Finds the layers of one env (its adapters, its wrappers and the env itself), and reaches their attributes."""

import inspect
from typing import Any

import gymnasium

_MISSING = object()


class EnvProxy:
    """Stands in for an env of any API, and passes on whatever a subclass does not define."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.unwrapped = unwrapped(env)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def env_layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the env that they wrap."""
    layers = [env]
    while True:
        attributes = getattr(layers[-1], "__dict__", {})
        inner = attributes.get("env", attributes.get("aec_env"))
        if not hasattr(inner, "step") or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def all_layers(env: Any) -> list[Any]:
    """``env_layers``, which goes on at ``unwrapped`` after a wrapper that holds its env under another name."""
    layers = env_layers(env)
    rest = unwrapped(layers[-1])
    return layers if any(rest is layer for layer in layers) else layers + env_layers(rest)


def user_layers(env: Any) -> list[Any]:
    """``all_layers`` without the adapters of this library."""
    return [layer for layer in all_layers(env) if not type(layer).__module__.startswith("sb3_marl.")] or [env]


def find_layer(env: Any, kind: Any) -> Any:
    """The outermost layer that is an instance of ``kind``, or None."""
    return next((layer for layer in env_layers(env) if isinstance(layer, kind)), None)


def get_env_attr(env: Any, name: str, default: Any = _MISSING) -> Any:
    """The attribute of the outermost layer that has it. Gymnasium's wrappers do not pass attributes on."""
    for layer in all_layers(env):
        value = getattr(layer, name, _MISSING)
        if value is not _MISSING:
            return value
    if default is _MISSING:
        raise AttributeError(f"Neither the env nor any of its wrappers has an attribute {name!r}.")
    return default


def set_env_attr(env: Any, name: str, value: Any) -> None:
    """Set the attribute on every layer that has it, since a wrapper may hold a copy. A new one goes to the env."""
    layers = user_layers(env)
    owners = [layer for layer in layers if _can_set(layer, name)]
    if not owners and isinstance(layers[0], gymnasium.Env):
        layers[0].set_wrapper_attr(name, value)
        return
    for owner in owners or [unwrapped(layers[0])]:
        setattr(owner, name, value)


def packages_of(value: object) -> set[str]:
    """The packages that define a value's class and its bases, so that none has to be imported to recognise it."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


def _can_set(layer: Any, name: str) -> bool:
    # ``hasattr`` would also be true of every wrapper that passes reads on.
    attribute = inspect.getattr_static(layer, name, _MISSING)
    is_read_only = isinstance(attribute, property) and attribute.fset is None
    return attribute is not _MISSING and not is_read_only
