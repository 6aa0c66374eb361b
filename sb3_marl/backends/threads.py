"""Chooses torch's thread count to suit the work.

torch splits even a small matmul over all cores, and waits for the slowest. A small network gains nothing from that,
and runs many times slower as soon as another program takes one of the cores.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn

#: Passes with at least this many multiply-adds are large enough to gain from several threads.
LARGE_WORK = 1e8


def _torchs_own_choice() -> int | None:
    """Return the thread count that torch has picked by itself, or None if the user has picked one."""
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return None
    n_threads = th.get_num_threads()
    return n_threads if n_threads <= (os.cpu_count() or 1) else None


_default_threads = _torchs_own_choice()


def set_threads(n_threads: int | None) -> None:
    """Use exactly this many threads from now on. None changes nothing."""
    global _default_threads
    if n_threads is not None:
        _default_threads = None
        th.set_num_threads(n_threads)


@contextmanager
def restoring_threads() -> Iterator[None]:
    """Undo any ``set_threads`` within this, in a process that is not ours."""
    global _default_threads
    default_before = _default_threads
    count_before = th.get_num_threads()
    try:
        yield
    finally:
        _default_threads = default_before
        th.set_num_threads(count_before)


@contextmanager
def threads_for(multiply_adds: float) -> Iterator[None]:
    """Run small work on one thread, unless the user has chosen a thread count."""
    before = th.get_num_threads()
    if before != _default_threads or multiply_adds >= LARGE_WORK:
        yield
        return
    th.set_num_threads(1)
    try:
        yield
    finally:
        # A count that a callback has set meanwhile is the user's choice too.
        if th.get_num_threads() == 1:
            th.set_num_threads(before)


def multiply_adds_per_sample(network: nn.Module) -> float:
    """Estimate a pass's cost. A convolution reuses its few weights at every pixel, so it always counts as large."""
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in network.modules()):
        return math.inf
    own = sum(parameter.numel() for parameter in network.parameters(recurse=False))
    inner = sum(multiply_adds_per_sample(child) for child in network.children())
    # A shared network runs once for each of its members.
    return (own + inner) * getattr(network, "n_members", 1)
