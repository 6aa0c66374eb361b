"""GAIL's discriminators, with the steps that they learn from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.extractors import ImageExtractor, extractor_space
from sb3_marl.networks.losses import discriminator_loss, group_weights, weighted
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.optimizers import FusedAdam
from sb3_marl.networks.stacks import EncoderFactory
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.roster import PRESENT, Block, JointObservation
from sb3_marl.spaces.tensors import Observations, action_tensors, batch_last, observation_tensors
from sb3_marl.training.updater import Loss, Updater
from sb3_marl.utils.validation import format_bytes, total_memory

_ACTIONS = "actions"


class DiscriminatorTrainer(nn.Module):
    """Observations are standardised by the experts' statistics, which never change.

    A feature that the experts hold constant may be just what gives a learner away. It takes its scale from the first
    batch in which the learner departs from that constant.
    """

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
        self.experts, self.roster, self.device = experts, experts.roster, device
        numbers = np.array(group_numbers(groups))
        #: The agents whose group has demonstrations.
        self.judged = np.isin(numbers, numbers[experts.counts > 0])
        self._n_judged_groups = len(set(numbers[self.judged]))
        self.normalizer = ObservationNormalizer(self.roster, groups, with_state=False)
        self.normalizer.update(experts.observation)
        self.normalizer.refresh()
        self.discriminators = Discriminators(self.roster, groups, hidden, EncoderFactory(_image_extractor))
        self.to(device)
        self.optimizer = FusedAdam(self.discriminators.parameters(), lr=learning_rate)
        self._updater = Updater(self.roster.agents)
        self._updater.add_optimizer("discriminator", self.optimizer, [self.discriminators])

        examples = experts.observation | {_ACTIONS: experts.actions}
        if (n_bytes := buffer_size * sum(array[0].nbytes for array in examples.values())) > total_memory():
            raise ValueError(
                f"The discriminators' {buffer_size:,} recent steps need {format_bytes(n_bytes)}, more than this "
                "machine's memory. Lower GAILRewardWrapper's buffer_size."
            )
        #: A ring of the learner's latest steps, and how many have been written to it.
        self.recent = {key: np.zeros((buffer_size, *a.shape[1:]), a.dtype) for key, a in examples.items()}
        self.n_written = np.zeros((), np.int64)

    def forward(self, observation: JointObservation, actions: np.ndarray) -> th.Tensor:
        """``[agents, batch]`` logits."""
        return self.discriminators.forward(*self._tensors(observation, actions))

    def remember(self, observation: JointObservation, actions: np.ndarray) -> None:
        rows = (self.n_written + np.arange(len(actions))) % len(self.recent[_ACTIONS])
        for key, ring in self.recent.items():
            ring[rows] = actions if key == _ACTIONS else observation[key]
        self.n_written += len(actions)

    def update(self, batch_size: int, rng: np.random.Generator, timestep: int) -> None:
        """One step on a batch from each side.

        A new learner differs from the experts in every way, and a plain classifier then pays it the same for
        everything. So half of its actions are judged in the experts' situations, and each step is blended with one of
        the other side, label and all (Zhang et al. 2018, arXiv 1710.09412). The reward then slopes towards the experts.
        """
        both, actions = self._both_sides(batch_size, rng, n_transplanted=batch_size // 2)
        self.normalizer.scale_ignored(both)
        observations, tensors = self._tensors(both, actions)
        counted = self._counted(both)
        shares = th.as_tensor(rng.uniform(0, 0.5, 2 * batch_size), dtype=th.float32, device=self.device)
        shares = shares * counted.roll(batch_size, 1)

        def blended(values: th.Tensor, block: Block) -> th.Tensor:
            return values.lerp(values.roll(batch_size, -1), shares[block.rows, None])

        vectors, tensors = (list(map(blended, part, self.roster.blocks)) for part in (observations.vectors, tensors))
        logits = self.discriminators.forward(observations._replace(vectors=vectors), tensors, training=True)
        expertness = th.cat([1 - shares[:, :batch_size], shares[:, batch_size:]], dim=1)
        losses = weighted(discriminator_loss(logits, expertness), self._weights(counted))
        self._updater.timestep = timestep
        self._updater.step("discriminator", Loss(losses))

    @th.no_grad()
    def measure(self, batch_size: int) -> dict[str, float]:
        """The loss and accuracies on steps as they are. It draws nothing from training's generator."""
        both, actions = self._both_sides(batch_size, np.random.default_rng(0))
        logits, counted = self.forward(both, actions), self._counted(both)
        is_expert = th.arange(2 * batch_size, device=self.device).expand_as(logits) < batch_size
        loss = weighted(discriminator_loss(logits, is_expert.float()), self._weights(counted)).sum()
        right = ((logits > 0) == is_expert) * counted
        expert, learner = (
            r.sum() / c.sum().clamp(min=1) for r, c in zip(right.chunk(2, 1), counted.chunk(2, 1), strict=True)
        )
        return {
            "loss": loss.item() / self._n_judged_groups,
            "expert_accuracy": expert.item(),
            "learner_accuracy": learner.item(),
        }

    def _both_sides(
        self, batch_size: int, rng: np.random.Generator, n_transplanted: int = 0
    ) -> tuple[JointObservation, np.ndarray]:
        """The experts' steps, then the learner's, whose first ones get the experts' observations."""
        expert, expert_actions = self.experts.sample(batch_size, rng)
        rows = rng.integers(min(int(self.n_written), len(self.recent[_ACTIONS])), size=batch_size)
        both = {key: np.concatenate([expert[key], self.recent[key][rows]]) for key in expert}
        for block in self.roster.blocks:
            for key in block.keys.values():
                shown = self.experts.counts[block.rows] > 0
                both[key][batch_size : batch_size + n_transplanted, shown] = expert[key][:n_transplanted, shown]
        return both, np.concatenate([expert_actions, self.recent[_ACTIONS][rows]])

    def _tensors(self, observation: JointObservation, actions: np.ndarray) -> tuple[Observations, list[th.Tensor]]:
        observations = self.normalizer.forward(observation_tensors(self.roster, observation, self.device))
        return observations, action_tensors(self.roster, actions, self.device)

    def _counted(self, both: JointObservation) -> th.Tensor:
        return batch_last(both[PRESENT] & self.judged, self.device)

    def _weights(self, counted: th.Tensor) -> th.Tensor:
        """Each side is a mean of its own."""
        return th.cat([group_weights(side, self.discriminators.group_of_agent) for side in counted.chunk(2, 1)], dim=1)

    def get_state(self) -> dict[str, Any]:
        """Weights, statistics and Adam's moments, as arrays."""
        moments = self.optimizer.state_dict()["state"]
        return {
            "weights": _arrays(self.state_dict()),
            "moments": {i: _arrays(m) for i, m in moments.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        if {name: w.shape for name, w in state["weights"].items()} != {name: w.shape for name, w in own.items()}:
            raise ValueError(
                "The saved discriminators do not fit this GAILRewardWrapper. Build it with the same "
                "discriminator_groups and net_arch."
            )
        self.load_state_dict(_from_arrays(state["weights"]))
        moments = {index: _from_arrays(entry) for index, entry in state["moments"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def _image_extractor(block: Block) -> nn.Module | None:
    return ImageExtractor(extractor_space(block.observation)) if block.observation.image_shapes else None


def _arrays(tensors: dict[str, th.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def _from_arrays(arrays: dict[str, np.ndarray]) -> dict[str, th.Tensor]:
    return {name: th.tensor(array) for name, array in arrays.items()}
