"""The policy of MASAC."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_marl.networks.heads import Distribution, GaussianHead, Head, distributions_of
from sb3_marl.networks.layers import index_buffer, join
from sb3_marl.policies.off_policy import ActorCriticPolicy
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.tensors import Observations


class Temperatures(nn.Module):
    """The logarithm of the entropy's weight, for each group of actors."""

    takes_packed_batches = True
    group_of_agent: th.Tensor

    def __init__(self, groups: Sequence[Group], first_logarithm: float) -> None:
        super().__init__()
        self.n_groups = len(groups)
        self.logarithm = nn.Parameter(th.full((len(groups), 1), first_logarithm))
        index_buffer(self, "group_of_agent", group_numbers(groups))

    def forward(self, observations: Observations | None = None) -> th.Tensor:
        """``[agents, 1]``, for the rows of these observations if they are packed."""
        return self.logarithm[
            self.group_of_agent if observations is None else observations.for_rows(self.group_of_agent)
        ]

    def clip_gradients(self, max_norm: float) -> None:
        """As in SB3, a temperature is not clipped."""


class SacPolicy(ActorCriticPolicy):
    """Stochastic actors whose continuous values are squashed by tanh, and twin critics."""

    n_critics = 2
    temperature: Temperatures

    def make_head(self) -> Head:
        return GaussianHead(state_dependent_std=True)

    def distributions(self, observations: Observations, training: bool = False) -> list[Distribution]:
        return distributions_of(self.roster, self.actor(observations, training), observations)

    def sample(
        self, distributions: list[Distribution], noise: th.Generator, relaxed: bool = False
    ) -> tuple[list[th.Tensor], th.Tensor]:
        """Actions for a critic, and their ``[agents, batch]`` entropy. Relaxed choices can be differentiated."""
        samples = [distribution.squashed_sample(noise, relaxed) for distribution in distributions]
        return [actions for actions, _ in samples], join([entropy for _, entropy in samples])
