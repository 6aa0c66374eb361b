"""Actions that are about entities, as a critic must see them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.networks.entities.layers import flags_set
from sb3_marl.networks.entities.nodes import ALWAYS, Node
from sb3_marl.networks.layers import join


class Pick(NamedTuple):
    """A part of an action with ``node.width`` entries for each entity of ``node``, at these places.

    A critic that ignores the entities' order can make nothing of an index, so it is shown what was picked.
    """

    node: Node
    places: np.ndarray
    #: The Sequence or Graph that the entities are from. None for other sets.
    set_name: str | None = None

    def features(self, observed: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The observed features of what was picked."""
        columns = th.as_tensor(self.node.columns, device=observed.device)
        shown = flags_set(observed, self.node.flags)[:, :, None] & (columns != ALWAYS)[..., None]
        return self.weigh(observed[:, columns] * shown, actions)

    def weigh(self, entities: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The sum of ``[agents, entities, features, batch]``, weighted by the action. Padding may be left off."""
        shares = actions[:, self.places].unflatten(1, (-1, self.node.width))[:, : entities.shape[1]]
        # The axes are agents, entities, outputs per entity, features and the batch.
        return th.einsum("aeob,aefb->aofb", shares, entities).flatten(1, 2)


class ActionReader:
    """Turns the actions of one block into a critic's input.

    A pick from a Sequence or a Graph is replaced with the critic's own embedding of that entity, which knows its
    neighbours. The input then depends neither on the entities' order nor on their largest number.

    :param embedding_widths: by the name of each Sequence and Graph.
    """

    def __init__(self, action_width: int, picks: Sequence[Pick], embedding_widths: Mapping[str, int]) -> None:
        self._picks = picks
        #: The sets whose embeddings ``read`` needs.
        self.set_names = {pick.set_name for pick in picks if pick.set_name is not None}
        replaced = [place for pick in picks if pick.set_name is not None for place in pick.places]
        self._kept = np.setdiff1d(np.arange(action_width), replaced)
        self.width = len(self._kept)
        for pick in picks:
            n_features = pick.node.columns.shape[1] if pick.set_name is None else embedding_widths[pick.set_name]
            self.width += pick.node.width * n_features

    def read(self, actions: th.Tensor, observed: th.Tensor, embeddings: Mapping[str, th.Tensor]) -> th.Tensor:
        """``[agents, width, batch]``

        :param embeddings: ``[agents, entities, features, batch]``, for each of ``set_names``.
        """
        parts = [actions[:, self._kept] if self.set_names else actions]
        for pick in self._picks:
            if pick.set_name is None:
                parts.append(pick.features(observed, actions))
            else:
                parts.append(pick.weigh(embeddings[pick.set_name], actions))
        return join(parts, dim=1)
