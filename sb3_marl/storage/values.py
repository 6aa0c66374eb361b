"""Python values to JSON and back, without pickle. Anything but plain JSON is an object with a ``"$type"``."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.sets.sizes import SizedGraph, SizedSequence
from sb3_marl.storage.archive import CheckpointError, reporting_damage
from sb3_marl.utils.public_names import import_public_names
from sb3_marl.utils.schedules import DecayingRate, TableSchedule

_TYPE = "$type"
#: Larger arrays become ``.npy`` members.
_LARGEST_INLINE_ARRAY = 64
_CLASS_BASES = {"features_extractor_class": BaseFeaturesExtractor, "optimizer_class": th.optim.Optimizer}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for an object that a checkpoint cannot hold, such as a lambda."""

    description: str


class _Record(NamedTuple):
    """How the objects of one class are saved."""

    cls: type
    #: Takes an object, and returns the values to save, by name.
    fields_of: Callable[[Any], Mapping[str, object]]
    #: Takes those values as keywords, and returns an equal object.
    build: Callable[..., object]


def _compact(bounds: np.ndarray) -> float | np.ndarray:
    """Bounds that are all equal are saved as one number."""
    if bounds.size and np.all(bounds == bounds.flat[0]):
        return bounds.flat[0].item()
    return bounds


def _box_fields(box: spaces.Box) -> dict[str, object]:
    return {"low": _compact(box.low), "high": _compact(box.high), "shape": box.shape, "dtype": str(box.dtype)}


def _make_box(low: float | np.ndarray, high: float | np.ndarray, shape: tuple[int, ...], dtype: str) -> spaces.Box:
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, np.dtype(dtype).type)


def _discrete_fields(space: spaces.Discrete) -> dict[str, object]:
    return {"n": space.n, "start": space.start, "dtype": str(space.dtype)}


def _multi_discrete_fields(space: spaces.MultiDiscrete) -> dict[str, object]:
    return {"nvec": space.nvec, "start": space.start, "dtype": str(space.dtype)}


def _dict_fields(space: spaces.Dict) -> dict[str, object]:
    # A list of pairs keeps the order of the keys, which Gymnasium would sort if it were given a dict.
    return {"spaces": list(space.spaces.items())}


def _roster_fields(roster: Roster) -> dict[str, object]:
    blocks = [(list(block.agents), *roster.agent_spaces[block.agents[0]]) for block in roster.blocks]
    fields = {"blocks": blocks, "state_size": roster.state_size, "solo": roster.solo, "n_frames": roster.n_frames}
    # Flags that are off are left out, so that a simultaneous env's record is that of format version 1.
    optional = {name: getattr(roster, name) for name in ("has_turns", "state_is_others", "mask_keys", "from_logs")}
    optional["env_agents"] = None if roster.env_agents == roster.agents else list(roster.env_agents)
    return fields | {name: value for name, value in optional.items() if value}


def _make_roster(blocks: list[tuple], mask_keys: Collection[str] = (), **rest: Any) -> Roster:
    """:param mask_keys: a team that was saved without any obeys only its observations' ``"action_mask"``."""
    agent_spaces = {agent: (observed, action) for agents, observed, action in blocks for agent in agents}
    return Roster(agent_spaces, mask_keys=mask_keys, **rest)


def _attributes(*names: str) -> Callable[[object], dict[str, object]]:
    return lambda value: {name: getattr(value, name) for name in names}


def _sb3_normal_fields(noise: NormalActionNoise) -> dict[str, object]:
    return {"mean": noise._mu, "sigma": noise._sigma}


def _sb3_ou_fields(noise: OrnsteinUhlenbeckActionNoise) -> dict[str, object]:
    return {
        "mean": noise._mu,
        "initial_noise": noise.initial_noise,
        "sigma": noise._sigma,
        "theta": noise._theta,
        "dt": noise._dt,
    }


#: The keys are the ``"$type"`` in files, and so are part of the format.
_RECORDS = {
    "Box": _Record(spaces.Box, _box_fields, _make_box),
    "Discrete": _Record(spaces.Discrete, _discrete_fields, spaces.Discrete),
    "MultiDiscrete": _Record(spaces.MultiDiscrete, _multi_discrete_fields, spaces.MultiDiscrete),
    "MultiBinary": _Record(spaces.MultiBinary, _attributes("n"), spaces.MultiBinary),
    "Dict": _Record(spaces.Dict, _dict_fields, spaces.Dict),
    "Tuple": _Record(spaces.Tuple, _attributes("spaces"), spaces.Tuple),
    "Sequence": _Record(SizedSequence, _attributes("feature_space", "stack", "size"), SizedSequence),
    "Graph": _Record(SizedGraph, _attributes("node_space", "edge_space", "size", "max_edges"), SizedGraph),
    "Team": _Record(Roster, _roster_fields, _make_roster),
    "GaussianNoise": _Record(GaussianNoise, dataclasses.asdict, GaussianNoise),
    "OrnsteinUhlenbeckNoise": _Record(OrnsteinUhlenbeckNoise, dataclasses.asdict, OrnsteinUhlenbeckNoise),
    "NormalActionNoise": _Record(NormalActionNoise, _sb3_normal_fields, NormalActionNoise),
    "OrnsteinUhlenbeckActionNoise": _Record(OrnsteinUhlenbeckActionNoise, _sb3_ou_fields, OrnsteinUhlenbeckActionNoise),
    "LinearSchedule": _Record(LinearSchedule, _attributes("start", "end", "end_fraction"), LinearSchedule),
    "TableSchedule": _Record(TableSchedule, _attributes("values"), TableSchedule),
    "DecayingRate": _Record(DecayingRate, _attributes("start", "halved_after"), DecayingRate),
    "unsaved": _Record(Unsaved, dataclasses.asdict, Unsaved),
}


def _member(owner: object, name: str) -> object:
    """Like ``getattr`` with a default of None, but a module's ``__getattr__``, which may import code, is not run."""
    return getattr(owner, "__dict__", {}).get(name)


def _public_module(cls: type) -> str:
    """Return the outermost package that offers the class. That name outlasts a move of the file that defines it."""
    import_public_names()
    parts = cls.__module__.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if _member(sys.modules.get(package), cls.__name__) is cls:
            return package
    return cls.__module__


class Encoder:
    """Turns values into JSON. Large arrays go into ``arrays``, and the keys of what it cannot save into ``unsaved``."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.unsaved: list[str] = []

    def encode(self, value: object, key: str = "") -> Any:
        """Return ``value`` as JSON. ``key`` is the name of the setting that holds it."""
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
        if isinstance(value, str | int | float | None) and type(value) is not DecayingRate:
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
        for name, record in _RECORDS.items():
            # A subclass of a space is that space to us. A subclass of a noise or a schedule has code of its own.
            if type(value) is record.cls or (isinstance(value, spaces.Space) and isinstance(value, record.cls)):
                return {_TYPE: name, **self.encode(record.fields_of(value), key)}
        if isinstance(value, Mapping):
            if all(isinstance(name, str) and name != _TYPE for name in value):
                return {name: self.encode(item, name) for name, item in value.items()}
            return {_TYPE: "dict", "items": self.encode([list(pair) for pair in value.items()], key)}
        self.unsaved.append(key)
        return self.encode(Unsaved(getattr(value, "__qualname__", type(value).__qualname__)))

    def _encode_array(self, array: np.ndarray) -> dict[str, object]:
        if array.size <= _LARGEST_INLINE_ARRAY:
            values = self.encode(array.ravel().tolist())
            return {_TYPE: "array", "dtype": str(array.dtype), "shape": list(array.shape), "values": values}
        member = f"arrays/{len(self.arrays)}.npy"
        self.arrays[member] = array
        return {_TYPE: "array", "member": member}


def can_be_saved(value: object) -> bool:
    encoder = Encoder()
    try:
        encoder.encode(value)
    except RecursionError:  # It contains itself.
        return False
    return not encoder.unsaved


class Decoder:
    """Turns an ``Encoder``'s JSON back into values.

    :param read_array: reads a ``.npy`` member.
    :param replacements: objects to use for the classes and unsaved objects under these keys.
    :param class_bases: what the class under a key must derive from. Under any other key, it is ``nn.Module``.
    """

    def __init__(
        self,
        read_array: Callable[[str], np.ndarray],
        replacements: Mapping[str, object] | None = None,
        class_bases: Mapping[str, type] | None = None,
    ) -> None:
        self._read_array = read_array
        self._replacements = replacements or {}
        self._class_bases = {**_CLASS_BASES, **(class_bases or {})}

    def decode(self, value: object, key: str = "") -> Any:
        with reporting_damage():
            return self._decode(value, key)

    def _decode(self, value: object, key: str) -> Any:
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
        return _RECORDS[kind].build(**fields)


def find_class(module: str, name: str, key: str, bases: Mapping[str, type] = _CLASS_BASES) -> type:
    """Find a class of this package, or one that the program has imported. A file never chooses what is imported."""
    import_public_names()
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = _member(found, part)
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


def find_unsaved(value: object, key: str = "") -> tuple[str, Unsaved] | None:
    """Return the first stand-in within decoded settings, after the key that it is under."""
    if isinstance(value, Unsaved):
        return key, value
    if isinstance(value, dict):
        children = [(name if isinstance(name, str) else key, item) for name, item in value.items()]
    elif isinstance(value, list | tuple):
        children = [(key, item) for item in value]
    else:
        return None
    for name, item in children:
        found = find_unsaved(item, name)
        if found is not None:
            return found
    return None
