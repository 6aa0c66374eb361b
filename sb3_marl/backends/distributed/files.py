"""The files of a distributed run. Only rank 0 touches the disk, so the ranks need no shared folder.

Such a file is a plain one of rank 0. Its entry ``"other_ranks"`` adds what each of the others has of its own.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.hub.download import download, is_hub_address
from sb3_marl.networks.normalizers import Moments
from sb3_marl.storage.archive import CheckpointError, File, find_file, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder

OTHER_RANKS = "other_ranks"


@contextmanager
def gathering(ranks: Ranks, part: Mapping[str, Any]) -> Iterator[dict[str, list[Any]]]:
    """Gives rank 0 the entry to add to its file. The others leave this context once it has written that."""
    entry = {} if ranks.is_alone else {OTHER_RANKS: _parts_of_others(ranks, part)}
    try:
        yield entry
    finally:
        ranks.meet("save a buffer")


def _parts_of_others(ranks: Ranks, part: Mapping[str, Any]) -> list[Any]:
    messages = ranks.bytes_of_others("save a buffer", to_message(part) if ranks.rank else b"")
    return [from_message(message) for message in messages]


def to_message(part: Mapping[str, Any]) -> bytes:
    """Values travel between ranks in the file format, which holds no code."""
    message = io.BytesIO()
    encoder = Encoder()
    write_archive(message, "checkpoint", {"part": encoder.encode(part)}, encoder.arrays, {})
    return message.getvalue()


def from_message(message: bytes) -> Any:
    with read_archive(io.BytesIO(message), "checkpoint") as archive:
        return Decoder(archive.array).decode(archive.data["part"])


def own_part(data: Mapping[str, Any], rank: int) -> tuple[Mapping[str, Any], bool]:
    """This rank's part of a file, still encoded, and whether it is borrowed from another for lack of its own."""
    parts = [data, *data.get(OTHER_RANKS, [])]
    return parts[rank % len(parts)], rank >= len(parts)


class _Received(io.BytesIO):
    """A file that has come from rank 0."""


def checkpoint_for(file: File, device: th.device | str, changes: Mapping[str, Any]) -> File:
    """The file that ``load`` reads with these changes to the settings."""
    if changes.get("distributed") is not True:
        # ``load`` opens its file several times, and the Hub is only asked once.
        return download(str(file)) if is_hub_address(file) else file
    return file_of_first(Ranks.of_this_process(on_gpus=get_device(device).type == "cuda"), file, "checkpoint")


def file_of_first(ranks: Ranks, file: File, kind: str) -> File:
    """The file as rank 0 finds it. If rank 0 cannot read it, every rank gets that error."""
    if ranks.is_alone or isinstance(file, _Received):
        return file
    content = b""
    failure: OSError | None = None
    if ranks.rank == 0:
        try:
            content = _content_of(file, kind)
        except OSError as error:
            failure = error
    message = ranks.bytes_of_first("load", str(failure or "").encode()).decode()
    if message:
        is_missing = ranks.any("load", isinstance(failure, FileNotFoundError))
        raise (FileNotFoundError if is_missing else CheckpointError)(f"On rank 0: {message}") from failure
    received = _Received(ranks.bytes_of_first("load", content))
    received.name = str(file)
    return received


def _content_of(file: File, kind: str) -> bytes:
    if isinstance(file, str | os.PathLike):
        return find_file(file, kind).read_bytes()
    file.seek(0)
    return file.read()


def running_statistics(policy: nn.Module) -> dict[str, dict[str, np.ndarray]]:
    """The normalisers' states. They differ between the ranks, since each adds its own steps between updates."""
    return {
        name: {key: tensor.cpu().numpy() for key, tensor in module.state_dict().items()}
        for name, module in policy.named_modules()
        if isinstance(module, Moments)
    }


def set_running_statistics(policy: nn.Module, statistics: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    for name, arrays in statistics.items():
        policy.get_submodule(name).load_state_dict({key: th.from_numpy(array) for key, array in arrays.items()})
