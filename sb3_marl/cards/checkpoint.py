"""The checkpoint that is published: the actors, without stored steps, episodes, logs or paths."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_marl.cards.paths import without_paths
from sb3_marl.experiments.methods import Model
from sb3_marl.storage.archive import read_archive, write_archive
from sb3_marl.storage.values import Decoder

#: ``write_archive`` adds these entries itself.
_HEADER = ("format", "format_version", "sb3_marl_version", "tensors")


class PublicCheckpoint:
    """:param keep_attributes: whether to keep what a subclass or its user has put on the model. It may be any data."""

    def __init__(self, model: Model, keep_attributes: bool) -> None:
        self._keep_attributes = keep_attributes
        #: The names of those attributes, whether or not they are kept.
        self.attributes: list[str] = []
        file = io.BytesIO()
        # A file of only the actors has no progress either, which would hold the last observation and recent returns.
        model.save(file, exclude=["critic"])
        self.content = self._cleaned(file.getvalue())

    def _cleaned(self, content: bytes) -> bytes:
        with read_archive(io.BytesIO(content), "checkpoint") as archive:
            data = {name: entry for name, entry in archive.data.items() if name not in _HEADER}
            agents = Decoder(archive.array).decode(data["team"]).agents
            self.attributes += data["attributes"]
            if not self._keep_attributes:
                data |= {name: {} for name in ("attributes", "first_checksums") if name in data}
            if "unopened_subclass" in data:  # The attributes of a class that this model is no longer of.
                data["unopened_subclass"] = None
            data["settings"]["tensorboard_log"] = None
            arrays = {member: archive.array(member) for member in _members_in(data)}
            tensors = archive.tensors()
        for side in data.get("sides", ()):  # A contest holds each model's own file.
            member = side["checkpoint"]["member"]
            arrays[member] = np.frombuffer(self._cleaned(arrays[member].tobytes()), np.uint8)
        # The roster's texts are ids and keys of observations, which the env must find again.
        data = without_paths(data, agents) | {"team": data["team"]}
        file = io.BytesIO()
        write_archive(file, "checkpoint", data, arrays, tensors)
        return file.getvalue()


def _members_in(value: Any) -> Iterator[str]:
    """The arrays that this JSON still refers to."""
    if isinstance(value, dict) and value.get("$type") == "array" and "member" in value:
        yield value["member"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _members_in(item)
