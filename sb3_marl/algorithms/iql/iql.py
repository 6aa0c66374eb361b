"""Implicit Q-learning for teams."""

from collections.abc import Mapping
from functools import reduce

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.iql.policies import IqlPolicy
from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.layers import join
from sb3_marl.networks.losses import bounded_values, expectile_weights, td_loss, td_target
from sb3_marl.policies.variants import policy_variants
from sb3_marl.spaces.roster import Block
from sb3_marl.training.action_noise import DEFAULT_NOISE, NoiseSetting
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.training.updater import Loss
from sb3_marl.utils.schedules import DecayingRate, storable_schedule
from sb3_marl.utils.settings import count, number, optional, setting

#: Keeps a few lucky steps from being all that an actor learns from.
_LARGEST_WEIGHT = 100.0


class ImplicitQLearning(OffPolicyLearner):
    """Implicit Q-learning (Kostrikov et al. 2022, arXiv 2110.06169), with critics that see the whole team.

    Its targets never ask for the value of an action that the logs lack.
    """

    algorithm_name = "ImplicitQLearning"
    policy_aliases = policy_variants(IqlPolicy)
    policy: IqlPolicy
    # A critic that fits badly takes an action for a hint at the state, and credits it with that state's value.
    default_policy_kwargs = {"layer_norm": True, "net_arch": [128, 128]}

    learning_rate: float | Schedule = DecayingRate(3e-3, halved_after=5000)
    gamma = 0.97
    cloning_weight = 0.0  # The actors' own loss is cloning.
    action_noise: NoiseSetting = DEFAULT_NOISE
    actor_learning_rate: float | Schedule | None = setting(
        None, "The actors' rate or schedule. None uses `learning_rate`.", optional(storable_schedule)
    )
    expectile: float = setting(
        0.7,
        "An observation's value is this expectile of its logged actions' values: 0.5 is their mean, 1 the best.",
        number(high=1.0, above=True),
    )
    beta: float | None = setting(
        None,
        "Actors clone each logged action with the weight `exp(beta * advantage)`, so 0 is plain cloning. None is 1, "
        "and 3 for discrete actions, where a better choice must first outweigh the commonest.",
        optional(number()),
    )
    policy_delay: int = setting(2, "Critic updates per actor update.", count())

    def build_networks(self) -> None:
        policy = self.policy
        policy.critic = policy.make_critics()
        policy.value_net = policy.make_value_net()
        policy.value_net_target = self.add_target(policy.value_net)
        self.add_optimizer("actor", policy.actor, is_actor=True)
        self.add_optimizer("critic", policy.critic)
        self.add_optimizer("value_net", policy.value_net)

    def update(self, batch: Batch) -> None:
        updater = self.updater
        critic_loss = self.compute_critic_loss(batch)
        updater.step("critic", critic_loss)
        updater.step(
            "value_net", self.compute_value_loss(batch, critic_loss.metrics["q"], critic_loss.metrics["td_target"])
        )
        if updater.every(self.policy_delay) and updater.actors_may_learn():
            updater.step("actor", self.compute_actor_loss(batch, critic_loss.metrics))
        updater.update_targets()

    @th.no_grad()
    def compute_targets(self, batch: Batch) -> th.Tensor:
        """``y = r + discount * V'(s')``"""
        next_values = bounded_values(self.policy.value_net_target(batch.next_observations, []), batch)
        return td_target(batch.rewards, batch.discounts, next_values)

    def compute_critic_loss(self, batch: Batch) -> Loss:
        """``Q(s, a) = V'(s) + A(s, a)`` regresses on the target."""
        policy = self.policy
        observations = batch.observations
        targets = self.compute_targets(batch)
        values = policy.value_net_target(observations, [])
        q_values = [values + critic(observations, batch.actions, training=True) for critic in policy.critic]
        losses = reduce(th.add, [td_loss(q_value, targets, self.critic_loss) for q_value in q_values])
        terms = policy.critic[0].averaged(losses, observations, batch.importance)
        return Loss(terms, {"q": reduce(th.minimum, q_values), "td_target": targets})

    def compute_value_loss(self, batch: Batch, q_values: th.Tensor, targets: th.Tensor) -> Loss:
        """``V(s)`` becomes an upper expectile of the logged actions' values.

        ``Q`` only says which actions count more. Regressing on it, and not on the targets whose mean it is, would let
        ``V`` chase its own target network.
        """
        value_net = self.policy.value_net
        values = value_net(batch.observations, [], training=True)
        losses = expectile_weights(values, q_values, self.expectile) * td_loss(values, targets, self.critic_loss)
        return Loss(value_net.averaged(losses, batch.observations, batch.importance))

    def compute_actor_loss(self, batch: Batch, critic_metrics: Mapping[str, th.Tensor]) -> Loss:
        """Advantage-weighted regression: cloning, in which an action counts more the better it is than the actor's."""
        policy = self.policy
        observations = batch.observations
        outputs = policy.actor(observations, training=True)
        advantages = policy.logged_advantages(batch, outputs)
        unit = policy.advantage_unit(advantages, observations, critic_metrics)
        by_block = zip(self.roster.blocks, observations.rows_of(self.roster.blocks), strict=True)
        exponents = join([self._beta_for(block) * (advantages / unit)[rows] for block, rows in by_block])
        weights = exponents.exp().clamp(max=_LARGEST_WEIGHT)
        losses = weights * policy.cloning_losses_of(outputs, observations, batch.actions)
        return Loss(policy.actor.averaged(losses, observations))

    def _beta_for(self, block: Block) -> float:
        if self.beta is not None:
            return self.beta
        return 1.0 if block.action.n_continuous else 3.0
