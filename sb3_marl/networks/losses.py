"""Targets and losses, as pure functions of ``[agents, batch]`` tensors. Internal."""

import math

import torch as th
from torch.nn import functional

from sb3_marl.backends.distributed.ranks import updating_ranks
from sb3_marl.spaces.tensors import Trace


def _check_shapes(**tensors: th.Tensor) -> None:
    """Broadcasting would turn a wrong shape into a wrong loss without a word."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        raise ValueError(f"Shapes must be equal: { ({name: tuple(t.shape) for name, t in tensors.items()}) }")


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """``r + discount * Q'``, where the discount is 0 after a termination."""
    _check_shapes(rewards=rewards, discounts=discounts, next_values=next_values)
    return th.addcmul(rewards, discounts, next_values)


def lambda_returns(targets: th.Tensor, discounts: th.Tensor, next_values: th.Tensor, trace: Trace | None) -> th.Tensor:
    """``G = y + λ discount (G' - Q')``, from TD targets ``y`` that bootstrap from ``Q'``. ``G'`` is the successor's.

    This is Peng's Q(λ), as in pymarl2: it makes no correction for the older policy that chose the later actions.
    """
    if trace is None:
        return targets
    weights = trace.weights * discounts
    returns = targets - weights * next_values
    successors = trace.successors
    # Throughout, G = returns + weights * G[successors]. Each round puts that into itself, and reaches twice as far.
    for _ in range((trace.length - 1).bit_length()):
        returns = returns + weights * returns[:, successors]
        weights = weights * weights[:, successors]
        successors = successors[successors]
    return returns


def td_loss(values: th.Tensor, targets: th.Tensor, kind: str = "mse") -> th.Tensor:
    """The squared or Huber error of each value."""
    _check_shapes(values=values, targets=targets)
    loss = functional.huber_loss if kind == "huber" else functional.mse_loss
    return loss(values, targets, reduction="none")


def group_weights(acting: th.Tensor, group_of_agent: th.Tensor) -> th.Tensor:
    """Weights that add up to 1 over the samples in which a group's members are present.

    A loss summed with them is a mean within each group and a sum over groups, so a network's gradient does not
    depend on how many others there are. In a distributed run, they add up to 1 on average over the ranks.
    """
    counts = acting.sum(1)
    totals = th.zeros_like(counts).index_add_(0, group_of_agent, counts)
    ranks = updating_ranks()
    if not ranks.is_alone:
        # Ranks have the same groups, but packed rosters give them different numbers of rows.
        totals = ranks.mean(totals[: int(group_of_agent.max()) + 1])
    return acting / totals.masked_fill_(totals == 0, 1.0)[group_of_agent, None]


def weighted(losses: th.Tensor, weights: th.Tensor) -> th.Tensor:
    _check_shapes(losses=losses, weights=weights)
    return losses * weights


def with_importance(weights: th.Tensor, importance: th.Tensor | None) -> th.Tensor:
    """:param importance: prioritized replay's ``[batch]`` weights, which are the same for all agents."""
    return weights if importance is None else weighted(weights, importance.expand_as(weights))


def return_bound_loss(values: th.Tensor, bounds: th.Tensor) -> th.Tensor:
    """Pulls a value up to its bound and never down: 0, then ``x² / 2``, then ``4 x - 8`` from ``x = 4``."""
    _check_shapes(values=values, bounds=bounds)
    shortfall = (bounds - values).relu()
    return functional.huber_loss(shortfall, th.zeros_like(shortfall), reduction="none", delta=4.0)


def standardized(
    values: th.Tensor, acting: th.Tensor, group_of_agent: th.Tensor, min_deviation: th.Tensor
) -> th.Tensor:
    """To mean 0 and deviation 1 over a group's present samples, along the last axis. A lone one keeps its sign.

    :param min_deviation: values that vary less are divided by this, and so stay small. It must be above 0.
    """
    _check_shapes(values=values, acting=acting)

    def group_sums(tensor: th.Tensor) -> th.Tensor:
        sums = updating_ranks().sum(tensor.sum(-1, keepdim=True))
        return th.zeros_like(sums).index_add_(0, group_of_agent, sums)[group_of_agent]

    count = group_sums(acting)
    mean = group_sums(values * acting) / count.clamp(min=1)
    centred = values - mean
    deviation = (group_sums(centred.square() * acting) / (count - 1).clamp(min=1)).sqrt()
    # Values that differ by rounding alone all become 0. The threshold is relative, so that units do not matter.
    deviation = th.where(deviation > 1e-6 * mean.abs(), deviation, math.inf)
    deviation = th.where(count > 1, deviation, values.abs())
    return th.where(count > 1, centred, values) / deviation.maximum(min_deviation)


def clipped_surrogate_loss(ratios: th.Tensor, advantages: th.Tensor, clip_range: float | th.Tensor) -> th.Tensor:
    """``-min(r A, clip(r) A)``, in the equal form ``max(-r A, -A - clip_range |A|)``, whose gradient costs less."""
    _check_shapes(ratios=ratios, advantages=advantages)
    costs = -advantages
    return (costs * ratios).clamp_min(costs - clip_range * costs.abs())


def probability_leak_loss(ratios: th.Tensor, counted: th.Tensor, group_of_agent: th.Tensor) -> th.Tensor:
    """Pulls back the probability that an actor has moved from the actions in the batch to actions that are not in it.

    The ratios of sampled actions average 1, up to sampling error. They fall below that when an action that was too rare
    to be sampled becomes likely, which the clipped surrogate cannot see. The leak is the part of that fall beyond two
    standard errors, and this loss has the gradient of ``leak² / 2``, with the standard error held fixed.
    """
    _check_shapes(ratios=ratios, counted=counted)
    falls = (1 - ratios.detach()) * counted
    sums = th.stack([counted, falls, falls.square()], dim=1).sum(2)
    by_group = th.zeros_like(sums).index_add_(0, group_of_agent, sums)
    ranks = updating_ranks()
    if not ranks.is_alone:
        by_group = ranks.sum(by_group[: int(group_of_agent.max()) + 1])
    count, total, squares = by_group[group_of_agent].unbind(1)
    # The standard error is taken about 0, so that a few samples never show a leak.
    leak = (total - 2 * squares.sqrt()).relu() / count.clamp(min=1)
    return leak[:, None] * (1 - ratios)
