"""Sets up torch's process group, also after torchrun has restarted the ranks."""

import atexit
import os
import secrets
import time
from weakref import WeakKeyDictionary

import torch as th
from torch import distributed as dist

from sb3_marl.utils.declines import Declines

_SECONDS_BETWEEN_ANSWERS = 0.01
#: For each default group, the group that carries its CPU tensors.
_cpu_groups: "WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None]" = WeakKeyDictionary()


def connect(on_gpus: bool) -> None:
    """Tensors on the CPU travel by gloo, and those on a GPU by NCCL if every rank has a GPU of its own."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart. Under the same keys, a rank would read the address of a dead one.
    prefix = _offer_prefix(store, world_size) if rank == 0 else _ask_for_prefix(store, rank)
    store = dist.PrefixStore(prefix, store)
    # Machines may differ, and all ranks must choose alike.
    store.set(f"takes NCCL/{rank}", str(on_gpus and _can_use_nccl()))
    all_take_nccl = all(store.get(f"takes NCCL/{other}") == b"True" for other in range(world_size))
    if on_gpus and not all_take_nccl:
        Declines().log("The ranks send by gloo, because a machine lacks NCCL, or a GPU for each of its ranks.")
    backend = "cpu:gloo,cuda:nccl" if all_take_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    atexit.register(_disconnect)


def group_for(tensor: th.Tensor) -> "dist.ProcessGroup | None":
    """None is the default group. A user's own may be NCCL alone, and then CPU tensors get a gloo group beside it."""
    if not tensor.is_cpu:
        return None
    default: dist.ProcessGroup = dist.group.WORLD  # type: ignore[assignment]
    if default not in _cpu_groups:
        _cpu_groups[default] = None if "cpu:" in dist.get_backend_config() else dist.new_group(backend="gloo")
    return _cpu_groups[default]


def _can_use_nccl() -> bool:
    """NCCL refuses two ranks on one GPU, and Windows lacks it."""
    return dist.is_nccl_available() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= th.cuda.device_count()


def _offer_prefix(store: "dist.Store", world_size: int) -> str:
    """Rank 0 draws a new prefix for the store's keys, and hands it to each other rank.

    torchrun's count of restarts cannot serve as that prefix, because each machine keeps its own.
    """
    prefix = secrets.token_hex(8)
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    for rank in range(1, world_size):
        # A question may be that of a dead rank, so answer until this rank confirms.
        while not store.check([f"{prefix}/heard/{rank}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Rank {rank} has not come.")
            question = store.get(f"sb3_marl/question/{rank}").decode()
            store.set(f"sb3_marl/answer/{question}", prefix)
            time.sleep(_SECONDS_BETWEEN_ANSWERS)
    return prefix


def _ask_for_prefix(store: "dist.Store", rank: int) -> str:
    question = secrets.token_hex(8)
    store.set(f"sb3_marl/question/{rank}", question)
    prefix = store.get(f"sb3_marl/answer/{question}").decode()
    store.set(f"{prefix}/heard/{rank}", "yes")
    return prefix


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
