"""Memory for the kernel's tiles. It is used again, since fresh memory costs a page fault for every 4 kB."""

from collections import deque
from typing import NamedTuple

import torch as th

_LARGEST_SPARE = 2**21


class Workspace(NamedTuple):
    """Room for so many floats. One that is not given back is freed as any tensor is."""

    size: int
    address: int
    floats: th.Tensor


#: Threads may share a deque. This one holds 48 MB at most.
_spares: deque[Workspace] = deque(maxlen=6)


def take_workspace(n_floats: int) -> Workspace:
    """One of at least this size, which is the caller's alone."""
    try:
        spare = _spares.pop()
        if spare.size >= n_floats:
            return spare
    except IndexError:
        pass
    floats = th.empty(n_floats, dtype=th.float32, device="cpu")  # Unlike NumPy, torch aligns it to the cache.
    return Workspace(n_floats, floats.data_ptr(), floats)


def give_back(workspace: Workspace) -> None:
    """This is no finalizer, since Python would swallow a Ctrl-C within one."""
    if workspace.size <= _LARGEST_SPARE:
        _spares.append(workspace)
