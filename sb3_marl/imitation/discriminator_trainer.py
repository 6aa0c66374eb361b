"""GAIL's discriminators, with the steps that they learn from."""

from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.buffers.samplers import uniform
from sb3_marl.buffers.store import Arrays, Store, columns_of
from sb3_marl.imitation.steps import ACTIONS, ExpertSteps
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.extractors import ImageExtractor, extractor_space
from sb3_marl.networks.imitation_losses import NEUTRAL_LOGIT, discriminator_loss
from sb3_marl.networks.layers import index_buffer
from sb3_marl.networks.losses import group_weights, weighted
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.sizes import check_weights_fit, mlp_weights
from sb3_marl.networks.stacks import EncoderFactory
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.roster import ACTING, AgentID, Block, JointObservation, Roster
from sb3_marl.spaces.tensors import Observations, action_tensors, batch_last, observation_tensors
from sb3_marl.spaces.views import Side
from sb3_marl.training.updater import Loss, Updater
from sb3_marl.utils.validation import listing

_OPTIMIZER = "discriminator"


class TrainerState(TypedDict):
    #: The networks' weights and the observation statistics.
    weights: dict[str, np.ndarray]
    #: Adam's state, by the index of the parameter among those of all optimisers.
    moments: dict[int, dict[str, np.ndarray]]
    #: Only for an ensemble: the learner's first steps.
    first_steps: NotRequired[dict[str, np.ndarray]]
    #: Only for an ensemble: each agent's neutral logit.
    neutral_logits: NotRequired[np.ndarray]


class DiscriminatorTrainer(nn.Module):
    """Trains discriminators to tell the experts' steps from the learner's.

    Observations are standardised by the experts' statistics, which never change.

    A feature that the experts hold constant may be just what gives a learner away. It takes its scale from the first
    batch in which the learner departs from that constant.
    """

    group_of_agent: th.Tensor
    #: ``[agents, 1]``: the logit that a learner gets if it cannot be told from its expert.
    neutral_logits: th.Tensor
    #: The share of the buffer that keeps the learner's first steps for good.
    _first_steps_share = 0.0

    def __init__(
        self,
        experts: ExpertSteps,
        groups: Sequence[Group],
        net_arch: Sequence[int],
        learning_rate: float,
        buffer_size: int,
        device: th.device,
    ) -> None:
        super().__init__()
        self.experts = experts
        self.roster = experts.roster
        self.device = device
        group_of_agent = np.array(group_numbers(groups))
        #: For each agent, whether its group has demonstrations.
        self.imitates = np.isin(group_of_agent, group_of_agent[experts.counts > 0])
        self._n_imitating_groups = len(set(group_of_agent[self.imitates]))
        self.normalizer = ObservationNormalizer(self.roster, groups, with_state=False)
        self.normalizer.update(experts.store.arrays)
        self.normalizer.refresh()
        index_buffer(self, "group_of_agent", group_of_agent)
        self.register_buffer("neutral_logits", th.full((len(self.roster), 1), NEUTRAL_LOGIT), persistent=False)
        self._updater = Updater(self.roster.agents)
        self._build_networks(groups, net_arch, learning_rate)

        columns = columns_of(experts.store.arrays)
        #: The learner's steps. The rows after its first steps are a ring.
        self.recent = Store(buffer_size, columns, "The discriminators' buffer", "GAILRewardWrapper's buffer_size")
        self._n_first_rows = int(self._first_steps_share * buffer_size)
        #: How many steps have been added. It is an array, so that a checkpoint restores it.
        self.n_written = np.zeros((), np.int64)

    def _build_networks(self, groups: Sequence[Group], net_arch: Sequence[int], learning_rate: float) -> None:
        self.discriminators = make_discriminators(self.roster, groups, net_arch)
        self.to(self.device)
        self._add_optimizer(_OPTIMIZER, self.discriminators, learning_rate)

    def _add_optimizer(self, name: str, network: nn.Module, learning_rate: float) -> None:
        self._updater.add_optimizer(name, FusedAdam(network.parameters(), lr=learning_rate), [network])

    def forward(self, observation: JointObservation, actions: np.ndarray) -> th.Tensor:
        """Return ``[agents, batch]`` logits, which exceed ``neutral_logits`` for steps that look like an expert's."""
        observations, block_actions = self._tensors(observation, actions)
        return self.discriminators.forward(observations, block_actions)

    def check_separable(self, sides: Sequence[Side]) -> None:
        """Refuse sides whose rewards do not follow from their own steps, or that are not rewarded alike."""
        groups = {tuple(self.group_of_agent[[self.roster.index[agent] for agent in side]].tolist()) for side in sides}
        if len(groups) > 1:
            raise ValueError(
                f"{listing(sides)} share a model, whose replay buffer does not tell them apart, but have their own "
                "discriminators. Pass discriminator_groups='shared' to GAILRewardWrapper, or share_sides=False."
            )
        if peers := self.peers_across(sides):
            raise ValueError(
                f"GAIL's ensemble scores {listing(peers)} together, but each side's replay buffer holds only its "
                "own agents. Pass discriminators='whole' to GAILRewardWrapper, or use an on-policy algorithm."
            )

    def peers_across(self, sides: Sequence[Side]) -> list[AgentID]:
        """Agents that are scored together, although one of these sides holds only some of them."""
        return []

    def add(self, step: Arrays) -> None:
        """Store one step of all envs."""
        numbers = self.n_written + np.arange(len(step[ACTIONS]))
        n_first = self._n_first_rows
        rows = np.where(numbers < n_first, numbers, n_first + (numbers - n_first) % (self.recent.capacity - n_first))
        for key, column in self.recent.arrays.items():
            column[rows] = step[key]
        self.n_written += len(rows)

    def update(self, batch_size: int, rng: np.random.Generator, timestep: int) -> None:
        """Take one gradient step, on a batch of the experts' steps and a batch of the learner's."""
        batch = self._sample(batch_size, rng)
        self.normalizer.scale_ignored(batch)
        self._updater.timestep = timestep
        self._updater.step(_OPTIMIZER, self._mixup_loss(self.discriminators, batch, rng))

    def _mixup_loss(self, discriminators: Discriminators, batch: Arrays, rng: np.random.Generator) -> Loss:
        """The cross-entropy on a batch from ``_sample``, which this overwrites.

        A new learner differs from the experts in every way, and a plain classifier then gives it the same reward for
        everything. So half of its actions are paired with the experts' observations, and each step is blended with one
        of the other side, label and all (mixup: Zhang et al. 2018, arXiv 1710.09412). The reward then slopes towards
        the experts.
        """
        batch_size = len(batch[ACTIONS]) // 2
        n_paired = batch_size // 2
        for block in self.roster.blocks:
            has_expert = self.experts.counts[block.rows] > 0
            for key in block.keys.values():
                batch[key][batch_size : batch_size + n_paired, has_expert] = batch[key][:n_paired, has_expert]
        observations, block_actions = self._tensors(batch, batch[ACTIONS])
        loss_mask = self._loss_mask(batch)

        # Rolling by batch_size puts each step opposite its partner from the other side. Absent partners get no share.
        partner_shares = th.as_tensor(rng.uniform(0, 0.5, 2 * batch_size), dtype=th.float32, device=self.device)
        partner_shares = partner_shares * loss_mask.roll(batch_size, 1)

        def mixup(by_block: list[th.Tensor]) -> list[th.Tensor]:
            return [
                values.lerp(values.roll(batch_size, -1), partner_shares[block.rows, None])
                for values, block in zip(by_block, self.roster.blocks, strict=True)
            ]

        observations = observations._replace(vectors=mixup(observations.vectors))
        logits = discriminators.forward(observations, mixup(block_actions), training=True)
        labels = th.cat([1 - partner_shares[:, :batch_size], partner_shares[:, batch_size:]], dim=1)
        return Loss(weighted(discriminator_loss(logits, labels), self._loss_weights(loss_mask)))

    @th.no_grad()
    def measure(self, batch_size: int) -> dict[str, float]:
        """Return the loss and the accuracies, without mixup. This draws nothing from training's generator."""
        batch = self._sample(batch_size, np.random.default_rng(0))
        logits = self.forward(batch, batch[ACTIONS])
        loss_mask = self._loss_mask(batch)
        labels = expert_labels(logits)
        loss = weighted(discriminator_loss(logits, labels), self._loss_weights(loss_mask)).sum()
        is_correct = (logits > self.neutral_logits) == labels.bool()

        def accuracy(side: slice) -> float:
            mask = loss_mask[:, side]
            return (mask[is_correct[:, side]].sum() / mask.sum().clamp(min=1)).item()

        return {
            "loss": loss.item() / self._n_imitating_groups,
            "expert_accuracy": accuracy(slice(0, batch_size)),
            "learner_accuracy": accuracy(slice(batch_size, None)),
        }

    def _sample(self, batch_size: int, rng: np.random.Generator) -> Arrays:
        """Return ``batch_size`` of the experts' steps, followed by as many of the learner's."""
        return self._joined(self.experts.sample(batch_size, rng), self._uniform_rows(batch_size, rng))

    def _joined(self, expert_steps: Arrays, rows: np.ndarray) -> Arrays:
        """Return the experts' steps, followed by these rows of the learner's."""
        learner_steps = self.recent.take(rows, expert_steps)
        return {key: np.concatenate([expert_steps[key], learner_steps[key]]) for key in expert_steps}

    def _uniform_rows(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        return uniform(min(int(self.n_written), self.recent.capacity), batch_size, rng)

    def _tensors(self, observation: JointObservation, actions: np.ndarray) -> tuple[Observations, list[th.Tensor]]:
        observations = self.normalizer.forward(observation_tensors(self.roster, observation, self.device))
        return observations, action_tensors(self.roster, actions, self.device)

    def _loss_mask(self, observation: JointObservation) -> th.Tensor:
        """Return ``[agents, batch]``: 1 where an agent acts and has an expert to imitate, and 0 elsewhere."""
        return batch_last(observation[ACTING] & self.imitates, self.device)

    def _loss_weights(self, loss_mask: th.Tensor) -> th.Tensor:
        """The experts' half and the learner's are averaged apart, so that they weigh the same."""
        halves = [group_weights(half, self.group_of_agent) for half in loss_mask.chunk(2, dim=1)]
        return th.cat(halves, dim=1)

    def get_state(self) -> TrainerState:
        moments: dict[int, dict[str, np.ndarray]] = {}
        for optimizer, indices in self._parameter_indices():
            moments |= {indices[own]: _arrays(entry) for own, entry in optimizer.state_dict()["state"].items()}
        return {"weights": _arrays(self.state_dict()), "moments": moments}

    def set_state(self, state: TrainerState) -> None:
        saved_shapes = {name: array.shape for name, array in state["weights"].items()}
        own_shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        if saved_shapes != own_shapes:
            raise ValueError(
                "The saved discriminators do not fit this GAILRewardWrapper. Build it with the same "
                "discriminators, discriminator_groups and net_arch."
            )
        self.load_state_dict(_from_arrays(state["weights"]))
        saved = state["moments"]
        for optimizer, indices in self._parameter_indices():
            moments = {own: _from_arrays(saved[index]) for own, index in enumerate(indices) if index in saved}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def _parameter_indices(self) -> Iterator[tuple[th.optim.Optimizer, range]]:
        """Each optimiser, with the places of its parameters among those of all."""
        start = 0
        for optimizer in self._updater.optimizers.values():
            stop = start + len(optimizer.param_groups[0]["params"])
            yield optimizer, range(start, stop)
            start = stop


def expert_labels(like: th.Tensor) -> th.Tensor:
    """``[agents, batch]``, as ``like`` is: 1 for the first half of a batch, which is the experts'."""
    labels = th.zeros_like(like)
    labels[:, : like.shape[1] // 2] = 1
    return labels


def make_discriminators(roster: Roster, groups: Sequence[Group], net_arch: Sequence[int]) -> Discriminators:
    check_weights_fit(len(groups) * mlp_weights(net_arch), "The discriminators", "Lower GAILRewardWrapper's net_arch.")
    return Discriminators(roster, groups, net_arch, EncoderFactory(_image_extractor))


def _image_extractor(block: Block) -> nn.Module | None:
    return ImageExtractor(extractor_space(block.observation)) if block.observation.image_shapes else None


def _arrays(tensors: dict[str, th.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def _from_arrays(arrays: dict[str, np.ndarray]) -> dict[str, th.Tensor]:
    return {name: th.tensor(array) for name, array in arrays.items()}
