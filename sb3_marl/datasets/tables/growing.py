"""An array that chunks are appended to."""

import numpy as np


class GrowingArray:
    """One block of memory. A list of chunks would need twice the room to be joined, and leave holes in the heap."""

    def __init__(self, dtype: type) -> None:
        self._dtype = dtype
        self._bytes = bytearray()

    def append(self, chunk: np.ndarray) -> None:
        self._bytes += chunk.astype(self._dtype).data

    def view(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype)

    def take(self) -> np.ndarray:
        """The array, which this no longer holds on to."""
        array = self.view()
        self._bytes = bytearray()
        return array
