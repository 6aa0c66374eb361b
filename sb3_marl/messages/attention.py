"""Attention over the messages that arrive, as pure functions. Here the batch is the first axis."""

import math

import torch as th
from torch import nn

from sb3_marl.networks.layers import MASKED


def attend(
    queries: th.Tensor, messages: th.Tensor, senders: th.Tensor | None, arrives: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """``heard_i = sum_j softmax_j(query_i . message_j / sqrt(size)) * message_j``, as in TarMAC (arXiv 1810.11187).

    A message is its own key, so that an agent sends nothing else.

    :param queries: ``[batch, agents, size]``, as are the messages.
    :param senders: ``[batch, agents, links]``: the agent at the far end of each link. None is a link to every agent.
    :param arrives: bool ``[batch, agents, links]``: whether a message comes over that link.
    :return: what each agent has heard, and the weight of each link.
    """
    queries = queries / math.sqrt(queries.shape[2])
    if senders is None:
        weights = attention_weights(queries @ messages.mT, arrives)
        return weights @ messages, weights
    received = from_senders(messages, senders)
    weights = attention_weights((received * queries[:, :, None]).sum(3), arrives)
    return (received * weights[..., None]).sum(2), weights


def attention_weights(scores: th.Tensor, arrives: th.Tensor) -> th.Tensor:
    """A softmax with one more option, to listen to nobody, whose score is 0. So without messages one hears zeros."""
    scores = scores.masked_fill(~arrives, MASKED)
    return nn.functional.pad(scores, (0, 1)).softmax(2)[..., :-1]


def from_senders(values: th.Tensor, senders: th.Tensor | None) -> th.Tensor:
    """From ``[batch, agents, ...]`` to ``[batch, agents or 1, links, ...]``: each link's sender's entry."""
    if senders is None:
        return values[:, None]
    batch_size, n_agents = values.shape[:2]
    first_rows = n_agents * th.arange(batch_size, device=senders.device)
    rows = senders + first_rows[:, None, None]
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, senders.shape)


def link_draws(draws: th.Tensor, senders: th.Tensor | None, round_number: int) -> th.Tensor:
    """A uniform number for each link, from the ``[batch, agents]`` uniform numbers of the agents at its ends.

    A rollout then stores one number for each agent, and its updates lose the very messages that its steps lost. With a
    multiplier of its own for each round, any two links' numbers are independent.
    """
    multiplier = 31 + 36 * round_number
    return (draws[..., None] + multiplier * from_senders(draws, senders)).frac()
