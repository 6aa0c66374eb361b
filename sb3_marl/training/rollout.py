"""A full rollout with its advantages, the minibatches that on-policy updates learn from, and their metrics."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import explained_variance

from sb3_marl.backends.updates import UpdateBackend
from sb3_marl.buffers.batches import Minibatch
from sb3_marl.buffers.samplers import windows
from sb3_marl.buffers.sequences import LIFE_STARTS, LOSS_MASK, Sequences
from sb3_marl.messages.channel import MESSAGE_DRAWS, with_draws
from sb3_marl.networks.losses import standardized
from sb3_marl.policies.on_policy import RolloutPolicy
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, STATE, Roster
from sb3_marl.spaces.tensors import (
    action_tensors,
    batch_last,
    observation_tensors,
    split_batch,
    take_samples,
    to_device,
)
from sb3_marl.training.updater import Metrics

#: How finely a critic resolves values, in its own units. Once a task is solved, advantages are only its errors.
#: Standardised to a deviation of 1, those would move the actors as far as real rewards do, in a random direction.
_CRITIC_RESOLUTION = 0.05
_UPDATES_PER_REDUCTION = 16
#: The columns that reach a minibatch under names of their own, and not in its ``columns``.
_FIELDS = {"actions", "log_probs", "values", "advantages", "returns", LOSS_MASK, LIFE_STARTS, MESSAGE_DRAWS}


class Rollout:
    """The decisions of a finished rollout. Building one moves the policy's value statistics on to their returns."""

    def __init__(
        self,
        sequences: Sequences,
        policy: RolloutPolicy,
        batch_size: int,
        normalize_advantage: bool,
        rng: np.random.Generator,
        backend: UpdateBackend,
    ) -> None:
        self._policy = policy
        self._roster: Roster = policy.roster
        self._ranks = backend.ranks
        self._agreed = backend.agreed
        self._batch_size = batch_size
        self._normalize_advantage = normalize_advantage
        self._rng = rng
        #: The number of joint steps, over all envs.
        self.n_steps = math.prod(sequences.shape)
        length = sequences.shape[1]
        #: The size of all minibatches but an epoch's last. Where agents wait, a rollout's own size varies.
        self.full_batch_size = max(batch_size // length, 1) * length
        if LOSS_MASK not in sequences.steps:
            self.full_batch_size = min(self.full_batch_size, self.n_steps)
        columns = sequences.steps
        flat_shape = (self.n_steps, len(policy.roster.agents))
        self._counted = columns.get(LOSS_MASK, columns[ACTING]).reshape(flat_shape)
        self._values = columns["values"].reshape(flat_shape)
        self._returns = columns["advantages"].reshape(flat_shape) + self._values

        # The old values are converted first, with the statistics that they were predicted under.
        old_values = policy.to_critic_units(batch_last(self._values, policy.device)).T.cpu().numpy()
        if policy.value_moments is not None:
            policy.value_moments.update(self._returns[..., None], self._counted)
            if backend.ranks is not None:
                backend.pool_statistics(policy.value_moments)
            policy.value_moments.refresh()
        more_columns = {
            "returns": self._returns.reshape(columns["values"].shape),
            "values": old_values.reshape(columns["values"].shape),
        }
        for name in columns:
            if name.endswith("_advantages"):  # Those of a declared reward.
                reward = name.removesuffix("_advantages")
                more_columns[f"{reward}_returns"] = columns[name] + columns[f"{reward}_values"]
        self._sequences = sequences._replace(steps=columns | more_columns)

    def minibatches(self, n_epochs: int = 1) -> Iterator[Minibatch]:
        """Passes over the rollout, each in a new random order."""
        per_draw = self._sequences.minibatches_per_draw(self._batch_size)
        if self._ranks is not None:
            # The ranks standardise each draw's advantages together, and may have packed to different widths.
            (per_draw,) = self._agreed([per_draw])
        for _ in range(n_epochs):
            for chosen in self._sequences.draws(self._batch_size, per_draw, self._rng):
                yield from split_batch(self._draw(chosen), len(chosen))

    def pack(self, roster: PackedRoster) -> None:
        """Internal: give packed minibatches."""
        self._roster = roster
        self._sequences = self._sequences.packed(roster)

    def explained_variance(self) -> float:
        if not self._counted.any():
            return math.nan
        return explained_variance(self._values[self._counted], self._returns[self._counted])

    def _draw(self, chosen: np.ndarray) -> Minibatch:
        """Several minibatches end to end, which spares most of the calls.

        A minibatch holds the first step of each of its sequences, then the second, and so on.

        :param chosen: ``[minibatches, sequences]``
        """
        policy = self._policy
        length = self._sequences.shape[1]
        rows = windows(chosen[:, None] * length, length)
        batch: Minibatch = take_samples(self._all_steps, to_device(rows.ravel(), policy.device))
        if self._sequences.rnn_states:
            sequences = to_device(chosen.ravel(), policy.device)
            batch = batch._replace(lstm_inputs=take_samples(self._all_lstm_inputs, sequences))
        if self._normalize_advantage:
            by_minibatch = batch.advantages.unflatten(1, (len(chosen), -1))
            counted = batch.observations.counted.unflatten(1, (len(chosen), -1))
            groups = policy.actor.groups_in(batch.observations)
            advantages = standardized(by_minibatch, counted, groups, self._min_deviation, self._ranks)
            batch = batch._replace(advantages=advantages.flatten(1))
        return batch

    @cached_property
    def _min_deviation(self) -> th.Tensor:
        """``[agents, 1, 1]``: the critics' resolution, in the env's reward units. Without their unit, next to 0."""
        moments = self._policy.value_moments
        if moments is None:
            return th.tensor(th.finfo().tiny, device=self._policy.device)
        return _CRITIC_RESOLUTION / moments.units(self._all_steps.observations)[1][..., None]

    @cached_property
    def _all_steps(self) -> Minibatch:
        """The rollout is normalised and moved to the device once, for all epochs."""
        policy = self._policy
        device = policy.device
        arrays = self._sequences.flat_steps()
        observations = policy.normalized(observation_tensors(self._roster, arrays, device, STATE in arrays))
        if LOSS_MASK in arrays:
            observations = observations._replace(loss_mask=batch_last(arrays[LOSS_MASK], device))
        if MESSAGE_DRAWS in arrays:
            observations = with_draws(observations, batch_last(arrays[MESSAGE_DRAWS], device), policy.message_loss)
        others = [name for name in arrays if name not in _FIELDS and name not in self._roster.fields]
        return Minibatch(
            observations=observations,
            actions=action_tensors(self._roster, arrays["actions"], device),
            lstm_inputs=[],
            old_log_probs=batch_last(arrays.get("log_probs", arrays["values"][:, :0]), device),
            advantages=batch_last(arrays["advantages"], device),
            returns=policy.to_critic_units(batch_last(arrays["returns"], device), observations),
            old_values=batch_last(arrays["values"], device),
            steps=th.arange(self.n_steps, device=device),
            columns={name: batch_last(arrays[name], device, arrays[name].dtype.type) for name in others},
        )

    @cached_property
    def _all_lstm_inputs(self) -> list[list[th.Tensor]]:
        """Their last axis counts sequences, and not steps."""
        device = self._policy.device
        starts = batch_last(self._sequences.steps[LIFE_STARTS].swapaxes(1, 2), device, np.bool_)
        return [[batch_last(state, device), starts] for state in self._sequences.rnn_states.values()]


class MeanMetrics:
    """Each metric's mean over the minibatches of a rollout. They are reduced late, so that updates stay cheap."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[th.Tensor, th.Tensor]]] = defaultdict(list)
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, metrics: Metrics, counted: th.Tensor) -> None:
        for name, values in metrics.items():
            self._waiting[name].append((values, counted))
            if len(self._waiting[name]) == _UPDATES_PER_REDUCTION:
                self._reduce(name)

    def record(self, logger: Logger) -> None:
        for name in list(self._waiting):
            self._reduce(name)
        for name, total in self._sums.items():
            logger.record(f"train/{name}", total / max(self._counts[name], 1))

    def _reduce(self, name: str) -> None:
        waiting = self._waiting.pop(name)
        values = th.cat([values for values, _ in waiting], dim=1)
        counted = th.cat([counted for _, counted in waiting], dim=1)
        self._sums[name] += (values * counted).sum().item()
        self._counts[name] += counted.sum().item()
