"""Keeps hidden entities from the policies that flatten their observations."""

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.entities.nodes import name_of
from sb3_marl.spaces.layouts import ObservationLayout
from sb3_marl.spaces.sets.sizes import VISIBLE_SUFFIX


def visibility_columns(layout: ObservationLayout) -> np.ndarray:
    """For each column of the observation's vector, the column of the flag that hides it, or -1 if none does."""
    frame = layout.frame
    parts = {
        name_of(leaf, ""): (leaf, place)
        for leaf, place in zip(frame.leaves, frame.places, strict=True)
        if isinstance(place, slice) and not leaf.is_one_hot
    }
    flags = np.full((layout.n_frames, frame.size), -1)
    frame_starts = frame.size * np.arange(layout.n_frames)[:, None]
    for name, (leaf, place) in parts.items():
        if len(leaf.shape) == 2 and name + VISIBLE_SUFFIX in parts:
            mask, mask_place = parts[name + VISIBLE_SUFFIX]
            if mask.shape == leaf.shape[:1]:
                flags[:, place] = frame_starts + np.repeat(np.r_[mask_place], leaf.shape[1])
    return flags.ravel()


class BlankHidden(nn.Module):
    """Puts zeros in place of the features of the entities that a ``<set>_mask`` hides."""

    takes_packed_batches = True
    flag_columns: th.Tensor
    always_visible: th.Tensor

    def __init__(self, layout: ObservationLayout) -> None:
        super().__init__()
        columns = visibility_columns(layout)
        self.register_buffer("flag_columns", th.as_tensor(columns.clip(min=0)), persistent=False)
        self.register_buffer("always_visible", th.as_tensor(columns < 0)[:, None], persistent=False)

    def forward(self, normalized: th.Tensor, raw: th.Tensor) -> th.Tensor:
        """Both are ``[agents, features, batch]``. The flags are read from ``raw``, as a Box of them is normalised."""
        is_visible = (raw.index_select(1, self.flag_columns) > 0.5) | self.always_visible
        return th.where(is_visible, normalized, 0.0)
