"""The networks of the MADDPG family."""

from typing import Any

import torch as th

from sb3_marl.agents import Team
from sb3_marl.base.front_ends import aliases_of
from sb3_marl.base.policy import Sharing
from sb3_marl.base.value_policies import ActorCriticPolicy
from sb3_marl.batches import Observations
from sb3_marl.checks import check_flag
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.heads import packed_actions


class MlpPolicy(ActorCriticPolicy):
    """Deterministic actors, critics, and the targets of both.

    :param act_with_target: act with the target actors, in training and in ``predict``.
    """

    actor_target: Actors

    def __init__(self, team: Team, sharing: Sharing, *, act_with_target: bool = False, **kwargs: Any) -> None:
        super().__init__(team, sharing, **kwargs)
        check_flag("act_with_target", act_with_target)
        self.act_with_target = act_with_target

    def build_for_training(self) -> None:
        self._build_critics(with_targets=("actor", "critic"))

    @property
    def acting_actor(self) -> Actors:
        return self.actor_target if self.act_with_target and self.can_train else self.actor

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        outputs = self.acting_actor.forward(observations)
        return [
            packed_actions(block.action, output, mask, sample, generator)
            for block, output, mask in zip(self.team.blocks, outputs, observations.masks, strict=True)
        ]


POLICIES = aliases_of(MlpPolicy)
