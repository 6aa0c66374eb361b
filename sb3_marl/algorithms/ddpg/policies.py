"""The policies of the MADDPG family."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.heads import greedy_actions, packed_actions, relaxed_actions, sampled_actions
from sb3_marl.policies.base import Sharing
from sb3_marl.policies.encoders import WithEntities, WithEntitiesAndLstm, WithLstm
from sb3_marl.policies.off_policy import ActorCriticPolicy
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.validation import check_flag


class MlpPolicy(ActorCriticPolicy):
    """Deterministic actors: tanh for continuous values, and a softmax for each choice.

    The three methods that end in ``_actions`` turn an actor's outputs into actions for a critic: per block,
    ``[agents, width, batch]``. They differ only for choices.

    :param act_with_target: Acts with the target actors, in training and in ``predict``.
    """

    actor_target: Actors

    def __init__(self, roster: Roster, sharing: Sharing, *, act_with_target: bool = False, **kwargs: Any) -> None:
        super().__init__(roster, sharing, **kwargs)
        check_flag("act_with_target", act_with_target)
        self.act_with_target = act_with_target

    @property
    def acting_actor(self) -> Actors:
        return self.actor_target if self.act_with_target and self.can_train else self.actor

    def _act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        by_block = zip(self.roster.blocks, self.acting_actor(observations), observations.masks, strict=True)
        return [packed_actions(block.action, output, mask, sample, generator) for block, output, mask in by_block]

    def act_on_arrays(self, outputs: ArrayOutputs, sample: bool, generator: th.Generator | None) -> np.ndarray:
        return outputs.packed(sample, generator, squash=True)

    def relaxed_actions(
        self, outputs: list[th.Tensor], observations: Observations, noise: th.Generator
    ) -> list[th.Tensor]:
        """Gumbel-softmax samples, which can be differentiated."""
        by_block = zip(self.roster.blocks, outputs, observations.masks, strict=True)
        return [relaxed_actions(block.action, output, mask, noise) for block, output, mask in by_block]

    def sampled_actions(
        self, outputs: list[th.Tensor], observations: Observations, noise: th.Generator
    ) -> list[th.Tensor]:
        """One-hot samples."""
        by_block = zip(self.roster.blocks, outputs, observations.masks, strict=True)
        return [sampled_actions(block.action, output, mask, noise) for block, output, mask in by_block]

    def greedy_actions(self, outputs: list[th.Tensor], observations: Observations) -> list[th.Tensor]:
        """The likeliest options, one-hot."""
        by_block = zip(self.roster.blocks, outputs, observations.masks, strict=True)
        return [greedy_actions(block.action, output, mask) for block, output, mask in by_block]


class CnnPolicy(MlpPolicy):
    images = "required"


class MultiInputPolicy(MlpPolicy):
    images = "cnn"


class EntityPolicy(WithEntities, MlpPolicy):
    pass


class MlpLstmPolicy(WithLstm, MlpPolicy):
    pass


class CnnLstmPolicy(MlpLstmPolicy):
    images = "required"


class MultiInputLstmPolicy(MlpLstmPolicy):
    pass


class EntityLstmPolicy(WithEntitiesAndLstm, MlpPolicy):
    pass


POLICIES: dict[str, type] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "EntityPolicy": EntityPolicy,
    "MlpLstmPolicy": MlpLstmPolicy,
    "CnnLstmPolicy": CnnLstmPolicy,
    "MultiInputLstmPolicy": MultiInputLstmPolicy,
    "EntityLstmPolicy": EntityLstmPolicy,
}
