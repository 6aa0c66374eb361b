"""Python values to JSON and back, without pickle. Anything but plain JSON is an object with a ``"$type"``."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from itertools import accumulate
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.spaces.roster import Roster
from sb3_marl.storage.archive import CheckpointError, reporting_damage
from sb3_marl.utils.schedules import TableSchedule

_TYPE = "$type"
#: Larger arrays become ``.npy`` members.
_LARGEST_INLINE_ARRAY = 64
_CLASS_BASES = {"features_extractor_class": BaseFeaturesExtractor, "optimizer_class": th.optim.Optimizer}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for an object that a checkpoint cannot hold, such as a lambda."""

    description: str


def _box_fields(box: spaces.Box) -> dict[str, Any]:
    low, high = (b.flat[0].item() if b.size and np.all(b == b.flat[0]) else b for b in (box.low, box.high))
    return {"low": low, "high": high, "shape": box.shape, "dtype": str(box.dtype)}


def _make_box(low: Any, high: Any, shape: tuple[int, ...], dtype: str) -> spaces.Box:
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, np.dtype(dtype).type)


def _roster_fields(roster: Roster) -> dict[str, Any]:
    blocks = [(list(block.agents), *roster.agent_spaces[block.agents[0]]) for block in roster.blocks]
    fields = {"blocks": blocks, "state_size": roster.state_size, "solo": roster.solo, "n_frames": roster.n_frames}
    # Flags that are off are left out, so that a simultaneous env's record is that of format version 1.
    return fields | {name: True for name in ("has_turns", "state_is_others") if getattr(roster, name)}


def _make_roster(blocks: list[tuple], **rest: Any) -> Roster:
    return Roster({agent: (observed, action) for agents, observed, action in blocks for agent in agents}, **rest)


def _attributes(*names: str, prefix: str = "") -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, prefix + name) for name in names}


def _sb3_ou_fields(noise: Any) -> dict[str, Any]:
    return {"mean": noise._mu, "initial_noise": noise.initial_noise} | _attributes("sigma", "theta", "dt", prefix="_")(
        noise
    )


#: The name in the file: the class, its fields, and how to build it from them. The names are part of the format.
_RECORDS: dict[str, tuple[type, Callable[[Any], dict[str, Any]], Callable[..., Any]]] = {
    "Box": (spaces.Box, _box_fields, _make_box),
    "Discrete": (spaces.Discrete, lambda s: {"n": s.n, "start": s.start, "dtype": str(s.dtype)}, spaces.Discrete),
    "MultiDiscrete": (
        spaces.MultiDiscrete,
        lambda s: {"nvec": s.nvec, "start": s.start, "dtype": str(s.dtype)},
        spaces.MultiDiscrete,
    ),
    "MultiBinary": (spaces.MultiBinary, _attributes("n"), spaces.MultiBinary),
    "Dict": (spaces.Dict, lambda s: {"spaces": list(s.spaces.items())}, spaces.Dict),
    "Tuple": (spaces.Tuple, _attributes("spaces"), spaces.Tuple),
    "Team": (Roster, _roster_fields, _make_roster),
    "GaussianNoise": (GaussianNoise, dataclasses.asdict, GaussianNoise),
    "OrnsteinUhlenbeckNoise": (OrnsteinUhlenbeckNoise, dataclasses.asdict, OrnsteinUhlenbeckNoise),
    "NormalActionNoise": (NormalActionNoise, lambda n: {"mean": n._mu, "sigma": n._sigma}, NormalActionNoise),
    "OrnsteinUhlenbeckActionNoise": (OrnsteinUhlenbeckActionNoise, _sb3_ou_fields, OrnsteinUhlenbeckActionNoise),
    "LinearSchedule": (LinearSchedule, _attributes("start", "end", "end_fraction"), LinearSchedule),
    "TableSchedule": (TableSchedule, _attributes("values"), TableSchedule),
    "unsaved": (Unsaved, dataclasses.asdict, Unsaved),
}


def _public_module(cls: type) -> str:
    """The outermost package that offers the class, which outlasts a move of the file that defines it."""
    packages = accumulate(cls.__module__.split("."), "{}.{}".format)
    offering = (name for name in packages if getattr(sys.modules.get(name), "__dict__", {}).get(cls.__name__) is cls)
    return next(offering, cls.__module__)


class Encoder:
    """Collects large arrays in ``arrays``, and the keys of what it could not save in ``unsaved``."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.unsaved: list[str] = []

    def encode(self, value: Any, key: str = "") -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, VectorizedActionNoise):
            value = value.base_noise
        if isinstance(value, float) and not math.isfinite(value):
            return {_TYPE: "float", "value": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, set | frozenset):
            # Equal sets can iterate in different orders. The key also orders ids of different types.
            return sorted((self.encode(item, key) for item in value), key=repr)
        if isinstance(value, list | range):
            return [self.encode(item, key) for item in value]
        if isinstance(value, tuple):
            return {_TYPE: "tuple", "items": self.encode(list(value), key)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._encode_array(value)
        if isinstance(value, type):
            return {_TYPE: "class", "module": _public_module(value), "name": value.__qualname__}
        for name, (cls, fields_of, _) in _RECORDS.items():
            # A subclass of a space is that space to us. A subclass of a noise or a schedule has code of its own.
            if type(value) is cls or (isinstance(value, spaces.Space) and isinstance(value, cls)):
                return {_TYPE: name, **self.encode(fields_of(value), key)}
        if isinstance(value, Mapping):
            if all(isinstance(name, str) and name != _TYPE for name in value):
                return {name: self.encode(item, name) for name, item in value.items()}
            return {_TYPE: "dict", "items": self.encode([list(pair) for pair in value.items()], key)}
        self.unsaved.append(key)
        return self.encode(Unsaved(getattr(value, "__qualname__", type(value).__qualname__)))

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        if array.size <= _LARGEST_INLINE_ARRAY:
            values = self.encode(array.ravel().tolist())
            return {_TYPE: "array", "dtype": str(array.dtype), "shape": list(array.shape), "values": values}
        member = f"arrays/{len(self.arrays)}.npy"
        self.arrays[member] = array
        return {_TYPE: "array", "member": member}


class Decoder:
    """:param read_array: reads a ``.npy`` member.
    :param replacements: objects to use for the classes and unsaved objects under these keys.
    :param class_bases: what the class under a key must derive from. Under any other key, it is ``nn.Module``.
    """

    def __init__(
        self,
        read_array: Callable[[str], np.ndarray],
        replacements: Mapping[str, Any] | None = None,
        class_bases: Mapping[str, type] | None = None,
    ) -> None:
        self._read_array = read_array
        self._replacements = replacements or {}
        self._class_bases = {**_CLASS_BASES, **(class_bases or {})}

    def decode(self, value: Any, key: str = "") -> Any:
        with reporting_damage():
            return self._decode(value, key)

    def _decode(self, value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [self._decode(item, key) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get(_TYPE)
        if kind is None:
            return {name: self._decode(item, name) for name, item in value.items()}
        if kind in ("class", "unsaved") and key in self._replacements:
            return self._replacements[key]
        fields = {name: self._decode(item, key) for name, item in value.items() if name != _TYPE}
        match kind:
            case "float":
                return float(fields["value"])
            case "tuple":
                return tuple(fields["items"])
            case "dict":
                return dict(fields["items"])
            case "array" if "member" in fields:
                return self._read_array(fields["member"])
            case "array" if np.dtype(fields["dtype"]).kind in "biuf":
                return np.array(fields["values"], fields["dtype"]).reshape(fields["shape"])
            case "class":
                return find_class(fields["module"], fields["name"], key, self._class_bases)
        return _RECORDS[kind][2](**fields)


def find_class(module: str, name: str, key: str, bases: Mapping[str, type] = _CLASS_BASES) -> type:
    """Nothing is imported, and ``vars`` keeps a module's ``__getattr__`` from importing for us."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is None:
        raise CheckpointError(
            f"its {key} is the class {module}.{name}, and loading never imports code. Import that class first, "
            f"or pass custom_objects={{{key!r}: {name.rpartition('.')[2]}}}"
        )
    base = bases.get(key, th.nn.Module)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise CheckpointError(
            f"its {key} is {module}.{name}, which is not a subclass of {base.__name__}. If you trust it, "
            f"pass it in custom_objects={{{key!r}: ...}}"
        )
    return found


def find_unsaved(value: Any, key: str = "") -> tuple[str, Unsaved] | None:
    """The first stand-in within decoded settings, and the key that it is under."""
    if isinstance(value, Unsaved):
        return key, value
    if isinstance(value, dict):
        children = [(name if isinstance(name, str) else key, item) for name, item in value.items()]
    else:
        children = [(key, item) for item in value] if isinstance(value, list | tuple) else []
    return next((found for name, item in children if (found := find_unsaved(item, name))), None)
