"""GAIL's discriminators, with the steps that they learn from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import PRESENT, Block, TeamObservation
from sb3_marl.batches import action_tensors, observation_tensors
from sb3_marl.checks import format_bytes, total_memory
from sb3_marl.groups import Group, group_numbers
from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.losses import discriminator_loss, group_weights, weighted
from sb3_marl.networks.descent import descend
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.extractors import ImageExtractor, extractor_space
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.optimizers import FusedAdam

_ACTIONS = "actions"


class Judge(nn.Module):
    """Observations are standardised by the experts' statistics, which never change."""

    def __init__(
        self,
        experts: ExpertSteps,
        groups: Sequence[Group],
        hidden: Sequence[int],
        learning_rate: float,
        buffer_size: int,
        device: th.device,
    ) -> None:
        super().__init__()
        self.experts, self.team, self.device = experts, experts.team, device
        numbers = np.array(group_numbers(groups))
        #: The agents whose group has demonstrations.
        self.judged = np.isin(numbers, numbers[experts.counts > 0])
        self.normalizer = ObservationNormalizer(self.team, groups, with_state=False)
        self.normalizer.update(experts.observation)
        self.normalizer.refresh()
        self.discriminators = Discriminators(self.team, groups, hidden, _image_extractor)
        self.to(device)
        self.optimizer = FusedAdam(self.discriminators.parameters(), lr=learning_rate)

        examples = experts.observation | {_ACTIONS: experts.actions}
        if (n_bytes := buffer_size * sum(array[0].nbytes for array in examples.values())) > total_memory():
            raise ValueError(
                f"The discriminators' {buffer_size:,} recent steps need {format_bytes(n_bytes)}, more than this "
                "machine's memory. Lower GAILRewardWrapper's buffer_size."
            )
        #: A ring of the learner's latest steps, and how many have been written to it.
        self.recent = {key: np.zeros((buffer_size, *a.shape[1:]), a.dtype) for key, a in examples.items()}
        self.n_written = np.zeros((), np.int64)

    def forward(self, observation: TeamObservation, actions: np.ndarray, training: bool = False) -> th.Tensor:
        """``[agents, batch]`` logits."""
        observations = self.normalizer.forward(observation_tensors(self.team, observation, self.device))
        return self.discriminators.forward(observations, action_tensors(self.team, actions, self.device), training)

    def remember(self, observation: TeamObservation, actions: np.ndarray) -> None:
        rows = (self.n_written + np.arange(len(actions))) % len(self.recent[_ACTIONS])
        for key, ring in self.recent.items():
            ring[rows] = actions if key == _ACTIONS else observation[key]
        self.n_written += len(actions)

    def update(self, batch_size: int, rng: np.random.Generator, timestep: int) -> dict[str, float]:
        """One step on a batch from each side. Returns what there is to log."""
        expert, expert_actions = self.experts.sample(batch_size, rng)
        rows = rng.integers(min(int(self.n_written), len(self.recent[_ACTIONS])), size=batch_size)
        both = {key: np.concatenate([expert[key], self.recent[key][rows]]) for key in expert}
        logits = self.forward(both, np.concatenate([expert_actions, self.recent[_ACTIONS][rows]]), training=True)
        counted = th.as_tensor((both[PRESENT] & self.judged).T, dtype=th.float32, device=self.device)
        losses, accuracies = [], []
        for is_expert, side, flags in zip((True, False), logits.chunk(2, 1), counted.chunk(2, 1), strict=True):
            weights = group_weights(flags, self.discriminators.group_of_agent)
            losses.append(weighted(discriminator_loss(side, is_expert), weights))
            accuracies.append(float((((side > 0) == is_expert) * flags).sum() / flags.sum().clamp(min=1)))
        loss = descend("discriminator", [self.discriminators], self.optimizer, th.cat(losses, 1), None, timestep)
        return {"loss": loss, "expert_accuracy": accuracies[0], "learner_accuracy": accuracies[1]}

    def get_state(self) -> dict[str, Any]:
        """Weights and Adam's moments, as arrays."""
        moments = self.optimizer.state_dict()["state"]
        return {
            "weights": _arrays(self.discriminators.state_dict()),
            "moments": {i: _arrays(m) for i, m in moments.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        own = self.discriminators.state_dict()
        if {name: w.shape for name, w in state["weights"].items()} != {name: w.shape for name, w in own.items()}:
            raise ValueError(
                "The saved discriminators do not fit this GAILRewardWrapper. Build it with the same "
                "discriminator_groups and net_arch."
            )
        self.discriminators.load_state_dict(_tensors(state["weights"]))
        moments = {index: _tensors(entry) for index, entry in state["moments"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def _image_extractor(block: Block) -> nn.Module | None:
    return ImageExtractor(extractor_space(block.observation)) if block.observation.image_shapes else None


def _arrays(tensors: dict[str, th.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, th.Tensor]:
    return {name: th.tensor(array) for name, array in arrays.items()}
