"""MADDPG, whose update serves the whole family."""

from functools import reduce
from numbers import Real

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.ddpg.return_bound import bound_losses, with_lower_bounds
from sb3_marl.buffers.batches import Batch
from sb3_marl.buffers.whole_returns import ReplayReturns
from sb3_marl.networks.heads import smoothed
from sb3_marl.networks.losses import bounded_values, lambda_returns, squared_outputs, td_loss, td_target
from sb3_marl.policies.off_policy import DeterministicPolicy
from sb3_marl.policies.variants import policy_variants
from sb3_marl.training.action_noise import DEFAULT_NOISE, NoiseSetting
from sb3_marl.training.off_policy import TdLambdaLearner
from sb3_marl.training.updater import Loss
from sb3_marl.utils.schedules import DecayingRate, storable_schedule
from sb3_marl.utils.settings import count, number, one_of, optional, setting


def _check_range(name: str, limits: object) -> object:
    is_pair = isinstance(limits, tuple | list) and len(limits) == 2 and all(isinstance(x, Real) for x in limits)
    if not (is_pair and limits[0] < limits[1]):  # type: ignore[index]
        raise ValueError(f"{name} must be (low, high) with low below high, not {limits!r}.")
    return limits


class MADDPG(TdLambdaLearner):
    """Multi-agent DDPG (Lowe et al. 2017, arXiv 1706.02275).

    Each agent acts from its own observation, and learns from a critic that sees every agent's observation and action.
    """

    algorithm_name = "MADDPG"
    policy_aliases = policy_variants(DeterministicPolicy)
    policy: DeterministicPolicy

    learning_rate: float | Schedule = DecayingRate(2e-3, halved_after=3000)
    gamma = 0.97
    action_noise: NoiseSetting = DEFAULT_NOISE  # type: ignore[assignment]
    actor_learning_rate: float | Schedule | None = setting(
        None, "The actors' rate or schedule. None uses `learning_rate`.", optional(storable_schedule)
    )
    other_actions: str = setting(
        "replay",
        'In an actor\'s loss, the other agents\' actions come from the `"replay"` or from their `"current"` actors.',
        one_of("replay", "current"),
    )
    policy_delay: int = setting(1, "Critic updates per actor update.", count())
    target_update_interval: int = setting(1, "Actor updates per target update.", count())
    target_policy_noise: float = setting(
        0.0, "The standard deviation of the noise that smooths continuous target actions, as in TD3.", number()
    )
    target_noise_clip: float = setting(0.5, "The limit of the noise on target actions.", number())
    target_clip: tuple[float, float] | None = setting(
        None, "`(low, high)` for TD targets, in the env's reward units.", optional(_check_range)
    )
    preactivation_penalty: float = setting(
        0.01, "The weight of the actors' mean squared outputs, before tanh or softmax.", number()
    )
    return_bound: float = setting(
        0.0, "The weight of a loss that pulls a value up to the return that followed, and never down.", number()
    )
    return_bound_decay: float = setting(
        0.7,
        "In the return bound, a return counts by this factor less for each step to the episode's end.",
        number(high=1.0, above=True),
    )

    def build_networks(self) -> None:
        policy = self.policy
        policy.critic = policy.make_critics()
        policy.actor_target = self.add_target(policy.actor)
        policy.critic_target = self.add_target(policy.critic)
        self.add_optimizer("actor", policy.actor, is_actor=True)
        self.add_optimizer("critic", policy.critic)

    def update(self, batch: Batch) -> None:
        updater = self.updater
        updater.step("critic", self.compute_critic_loss(batch, self.generator))
        if updater.every(self.policy_delay) and updater.actors_may_learn():
            updater.step("actor", self.compute_actor_loss(batch, self.generator))
        if updater.every(self.policy_delay * self.target_update_interval):
            updater.update_targets()

    @th.no_grad()
    def compute_targets(self, batch: Batch, noise: th.Generator) -> th.Tensor:
        """``y_i = r_i + discount_i * min Q'_i(s', mu'(s'))``"""
        policy = self.policy
        next_obs = batch.next_observations
        next_actions = policy.sampled_actions(policy.actor_target(next_obs), next_obs, noise)
        if self.target_policy_noise:
            next_actions = [
                smoothed(block.action, actions, self.target_policy_noise, self.target_noise_clip, noise)
                for block, actions in zip(self.roster.blocks, next_actions, strict=True)
            ]
        next_q_values = reduce(th.minimum, [critic(next_obs, next_actions) for critic in policy.critic_target])
        next_q_values = bounded_values(next_q_values, batch)
        targets = td_target(batch.rewards, batch.discounts, next_q_values)
        targets = lambda_returns(targets, batch.discounts, next_q_values, batch.columns)
        if self.target_clip is not None:
            clipped = policy.to_reward_units(targets, next_obs).clamp(*self.target_clip)
            targets = policy.to_critic_units(clipped, next_obs)
        return targets

    def compute_critic_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        """Each critic regresses on its agent's target."""
        critics = self.policy.critic
        targets = self.compute_targets(batch, noise)
        q_values = [critic(batch.observations, batch.actions, training=True) for critic in critics]
        losses = reduce(th.add, [td_loss(q_value, targets, self.critic_loss) for q_value in q_values])
        if "return_bounds" in batch.columns:
            losses = losses + bound_losses(batch, q_values)
        terms = critics[0].averaged(losses, batch.observations, batch.importance)
        return Loss(terms, {"q": q_values[0], "td_target": targets})

    def compute_actor_loss(self, batch: Batch, noise: th.Generator) -> Loss:
        """Each actor climbs its own online critic, through its own action only."""
        policy = self.policy
        observations = batch.observations
        outputs = policy.actor(observations, training=True)
        own_actions = policy.relaxed_actions(outputs, observations, noise)
        other_actions = batch.actions if self.other_actions == "replay" else [a.detach() for a in own_actions]
        q_values = policy.critic[0].with_own_actions(observations, other_actions, own_actions)
        losses = (-q_values).add(squared_outputs(outputs), alpha=self.preactivation_penalty)
        return Loss(policy.actor.averaged(losses, observations))

    def why_not_packed(self) -> str | None:
        if self.return_bound:
            return "return_bound follows each agent through a whole episode"
        return super().why_not_packed()

    def _init_parts(self) -> None:
        super()._init_parts()
        #: Those of the collected steps, and of the logs.
        self._replay_returns = (ReplayReturns(), ReplayReturns())

    def _learn_from(self, batch: Batch) -> None:
        if self.return_bound:
            steps = self._source_of(batch).steps
            returns = self._replay_returns[batch.is_logged].of(batch, steps, self.gamma, self.relabel)
            decay = self.return_bound_decay
            batch = with_lower_bounds(batch, returns, self.policy, self.return_bound, decay, self.critic_loss)
        super()._learn_from(batch)
