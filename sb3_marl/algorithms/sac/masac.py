"""MASAC and ISAC."""

import math
from functools import reduce
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.sac.policies import POLICIES, MlpPolicy
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.base.value_learning import ValueLearner
from sb3_marl.batches import Batch, Observations
from sb3_marl.checks import check_choice, check_count, check_number
from sb3_marl.losses import td_loss, td_target, weighted
from sb3_marl.networks.distributions import distributions_of
from sb3_marl.networks.stacks import join

#: The automatic target for a discrete choice is this share of the largest entropy that its mask leaves possible.
_SHARE_OF_LARGEST_ENTROPY = 0.4


class MASAC(ValueLearner):
    """Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905) with MADDPG's central critics.

    It takes MADDPG's arguments for the buffer, the updates, groups and scopes, and these:

    :param actor_learning_rate: the actors' rate; None uses ``learning_rate``.
    :param ent_coef: the temperature, in units of the normalised reward: a number, or ``"auto"`` to learn one for each
        actor from 1, or ``"auto_0.1"`` to learn it from 0.1.
    :param target_entropy: what a learned temperature aims at. ``"auto"`` is -1 for each continuous value, plus 0.4
        of the largest possible entropy of each choice.
    :param other_actions: in an actor's loss, the others' actions come from their ``"current"`` actors or the
        ``"replay"``.
    :param policy_delay: critic updates per actor update.
    :param target_update_interval: critic updates per target update.
    """

    algorithm_name = "MASAC"
    policy_aliases = POLICIES
    policy: MlpPolicy
    _last_entropy: tuple[th.Tensor, th.Tensor] | None = None

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: Any,
        learning_rate: float | Schedule = 2e-3,
        *,
        actor_learning_rate: float | Schedule | None = None,
        ent_coef: str | float = "auto_0.1",
        target_entropy: str | float = "auto",
        other_actions: str = "replay",
        policy_delay: int = 1,
        target_update_interval: int = 1,
        **kwargs: Any,
    ) -> None:
        self.actor_learning_rate, self.other_actions = actor_learning_rate, other_actions
        self.ent_coef, self.target_entropy = ent_coef, target_entropy
        self.policy_delay, self.target_update_interval = policy_delay, target_update_interval
        super().__init__(policy, env, learning_rate, **kwargs)

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times, each time from one batch that all of them share."""
        self._prepare_updates()
        for batch in self._batches(gradient_steps, batch_size):
            self._n_updates += 1
            self._descend("critic", self._critic_losses(batch))
            if self._n_updates % self.policy_delay == 0 and self._n_updates > self._actors_held_until:
                losses, entropy = self._actor_losses(batch)
                self._descend("actor", losses)
                if isinstance(self.ent_coef, str):
                    self._descend("temperature", self._temperature_losses(batch.observations, entropy))
            if self._n_updates % self.target_update_interval == 0:
                self._update_targets()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def dump_logs(self) -> None:
        if self._last_entropy is not None:
            entropy, present = self._last_entropy
            means = (entropy * present).sum(1) / present.sum(1)
            record_per_agent(self.logger, "train/entropy", self._labels, means.cpu().numpy())
            self.logger.record("train/ent_coef", self._temperatures().mean().item())
        super().dump_logs()

    @th.no_grad()
    def _td_targets(self, batch: Batch) -> th.Tensor:
        """``r + discount * (min Q'(s', a') + temperature * entropy)``, with ``a'`` from the online actors."""
        policy, following = self.policy, batch.next_observations
        actions, entropy = self._sampled(following, training=False)
        values = reduce(th.minimum, [critic.forward(following, actions) for critic in policy.critic_target])
        return td_target(
            policy.to_critic_units(batch.rewards), batch.discounts, values + self._temperatures() * entropy
        )

    def _critic_losses(self, batch: Batch) -> th.Tensor:
        targets = self._td_targets(batch)
        values = [critic.forward(batch.observations, batch.actions, training=True) for critic in self.policy.critic]
        self._note_values(batch, values[0].detach(), targets)
        losses = reduce(th.add, [td_loss(value, targets, self.critic_loss) for value in values])
        return weighted(losses, self._critic_weights(self.policy.critic[0], batch))

    def _actor_losses(self, batch: Batch) -> tuple[th.Tensor, th.Tensor]:
        """The weighted losses, and the entropy within them."""
        policy, observations = self.policy, batch.observations
        own, entropy = self._sampled(observations, training=True)
        others = batch.actions if self.other_actions == "replay" else [action.detach() for action in own]
        values = reduce(th.minimum, [critic.with_own_actions(observations, others, own) for critic in policy.critic])
        self._last_entropy = entropy.detach(), observations.present
        losses = -(values + self._temperatures() * entropy)
        return weighted(losses, policy.actor.loss_weights(observations)), entropy.detach()

    def _temperature_losses(self, observations: Observations, entropy: th.Tensor) -> th.Tensor:
        target = self._automatic_target(observations) if isinstance(self.target_entropy, str) else self.target_entropy
        return weighted(self.policy.temperature() * (entropy - target), self.policy.actor.loss_weights(observations))

    def _automatic_target(self, observations: Observations) -> th.Tensor:
        targets = th.zeros_like(observations.present)
        for block, mask in zip(self.team.blocks, observations.masks, strict=True):
            layout = block.action
            targets[block.rows] -= layout.n_continuous
            if layout.categories:
                allowed = th.ones(1, layout.n_logits, 1, device=self.device) if mask is None else mask
                for part in allowed.split(layout.categories, dim=1):
                    targets[block.rows] += _SHARE_OF_LARGEST_ENTROPY * part.sum(1).clamp(min=1).log()
        return targets

    def _sampled(self, observations: Observations, training: bool) -> tuple[list[th.Tensor], th.Tensor]:
        choices = distributions_of(self.team, self.policy.actor.forward(observations, training), observations)
        actions, entropies = zip(*(c.squashed_sample(self._generator, relaxed=training) for c in choices), strict=True)
        return list(actions), join(entropies)

    def _temperatures(self) -> th.Tensor:
        """``[agents, 1]``"""
        logarithms = self.policy.temperature().detach()
        return logarithms.exp() if isinstance(self.ent_coef, str) else th.full_like(logarithms, self.ent_coef)

    def _build_for_training(self) -> None:
        super()._build_for_training()
        if first := _first_temperature(self.ent_coef):
            self.policy.temperature.logarithm.data.fill_(math.log(first))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("other_actions", self.other_actions, ("replay", "current"))
        for name in ("policy_delay", "target_update_interval"):
            setattr(self, name, check_count(name, getattr(self, name)))
        if self.target_entropy != "auto":
            self.target_entropy = check_number("target_entropy, unless it is 'auto',", self.target_entropy, -math.inf)
        _first_temperature(self.ent_coef)


class ISAC(MASAC):
    """Independent SAC: each critic sees only its own agent."""

    algorithm_name = "ISAC"
    default_scope = "self"


def _first_temperature(ent_coef: str | float) -> float:
    if not isinstance(ent_coef, str):
        return check_number("ent_coef", ent_coef)
    kind, _, start = ent_coef.partition("_")
    try:
        check_choice("ent_coef", kind, ["auto"])
        return check_number("ent_coef", float(start or 1), above=True)
    except ValueError:
        raise ValueError(f"ent_coef must be a number, 'auto' or the like of 'auto_0.1', not {ent_coef!r}.") from None
