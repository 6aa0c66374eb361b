"""Moving averages of observations that hold entities."""

from collections.abc import Sequence

import numpy as np

from sb3_marl.networks.entities.nodes import ALWAYS, input_nodes
from sb3_marl.networks.normalizers import SharedMoments
from sb3_marl.spaces.layouts import ObservationLayout

_DECAY = 0.99999


class EntityMoments(SharedMoments):
    """The entities of a set share their statistics, which count only those that are visible.

    Sums and counts decay alike, so their ratios need no further bias correction.

    :param variance_floor: the least variance that a feature is taken to have, in the env's units.
    """

    limit = 5.0
    _old_floor = (0.01, 10.0)

    def __init__(self, group_of_agent: Sequence[int], layout: ObservationLayout, variance_floor: float = 0.0) -> None:
        # Feature 0 stands for all columns that are left alone.
        features = np.zeros(layout.size, int)
        #: For each column, the flags that must be set for it to count.
        self._flags = np.full((layout.size, 2), ALWAYS)
        for entry in input_nodes(layout).values():
            node = entry.node
            labels = features.max() + 1 + np.tile(np.arange(node.width), node.n_entities or 1)
            features[entry.columns] = np.where(layout.measured[entry.columns], labels, 0)
            if node.n_entities is not None:
                self._flags[entry.columns] = np.repeat(node.flags, node.width, axis=0)
        super().__init__(group_of_agent, features)
        self._variance_floor = variance_floor

    def update(self, values: np.ndarray, acting: np.ndarray) -> None:
        visible = ((values[..., self._flags] > 0.5) | (self._flags == ALWAYS)).all(-1)
        self.sums.mul_(_DECAY)
        self._add_columns(values, acting[..., None] & visible)
