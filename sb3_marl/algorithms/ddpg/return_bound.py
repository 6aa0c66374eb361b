"""An optional loss that pulls a value up to the return that followed, and never down (Hao et al. 2019)."""

import numpy as np
import torch as th

from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.losses import return_bound_loss
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.tensors import batch_last


def with_lower_bounds(
    batch: Batch,
    outcomes: tuple[np.ndarray, np.ndarray],
    policy: ValuePolicy,
    weight: float,
    decay: float,
    critic_loss: str,
) -> Batch:
    """The batch with a lower bound for each value, and the bound's weight, which is 0 until the return is known.

    :param outcomes: the returns and the steps left, as from ``ReplayReturns``.
    :param decay: a return counts by this factor less for each step to the episode's end.
    """
    returns, n_steps_left = (batch_last(array, policy.device) for array in outcomes)
    # The weight is relative to half the squared error, which is what Huber's loss starts as.
    weight *= 2 if critic_loss == "mse" else 1
    bounds = policy.to_critic_units(decay**n_steps_left * returns)
    columns = {"return_bounds": bounds, "bound_weights": weight * (n_steps_left >= 0)}
    return batch._replace(columns={**batch.columns, **columns})


def bound_losses(batch: Batch, q_values: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``, summed over twin critics."""
    losses = [return_bound_loss(q_value, batch.columns["return_bounds"]) for q_value in q_values]
    return batch.columns["bound_weights"] * sum(losses[1:], losses[0])
