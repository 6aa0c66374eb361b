"""Saves and restores what a user has added to a model beside plain values: modules, optimisers, tensors, generators.

A file holds no code. So a module's weights go back into the module that the constructor has built again, while a
tensor or a container can also be made anew. Each value becomes a dict with a ``"kind"``.
"""

import copy
import random
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import Env
from pettingzoo import AECEnv, ParallelEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.parameter import is_lazy

from sb3_marl.storage.values import can_be_saved

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "deque": deque}
_GENERATORS: dict[str, type] = {"numpy random state": np.random.RandomState, "python generator": random.Random}
#: Stands for a value that stays as the constructor has made it, such as a function.
_CODE = {"kind": "code"}
#: Stands for a saved value that gives way to what the constructor has made from other arguments.
KEPT = {"kind": "kept"}


class NotBuiltError(Exception):
    """A saved state has no object to go into."""


def state_of(value: Any, skipped: Collection[int]) -> dict[str, Any] | None:
    """All of ``value`` that a file can hold, or None if that is nothing.

    :param skipped: the ``id``s of objects that are saved in other ways.
    """
    state = _state_of(value, frozenset(skipped))
    return None if state is _CODE else state


def _state_of(value: Any, skipped: frozenset[int]) -> dict[str, Any]:
    if id(value) in skipped or is_lazy(value):
        return _CODE
    if isinstance(value, th.Tensor):
        tensor = value.detach().cpu().to_dense()
        # Bytes, because NumPy lacks some of torch's types.
        data = tensor.reshape(-1).contiguous().view(th.uint8).numpy()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"kind": "tensor", "bytes": data, "dtype": dtype, "shape": list(tensor.shape), "on_cpu": value.is_cpu}
    if isinstance(value, np.random.Generator):
        return {"kind": "numpy generator", "state": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {"kind": "numpy random state", "state": value.get_state(legacy=False)}
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return {"kind": "python generator", "state": value.getstate()}
    if isinstance(value, th.Generator):
        return {"kind": "torch generator", "state": value.get_state().numpy()}
    if can_be_saved(value):
        return {"kind": "value", "value": value}

    skipped |= {id(value)}  # It may refer to itself.
    if isinstance(value, th.optim.Optimizer):
        shapes = [list(parameter.shape) for group in value.param_groups for parameter in group["params"]]
        return {"kind": "state dict", "state": _state_of(value.state_dict(), skipped), "shape": shapes}
    if isinstance(value, th.nn.Module):
        # The parameters themselves, so that those in ``skipped`` are found.
        return {"kind": "state dict", "state": _state_of(value.state_dict(keep_vars=True), skipped)}
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return {"kind": "state dict", "state": _state_of(value.state_dict(), skipped)}
    if isinstance(value, Mapping) and can_be_saved(list(value)):
        return _container("dict", {key: _state_of(item, skipped) for key, item in value.items()})
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return _container(kind, [_state_of(item, skipped) for item in value])  # type: ignore[attr-defined]
    if _holds_arrays(value):
        return _container("object", {name: _state_of(item, skipped) for name, item in vars(value).items()})
    return _CODE


def _container(kind: str, items: dict | list) -> dict[str, Any]:
    states = items.values() if isinstance(items, dict) else items
    return _CODE if items and all(state is _CODE for state in states) else {"kind": kind, "items": items}


def _holds_arrays(value: object) -> bool:
    """Whether this is a helper with a state of its own, such as SB3's ``RunningMeanStd``."""
    is_library_part = type(value).__module__.startswith("sb3_marl.")
    if is_library_part or callable(value) or isinstance(value, BaseAlgorithm | VecEnv | Env | ParallelEnv | AECEnv):
        return False
    members = getattr(value, "__dict__", {}).values()
    return any(isinstance(member, np.ndarray | np.generic | th.Tensor | th.nn.Module) for member in members)


def restored(current: Any, state: Mapping[str, Any], device: th.device) -> Any:
    """The value that ``state_of`` saved. Where it can, this fills in ``current``, to which an optimiser may refer.

    :param device: for new tensors that were not on the CPU.
    """
    kind = state["kind"]
    if kind == "kept":
        return current
    if kind == "value":
        return current if callable(current) else _in_kind_of(current, state["value"])
    if kind == "tensor":
        return _restored_tensor(current, state, device)
    if kind == "dict":
        own = current if isinstance(current, Mapping) else {}
        items = {key: restored(own.get(key), item, device) for key, item in state["items"].items()}
        if not isinstance(current, dict):
            return items
        return _filled(current, items)
    if kind in _SEQUENCES:
        return _restored_sequence(current, state, device)
    if current is None and kind in _GENERATORS:
        current = _GENERATORS[kind]()
    if current is None:
        raise NotBuiltError
    if kind == "code":
        return current
    if kind == "numpy generator":
        current.bit_generator.state = state["state"]
    elif kind == "numpy random state":
        current.set_state(state["state"])
    elif kind == "python generator":
        current.setstate(state["state"])
    elif kind == "torch generator":
        current.set_state(th.from_numpy(state["state"]))
    elif kind == "state dict":
        current.load_state_dict(restored(copy.deepcopy(current.state_dict()), state["state"], device))
    elif _holds_arrays(current):
        for name, item in state["items"].items():
            vars(current)[name] = restored(getattr(current, name, None), item, device)
    else:
        raise NotBuiltError
    return current


def _filled(current: dict, items: Mapping[Any, Any]) -> dict:
    """One item at a time: an ``OrderedDict`` must see each, and a ``Counter``'s ``update`` would add them up."""
    current.clear()
    for key, item in items.items():
        current[key] = item
    return current


def _in_kind_of(current: Any, value: Any) -> Any:
    """A file has only plain dicts and lists, where the constructor may have made a ``defaultdict`` or a set."""
    if isinstance(current, dict) and isinstance(value, dict):
        return _filled(copy.copy(current), value)
    if isinstance(current, set | frozenset) and isinstance(value, list):
        return type(current)(value)
    return value


def _restored_tensor(current: Any, state: Mapping[str, Any], device: th.device) -> th.Tensor:
    tensor = th.empty(state["shape"], dtype=getattr(th, state["dtype"]))
    tensor.view(-1).view(th.uint8).copy_(th.from_numpy(state["bytes"]))
    if not isinstance(current, th.Tensor) or is_lazy(current):
        return tensor if state["on_cpu"] else tensor.to(device)
    if current.requires_grad and current.is_leaf:
        current.data = tensor.to(current.device)
        return current
    return tensor.to(current.device)


def _restored_sequence(current: Any, state: Mapping[str, Any], device: th.device) -> Any:
    own = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
    items = [restored(own.get(index), item, device) for index, item in enumerate(state["items"])]
    if isinstance(current, list | deque):
        current.clear()
        current.extend(items)
        return current
    return current._make(items) if hasattr(current, "_make") else _SEQUENCES[state["kind"]](items)
