"""Targets and losses, as pure functions of ``[agents, batch]`` tensors. Internal."""

import torch as th
from torch.nn import functional


def _check_shapes(**tensors: th.Tensor) -> None:
    """Broadcasting would turn a wrong shape into a wrong loss without a word."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        raise ValueError(f"Shapes must be equal: { ({name: tuple(t.shape) for name, t in tensors.items()}) }")


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """``r + discount * Q'``, where the discount is 0 after a termination."""
    _check_shapes(rewards=rewards, discounts=discounts, next_values=next_values)
    return th.addcmul(rewards, discounts, next_values)


def td_loss(values: th.Tensor, targets: th.Tensor, kind: str = "mse") -> th.Tensor:
    """The squared or Huber error of each value."""
    _check_shapes(values=values, targets=targets)
    loss = functional.huber_loss if kind == "huber" else functional.mse_loss
    return loss(values, targets, reduction="none")


def group_weights(present: th.Tensor, group_of_agent: th.Tensor) -> th.Tensor:
    """Weights that add up to 1 over the samples in which a group's members are present.

    A loss summed with them is a mean within each group and a sum over groups, so a network's gradient does not
    depend on how many others there are.
    """
    counts = present.sum(1)
    totals = th.zeros_like(counts).index_add_(0, group_of_agent, counts)
    return present / totals.clamp_(min=1.0)[group_of_agent, None]


def weighted(losses: th.Tensor, weights: th.Tensor) -> th.Tensor:
    _check_shapes(losses=losses, weights=weights)
    return losses * weights
