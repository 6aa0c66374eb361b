"""The policies of algorithms that learn action values from replay."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import Team
from sb3_marl.base.policy import Sharing, TeamPolicy
from sb3_marl.batches import Observations
from sb3_marl.checks import check_count, check_flag
from sb3_marl.groups import Group, View, group_numbers
from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics


class ValuePolicy(TeamPolicy):
    """:param batch_norm: BatchNorm after each hidden layer. Acting and targets use its running statistics.
    :param normalize_rewards: values are learned for rewards divided by their running root mean square.
    """

    reward_moments: Moments | None
    #: The networks that have an ``optimizer``, by the name of their loss.
    trained: dict[str, Any]
    #: Pairs of an online network and its target.
    followed: list[tuple[nn.Module, nn.Module]]

    def __init__(
        self, team: Team, sharing: Sharing, *, batch_norm: bool = False, normalize_rewards: bool = True, **kwargs: Any
    ) -> None:
        check_flag("normalize_rewards", normalize_rewards)
        self._batch_norm, self.normalize_rewards = batch_norm, normalize_rewards
        super().__init__(team, sharing, **kwargs)

    @abstractmethod
    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """``[agents, batch]``, in the critics' units."""

    @property
    def value_moments(self) -> Moments | None:
        return self.reward_moments

    def to_critic_units(self, rewards: th.Tensor) -> th.Tensor:
        return rewards if self.reward_moments is None else rewards * self.reward_moments.scale[:, 0]

    def to_reward_units(self, values: th.Tensor) -> th.Tensor:
        return values if self.reward_moments is None else self.reward_moments.unnormalized(values)

    def refresh_statistics(self) -> None:
        for statistics in (self.normalizer, self.reward_moments):
            if statistics is not None:
                statistics.refresh()

    def add_trained(self, name: str, network: Any) -> None:
        network.to(self._device).optimizer = self.make_optimizer(network)
        self.trained[name] = network

    def _start_training(self, with_targets: Sequence[str], equally_scaled: Sequence[Group]) -> None:
        """:param with_targets: the names of the networks that get a target."""
        self.trained, self.followed = {}, []
        # The team and its blocks describe a network and are no part of it, so a copy refers to the same ones.
        for name in with_targets:
            shared = {id(description): description for description in (self.team, *self.team.blocks)}
            self.add_module(f"{name}_target", copy.deepcopy(getattr(self, name), shared).requires_grad_(False))
            self.followed.append((getattr(self, name), getattr(self, f"{name}_target")))
        groups = group_numbers(equally_scaled)
        self.reward_moments = Moments(groups, np.ones(1, bool), centred=False) if self.normalize_rewards else None
        self.to(self._device)
        self.can_train = True


class ActorCriticPolicy(ValuePolicy):
    """:param n_critics: critics per agent. Targets use the smallest value.
    :param pooled_critic: critics average embeddings of the agents in their scope, and do not concatenate them.
    :param late_actions: the actions join a critic after its first hidden layer.
    """

    #: ``nn.ModuleList``s of ``n_critics`` ``Critics`` each.
    critic: Any
    critic_target: Any

    def __init__(
        self,
        team: Team,
        sharing: Sharing,
        *,
        n_critics: int = 1,
        pooled_critic: bool = False,
        late_actions: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(team, sharing, **kwargs)
        check_flag("pooled_critic", pooled_critic)
        check_flag("late_actions", late_actions)
        if late_actions and len(self.critic_widths) < 2:
            raise ValueError("late_actions needs a critic with at least two hidden layers. Lengthen net_arch.")
        if late_actions and pooled_critic:
            raise ValueError("pooled_critic embeds each observation with its action, so it excludes late_actions.")
        self.n_critics = check_count("n_critics", n_critics)
        self.pooled_critic, self.late_actions = pooled_critic, late_actions
        self.concatenates_agents = not pooled_critic

    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        return self.critic[0].forward(observations, actions)

    def make_critics(self, personal: bool = False) -> Critics:
        """:param personal: each sees its own agent alone, whatever the scope."""
        views = [View((index,)) for index in range(len(self.team))] if personal else self.sharing.views
        parts = self.team, self.sharing.critics, views, self.critic_widths, self.front_end("critic"), self._style
        return PooledCritics(*parts) if self.pooled_critic else ConcatCritics(*parts, self.late_actions)

    def _build_critics(self, with_targets: Sequence[str]) -> None:
        self.critic = nn.ModuleList(self.make_critics() for _ in range(self.n_critics))
        self._start_training(with_targets, self.sharing.critics)
        self.add_trained("actor", self.actor)
        self.add_trained("critic", self.critic)
