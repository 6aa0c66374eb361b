"""The networks of MASAC."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_marl.agents import Team
from sb3_marl.base.front_ends import aliases_of
from sb3_marl.base.policy import Sharing
from sb3_marl.base.value_policies import ActorCriticPolicy
from sb3_marl.batches import Observations
from sb3_marl.groups import Group, group_numbers
from sb3_marl.networks.actors import Head
from sb3_marl.networks.distributions import distributions_of
from sb3_marl.networks.optimizers import FusedAdam
from sb3_marl.networks.stacks import index_buffer


class Temperatures(nn.Module):
    """The logarithm of the entropy's weight, for each group of actors."""

    group_of_agent: th.Tensor

    def __init__(self, team: Team, groups: Sequence[Group]) -> None:
        super().__init__()
        self.team, self.n_groups = team, len(groups)
        self.logarithm = nn.Parameter(th.zeros(len(groups), 1))
        index_buffer(self, "group_of_agent", group_numbers(groups))

    def forward(self) -> th.Tensor:
        """``[agents, 1]``"""
        return self.logarithm[self.group_of_agent]

    def clip_gradients(self, max_norm: float, norms: Mapping[th.Tensor, float]) -> None:
        """As in SB3, a temperature is not clipped."""


class MlpPolicy(ActorCriticPolicy):
    """Stochastic actors, twin critics with their targets, and temperatures."""

    temperature: Any

    def __init__(self, team: Team, sharing: Sharing, *, n_critics: int = 2, **kwargs: Any) -> None:
        super().__init__(team, sharing, n_critics=n_critics, **kwargs)

    def head(self) -> Head:
        return Head(log_std_init=-0.5, state_dependent_std=True, small=True)

    def build_for_training(self) -> None:
        self._build_critics(with_targets=("critic",))
        self.temperature = Temperatures(self.team, self.sharing.actors).to(self._device)
        # Neither the user's optimiser nor its weight decay suits a temperature.
        self.temperature.optimizer = FusedAdam(self.temperature.parameters())
        self.trained["temperature"] = self.temperature

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        choices = distributions_of(self.team, self.actor.forward(observations), observations)
        return [choice.packed(sample, generator, squash=True) for choice in choices]


POLICIES = aliases_of(MlpPolicy)
