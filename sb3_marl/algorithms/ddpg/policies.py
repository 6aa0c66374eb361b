"""The networks of the MADDPG family."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import Team
from sb3_marl.base.policy import Sharing, TeamPolicy
from sb3_marl.batches import Observations
from sb3_marl.checks import check_count, check_flag
from sb3_marl.groups import View, group_numbers
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.heads import cloning_losses, packed_actions
from sb3_marl.networks.layers import LayerStyle
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.stacks import join

_DEFAULT_WIDTHS = (64, 64)


class MlpPolicy(TeamPolicy):
    """Actors, critics and their targets. The arguments are ``policy_kwargs``, along with ``TeamPolicy``'s.

    :param net_arch: hidden widths, or ``{"pi": [...], "qf": [...]}`` for actors and critics apart.
    :param activation_fn: the class of the activation.
    :param n_critics: critics per agent. Targets use the smallest value; actors climb the first.
    :param layer_norm: LayerNorm after each hidden layer.
    :param batch_norm: BatchNorm there instead. Acting and targets use its running statistics.
    :param agent_index: tell a shared actor which agent it acts for. A shared critic is always told.
    :param pooled_critic: critics average embeddings of the agents in their scope, and do not concatenate them.
    :param late_actions: the actions join a critic after its first hidden layer.
    :param act_with_target: act with the target actors, in training and in ``predict``.
    :param normalize_rewards: critics learn rewards divided by their running root mean square.
    """

    #: The rest exists only after ``build_for_training``, so a deployed model holds nothing but actors.
    actor_target: Actors
    #: ``nn.ModuleList``s of ``n_critics`` ``Critics`` each.
    critic: Any
    critic_target: Any
    reward_moments: Moments | None

    def __init__(
        self,
        team: Team,
        sharing: Sharing,
        *,
        net_arch: Sequence[int] | Mapping[str, Sequence[int]] | None = _DEFAULT_WIDTHS,
        activation_fn: Callable[[], nn.Module] = nn.ReLU,
        n_critics: int = 1,
        layer_norm: bool = False,
        batch_norm: bool = False,
        agent_index: bool = False,
        pooled_critic: bool = False,
        late_actions: bool = False,
        act_with_target: bool = False,
        normalize_rewards: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(team, sharing, **kwargs)
        for name, flag in (
            ("agent_index", agent_index),
            ("pooled_critic", pooled_critic),
            ("late_actions", late_actions),
            ("act_with_target", act_with_target),
            ("normalize_rewards", normalize_rewards),
        ):
            check_flag(name, flag)
        self._actor_widths, self.critic_widths = _split_net_arch(_DEFAULT_WIDTHS if net_arch is None else net_arch)
        if late_actions and len(self.critic_widths) < 2:
            raise ValueError("late_actions needs a critic with at least two hidden layers. Lengthen net_arch.")
        if late_actions and pooled_critic:
            raise ValueError("pooled_critic embeds each observation with its action, so it excludes late_actions.")
        self.n_critics = check_count("n_critics", n_critics)
        self.pooled_critic, self.late_actions, self.act_with_target = pooled_critic, late_actions, act_with_target
        self.normalize_rewards = normalize_rewards
        self._style = LayerStyle(activation_fn, layer_norm, batch_norm)
        self._indexed = agent_index
        self.actor = self.make_actors()
        self.can_train = False

    def build_for_training(self) -> None:
        self.critic = nn.ModuleList(self.make_critics() for _ in range(self.n_critics))
        self.actor_target, self.critic_target = _target_of(self.actor, self.team), _target_of(self.critic, self.team)
        groups = group_numbers(self.sharing.critics)
        self.reward_moments = Moments(groups, np.ones(1, bool), centred=False) if self.normalize_rewards else None
        self.to(self._device)
        self.actor.optimizer = self.make_optimizer(self.actor)
        self.critic.optimizer = self.make_optimizer(self.critic)
        self.can_train = True

    @property
    def acting_actor(self) -> Actors:
        return self.actor_target if self.act_with_target and self.can_train else self.actor

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        outputs = self.acting_actor.forward(observations)
        return [
            packed_actions(block.action, output, mask, sample, generator)
            for block, output, mask in zip(self.team.blocks, outputs, observations.masks, strict=True)
        ]

    def cloning_losses(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        losses = []
        for block, outputs, wanted in zip(self.team.blocks, self.actor(observations, True), actions, strict=True):
            values, logits = outputs.split([block.action.n_continuous, block.action.n_logits], dim=1)
            losses.append(cloning_losses(block.action, values.tanh(), logits, wanted))
        return join(losses)

    def to_critic_units(self, rewards: th.Tensor) -> th.Tensor:
        return rewards if self.reward_moments is None else rewards * self.reward_moments.scale[:, 0]

    def to_reward_units(self, values: th.Tensor) -> th.Tensor:
        return values if self.reward_moments is None else values / self.reward_moments.scale[:, 0]

    def refresh_statistics(self) -> None:
        for statistics in (self.normalizer, self.reward_moments):
            if statistics is not None:
                statistics.refresh()

    def make_actors(self) -> Actors:
        return Actors(
            self.team, self.sharing.actors, self._actor_widths, self.make_extractor, self._style, self._indexed
        )

    def make_critics(self, personal: bool = False) -> Critics:
        """:param personal: each sees its own agent alone, whatever the scope."""
        views = [View((index,)) for index in range(len(self.team))] if personal else self.sharing.views
        parts = self.team, self.sharing.critics, views, self.critic_widths, self.make_extractor, self._style
        return PooledCritics(*parts) if self.pooled_critic else ConcatCritics(*parts, self.late_actions)


class CnnPolicy(MlpPolicy):
    """For images, which go through a CNN first."""

    images = "required"


class MultiInputPolicy(MlpPolicy):
    """For Dict observations: images go through a CNN, and the rest is flattened."""

    images = "cnn"


def _target_of(network: Any, team: Team) -> Any:
    # The team and its blocks describe the network and are no part of it, so the copy refers to the same ones.
    shared = {id(description): description for description in (team, *team.blocks)}
    return copy.deepcopy(network, shared).requires_grad_(False)


def _split_net_arch(net_arch: Any) -> tuple[list[int], list[int]]:
    pair = (net_arch, net_arch)
    if isinstance(net_arch, Mapping) and set(net_arch) == {"pi", "qf"}:
        pair = net_arch["pi"], net_arch["qf"]
    if not all(isinstance(widths, list | tuple) for widths in pair):
        raise ValueError(f"net_arch must be a list of widths, or {{'pi': [...], 'qf': [...]}}, not {net_arch!r}.")
    actor, critic = ([check_count("A width in net_arch", width) for width in widths] for widths in pair)
    return actor, critic
