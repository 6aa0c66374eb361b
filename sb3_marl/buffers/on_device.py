"""A copy of a replay buffer's observations on a GPU, so that each crosses to it once, and not in every batch."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch as th

from sb3_marl.spaces.tensors import to_device


def free_memory(device: th.device) -> int:
    """In bytes. Only CUDA's devices have a memory of their own."""
    return th.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class DeviceColumns:
    """The buffer's arrays stay the original, which is what is saved. New rows are uploaded before the next batch."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: th.device) -> None:
        self._arrays = arrays
        self._device = device
        self._tensors = {
            name: th.empty(array.shape, dtype=th.from_numpy(array).dtype, device=device)
            for name, array in arrays.items()
        }
        self._is_stale = np.zeros(len(next(iter(arrays.values()))), bool)
        self._has_stale_rows = False

    @classmethod
    def if_they_fit(cls, arrays: Mapping[str, np.ndarray], device: th.device) -> "DeviceColumns | None":
        """Half of the free memory is left for the networks, and for other programs."""
        n_bytes = sum(array.nbytes for array in arrays.values())
        return cls(arrays, device) if 0 < n_bytes <= free_memory(device) / 2 else None

    def note_written(self, rows: np.ndarray | slice) -> None:
        self._is_stale[rows] = True
        self._has_stale_rows = True

    def take(self, names: Iterable[str], rows: np.ndarray) -> dict[str, th.Tensor]:
        """These rows of those columns that are on the device."""
        if self._has_stale_rows:
            self._upload()
        indices = to_device(rows, self._device)
        return {name: self._tensors[name].index_select(0, indices) for name in names if name in self._tensors}

    def _upload(self) -> None:
        # In a ring, the new rows make one run or two.
        edges = np.flatnonzero(np.diff(self._is_stale, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            for name, tensor in self._tensors.items():
                tensor[start:stop].copy_(th.from_numpy(self._arrays[name][start:stop]))
        self._is_stale[:] = False
        self._has_stale_rows = False
