"""HAPPO. It uses only what ``sb3_marl.extend`` offers, so it is also a model for an algorithm of one's own."""

from functools import partial

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.ppo.mappo import LEAK_COEF
from sb3_marl.buffers.batches import Minibatch
from sb3_marl.networks.losses import clipped_surrogate_loss, probability_leak_loss, td_loss
from sb3_marl.policies.separate_actors import SeparateActorsPolicy
from sb3_marl.policies.variants import policy_variants
from sb3_marl.training.on_policy import OnPolicyLearner
from sb3_marl.training.rollout import Rollout
from sb3_marl.training.updater import Loss
from sb3_marl.utils.settings import number, optional, schedule, setting


class HAPPO(OnPolicyLearner):
    """Heterogeneous-agent PPO (Kuba et al. 2022, arXiv 2109.11251).

    The actors learn from a rollout one after another, and each allows for how those before it have changed.
    """

    algorithm_name = "HAPPO"
    policy_aliases = policy_variants(SeparateActorsPolicy)
    policy: SeparateActorsPolicy

    actor_learning_rate: float | Schedule | None = setting(
        None, "The actors' rate or schedule. None uses `learning_rate`.", optional(schedule)
    )
    clip_range: float | Schedule = setting(
        0.2, "PPO's clipping range for the probability ratio. A number or a schedule.", schedule
    )
    ent_coef: float = setting(0.01, "The weight of the entropy.", number())
    leak_coef: float = LEAK_COEF

    def build_networks(self) -> None:
        policy = self.policy
        policy.critic = policy.make_critics()
        for group in range(len(policy.actor.networks)):
            self.add_optimizer(f"actor_{group}", *policy.networks_trained_by(group), is_actor=True)
        self.add_optimizer("critic", policy.critic)

    def learn_from(self, rollout: Rollout) -> None:
        # For each step, the product of new / old probability over the actors that have learned from this rollout.
        factors = th.ones(rollout.n_steps, device=self.device)
        order = self.updater.agreed(self.rng.permutation(len(self.policy.actor.networks)).tolist())
        for group in order:
            update_actor = partial(self._update_actor, group)
            for batch in rollout.minibatches(self.n_epochs):
                advantages = batch.advantages * factors[batch.steps]
                self.run_update(update_actor, self._counting_only(group, batch)._replace(advantages=advantages))
            if group != order[-1]:
                factors = factors * self._ratios(group, rollout)

        for batch in rollout.minibatches(self.n_epochs):
            self.run_update(self.update, batch)

    def update(self, batch: Minibatch) -> None:
        """The critics regress on the returns."""
        values = self.policy.assess_critics(batch.observations, batch.lstm_inputs)
        losses = td_loss(values, batch.returns)
        terms = self.policy.critic[0].averaged(losses, batch.observations)
        self.updater.step("critic", Loss(terms, {"value_loss": losses}))

    def _update_actor(self, group: int, batch: Minibatch) -> None:
        """PPO's step, for one group's actor."""
        log_ratios, entropy = self._assess(group, batch)
        ratios = log_ratios.exp()
        clip_range = self.scheduled(self.clip_range)
        surrogate = clipped_surrogate_loss(ratios, batch.advantages, clip_range)
        actor = self.policy.actor
        losses = surrogate
        if self.leak_coef:
            losses = losses + self.leak_coef * probability_leak_loss(ratios, batch.observations, actor.group_of_agent)
        terms = actor.averaged(losses - self.ent_coef * entropy, batch.observations)
        metrics = {
            "policy_gradient_loss": surrogate,
            "entropy_loss": -entropy,
            "approx_kl": ratios - 1 - log_ratios,
            "clip_fraction": (ratios - 1).abs() > clip_range,
        }
        self.updater.step(f"actor_{group}", Loss(terms, metrics))

    @th.no_grad()
    def _ratios(self, group: int, rollout: Rollout) -> th.Tensor:
        """``[steps]``: how much likelier this group's actions have become since they were taken."""
        totals = th.zeros(rollout.n_steps, device=self.device)
        for batch in rollout.minibatches():
            log_ratios, _ = self._assess(group, self._counting_only(group, batch))
            totals.index_add_(0, batch.steps, log_ratios.sum(0))
        return totals.exp()

    def _assess(self, group: int, batch: Minibatch) -> tuple[th.Tensor, th.Tensor]:
        """``log(new / old probability)``, which is 0 where a sample does not count, and the entropy."""
        log_probs, entropy = self.policy.assess_actor(group, batch.observations, batch.actions, batch.lstm_inputs)
        log_ratios = th.where(batch.observations.counted > 0, log_probs - batch.old_log_probs, 0.0)
        return log_ratios, entropy

    def _counting_only(self, group: int, batch: Minibatch) -> Minibatch:
        is_member = self.policy.actor.group_of_agent == group
        loss_mask = th.where(is_member[:, None], batch.observations.counted, 0.0)
        return batch._replace(observations=batch.observations._replace(loss_mask=loss_mask))
