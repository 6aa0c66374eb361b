"""An optional loss that pulls a value up to the return that followed, and never down (Hao et al. 2019)."""

import torch as th

from sb3_marl.networks.losses import return_bound_loss
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.tensors import Batch, ReturnBound


def with_return_bound(batch: Batch, policy: ValuePolicy, weight: float, decay: float, critic_loss: str) -> Batch:
    """:param decay: a return counts by this factor less for each step to the episode's end."""
    if not weight or batch.returns is None or batch.steps_left is None:
        return batch
    bounds = policy.to_critic_units(decay**batch.steps_left * batch.returns)
    # The weight is relative to half the squared error, which is what Huber's loss starts as.
    weight *= 2 if critic_loss == "mse" else 1
    return batch._replace(return_bound=ReturnBound(bounds, batch.steps_left >= 0, weight))


def bound_losses(bound: ReturnBound, q_values: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``, summed over twin critics."""
    losses = [return_bound_loss(q_value, bound.values) * bound.known for q_value in q_values]
    return bound.weight * sum(losses[1:], losses[0])
