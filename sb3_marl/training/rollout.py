"""A full rollout with its advantages, and the minibatches that on-policy updates learn from."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance

from sb3_marl.buffers.sequences import LIFE_STARTS, LOSS_MASK, MEMORIES, Sequences
from sb3_marl.networks.losses import standardized
from sb3_marl.policies.on_policy import StochasticPolicy
from sb3_marl.spaces.roster import PRESENT
from sb3_marl.spaces.tensors import Observations, action_tensors, batch_last, split_batch


class Minibatch(NamedTuple):
    """Steps of a rollout. The batch is the last axis."""

    #: Normalised.
    observations: Observations
    #: Per block, ``[agents, width, batch]``: continuous values as they were sampled, then one-hot choices.
    actions: list[th.Tensor]
    #: For the actors and for the critics, the LSTMs' first state and the episode starts. Empty without LSTMs.
    lstm_inputs: list[list[th.Tensor]]
    #: ``[agents, batch]``, as are the next three: the log-probabilities that the actions had when they were taken.
    old_log_probs: th.Tensor
    advantages: th.Tensor
    #: In the critics' units: the returns, and the values that the critics gave during the rollout.
    returns: th.Tensor
    old_values: th.Tensor
    #: ``[batch]``: each step's number within the rollout.
    steps: th.Tensor


class Rollout:
    """The decisions of a finished rollout. Building one moves the policy's value statistics on to their returns."""

    def __init__(
        self,
        sequences: Sequences,
        policy: StochasticPolicy,
        batch_size: int,
        normalize_advantage: bool,
        rng: np.random.Generator,
    ) -> None:
        self._policy = policy
        self._batch_size = batch_size
        self._normalize_advantage = normalize_advantage
        self._rng = rng
        #: The number of joint steps, over all env copies.
        self.n_steps = math.prod(sequences.shape)
        length = sequences.shape[1]
        #: The size of all minibatches but an epoch's last. Where agents wait, a rollout's own size varies.
        self.full_batch_size = max(batch_size // length, 1) * length
        if LOSS_MASK not in sequences.steps:
            self.full_batch_size = min(self.full_batch_size, self.n_steps)
        columns = sequences.steps
        flat_shape = (self.n_steps, len(policy.roster))
        self._counted = columns.get(LOSS_MASK, columns[PRESENT]).reshape(flat_shape)
        self._values = columns["values"].reshape(flat_shape)
        self._returns = columns["advantages"].reshape(flat_shape) + self._values

        # The old values are converted first, with the statistics that they were predicted under.
        old_values = policy.to_critic_units(batch_last(self._values, policy.device)).T.cpu().numpy()
        if policy.value_moments is not None:
            policy.value_moments.update(self._returns[..., None], self._counted)
            policy.value_moments.refresh()
        more_columns = {
            "returns": self._returns.reshape(columns["values"].shape),
            "values": old_values.reshape(columns["values"].shape),
            "steps": np.arange(self.n_steps).reshape(sequences.shape),
        }
        self._sequences = sequences._replace(steps=columns | more_columns)

    def minibatches(self, n_epochs: int = 1) -> Iterator[Minibatch]:
        """Passes over the rollout, each in a new random order."""
        for _ in range(n_epochs):
            for arrays, n_minibatches in self._sequences.draws(self._batch_size, self._rng):
                yield from split_batch(self._tensors(arrays, n_minibatches), n_minibatches)

    def explained_variance(self) -> float:
        if not self._counted.any():
            return math.nan
        return explained_variance(self._values[self._counted], self._returns[self._counted])

    def _tensors(self, arrays: dict[str, np.ndarray], n_minibatches: int) -> Minibatch:
        """Several minibatches end to end. Converting them together spares most of the calls."""
        policy = self._policy
        device = policy.device
        observations = policy.normalized(policy.tensors(arrays))
        if LOSS_MASK in arrays:
            observations = observations._replace(loss_mask=batch_last(arrays[LOSS_MASK], device))
        advantages = batch_last(arrays["advantages"], device)
        if self._normalize_advantage:
            by_minibatch = advantages.unflatten(1, (n_minibatches, -1))
            counted = observations.counted.unflatten(1, (n_minibatches, -1))
            advantages = standardized(by_minibatch, counted, policy.actor.group_of_agent).flatten(1)
        lstm_inputs = []
        if any(policy.memory_sizes):
            starts = th.as_tensor(arrays[LIFE_STARTS], device=device)
            lstm_inputs = [[batch_last(arrays[name], device), starts] for name in MEMORIES]
        return Minibatch(
            observations=observations,
            actions=action_tensors(policy.roster, arrays["actions"], device),
            lstm_inputs=lstm_inputs,
            old_log_probs=batch_last(arrays["log_probs"], device),
            advantages=advantages,
            returns=policy.to_critic_units(batch_last(arrays["returns"], device)),
            old_values=batch_last(arrays["values"], device),
            steps=th.as_tensor(arrays["steps"], device=device),
        )
