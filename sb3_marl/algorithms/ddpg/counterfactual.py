"""MADDPG with a measure of what each agent contributes."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import Critics
from sb3_marl.networks.losses import squared_outputs, td_loss
from sb3_marl.spaces.groups import CriticScope
from sb3_marl.spaces.tensors import Observations
from sb3_marl.training.updater import Loss

#: A worst action is often at a bound, and the full penalty would hold it off that and so shrink the credit.
_WORST_ACTORS_SHARE_OF_PENALTY = 0.1


class CounterfactualMADDPG(MADDPG):
    """Each agent climbs its credit: how much lower its value would be, had it alone done its worst.

    Beside MADDPG's actors and critics, it trains a worst actor and a personal critic for each agent.
    """

    algorithm_name = "CounterfactualMADDPG"
    worst_actor: Actors
    personal_critic: Critics

    def credit(
        self,
        observations: Any,
        actions: Any,
        global_state: np.ndarray | None = None,
        state: Any = None,
        episode_start: Any = None,
    ) -> Any:
        """``{agent: Q(s, a) - Q(s, a with the agent's worst action)}``, in the env's reward units.

        The arguments are those of ``q_values``. With an LSTM, it also returns the next state, as that does.
        """
        return self.policy.ask_critics(self.compute_credit, observations, actions, global_state, state, episode_start)

    def build_networks(self) -> None:
        super().build_networks()
        policy = self.policy
        policy.worst_actor = policy.make_actors()
        policy.personal_critic = policy.make_critic([CriticScope((index,)) for index in range(len(self.roster))])
        self.add_optimizer("worst_actor", policy.worst_actor, is_actor=True)
        self.add_optimizer("personal_critic", policy.personal_critic)

    def update(self, batch: Batch) -> None:
        updater = self.updater
        updater.step("critic", self.compute_critic_loss(batch, self.generator))
        if updater.every(self.policy_delay):
            updater.step("worst_actor", self.compute_worst_actor_loss(batch, self.generator))
            updater.step("personal_critic", self.compute_personal_critic_loss(batch))
            if updater.actors_may_learn():
                updater.step("actor", self.compute_actor_loss(batch, self.generator))
        if updater.every(self.policy_delay * self.target_update_interval):
            updater.update_targets()

    def compute_worst_actor_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        """Each worst actor descends its agent's critic."""
        policy = self.policy
        observations = batch.observations
        outputs = self.worst_actor(observations, training=True)
        worst_actions = policy.relaxed_actions(outputs, observations, noise)
        other_actions = batch.actions
        if self.other_actions == "current":
            with th.no_grad():
                other_actions = policy.relaxed_actions(policy.actor(observations), observations, noise)
        q_values = policy.critic[0].with_own_actions(observations, other_actions, worst_actions)
        penalty = _WORST_ACTORS_SHARE_OF_PENALTY * self.preactivation_penalty
        return Loss(self.worst_actor.averaged(q_values.add(squared_outputs(outputs), alpha=penalty), observations))

    @th.no_grad()
    def compute_credit(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """``D_i = Q_i(s, a) - Q_i(s, a with agent i's worst action)``"""
        critic = self.policy.critic[0]
        worst_actions = self.policy.greedy_actions(self.worst_actor(observations), observations)
        return critic(observations, actions) - critic.with_own_actions(observations, actions, worst_actions)

    def compute_personal_critic_loss(self, batch: Batch) -> Loss:
        """Each personal critic regresses on the credit. That holds the future already, so it is not bootstrapped."""
        credit = self.compute_credit(batch.observations, batch.actions)
        predicted = self.personal_critic(batch.observations, batch.actions, training=True)
        losses = td_loss(predicted, credit, self.critic_loss)
        terms = self.personal_critic.averaged(losses, batch.observations, importance=batch.importance)
        return Loss(terms, {"credit": credit})

    def compute_actor_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        """Each actor climbs its personal critic."""
        policy = self.policy
        observations = batch.observations
        outputs = policy.actor(observations, training=True)
        own_actions = policy.relaxed_actions(outputs, observations, noise)
        credit = self.personal_critic.with_own_actions(observations, batch.actions, own_actions)
        losses = (-credit).add(squared_outputs(outputs), alpha=self.preactivation_penalty)
        return Loss(policy.actor.averaged(losses, observations))
