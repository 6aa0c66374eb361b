"""The messages between the processes of a distributed run.

Every method is a collective: all ranks must call it, in the same order. With one rank, a meeting sends nothing.
"""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch as th
from torch import distributed as dist

from sb3_marl.backends.distributed.rendezvous import connect, group_for

#: What ranks can meet for. A rank sends its topic as an index into this.
TOPICS = ("start training", "go on training", "update", "save a buffer", "load", "start a run", "finish training")


class RankError(RuntimeError):
    """Another rank has died or is doing something else, or torch cannot send to it."""


def is_under_torchrun() -> bool:
    """RANK and WORLD_SIZE are no proof of that, since a scheduler may set them for unrelated jobs."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def own_device(device: th.device) -> th.device:
    """``"cuda"`` means another GPU for each rank of a machine, as long as there are enough."""
    if device.type != "cuda" or device.index is not None:
        return device
    return th.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % th.cuda.device_count())


@dataclass(frozen=True)
class Ranks:
    """This process's rank, and the collective operations of torch.distributed. It connects at its first message."""

    rank: int = 0
    world_size: int = 1
    on_gpus: bool = False

    @classmethod
    def of_this_process(cls, on_gpus: bool = False) -> "Ranks":
        if not dist.is_available():
            raise ValueError(
                "distributed=True needs torch.distributed, which this torch was built without. "
                "Install one of torch's own wheels, or train in one process."
            )
        if dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), on_gpus)
        if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            raise ValueError(
                "distributed=True needs a launcher, which sets RANK and WORLD_SIZE. "
                "Start the script with: torchrun --nproc-per-node 2 script.py"
            )
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), on_gpus)

    @cached_property
    def is_alone(self) -> bool:
        return self.world_size == 1

    def meet(self, topic: str, value: int = 0) -> list[int]:
        """Wait for all ranks, and return the value of each.

        All meetings are messages of one size. So ranks that have parted ways get an error, and not each other's data.
        """
        if self.is_alone:
            return [value]
        table = th.zeros(self.world_size, 2, dtype=th.int64)
        table[self.rank] = th.tensor([TOPICS.index(topic), value])
        topics, values = self.sum(table).T.tolist()
        if len(set(topics)) > 1:
            doings = ", ".join(f"rank {rank} to {TOPICS[index]}" for rank, index in enumerate(topics))
            raise RankError(
                f"The ranks have parted ways: they are about {doings}. Every rank must call learn, "
                "load(distributed=True) and any save that includes a buffer, at the same step."
            )
        return values

    def any(self, topic: str, flag: bool) -> bool:
        return any(self.meet(topic, flag))

    def all(self, topic: str, flag: bool) -> bool:
        return all(self.meet(topic, flag))

    def all_equal(self, topic: str, text: str) -> bool:
        return len(set(self.meet(topic, zlib.crc32(text.encode())))) == 1

    def sum(self, tensor: th.Tensor) -> th.Tensor:
        """An all-reduce into a new tensor. No gradient flows through it."""
        total = tensor.detach().clone(memory_format=th.contiguous_format)
        self._send(dist.all_reduce, total)
        return total

    @th.no_grad()
    def average_in_place(self, tensors: Sequence[th.Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one message. They must have one type and device."""
        if not tensors:
            return
        joined = th.cat([tensor.flatten() for tensor in tensors])
        self._send(dist.all_reduce, joined)
        parts = joined.div_(self.world_size).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    @th.no_grad()
    def copy_from_first(self, tensors: Sequence[th.Tensor]) -> None:
        """Overwrite these tensors with rank 0's."""
        if self.is_alone:
            return
        for tensor in tensors:
            received = tensor.contiguous()
            self._send(dist.broadcast, received, 0)
            tensor.copy_(received)

    def bytes_of_first(self, topic: str, message: bytes) -> bytes:
        """Rank 0's message. torch's own functions for objects would unpickle what arrives."""
        if self.is_alone:
            return message
        length = self.meet(topic, len(message))[0]
        content = bytearray(message if self.rank == 0 else length)
        if length:
            self._send(dist.broadcast, th.frombuffer(content, dtype=th.uint8), 0)
        return bytes(content)

    def bytes_of_others(self, topic: str, message: bytes) -> list[bytes]:
        """On rank 0, the other ranks' messages, none of which may be empty. Elsewhere, nothing."""
        lengths = self.meet(topic, len(message))
        if self.rank:
            self._send(dist.send, th.frombuffer(bytearray(message), dtype=th.uint8), 0)
            return []
        messages = []
        for sender in range(1, self.world_size):
            content = bytearray(lengths[sender])
            self._send(dist.recv, th.frombuffer(content, dtype=th.uint8), sender)
            messages.append(bytes(content))
        return messages

    def _send(self, collective: Callable[..., object], tensor: th.Tensor, *arguments: Any) -> None:
        try:
            if not dist.is_initialized():
                connect(self.on_gpus)
            collective(tensor, *arguments, group=group_for(tensor))
        except RuntimeError as error:
            raise RankError(
                f"Rank {self.rank} cannot exchange messages with the other ranks. torch says: {str(error).strip()}\n"
                "If another rank has died or ended early, its own output says why. Go on from the last checkpoint."
            ) from error


ALONE = Ranks()
