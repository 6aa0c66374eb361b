"""A copy of some of a store's columns on a GPU, so that each row crosses to it once, and not in every batch."""

from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_marl.buffers.store import Store
from sb3_marl.spaces.tensors import to_device


def free_memory(device: th.device) -> int:
    """In bytes. Only CUDA's devices have a memory of their own."""
    return th.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class DeviceCopy:
    """The store stays the original, which is what is saved. Its new rows are uploaded before the next batch."""

    def __init__(self, store: Store, names: Sequence[str], device: th.device) -> None:
        self._store = store
        self._device = device
        self._tensors = {name: th.empty_like(th.from_numpy(store.arrays[name]), device=device) for name in names}
        self._n_uploaded = 0

    @classmethod
    def if_it_fits(cls, store: Store, names: Sequence[str], device: th.device) -> "DeviceCopy | None":
        """Half of the free memory is left for the networks, and for other programs."""
        n_bytes = sum(store.arrays[name].nbytes for name in names)
        return cls(store, names, device) if 0 < n_bytes <= free_memory(device) / 2 else None

    def take(self, prefix: str, rows: np.ndarray) -> dict[str, th.Tensor]:
        """These rows of the columns whose names start with ``prefix``, under the rest of their names."""
        if self._n_uploaded != self._store.n_written:
            self._upload()
        indices = to_device(rows, self._device)
        chosen = {name: tensor for name, tensor in self._tensors.items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): tensor.index_select(0, indices) for name, tensor in chosen.items()}

    def _upload(self) -> None:
        store = self._store
        first = store.position - min(store.n_written - self._n_uploaded, store.size)
        # In a ring, the new rows make one run or two.
        runs = [slice(first, store.position)] if first >= 0 else [slice(first, None), slice(store.position)]
        for run in runs:
            for name, tensor in self._tensors.items():
                tensor[run].copy_(th.from_numpy(store.arrays[name][run]))
        self._n_uploaded = store.n_written
