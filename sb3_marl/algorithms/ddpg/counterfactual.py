"""MADDPG with a measure of what each agent contributes."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.batches import Batch, Observations
from sb3_marl.losses import td_loss, weighted
from sb3_marl.networks.heads import greedy_actions, relaxed_actions

#: A worst action is often at a bound, and the full penalty would hold it off that and so shrink the credit.
_WORST_ACTORS_SHARE_OF_PENALTY = 0.1


class CounterfactualMADDPG(MADDPG):
    """Each agent climbs its credit: how much lower its value would be, had it alone done its worst.

    Beside MADDPG's actors and critics, it trains a worst actor and a personal critic for each agent.
    It takes all of MADDPG's arguments.
    """

    algorithm_name = "CounterfactualMADDPG"
    _last_credit: tuple[th.Tensor, th.Tensor] | None = None

    def credit(self, observations: Any, actions: Any, global_state: np.ndarray | None = None) -> Any:
        """``{agent: Q(s, a) - Q(s, a with the agent's worst action)}``, in the env's reward units.

        The arguments are those of ``q_values``.
        """
        return self._ask_critics(self._credit, observations, actions, global_state)

    def dump_logs(self) -> None:
        if self._last_credit is not None:
            credit, present = self._last_credit
            means = (self.policy.to_reward_units(credit) * present).sum(1) / present.sum(1)
            record_per_agent(self.logger, "train/credit", self._labels, means.cpu().numpy())
        super().dump_logs()

    def _update_actors(self, batch: Batch) -> None:
        self._descend("worst_actor", self._worst_actor_losses(batch))
        self._descend("personal_critic", self._personal_critic_losses(batch))
        super()._update_actors(batch)

    def _worst_actor_losses(self, batch: Batch) -> th.Tensor:
        observations, worst_actor = batch.observations, self.policy.trained["worst_actor"]
        outputs = worst_actor.forward(observations, training=True)
        own = self._actions(relaxed_actions, outputs, observations)
        losses = self.policy.critic[0].with_own_actions(observations, self._others_actions(batch), own)
        losses = self._penalized(losses, outputs, _WORST_ACTORS_SHARE_OF_PENALTY)
        return weighted(losses, worst_actor.loss_weights(observations))

    def _personal_critic_losses(self, batch: Batch) -> th.Tensor:
        """The credit holds the future already, so it is not bootstrapped."""
        observations, critic = batch.observations, self.policy.trained["personal_critic"]
        credit = self._credit(observations, batch.actions)
        self._last_credit = credit, observations.present
        losses = td_loss(critic.forward(observations, batch.actions, training=True), credit, self.critic_loss)
        return weighted(losses, self._critic_weights(critic, batch))

    def _climbed_values(self, batch: Batch, own: list[th.Tensor]) -> th.Tensor:
        return self.policy.trained["personal_critic"].with_own_actions(batch.observations, batch.actions, own)

    @th.no_grad()
    def _others_actions(self, batch: Batch) -> list[th.Tensor]:
        if self.other_actions == "replay":
            return batch.actions
        return self._actions(relaxed_actions, self.policy.actor.forward(batch.observations), batch.observations)

    @th.no_grad()
    def _credit(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        critic = self.policy.critic[0]
        worst = self._actions(greedy_actions, self.policy.trained["worst_actor"].forward(observations), observations)
        return critic.forward(observations, actions) - critic.with_own_actions(observations, actions, worst)

    def _build_for_training(self) -> None:
        super()._build_for_training()
        self._add_network("worst_actor", self.policy.make_actors())
        self._add_network("personal_critic", self.policy.make_critics(personal=True))
