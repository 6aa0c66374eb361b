"""Keeps the memory of one update for the next."""

from functools import cache

import numpy as np

_KEPT_BYTES = 16 * 2**20


@cache
def keep_freed_memory() -> None:
    """Have Linux's allocator keep up to 32 MB of freed memory, and not return it to the system after each update.

    Fetching it back page by page can take a fifth of an update. glibc keeps twice the size of the largest block that
    it has seen freed (``man mallopt``, under ``M_MMAP_THRESHOLD``), so this frees one. It is never written to.
    """
    np.empty(_KEPT_BYTES, np.uint8)
