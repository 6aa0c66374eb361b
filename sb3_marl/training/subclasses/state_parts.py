"""Compares and cuts the states of ``attribute_states``, part by part. A part's path is its keys, joined by slashes."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch as th

from sb3_marl.storage.values import Encoder
from sb3_marl.training.subclasses.attribute_states import KEPT, state_of

State = Mapping[str, Any]


def checksums(state: State) -> dict[str, list[int]]:
    """For each part, a checksum of its shape and one of its contents."""
    return {path: [_checksum(part.get("shape")), _checksum(_contents(part))] for path, part in _parts(state)}


def is_reshaped(old: Mapping[str, list[int]], new: Mapping[str, list[int]]) -> bool:
    """Whether two results of ``checksums`` differ in their parts, or in a part's shape."""
    return {path: part[0] for path, part in old.items()} != {path: part[0] for path, part in new.items()}


def weights_in(state: State) -> set[str]:
    """The paths of the tensors within modules and optimisers."""
    parts = dict(_parts(state))
    owners = tuple(f"{path}/" for path, part in parts.items() if part["kind"] == "state dict")
    return {path for path, part in parts.items() if part["kind"] == "tensor" and path.startswith(owners)}


def objects_in(value: Any) -> set[int]:
    """The ``id``s of all that restoring could overwrite in a user's argument."""
    if isinstance(value, str | int | float | None):
        return set()
    members: Collection[Any] = ()
    if isinstance(value, th.nn.Module):
        return {id(part) for part in (*value.modules(), *value.parameters(), *value.buffers())}
    if isinstance(value, Mapping):
        members = value.values()
    elif isinstance(value, list | tuple):
        members = value
    return {id(value)}.union(*map(objects_in, members))


def users_parts(value: Any, users: Collection[int]) -> set[str]:
    """The paths of those parts of ``value`` that lie in the objects with these ``id``s."""
    whole = _saveable_paths(value, ())
    return whole - _saveable_paths(value, users)


def without(state: State, paths: Collection[str], path: str = "") -> State:
    """The state, in which the parts with these paths leave the current values as they are."""
    if path in paths:
        return KEPT
    if state["kind"] == "state dict":
        return {**state, "state": without(state["state"], paths, f"{path}/")}
    if "items" not in state:
        return state
    items = {key: without(item, paths, f"{path}/{key}") for key, item in _items(state).items()}
    return {**state, "items": items if isinstance(state["items"], Mapping) else list(items.values())}


def _saveable_paths(value: Any, skipped: Collection[int]) -> set[str]:
    state = state_of(value, skipped)
    return set() if state is None else {path for path, part in _parts(state) if part["kind"] != "code"}


def _parts(state: State, path: str = "") -> Iterator[tuple[str, State]]:
    yield path, state
    if state["kind"] == "state dict":
        yield from _parts(state["state"], f"{path}/")
    for key, item in _items(state).items():
        yield from _parts(item, f"{path}/{key}")


def _items(state: State) -> Mapping[Any, State]:
    items = state.get("items", ())
    return items if isinstance(items, Mapping) else dict(enumerate(items))


def _contents(part: State) -> object:
    """What a part holds itself, and not in further parts."""
    return None if part["kind"] == "state dict" else [part.get(key) for key in ("bytes", "value", "state")]


def _checksum(value: object) -> int:
    encoder = Encoder()
    checksum = zlib.crc32(repr(encoder.encode(value)).encode())
    for array in encoder.arrays.values():
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
