"""Running means whose memory does not grow."""

import numpy as np


class Means:
    """The mean of each entry of an array, over the samples in which that entry counted."""

    def __init__(self, size: int) -> None:
        self._sums = np.zeros(size)
        self._counts = np.zeros(size)

    def add(self, values: np.ndarray, counted: np.ndarray) -> None:
        """Both are ``[samples, size]``."""
        self._sums += np.where(counted, values, 0).sum(axis=0, dtype=np.float64)
        self._counts += counted.sum(axis=0)

    def take(self) -> np.ndarray:
        """The means since the last call, with NaN where nothing counted."""
        means = self._sums / np.where(self._counts > 0, self._counts, np.nan)
        self._sums[:] = 0
        self._counts[:] = 0
        return np.asarray(means)
