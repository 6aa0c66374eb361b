"""Fingerprints an env: a checksum for each class, function and attribute in all of its layers.

An env does not say which of its attributes are settings and which are the state of an episode. So this reads both,
and the caller tells them apart by what changes during play.
"""

import io
import logging
import random
import types
import zlib
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.contract import layers_of
from sb3_marl.envs.layers import all_layers
from sb3_marl.envs.learned_reward import LearnedReward
from sb3_marl.envs.names import NAME
from sb3_marl.spaces.roster import Block, Roster

#: Stands for the checksum of what cannot be read, such as a simulator that is written in C.
UNREADABLE = -1
#: The most values in a fingerprint, the most parts that are read of a container, and the size of an array's sample.
_MOST_VALUES = 4000
_MOST_PARTS = 256
_MOST_ARRAY_ITEMS = 2**16

#: Attributes and arguments that do not change what a step means.
_IGNORED_NAMES = {"seed", "_seed", "_np_random_seed", "render_mode", "metadata"}
_IGNORED_NAMES |= {"_seeds", "_options", "reset_infos", "num_envs", "class_attributes"}  # Those of any ``VecEnv``.
_IGNORED_NAMES |= {NAME, "sb3_marl_uses", "_BatchedTask__blank"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, th.Generator)
#: Spaces are compared when a model gets its env.
_IGNORED_TYPES = (*_GENERATORS, spaces.Space, Roster, Block, logging.Logger, io.IOBase, types.ModuleType, VecEnv)
#: Layers that only adapt or record, by the start of their module's name.
_PASSIVE_LAYERS = (
    "sb3_marl.envs.adapter",
    "sb3_marl.envs.batched",
    "sb3_marl.envs.episode_monitor",
    "sb3_marl.envs.forms",
    "sb3_marl.envs.monitor_files",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.vec_env.vec_monitor",
)
#: The classes and functions of these packages are known by their names, so that an upgrade changes no env.
_LIBRARIES = frozenset(
    {"abc", "builtins", "typing", "numpy", "torch", "gymnasium", "pettingzoo", "stable_baselines3", "sb3_marl"}
)
_SCALARS = {type(None), bool, int, float, str}
_CONSTANTS = (int, float, str, tuple, list, dict, np.ndarray)


class Fingerprint(NamedTuple):
    """A checksum for each value in an env. Its key is a checksum too: that of the names which lead to it."""

    checksums: dict[int, int]
    #: The keys of the values in a batched task that may follow from its number of envs.
    per_env: set[int]


def fingerprint_of(venv: VecEnv, skipped: Collection[int]) -> Fingerprint:
    """Read a ``VecEnv``, its wrappers and its first env.

    :param skipped: the keys of values to leave out, with all that they hold.
    """
    *wrappers, root = layers_of(venv)
    if isinstance(root, BatchedTask):
        inner = _read([root], "env", skipped, root.num_envs)
    elif isinstance(root, DummyVecEnv):
        inner = fingerprint_of_env(root.envs[0], skipped)
    elif hasattr(type(root), "fingerprint_of_first_env"):  # Our workers read their own envs.
        inner = root.fingerprint_of_first_env(skipped)
    else:
        inner = Fingerprint({_checksum("env"): UNREADABLE}, set())
    outer = _read(wrappers, "wrappers", skipped, venv.num_envs)
    return Fingerprint(inner.checksums | outer.checksums, inner.per_env | outer.per_env)


def fingerprint_of_env(env: Any, skipped: Collection[int]) -> Fingerprint:
    return _read(all_layers(env), "env", skipped, n_envs=None)


def _read(layers: list[Any], name: str, skipped: Collection[int], n_envs: int | None) -> Fingerprint:
    """Go breadth first, so that the settings near the top are read even if the env is too large."""
    seen: dict[int, Any] = {id(layer): layer for layer in layers}
    active = [layer for layer in layers if not type(layer).__module__.startswith(_PASSIVE_LAYERS)]
    top = _checksum(name)
    fingerprint = Fingerprint({top: _checksum([type(layer).__qualname__ for layer in active])}, set())
    queue: deque[tuple[int, Any]] = deque()
    for depth, layer in enumerate(reversed(active)):
        if not isinstance(layer, LearnedReward):  # What it has learned goes with the model.
            queue.extend(_keyed(_attributes(layer), _checksum(depth, top), skipped))

    is_whole = True
    while queue and len(fingerprint.checksums) < _MOST_VALUES:
        key, value = queue.popleft()
        if _is_ignored(value.__class__):
            continue
        try:
            summary, parts = _split(value)
        except Exception:  # A user's object may refuse even ``repr``, and that must not stop training.
            summary = None
        if summary is None:
            is_whole = False
            continue
        fingerprint.checksums[key] = _checksum(summary)
        if n_envs is not None and n_envs in _sizes(value):
            fingerprint.per_env.add(key)
        if parts and id(value) not in seen:
            seen[id(value)] = value
            queue.extend(_keyed(parts, key, skipped))

    if (queue or not is_whole) and not any(map(_has_noted_arguments, active)):
        fingerprint.checksums[_checksum("the rest", top)] = UNREADABLE
    return fingerprint


def _has_noted_arguments(layer: object) -> bool:
    """``EzPickle`` and ``gymnasium.make`` keep a constructor's arguments, which stand in for what cannot be read."""
    attributes = getattr(layer, "__dict__", {})
    return "_ezpickle_kwargs" in attributes or isinstance(attributes.get("spec"), EnvSpec)


@lru_cache(maxsize=1024)
def _is_ignored(cls: type) -> bool:
    return issubclass(cls, _IGNORED_TYPES)


def _keyed(parts: Mapping[Any, Any], parent_key: int, skipped: Collection[int]) -> list[tuple[int, Any]]:
    keyed = [(_checksum(name, parent_key), part) for name, part in parts.items() if name not in _IGNORED_NAMES]
    return [(key, part) for key, part in keyed if key not in skipped]


def _split(value: Any) -> tuple[object, Mapping[Any, Any]]:
    """A summary of the value itself, which is None if it cannot be read, and the values that it holds, by name."""
    if type(value) in _SCALARS:
        return _text(value), {}
    if isinstance(value, types.FunctionType):
        return (value.__qualname__, {}) if _is_from_library(value) else _split_function(value)
    if isinstance(value, np.ndarray | th.Tensor):
        return _array_summary(value), {}
    if isinstance(value, Mapping):
        parts = {name: part for name, part in islice(value.items(), _MOST_PARTS) if _text(name)}
        return (len(value.keys() - _IGNORED_NAMES), sorted(map(repr, parts.keys() - _IGNORED_NAMES))), parts
    if isinstance(value, list | tuple | deque):
        if value and all(isinstance(item, int | float | str) for item in islice(value, _MOST_ARRAY_ITEMS)):
            return (len(value), list(islice(value, _MOST_ARRAY_ITEMS))), {}
        return len(value), dict(enumerate(islice(value, _MOST_PARTS)))
    if isinstance(value, set | frozenset):
        return _text(sorted(map(repr, value))), {}
    if isinstance(value, type):
        return value.__qualname__, {}
    if isinstance(value, types.MethodType):
        return "method", {"function": value.__func__, "owner": value.__self__}
    if isinstance(value, types.BuiltinFunctionType):
        return value.__qualname__, {"owner": value.__self__}
    if isinstance(value, partial):
        return "partial", {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, BaseAlgorithm):
        return None, {}
    if getattr(value, "__dict__", None) and not isinstance(value, np.ufunc):
        return type(value).__qualname__, _attributes(value)
    return _text(value), {}


def _attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, with the constants and methods of its classes."""
    attributes: dict[str, Any] = {}
    for cls in reversed(type(value).__mro__):
        if not _is_from_library(cls):
            members = {name: member for name, member in vars(cls).items() if not name.startswith(("__", "_abc"))}
            attributes |= {name: _behind_descriptor(member) for name, member in members.items()}
    return attributes | getattr(value, "__dict__", {})


def _behind_descriptor(member: Any) -> Any:
    """The function of a property, or of a static or cached method."""
    if isinstance(member, property):
        return member.fget
    return getattr(member, "__wrapped__", member) if hasattr(type(member), "__get__") else member


def _split_function(function: types.FunctionType) -> tuple[object, dict[str, Any]]:
    """Its code, and the values that it reads: defaults, closures and its module's constants."""
    code = function.__code__
    module = function.__globals__
    parts = {name: module[name] for name in code.co_names if name in module and isinstance(module[name], _CONSTANTS)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            parts[name] = cell.cell_contents
    if function.__defaults__ or function.__kwdefaults__:
        parts["its defaults"] = function.__defaults__, function.__kwdefaults__
    return _code_checksum(code), parts


@lru_cache(maxsize=1024)
def _code_checksum(code: types.CodeType) -> int:
    """A checksum of what the code does, without its file and its line numbers."""
    constants = [_code_checksum(part) if isinstance(part, types.CodeType) else part for part in code.co_consts]
    in_order = [sorted(map(repr, part)) if isinstance(part, frozenset) else part for part in constants]
    return _checksum((code.co_code, code.co_names, in_order))


def _array_summary(array: np.ndarray | th.Tensor) -> object:
    flat = array.reshape(-1)
    sample = flat[:: 1 + len(flat) // _MOST_ARRAY_ITEMS]
    if isinstance(sample, th.Tensor):
        sample = sample.detach().cpu().float().numpy()
    return _text(sample.tolist()) if sample.dtype.hasobject else (tuple(array.shape), zlib.crc32(sample.tobytes()))


def _sizes(value: Any) -> Collection[int]:
    if isinstance(value, np.ndarray | th.Tensor):
        return tuple(value.shape[:1])
    if isinstance(value, list | tuple):
        return (len(value),)
    return (value,) if type(value) is int else ()


def _text(value: object) -> str | None:
    """A value's ``repr``, unless that holds an address, and so tells nothing."""
    text = repr(value)
    return None if " at 0x" in text else text


def _is_from_library(definition: type | types.FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _checksum(value: object, start: int = 0) -> int:
    return zlib.crc32(repr(value).encode(), start)
