"""Samplers choose the indices of rows. They never read or hold the rows themselves."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

#: How often ``uniform`` draws anew in place of rows that are not usable.
_REDRAWS = 4
#: A wide sum tree has few levels, and each level costs a handful of NumPy calls for the whole batch.
_FAN_OUT = 32
_WIDEST_TOP = 2048


def uniform(n_rows: int, count: int, rng: np.random.Generator, usable: np.ndarray | None = None) -> np.ndarray:
    """``count`` rows, with replacement.

    :param usable: ``[rows, agents]`` flags. A row in which none is set is drawn anew, a few times at most.
    """
    rows = rng.integers(n_rows, size=count)
    if usable is not None:
        for _ in range(_REDRAWS):
            is_empty = ~usable[rows].any(axis=1)
            if not is_empty.any():
                break
            rows[is_empty] = rng.integers(n_rows, size=is_empty.sum())
    return rows


def windows(first_rows: np.ndarray, length: int, strides: np.ndarray | int = 1) -> np.ndarray:
    """``[..., length, sequences]``: the rows of the sequences that start at the ``[..., 1, sequences]`` rows.

    :param strides: how many rows apart a sequence's steps lie, which in a ``Store`` is the number of envs.
    """
    return first_rows + strides * np.arange(length)[:, None]


def epoch(n_rows: int, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One pass over the rows in random order: ``[minibatches, batch_size]`` rows, and those that are left over."""
    order = rng.permutation(n_rows)
    n_whole = n_rows // batch_size * batch_size
    return order[:n_whole].reshape(-1, batch_size), order[n_whole:]


def shuffled_episodes(lengths: np.ndarray, rng: np.random.Generator) -> Iterator[int]:
    """The rows of one random episode after another, for ever.

    :param lengths: those of episodes that lie end to end.
    """
    first_rows = lengths.cumsum() - lengths
    episode = rng.integers(len(lengths))
    # The first episode is cut short, so that several walks through episodes of one length are not all at the same step.
    n_steps = 1 + rng.integers(lengths[episode])
    while True:
        yield from range(first_rows[episode], first_rows[episode] + n_steps)
        episode = rng.integers(len(lengths))
        n_steps = lengths[episode]


class SumTree:
    """Draws rows in proportion to their masses, for prioritized replay."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _WIDEST_TOP * _FAN_OUT**depth:
            depth += 1
        top = -(-size // _FAN_OUT**depth)
        #: From the leaves up. An entry is the sum of ``_FAN_OUT`` entries of the level below.
        self._levels = [np.zeros(top * _FAN_OUT**level) for level in range(depth, -1, -1)]
        self.masses = self._levels[0]

    def set(self, indices: np.ndarray, masses: np.ndarray) -> None:
        self.masses[indices] = masses
        # Sums are taken afresh, so rounding errors do not pile up, and they depend on the masses alone.
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FAN_OUT
            above[indices] = below.reshape(-1, _FAN_OUT).take(indices, axis=0).sum(axis=1)

    def fill(self, masses: np.ndarray) -> None:
        """Set the first masses. ``set`` would take ``_FAN_OUT`` times their memory to do so."""
        self.masses[: len(masses)] = masses
        for below, above in pairwise(self._levels):
            above[:] = below.reshape(-1, _FAN_OUT).sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        # A share in (0, 1] of a running sum first reaches it at an entry that has mass.
        shares = 1.0 - rng.random((len(self._levels), count))
        sums = self._levels[-1].cumsum()
        indices = sums.searchsorted(shares[0] * sums[-1])
        for level, share in zip(self._levels[-2::-1], shares[1:], strict=True):
            sums = level.reshape(-1, _FAN_OUT).take(indices, axis=0).cumsum(axis=1)
            indices = indices * _FAN_OUT + (sums >= (share * sums[:, -1])[:, None]).argmax(axis=1)
        return np.asarray(indices)
