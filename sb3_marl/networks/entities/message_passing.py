"""Passes messages along the edges of a batch of graphs, at a cost that grows with the edges and not with node pairs.

Gathering and scattering are quickest on whole rows, so here each node and each edge of each sample is one row.
"""

import torch as th

from sb3_marl.networks.layers import StackedLinear


def as_rows(linear: StackedLinear, values: th.Tensor) -> th.Tensor:
    """Apply a layer to ``[slots, width, entities, batch]`` values, giving ``[slots, entities * batch, outputs]``."""
    return th.baddbmm(linear.bias.mT, values.flatten(2).mT, linear.weight.mT)


def pooled_messages(
    from_nodes: th.Tensor, from_edges: th.Tensor, links: th.Tensor, is_used: th.Tensor, pool: str
) -> th.Tensor:
    """``[slots, nodes * batch, width]``: each node's pool of ``relu(sender's part + edge's part)`` over its edges.

    :param from_nodes: ``[slots, nodes * batch, 2 * width]``: what a node sends along an edge, and then against one.
    :param from_edges: ``[slots, edges * batch, 2 * width]``: what an edge adds in those two directions.
    :param links: int64 ``[slots, edges, batch, 2]``: the node that each edge leaves, and the one that it reaches.
    :param is_used: bool ``[slots, edges, batch, 1]``, which is False for padding.
    """
    n_slots, n_rows, _ = from_nodes.shape
    width = from_nodes.shape[2] // 2
    device = links.device
    # The row of each end of each edge, among the nodes of all slots and samples.
    samples = th.arange(links.shape[2], device=device)[:, None]
    slot_starts = th.arange(n_slots, device=device)[:, None, None, None] * n_rows
    ends = slot_starts + links * links.shape[2] + samples

    senders = (2 * ends + th.arange(2, device=device)).flatten()
    messages = (from_nodes.reshape(-1, width).index_select(0, senders) + from_edges.reshape(-1, width)).relu()
    # Padding sends to a further row, which is then dropped. That is cheaper than masking the messages.
    n_nodes = n_slots * n_rows
    receivers = th.where(is_used, ends.flip(3), n_nodes).reshape(-1, 1)
    zeros = messages.new_zeros(n_nodes + 1, width)
    if pool == "max":
        pooled = zeros.scatter_reduce(0, receivers.expand_as(messages), messages, "amax")  # No message is below 0.
    else:
        pooled = zeros.scatter_add(0, receivers.expand_as(messages), messages)
    if pool == "mean":
        counts = zeros[:, :1].scatter_add(0, receivers, th.ones_like(messages[:, :1]))
        pooled = pooled / counts.clamp(min=1)
    return pooled[:-1].reshape(n_slots, -1, width)
