"""A cloning loss that stays in the actors' updates while they learn from GAIL's reward.

A learned reward is only a rough guide, and actors that follow it alone forget what cloning has taught them. A perfect
imitator minimises this term too, and it has no gradient while the actors fit the demonstrations.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_marl.imitation.steps import ACTIONS, CloningSteps
from sb3_marl.spaces.tensors import Observations, RnnSequence, action_tensors, observation_tensors
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.updater import Regularizer


class ExpertBatch(NamedTuple):
    observations: Observations
    actions: list[th.Tensor]
    weight: float


class CloningTerm(Regularizer):
    """:param weight: gives the term's current weight."""

    def __init__(self, model: MultiAgentAlgorithm, experts: CloningSteps, weight: Callable[[], float]) -> None:
        super().__init__(model.policy.actor)
        self._model = model
        self._experts = experts
        self._weight = weight

    def sample(self, batch_size: int) -> ExpertBatch:
        model = self._model
        policy = model.policy
        sequence = None
        if policy.rnn_size:
            rows, sequence = self._draw_sequences(batch_size)
            steps = self._experts.take(rows)
        else:
            steps = self._experts.sample(batch_size, model.rng)
        observations = policy.normalized(observation_tensors(model.roster, steps, model.device))
        observations = policy.with_lost_messages(observations, model.generator)
        actions = action_tensors(model.roster, steps[ACTIONS], model.device)
        return ExpertBatch(observations._replace(sequence=sequence), actions, float(self._weight()))

    def losses(self, batch: ExpertBatch) -> th.Tensor:
        policy = self._model.policy
        losses = policy.cloning_losses_of(policy.actor(batch.observations), batch.observations, batch.actions)
        return batch.weight * policy.actor.averaged(losses, batch.observations)

    def _draw_sequences(self, batch_size: int) -> tuple[np.ndarray, RnnSequence]:
        """``[batch, agents]`` rows of consecutive steps. An LSTM reads each sequence from a blank state."""
        model = self._model
        length = min(model.sequence_length, batch_size)  # type: ignore[attr-defined]
        n_sequences = max(batch_size // length, 1)
        by_agent = []
        for lengths in self._experts.life_lengths:
            first_rows = model.rng.integers(lengths.sum(), size=n_sequences)
            by_agent.append((first_rows + np.arange(length)[:, None]) % lengths.sum())
        rows = np.reshape(by_agent, (len(by_agent), -1)).T
        starts = self._experts.life_starts(rows).T.reshape(-1, length, n_sequences)
        state = th.zeros(len(model.roster), model.policy.rnn_size, n_sequences, device=model.device)
        return rows, RnnSequence(state, th.as_tensor(starts, device=model.device))
