"""Targets and losses, as pure functions of ``[agents, batch]`` tensors. Internal."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch as th
from torch.nn import functional

from sb3_marl.networks.layers import join
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.rank_totals import RankTotals

#: Stands in for ``1 - discount`` where nothing is discounted. The bounds on values are then far beyond any value.
_TINY = 1e-12


class Transitions(Protocol):
    """What targets read from an off-policy ``Batch``, which describes these fields."""

    @property
    def observations(self) -> Observations: ...
    @property
    def next_observations(self) -> Observations: ...
    @property
    def rewards(self) -> th.Tensor: ...
    @property
    def discounts(self) -> th.Tensor: ...
    @property
    def columns(self) -> Mapping[str, th.Tensor]: ...


def _check_shapes(**tensors: th.Tensor) -> None:
    """Broadcasting would turn a wrong shape into a wrong loss without a word."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        raise ValueError(f"Shapes must be equal: { ({name: tuple(t.shape) for name, t in tensors.items()}) }")


def add_scaled(losses: th.Tensor, term: th.Tensor, weight: float | th.Tensor) -> th.Tensor:
    """``losses + weight * term``, in one operation if the weight is a number."""
    return losses + weight * term if isinstance(weight, th.Tensor) else losses.add(term, alpha=weight)


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """``r + discount * Q'``, where the discount is 0 after a termination."""
    _check_shapes(rewards=rewards, discounts=discounts, next_values=next_values)
    return th.addcmul(rewards, discounts, next_values)


def lambda_returns(
    targets: th.Tensor, discounts: th.Tensor, next_values: th.Tensor, columns: Mapping[str, th.Tensor]
) -> th.Tensor:
    """``G = y + λ discount (G' - Q')``, from TD targets ``y`` that bootstrap from ``Q'``. ``G'`` is the successor's.

    This is Peng's Q(λ), as in pymarl2: it makes no correction for the older policy that chose the later actions.

    :param columns: a batch's. Without ``td_lambda`` it has no ``"successors"``, and the targets are returned.
    """
    if "successors" not in columns:
        return targets
    weights = columns["trace_weights"] * discounts
    returns = targets - weights * next_values
    successors = columns["successors"].flatten()
    # A parallel scan by pointer doubling. G = returns + weights * G[successors] holds before and after each round.
    for _ in range((len(columns["successors"]) - 1).bit_length()):
        returns = returns + weights * returns[:, successors]
        weights = weights * weights[:, successors]
        successors = successors[successors]
    return returns


def horizon(gamma: float) -> float:
    """``1 / (1 - gamma)``: the value of a reward of 1 at every step."""
    return 1 / max(1 - gamma, _TINY)


def bounded_values(values: th.Tensor, batch: Transitions, margin: float | th.Tensor | None = None) -> th.Tensor:
    """Values at ``batch.next_observations``, clipped to the range that the rewards so far allow.

    :param margin: widens that range on both sides, for values that hold more than rewards, such as SAC's entropy.
    """
    if "value_bounds" not in batch.columns:
        return values
    # A batch may hold rewards that the env never gave, such as a bonus for curiosity. Each could be repeated for ever.
    repeated = batch.rewards / (1 - batch.discounts).clamp_(min=_TINY)
    observations = batch.observations
    if not observations.all_counted:
        repeated = repeated * observations.counted
    low, high = th.aminmax(th.cat([batch.columns["value_bounds"], repeated.flatten()]))
    return values.clamp(low, high) if margin is None else values.clamp(low - margin, high + margin)


def td_loss(values: th.Tensor, targets: th.Tensor, kind: str = "mse") -> th.Tensor:
    """The squared or Huber error of each value."""
    _check_shapes(values=values, targets=targets)
    loss = functional.huber_loss if kind == "huber" else functional.mse_loss
    return loss(values, targets, reduction="none")


def expectile_weights(values: th.Tensor, q_values: th.Tensor, expectile: float) -> th.Tensor:
    """The weights of expectile regression: ``expectile`` for an action above the value, and else ``1 - expectile``."""
    _check_shapes(values=values, q_values=q_values)
    return th.where(q_values > values, expectile, 1 - expectile)


def chosen_values(q_values: list[th.Tensor], actions: list[th.Tensor]) -> th.Tensor:
    """``Q(s, a)`` as ``[agents, batch]``, from each block's values of all options and its one-hot actions."""
    return join([(values * one_hot).sum(1) for values, one_hot in zip(q_values, actions, strict=True)])


def squared_outputs(outputs: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``: the mean square of an actor's outputs. As a penalty, it keeps tanh and softmax soft."""
    return join([(output * output).sum(1) / output.shape[1] for output in outputs])


def group_sums(
    per_agent: th.Tensor, group_of_agent: th.Tensor, over_ranks: Callable[[th.Tensor], th.Tensor] | None = None
) -> th.Tensor:
    """Each agent's row, replaced by the sum over its group.

    :param over_ranks: in a distributed run, the ``sum`` or the ``mean`` of ``Observations.ranks``.
    """
    by_group = th.zeros_like(per_agent).index_add_(0, group_of_agent, per_agent)
    return (by_group if over_ranks is None else over_ranks(by_group)).index_select(0, group_of_agent)


def group_weights(counted: th.Tensor, group_of_agent: th.Tensor, ranks: RankTotals | None = None) -> th.Tensor:
    """Weights that add up to 1 over the samples of each group that count.

    A loss summed with them is a mean within each group and a sum over groups, so a network's gradient does not
    depend on how many others there are. In a distributed run, they add up to 1 on average over the ranks.
    """
    totals = group_sums(counted.sum(1, keepdim=True), group_of_agent, None if ranks is None else ranks.mean)
    return counted / totals.masked_fill_(totals == 0, 1.0)


def weighted(losses: th.Tensor, weights: th.Tensor, importance: th.Tensor | None = None) -> th.Tensor:
    """:param importance: prioritized replay's ``[batch]`` weights, which are the same for all agents."""
    _check_shapes(losses=losses, weights=weights)
    return losses * (weights if importance is None else weights * importance.expand_as(weights))


def return_bound_loss(values: th.Tensor, bounds: th.Tensor) -> th.Tensor:
    """Pulls a value up to its bound and never down: 0, then ``x² / 2``, then ``4 x - 8`` from ``x = 4``."""
    _check_shapes(values=values, bounds=bounds)
    shortfall = (bounds - values).relu()
    return functional.huber_loss(shortfall, th.zeros_like(shortfall), reduction="none", delta=4.0)


def standardized(
    values: th.Tensor,
    acting: th.Tensor,
    group_of_agent: th.Tensor,
    min_deviation: th.Tensor,
    ranks: RankTotals | None = None,
) -> th.Tensor:
    """To mean 0 and deviation 1 over a group's acting samples, along the last axis. A lone one keeps its sign.

    :param min_deviation: values that vary less are divided by this, and so stay small. It must be above 0.
    """
    _check_shapes(values=values, acting=acting)
    over_ranks = None if ranks is None else ranks.sum
    count = group_sums(acting.sum(-1, keepdim=True), group_of_agent, over_ranks)
    mean = group_sums((values * acting).sum(-1, keepdim=True), group_of_agent, over_ranks) / count.clamp(min=1)
    centred = values - mean
    squares = group_sums((centred.square() * acting).sum(-1, keepdim=True), group_of_agent, over_ranks)
    deviation = (squares / (count - 1).clamp(min=1)).sqrt()
    # Values that differ by rounding alone all become 0. The threshold is relative, so that units do not matter.
    deviation = th.where(deviation > 1e-6 * mean.abs(), deviation, math.inf)
    deviation = th.where(count > 1, deviation, values.abs())
    return th.where(count > 1, centred, values) / deviation.maximum(min_deviation)


def clipped_surrogate_loss(ratios: th.Tensor, advantages: th.Tensor, clip_range: float | th.Tensor) -> th.Tensor:
    """``-min(r A, clip(r) A)``, in the equal form ``max(-r A, -A - clip_range |A|)``, whose gradient costs less."""
    _check_shapes(ratios=ratios, advantages=advantages)
    costs = -advantages
    return (costs * ratios).clamp_min(add_scaled(costs, costs.abs(), -clip_range))


def probability_leak_loss(
    ratios: th.Tensor, observations: Observations, group_of_agent: th.Tensor, n_groups: int | None = None
) -> th.Tensor:
    """Pulls back the probability that an actor has moved from the actions in the batch to actions that are not in it.

    The ratios of sampled actions average 1, up to sampling error. They fall below that when an action that was too rare
    to be sampled becomes likely, which the clipped surrogate cannot see. The leak is the part of that fall beyond two
    standard errors, and this loss has the gradient of ``leak² / 2``, with the standard error held fixed.

    :param group_of_agent: the actors' attribute of that name.
    :param n_groups: the same. With it, the usual cases take half the time.
    """
    counted = observations.counted
    _check_shapes(ratios=ratios, counted=counted)
    changes = ratios - 1
    ranks = observations.ranks
    count: th.Tensor | int
    if n_groups in (1, len(ratios)) and observations.all_counted and ranks is None and observations.packing is None:
        by_group = changes.detach().reshape(n_groups, -1)
        count = by_group.shape[1]
        total = by_group.sum(1, keepdim=True)
        norm = th.linalg.vector_norm(by_group, dim=1, keepdim=True)
    else:
        own = changes.detach() * counted
        sums = th.stack([counted, own, own.square()], dim=1).sum(2, keepdim=True)
        sums = group_sums(sums, observations.for_rows(group_of_agent), None if ranks is None else ranks.sum)
        count = sums[:, 0].clamp(min=1)
        total = sums[:, 1]
        norm = sums[:, 2].sqrt()
    # The standard error, ``norm / count``, is taken about 0, so that a few samples never show a leak.
    negative_leak = total.add(norm, alpha=2).clamp_(max=0) / count
    return negative_leak * changes
