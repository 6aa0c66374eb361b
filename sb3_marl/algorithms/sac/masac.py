"""MASAC and ISAC."""

import math
from functools import reduce

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.sac.policies import SacPolicy, Temperatures
from sb3_marl.backends.adam import FusedAdam
from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.layers import join
from sb3_marl.networks.losses import bounded_values, horizon, lambda_returns, td_loss, td_target
from sb3_marl.policies.variants import policy_variants
from sb3_marl.spaces.tensors import Observations
from sb3_marl.training.off_policy import TdLambdaLearner
from sb3_marl.training.updater import Loss
from sb3_marl.utils.schedules import DecayingRate, storable_schedule
from sb3_marl.utils.settings import count, number, one_of, optional, setting
from sb3_marl.utils.validation import check_choice, check_number

#: The automatic target for a discrete choice is this share of the largest entropy that its mask leaves possible.
_SHARE_OF_LARGEST_ENTROPY = 0.4
#: An option of a choice counts as saturated once it has less than its even part of this probability.
_RARE_SHARE = 0.01


def _first_temperature(ent_coef: str | float) -> float:
    if not isinstance(ent_coef, str):
        return check_number("ent_coef", ent_coef)
    kind, _, start = ent_coef.partition("_")
    try:
        check_choice("ent_coef", kind, ["auto"])
        return check_number("ent_coef", float(start or 1), above=True)
    except ValueError:
        raise ValueError(f"ent_coef must be a number, 'auto' or the like of 'auto_0.1', not {ent_coef!r}.") from None


def _check_ent_coef(name: str, ent_coef: str | float) -> str | float:
    _first_temperature(ent_coef)
    return ent_coef


def _check_target_entropy(name: str, value: object) -> object:
    return value if value == "auto" else check_number(f"{name}, unless it is 'auto',", value, -math.inf)


class MASAC(TdLambdaLearner):
    """Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905) with MADDPG's central critics."""

    algorithm_name = "MASAC"
    policy_aliases = policy_variants(SacPolicy)
    policy: SacPolicy

    learning_rate: float | Schedule = DecayingRate(3e-3, halved_after=3000)
    gamma = 0.97
    actor_learning_rate: float | Schedule | None = setting(
        None, "The actors' rate or schedule. None uses `learning_rate`.", optional(storable_schedule)
    )
    ent_coef: str | float = setting(
        "auto_0.1",
        'The temperature, in units of the normalised reward: a number, or `"auto"` to learn one for each actor from '
        '1, or `"auto_0.1"` to learn it from 0.1.',
        _check_ent_coef,
    )
    target_entropy: str | float = setting(
        "auto",
        'The target of a learned temperature. `"auto"` is -1 for each continuous value, plus 0.4 of the largest '
        "entropy that the mask leaves each choice.",
        _check_target_entropy,
    )
    saturation_penalty: float = setting(
        0.01, "The weight of a loss on allowed options whose probability falls below `0.01 / options`.", number()
    )
    other_actions: str = setting(
        "replay",
        'In an actor\'s loss, the other agents\' actions come from the `"replay"` or from their `"current"` actors.',
        one_of("replay", "current"),
    )
    policy_delay: int = setting(2, "Critic updates per actor update.", count())
    target_update_interval: int = setting(1, "Critic updates per target update.", count())

    def build_networks(self) -> None:
        policy = self.policy
        policy.critic = policy.make_critics()
        policy.critic_target = self.add_target(policy.critic)
        policy.temperature = Temperatures(policy.sharing.actors, math.log(_first_temperature(self.ent_coef) or 1))
        self.add_optimizer("actor", policy.actor, is_actor=True)
        self.add_optimizer("critic", policy.critic)
        # Neither the user's optimiser nor its weight decay suits a temperature.
        plain_adam = FusedAdam(policy.temperature.to(self.device).parameters())
        self.add_optimizer("temperature", policy.temperature, optimizer=plain_adam)

    def update(self, batch: Batch) -> None:
        updater = self.updater
        updater.step("critic", self.compute_critic_loss(batch, self.generator))
        if updater.every(self.policy_delay) and updater.actors_may_learn():
            actor_loss = self.compute_actor_loss(batch, self.generator)
            updater.step("actor", actor_loss)
            if isinstance(self.ent_coef, str):
                updater.step("temperature", self.compute_temperature_loss(batch, actor_loss.metrics["entropy"]))
        if updater.every(self.target_update_interval):
            updater.update_targets()

    @th.no_grad()
    def compute_targets(self, batch: Batch, noise: th.Generator) -> th.Tensor:
        """``y = r + discount * (min Q'(s', a') + temperature * entropy)``, with ``a'`` from the online actors."""
        next_obs = batch.next_observations
        next_actions, entropy = self.policy.sample(self.policy.distributions(next_obs), noise)
        next_q_values = reduce(th.minimum, [critic(next_obs, next_actions) for critic in self.policy.critic_target])
        entropy_bonus = self._temperatures(next_obs) * entropy
        largest_bonus = (entropy_bonus * batch.observations.counted).abs().max()
        next_q_values = bounded_values(next_q_values, batch, margin=largest_bonus * horizon(self.gamma))
        targets = td_target(batch.rewards, batch.discounts, next_q_values + entropy_bonus)
        return lambda_returns(targets, batch.discounts, next_q_values, batch.columns)

    def compute_critic_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        critics = self.policy.critic
        targets = self.compute_targets(batch, noise)
        q_values = [critic(batch.observations, batch.actions, training=True) for critic in critics]
        losses = reduce(th.add, [td_loss(q_value, targets, self.critic_loss) for q_value in q_values])
        terms = critics[0].averaged(losses, batch.observations, importance=batch.importance)
        return Loss(terms, {"q": q_values[0], "td_target": targets})

    def compute_actor_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        """Each actor climbs the smaller of its critics, through its own action only, and its entropy."""
        policy = self.policy
        observations = batch.observations
        distributions = policy.distributions(observations, training=True)
        own_actions, entropy = policy.sample(distributions, noise, relaxed=True)
        other_actions = batch.actions if self.other_actions == "replay" else [a.detach() for a in own_actions]
        twin_q_values = [critic.with_own_actions(observations, other_actions, own_actions) for critic in policy.critic]
        losses = -(reduce(th.minimum, twin_q_values) + self._temperatures(observations) * entropy)
        # A saturated softmax passes no gradient, so neither the critics nor a rising temperature could move it again.
        saturation = join([distribution.saturation(_RARE_SHARE) for distribution in distributions])
        losses = losses.add(saturation, alpha=self.saturation_penalty)
        return Loss(policy.actor.averaged(losses, observations), {"entropy": entropy.detach()})

    def compute_temperature_loss(self, batch: Batch, entropy: th.Tensor) -> Loss:
        """A temperature rises while its actor's entropy is below the target."""
        observations = batch.observations
        target = self._automatic_target(observations) if isinstance(self.target_entropy, str) else self.target_entropy
        return Loss(
            self.policy.actor.averaged(self.policy.temperature(observations) * (entropy - target), observations)
        )

    def dump_logs(self) -> None:
        if self.updater.n_updates:
            self.logger.record("train/ent_coef", self._temperatures().mean().item())
        super().dump_logs()

    def _automatic_target(self, observations: Observations) -> th.Tensor:
        targets = th.zeros_like(observations.acting)
        blocks = self.roster.blocks
        for block, rows, mask in zip(blocks, observations.rows_of(blocks), observations.masks, strict=True):
            layout = block.action
            targets[rows] -= layout.n_continuous
            if layout.categories:
                allowed = th.ones(1, layout.n_logits, 1, device=self.device) if mask is None else mask
                for choice in allowed.split(layout.categories, dim=1):
                    targets[rows] += _SHARE_OF_LARGEST_ENTROPY * choice.sum(1).clamp(min=1).log()
        return targets

    def _temperatures(self, observations: Observations | None = None) -> th.Tensor:
        """``[agents, 1]``"""
        logarithms = self.policy.temperature(observations).detach()
        return logarithms.exp() if isinstance(self.ent_coef, str) else th.full_like(logarithms, self.ent_coef)


class ISAC(MASAC):
    """Independent SAC: each critic sees only its own agent."""

    algorithm_name = "ISAC"
    default_scope = "self"
