"""Memory for the kernel's tiles. It is used again, since fresh memory costs a page fault for every 4 kB."""

from collections import deque
from typing import ClassVar

import torch as th


class Workspace:
    """Room for at least so many floats at ``address``, which is this object's alone for as long as it lives."""

    #: Each is a size, an address, and the tensor that lies there. Threads may share a deque. It holds 48 MB at most.
    _spares: ClassVar[deque[tuple[int, int, th.Tensor | None]]] = deque(maxlen=6)
    _LARGEST_SPARE = 2**21

    def __init__(self, n_floats: int) -> None:
        try:
            self._room = self._spares.pop()
        except IndexError:
            self._room = 0, 0, None
        if self._room[0] < n_floats:
            floats = th.empty(n_floats, dtype=th.float32, device="cpu")  # Unlike NumPy, torch aligns it to the cache.
            self._room = n_floats, floats.data_ptr(), floats
        self.address = self._room[1]

    def __del__(self) -> None:
        if self._room[0] <= self._LARGEST_SPARE:
            self._spares.append(self._room)
