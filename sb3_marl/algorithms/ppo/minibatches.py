"""A rollout as the tensors of PPO's updates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.algorithms.ppo.policies import MlpPolicy
from sb3_marl.batches import Observations, action_tensors, batch_last, split_batch
from sb3_marl.buffers.rollouts import MEMORIES, STARTS
from sb3_marl.losses import standardized


class Minibatch(NamedTuple):
    #: Normalised
    observations: Observations
    actions: list[th.Tensor]
    #: The arguments of the actors' and the critics' ``Memory``, if either has an LSTM
    memories: list[list[th.Tensor]]
    #: ``[agents, batch]``, as are the rest
    log_probs: th.Tensor
    advantages: th.Tensor
    #: In the critics' units: the returns, and what the critics put out during the rollout
    targets: th.Tensor
    outputs: th.Tensor


def minibatches_of(
    drawn: dict[str, np.ndarray], count: int, policy: MlpPolicy, normalize_advantage: bool
) -> Iterator[Minibatch]:
    """From a ``RolloutBuffer``'s draw of ``count`` minibatches."""
    device, observations = policy.device, policy.normalized(policy.tensors(drawn))
    log_probs, advantages, returns, outputs = (
        batch_last(drawn[key], device) for key in ("log_probs", "advantages", "returns", "outputs")
    )
    if normalize_advantage:
        values, present = (tensor.unflatten(1, (count, -1)) for tensor in (advantages, observations.present))
        advantages = standardized(values, present, policy.actor.group_of_agent).flatten(1)
    starts = th.as_tensor(drawn[STARTS], device=device)
    memories = [[batch_last(drawn[name], device), starts] for name in MEMORIES if any(policy.memory_sizes)]
    actions = action_tensors(policy.team, drawn["actions"], device)
    whole = Minibatch(observations, actions, memories, log_probs, advantages, policy.to_critic_units(returns), outputs)
    yield from split_batch(whole, count)
