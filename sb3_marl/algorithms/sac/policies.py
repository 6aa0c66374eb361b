"""The policies of MASAC."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.networks.distributions import Distribution, distributions_of
from sb3_marl.networks.heads import Head
from sb3_marl.networks.stacks import index_buffer, join
from sb3_marl.policies.base import Sharing
from sb3_marl.policies.encoders import WithEntities, WithEntitiesAndLstm, WithLstm
from sb3_marl.policies.off_policy import ActorCriticPolicy
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


class Temperatures(nn.Module):
    """The logarithm of the entropy's weight, for each group of actors."""

    group_of_agent: th.Tensor

    def __init__(self, groups: Sequence[Group], first_logarithm: float) -> None:
        super().__init__()
        self.n_groups = len(groups)
        self.logarithm = nn.Parameter(th.full((len(groups), 1), first_logarithm))
        index_buffer(self, "group_of_agent", group_numbers(groups))

    def forward(self) -> th.Tensor:
        """``[agents, 1]``"""
        return self.logarithm[self.group_of_agent]

    def clip_gradients(self, max_norm: float) -> None:
        """As in SB3, a temperature is not clipped."""


class MlpPolicy(ActorCriticPolicy):
    """Stochastic actors whose continuous values are squashed by tanh, and twin critics.

    :param n_critics: The number of critics per agent. Targets use the smallest of their values.
    """

    temperature: Temperatures

    def __init__(self, roster: Roster, sharing: Sharing, *, n_critics: int = 2, **kwargs: Any) -> None:
        super().__init__(roster, sharing, n_critics=n_critics, **kwargs)

    def head(self) -> Head:
        return Head(log_std_init=-0.5, state_dependent_std=True, small=True)

    def _act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        distributions = self.distributions(observations)
        return [distribution.packed(sample, generator, squash=True) for distribution in distributions]

    def act_on_arrays(self, outputs: ArrayOutputs, sample: bool, generator: th.Generator | None) -> np.ndarray:
        return outputs.packed(sample, generator, squash=True)

    def distributions(self, observations: Observations, training: bool = False) -> list[Distribution]:
        return distributions_of(self.roster, self.actor(observations, training), observations)

    def sample(
        self, distributions: list[Distribution], noise: th.Generator, relaxed: bool = False
    ) -> tuple[list[th.Tensor], th.Tensor]:
        """Actions for a critic, and their ``[agents, batch]`` entropy. Relaxed choices can be differentiated."""
        samples = [distribution.squashed_sample(noise, relaxed) for distribution in distributions]
        return [actions for actions, _ in samples], join([entropy for _, entropy in samples])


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
