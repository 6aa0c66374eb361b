"""Keeps the entries of a subclass that is not imported, so that its parent class can save them again."""

from collections.abc import Collection
from typing import Any

from sb3_marl.storage.archive import CheckedZip
from sb3_marl.storage.values import Decoder
from sb3_marl.training.subclasses.classes import find_subclass


def set_aside(archive: CheckedZip, known_arguments: Collection[str]) -> dict[str, Any]:
    """Take the subclass's entries out of the archive's data, and return them, still encoded."""
    data = archive.data
    entries = {name: data.pop(name) for name in ("subclass", "attributes", "first_checksums")}
    entries["settings"] = {name: value for name, value in data["settings"].items() if name not in known_arguments}
    data.update(attributes={}, first_checksums={})
    return dict(_with_arrays(entries, archive))


def put_back(cls: type, archive: CheckedZip) -> dict[str, Any] | None:
    """Put such entries back in place if their class is now imported. If it is not, return them."""
    data = archive.data
    entries: dict[str, Any] | None = Decoder(archive.array).decode(data["unopened_subclass"])
    if entries is None or find_subclass(cls, entries) is None:
        return entries
    data.update(entries, settings=entries["settings"] | data["settings"])
    return None


def _with_arrays(value: Any, archive: CheckedZip) -> Any:
    """JSON in which the arrays that are members of the zip have been read."""
    if isinstance(value, list):
        return [_with_arrays(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("$type") == "array" and "member" in value:
        return archive.array(value["member"])
    return {name: _with_arrays(item, archive) for name, item in value.items()}
