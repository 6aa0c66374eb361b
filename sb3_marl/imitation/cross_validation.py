"""An ensemble of discriminators, which are weighted by their cross-validated loss.

A few demonstrations are easy to tell from a learner by what no agent controls, such as where the landmarks lie. A
discriminator that does so gives no reward for skill in a new episode. So the episodes are split into two folds::

                  fold 0's steps     fold 1's steps
    members 0     learn from them    are tested
    members 1     are tested         learn from them

    logit = bias + sum over members of weight * (the mean of its logits in the two folds)

The weights learn from the tests alone. This is stacked generalization, with two-fold cross-validation.

Once the learner has picked up a skill, its latest steps no longer show that the skill matters, and chance differences
from the demonstrations would take over the reward. So the members that see pairs of features mostly learn against the
learner's first steps. The member that sees the whole step learns against the whole buffer, which is mostly the latest
steps, and adds what the pairs miss.
"""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_marl.buffers.store import Arrays
from sb3_marl.imitation.discriminator_trainer import (
    DiscriminatorTrainer,
    TrainerState,
    expert_labels,
    make_discriminators,
)
from sb3_marl.imitation.member_weights import MemberWeights
from sb3_marl.imitation.steps import ACTIONS, ExpertSteps
from sb3_marl.networks.imitation_losses import NEUTRAL_LOGIT, discriminator_loss
from sb3_marl.networks.losses import weighted
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.pair_discriminators import PairDiscriminators, Peers, TeamPairDiscriminators, blocks_as_groups
from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.roster import AgentID, JointObservation
from sb3_marl.spaces.tensors import Observations, action_tensors, observation_tensors
from sb3_marl.spaces.views import Side
from sb3_marl.training.updater import Loss

#: The learning rates of the pairs and of the weights, as multiples of the networks'. Both have far to move.
_PAIR_RATE = 20
_WEIGHT_RATE = 3
#: Keeps a peak from growing without end where it parts the two sides.
_HEIGHT_PENALTY = 3e-4
#: The share of the pairs' batches that is drawn from the learner's first steps.
_EARLY_SHARE_OF_BATCH = 0.8
#: How far one update moves the agents' neutral logits, which are moving averages.
_NEUTRAL_RATE = 0.1


class CrossValidatedTrainer(DiscriminatorTrainer):
    """Has a member for each pair of an agent's features, one for each pair over its peers, and one for its step."""

    _first_steps_share = 0.02

    def _build_networks(self, groups: Sequence[Group], net_arch: Sequence[int], learning_rate: float) -> None:
        roster = self.roster
        experts = self.experts
        peers = Peers(roster, experts.has_peers)
        # Peers' features are compared, so they need the same units.
        self.team_normalizer = ObservationNormalizer(roster, blocks_as_groups(roster), with_state=False)
        self.team_normalizer.update(experts.store.arrays)
        self.team_normalizer.refresh()

        steps = observation_tensors(roster, experts.store.arrays, th.device("cpu"))
        #: For each fold: the agents' own pairs, and the teams' if anyone has peers.
        self.pairs = [[PairDiscriminators(roster, groups, self.normalizer.forward(steps))] for _ in ExpertSteps.FOLDS]
        n_pairs = self.pairs[0][0].n_pairs
        n_team_pairs = n_pairs if experts.has_peers.any() else 0
        if n_team_pairs:
            for pairs in self.pairs:
                pairs.append(TeamPairDiscriminators(roster, peers, self.team_normalizer.forward(steps)))
        self.pair_weights = MemberWeights(groups, peers, experts.n_independent, n_pairs, n_team_pairs)
        self.wholes = [make_discriminators(roster, groups, net_arch) for _ in ExpertSteps.FOLDS]
        self.whole_weights = MemberWeights(groups, peers, experts.n_independent, n_own=1)

        # The plain lists are typed, and this one makes their networks part of the module.
        self.members = nn.ModuleList([*self.pairs[0], *self.pairs[1], *self.wholes])
        self.to(self.device)
        self._add_optimizer("pair weights", self.pair_weights, _WEIGHT_RATE * learning_rate)
        self._add_optimizer("discriminator weights", self.whole_weights, _WEIGHT_RATE * learning_rate)
        for fold in ExpertSteps.FOLDS:
            self._add_optimizer(f"pairs {fold}", nn.ModuleList(self.pairs[fold]), _PAIR_RATE * learning_rate)
            self._add_optimizer(f"discriminator {fold}", self.wholes[fold], learning_rate)

    def forward(self, observation: JointObservation, actions: np.ndarray) -> th.Tensor:
        inputs = self._standardised(observation)
        pair_logits = (self._pair_logits(0, inputs) + self._pair_logits(1, inputs)) / 2
        whole_logits = (self._whole_logits(0, inputs, actions) + self._whole_logits(1, inputs, actions)) / 2
        return self.pair_weights.forward(pair_logits) + self.whole_weights.forward(whole_logits)

    def update(self, batch_size: int, rng: np.random.Generator, timestep: int) -> None:
        """Draw the experts' steps from one fold. Its members learn from them, and the other's are tested on them."""
        fold = int(rng.integers(2))
        self._updater.timestep = timestep
        rows = self._mostly_early_rows(batch_size, rng)
        batch = self._joined(self.experts.sample(batch_size, rng, fold), rows)
        self.normalizer.scale_ignored(batch)
        self._update_pairs(fold, batch)

        rows = self._uniform_rows(batch_size, rng)
        batch = self._joined(self.experts.sample(batch_size, rng, fold), rows)
        self.normalizer.scale_ignored(batch)
        self._update_whole(fold, batch, rng)

    def peers_across(self, sides: Sequence[Side]) -> list[AgentID]:
        for block in self.roster.blocks:
            peers = [agent for agent in block.agents if self.experts.has_peers[self.roster.index[agent]]]
            if any(0 < len(set(peers) & set(side)) < len(peers) for side in sides):
                return peers
        return []

    def get_state(self) -> TrainerState:
        """A run that goes on without its buffers needs the first steps too, since it will take no more like them."""
        state = super().get_state()
        state["first_steps"] = {key: ring[: self._n_early_rows()].copy() for key, ring in self.recent.arrays.items()}
        state["neutral_logits"] = self.neutral_logits.cpu().numpy().copy()
        return state

    def set_state(self, state: TrainerState) -> None:
        super().set_state(state)
        self.neutral_logits.copy_(th.as_tensor(state["neutral_logits"]))
        for key, steps in state["first_steps"].items():
            kept = steps[: self.recent.capacity]
            self.recent.arrays[key][: len(kept)] = kept
            self.n_written[...] = len(kept)

    def _update_pairs(self, fold: int, observation: JointObservation) -> None:
        inputs = self._standardised(observation)
        mask = self._loss_mask(observation)
        with th.no_grad():
            held_out_logits = self._pair_logits(1 - fold, inputs)
        self._update_weights("pair weights", self.pair_weights, held_out_logits, mask)

        # Each pair has a loss of its own. Trained as one sum, the pairs could memorise together.
        losses = discriminator_loss(self._pair_logits(fold, inputs), expert_labels(mask)[:, None]).sum(1)
        for pairs in self.pairs[fold]:
            losses = losses + _HEIGHT_PENALTY * pairs.heights.square().sum(1)[pairs.group_of_agent]
        self._updater.step(f"pairs {fold}", Loss(weighted(losses, self._loss_weights(mask))))
        for pairs in self.pairs[fold]:
            pairs.drop_negative()

    def _update_whole(self, fold: int, batch: Arrays, rng: np.random.Generator) -> None:
        inputs = self._standardised(batch)
        mask = self._loss_mask(batch)
        with th.no_grad():
            held_out_pairs = self._pair_logits(1 - fold, inputs)
            held_out_logits = self._whole_logits(1 - fold, inputs, batch[ACTIONS])
            pair_logits = self.pair_weights.joint_logits(held_out_pairs, mask)
            self._update_neutral_logits(held_out_pairs, held_out_logits, mask)
        self._update_weights("discriminator weights", self.whole_weights, held_out_logits, mask, pair_logits)
        self._updater.step(f"discriminator {fold}", self._mixup_loss(self.wholes[fold], batch, rng))

    def _update_neutral_logits(self, pair_logits: th.Tensor, whole_logits: th.Tensor, mask: th.Tensor) -> None:
        """Centre each agent's reward, so that its mean is an equal share of its peers' joint logit.

        The loss only fixes that joint logit. One peer's own logit may be off by any constant, which would reward it
        for ending its episodes or for dragging them out.
        """
        own = self.pair_weights.forward(pair_logits) + self.whole_weights.forward(whole_logits)
        joint = self.pair_weights.joint_logits(pair_logits, mask) + self.whole_weights.joint_logits(whole_logits, mask)
        n_peers = self.pair_weights.peers.total(mask).clamp(min=1)
        errors = own - (joint - NEUTRAL_LOGIT) / n_peers - self.neutral_logits
        mean_errors = (errors * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        self.neutral_logits += _NEUTRAL_RATE * mean_errors

    def _update_weights(
        self, name: str, weights: MemberWeights, logits: th.Tensor, mask: th.Tensor, others: th.Tensor | float = 0.0
    ) -> None:
        """:param others: the joint logits of the members that these add to."""
        losses = discriminator_loss(weights.joint_logits(logits, mask) + others, expert_labels(mask))
        losses = losses + weights.penalty(logits, mask)
        self._updater.step(name, Loss(weighted(losses, self._loss_weights(mask))))
        weights.drop_negative()

    def _n_early_rows(self) -> int:
        return min(self._n_first_rows, int(self.n_written))

    def _mostly_early_rows(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        rows = self._uniform_rows(batch_size, rng)
        n_early = self._n_early_rows()
        if n_early:
            n_replaced = int(_EARLY_SHARE_OF_BATCH * batch_size)
            rows[:n_replaced] = rng.integers(n_early, size=n_replaced)
        return rows

    def _standardised(self, observation: JointObservation) -> list[Observations]:
        """The observations, standardised for each entry of a fold's ``pairs``."""
        raw = observation_tensors(self.roster, observation, self.device)
        normalizers = [self.normalizer, self.team_normalizer][: len(self.pairs[0])]
        return [normalizer.forward(raw) for normalizer in normalizers]

    def _pair_logits(self, fold: int, inputs: list[Observations]) -> th.Tensor:
        """``[agents, members, batch]``"""
        return th.cat([pairs.forward(own) for pairs, own in zip(self.pairs[fold], inputs, strict=True)], dim=1)

    def _whole_logits(self, fold: int, inputs: list[Observations], actions: np.ndarray) -> th.Tensor:
        """``[agents, 1, batch]``"""
        return self.wholes[fold].forward(inputs[0], action_tensors(self.roster, actions, self.device))[:, None]
