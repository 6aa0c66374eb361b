"""Grids: arrays of numbers with a height, a width and channels, such as an agent's view of a grid world.

Unlike a uint8 image, a grid has no known range. So it is stored in an observation's vector, and is normalised there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_marl.networks.extractors import extractor_space, make_cnn
from sb3_marl.networks.normalizers import SharedMoments
from sb3_marl.spaces.layouts import MASK_KEY, Leaf, ObservationLayout
from sb3_marl.utils.validation import check_count, check_flag


class Grid(NamedTuple):
    #: Its part of one frame's vector.
    columns: slice
    #: As the env gives it, with an axis of one channel added if it has none.
    shape: tuple[int, ...]
    #: 0 or 2
    channel_axis: int

    @property
    def n_channels(self) -> int:
        return self.shape[self.channel_axis]


def find_grids(layout: ObservationLayout, channels_first: bool | None = None) -> list[Grid]:
    """The grids of one frame.

    :param channels_first: None guesses it from each grid's shape.
    """
    if channels_first is not None:
        check_flag("channels_first", channels_first)
    grids = []
    for leaf, place in zip(layout.frame.leaves, layout.frame.places, strict=True):
        if isinstance(place, str) or not _is_grid(leaf):
            continue
        if len(leaf.shape) == 2:
            grids.append(Grid(place, (*leaf.shape, 1), channel_axis=2))
        else:
            first = _seems_channels_first(leaf.shape) if channels_first is None else channels_first
            grids.append(Grid(place, leaf.shape, channel_axis=0 if first else 2))
    return grids


def _is_grid(leaf: Leaf) -> bool:
    return not leaf.is_one_hot and len(leaf.shape) in (2, 3) and leaf.path[:1] != (MASK_KEY,)


def _seems_channels_first(shape: tuple[int, ...]) -> bool:
    """Most grids are square. In the others, the channels are usually the shortest axis."""
    first, middle, last = shape
    if first == middle:
        return False
    return middle == last or first < min(middle, last)


class GridMoments(SharedMoments):
    """All cells of a channel share their statistics, in all frames, so that a thing looks the same wherever it is."""

    def __init__(
        self, group_of_agent: Sequence[int], layout: ObservationLayout, channels_first: bool | None = None
    ) -> None:
        features = 1 + np.arange(layout.frame.size)
        for grid in find_grids(layout, channels_first):
            channel_of_cell = np.indices(grid.shape)[grid.channel_axis].ravel()
            features[grid.columns] = 1 + grid.columns.start + channel_of_cell
        features[~layout.frame.measured] = 0
        super().__init__(group_of_agent, np.tile(features, layout.n_frames))


class GridExtractor(BaseFeaturesExtractor):
    """A CNN for each grid, joined with the rest of the observation. Stacked frames become channels.

    :param cnn_output_dim: features per grid.
    :param channels_first: whether a grid's channels are its first axis or its last. None guesses it from the shape.
    """

    other_columns: th.Tensor

    def __init__(
        self, layout: ObservationLayout, cnn_output_dim: int = 256, channels_first: bool | None = None
    ) -> None:
        cnn_output_dim = check_count("cnn_output_dim", cnn_output_dim)
        grids = find_grids(layout, channels_first)
        n_others = layout.frame.size - sum(math.prod(grid.shape) for grid in grids)
        super().__init__(extractor_space(layout), len(grids) * cnn_output_dim + layout.n_frames * n_others)
        self._grids = grids
        self._n_frames = layout.n_frames
        self._frame_size = layout.frame.size
        self.cnns = nn.ModuleList()
        is_other = np.ones(layout.frame.size, bool)
        for grid in grids:
            height, width = (size for axis, size in enumerate(grid.shape) if axis != grid.channel_axis)
            self.cnns.append(make_cnn((layout.n_frames * grid.n_channels, height, width), cnn_output_dim))
            is_other[grid.columns] = False
        self.register_buffer("other_columns", th.as_tensor(np.flatnonzero(is_other)), persistent=False)

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        parts = list(observations.values()) if isinstance(observations, dict) else [observations]
        vector = th.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)
        frames = vector.reshape(-1, self._n_frames, self._frame_size)
        features = []
        for grid, cnn in zip(self._grids, self.cnns, strict=True):
            cells = frames[:, :, grid.columns].reshape(-1, self._n_frames, *grid.shape)
            if grid.channel_axis == 2:
                cells = cells.permute(0, 1, 4, 2, 3)
            # [batch, frames, channels, height, width] becomes [batch, frames * channels, height, width].
            features.append(cnn(cells.flatten(1, 2)))
        if self.other_columns.shape[0]:
            features.append(frames.index_select(2, self.other_columns).flatten(1))
        return th.cat(features, dim=1)
