"""Lets messages reach the parts of an action that an entity policy's encoder supplies, such as which entity to pick."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_marl.networks.entities.layers import flags_set
from sb3_marl.networks.entities.nodes import ALWAYS, Node
from sb3_marl.networks.layers import LayerStyle, StackedLayers, StackedLinear, join
from sb3_marl.networks.mlps import run_mlp

_WIDTH = 64


class HeardOutputs(nn.Module):
    """What is added to those outputs. The encoder has run before any message, so they would otherwise be deaf.

    :param nodes: those that supply outputs, in order.
    :param n_known: the width of an agent's features, with all that it has heard.
    """

    def __init__(self, n_slots: int, nodes: Sequence[Node], n_known: int, style: LayerStyle) -> None:
        super().__init__()
        self.parts = nn.ModuleList(_Part(n_slots, node, n_known, style) for node in nodes)

    def forward(self, observed: th.Tensor, known: th.Tensor) -> th.Tensor:
        """All are ``[slots, width, members * batch]``."""
        return join([part(observed, known) for part in self.parts], dim=1)


class _Part(nn.Module):
    """An MLP for one node. For a set of entities it runs once for each, with that entity's features too."""

    def __init__(self, n_slots: int, node: Node, n_known: int, style: LayerStyle) -> None:
        super().__init__()
        self._node = node
        self.first = StackedLinear(n_slots, n_known + node.columns.shape[1], _WIDTH, hidden=True)
        self.rest = StackedLayers(n_slots, [_WIDTH, node.width], style)
        last = self.rest.linears[-1]
        assert isinstance(last, StackedLinear)
        last.start_small()

    def forward(self, observed: th.Tensor, known: th.Tensor) -> th.Tensor:
        node = self._node
        if node.n_entities is None:
            return run_mlp([self.first, self.rest], known)
        columns = th.as_tensor(node.columns.T, device=observed.device)
        # The axes are slots, features, entities and the batch.
        features = observed[:, columns] * (columns != ALWAYS)[..., None]
        inputs = th.cat([known[:, :, None].expand(-1, -1, node.n_entities, -1), features], dim=1)
        outputs = run_mlp([self.first, self.rest], inputs.flatten(2)).unflatten(2, (node.n_entities, -1))
        shown = th.where(flags_set(observed, node.flags)[:, None], outputs, 0.0)
        return shown.transpose(1, 2).flatten(1, 2)
