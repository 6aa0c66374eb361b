"""Scaled dot-product attention among entities, with the batch last."""

import torch as th
from torch.nn import functional

#: torch's attention visits the samples one by one. Up to this many entities, plain arithmetic on the batch is quicker.
_FEW_ENTITIES = 6


def attention(projected: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    """``[slots, heads, width of a head, entities, batch]``

    :param projected: the queries, keys and values, ``[slots, 3, heads, width of a head, entities, batch]``.
    :param bias: ``[slots, 1, entities, batch]``, added to the scores of those who are attended to.
    """
    if projected.shape[4] <= _FEW_ENTITIES:
        return _by_arithmetic(projected, bias)
    # torch takes each of the three as [slots * batch, heads, entities, width of a head].
    queries, keys, values = projected.permute(1, 0, 5, 2, 4, 3).flatten(1, 2).contiguous().unbind()
    if bias is not None:
        bias = bias.permute(0, 3, 1, 2).flatten(0, 1)[:, None].contiguous()
    attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
    return attended.unflatten(0, (projected.shape[0], -1)).permute(0, 2, 4, 3, 1)


def _by_arithmetic(projected: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    queries, keys, values = projected.unbind(1)
    # [slots, heads, who attends, to whom, batch]
    scores = (queries.unsqueeze(4) * keys.unsqueeze(3)).sum(2) * queries.shape[2] ** -0.5
    if bias is not None:
        scores = scores + bias.unsqueeze(2)
    return (scores.softmax(3).unsqueeze(2) * values.unsqueeze(3)).sum(4)
