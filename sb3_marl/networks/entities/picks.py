"""Actions that are about entities, as a critic must see them."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.networks.entities.layers import flags_set
from sb3_marl.networks.entities.nodes import ALWAYS, Node


class Pick(NamedTuple):
    """A part of an action with ``node.width`` entries for each entity of ``node``, at these places."""

    node: Node
    places: np.ndarray

    @property
    def width(self) -> int:
        return self.node.width * self.node.columns.shape[1]

    def describe(self, observed: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The features of what was picked. A critic that ignores the entities' order can make nothing of an index."""
        columns = th.as_tensor(self.node.columns, device=observed.device)
        shown = flags_set(observed, self.node.flags)[:, :, None] & (columns != ALWAYS)[..., None]
        shares = actions[:, self.places].unflatten(1, (len(columns), -1))
        # The axes are agents, entities, outputs per entity, features and the batch.
        return th.einsum("aeob,aefb->aofb", shares, observed[:, columns] * shown).flatten(1, 2)
