"""MADDPG, whose ``train`` serves the whole family."""

from collections.abc import Callable
from functools import reduce
from numbers import Real
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.ddpg.policies import POLICIES, MlpPolicy
from sb3_marl.base.value_learning import ValueLearner
from sb3_marl.batches import Batch, Observations
from sb3_marl.checks import check_choice, check_count, check_number
from sb3_marl.exploration import DEFAULT_NOISE, TeamNoise
from sb3_marl.losses import return_bound_loss, td_loss, td_target, weighted
from sb3_marl.networks.heads import relaxed_actions, sampled_actions, smoothed
from sb3_marl.networks.stacks import join


class MADDPG(ValueLearner):
    """Multi-agent DDPG (Lowe et al. 2017, arXiv 1706.02275).

    Each agent acts from its own observation, and learns from a critic that sees the whole team.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or ``"EntityPolicy"``.
    :param env: a PettingZoo or Gymnasium env, an env's name, or a ``make_vec_env`` result.
    :param learning_rate: the critics' rate, or a function of the remaining progress (from 1 to 0).
    :param actor_learning_rate: the same for the actors; None uses ``learning_rate``.
    :param buffer_size: joint steps that the replay buffer holds.
    :param learning_starts: steps with random actions before the first update.
    :param batch_size: joint steps per update.
    :param tau: the weight of the online network in a target update.
    :param gamma: the discount.
    :param train_freq: steps of the ``VecEnv`` between rounds of updates, or ``(n, "episode")``.
    :param gradient_steps: updates per round; -1 is one per transition collected, and None one per four.
    :param n_steps: steps of reward that a target sums before it bootstraps.
    :param action_noise: noise for continuous actions: ours, SB3's, None, or a dict of those by agent, whose
        unlisted agents get the default.
    :param replay_buffer_class: a class from ``sb3_marl.buffers``.
    :param replay_buffer_kwargs: its options.
    :param policy_groups: who shares an actor: ``"independent"``, ``"shared"``, ``"by_role"``, or a dict such as
        ``{"hunters": ["adversary_*"]}``, whose unlisted agents are independent.
    :param critic_groups: who shares a critic; None follows ``policy_groups``.
    :param critic_scope: whom a critic sees: ``"all"``, ``"role"``, ``"self"``, ``"state"``, or a dict of those by
        agent. None is ``"all"``, or ``"self"`` in the independent algorithms.
    :param other_actions: in an actor's loss, the other agents' actions come from the ``"replay"`` or from their
        ``"current"`` actors.
    :param policy_delay: critic updates per actor update.
    :param target_update_interval: actor updates per target update.
    :param target_policy_noise: the standard deviation of the noise that smooths target actions.
    :param target_noise_clip: the limit of that noise.
    :param target_clip: ``(low, high)`` for TD targets, in the env's reward units.
    :param critic_loss: ``"mse"`` or ``"huber"``.
    :param return_bound: the weight of a loss that pulls a value up to the return that followed, and never down.
    :param return_bound_decay: that return counts by this factor less for each step to the episode's end.
    :param preactivation_penalty: the weight of the actors' mean squared outputs, before tanh or softmax.
    :param max_grad_norm: clip each network's gradient to this norm.
    :param stats_window_size: episodes that logged returns average over.
    :param tensorboard_log: a folder for TensorBoard logs.
    :param policy_kwargs: the networks' options, such as ``net_arch``.
    :param verbose: 1 prints the logs.
    :param seed: seeds the model, its env and the global generators.
    :param device: ``"cpu"``, ``"cuda"`` or ``"auto"``.
    """

    algorithm_name = "MADDPG"
    policy_aliases = POLICIES
    policy: MlpPolicy

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: Any,
        learning_rate: float | Schedule = 2e-3,
        *,
        actor_learning_rate: float | Schedule | None = None,
        action_noise: TeamNoise = DEFAULT_NOISE,
        other_actions: str = "replay",
        policy_delay: int = 1,
        target_update_interval: int = 1,
        target_policy_noise: float = 0.0,
        target_noise_clip: float = 0.5,
        target_clip: tuple[float, float] | None = None,
        return_bound: float = 0.0,
        return_bound_decay: float = 0.7,
        preactivation_penalty: float = 0.01,
        **kwargs: Any,
    ) -> None:
        self.actor_learning_rate, self.other_actions = actor_learning_rate, other_actions
        self.policy_delay, self.target_update_interval = policy_delay, target_update_interval
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        self.target_clip, self.preactivation_penalty = target_clip, preactivation_penalty
        self.return_bound, self.return_bound_decay = return_bound, return_bound_decay
        super().__init__(policy, env, learning_rate, action_noise=action_noise, **kwargs)

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times, each time from one batch that all of them share."""
        self._prepare_updates()
        for batch in self._batches(gradient_steps, batch_size):
            self._n_updates += 1
            self._update(batch)
            if self._n_updates % (self.policy_delay * self.target_update_interval) == 0:
                self._update_targets()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update(self, batch: Batch) -> None:
        self._update_on(batch, self.return_bound)

    def _update_on(self, batch: Batch, bound_weight: float) -> None:
        self._descend("critic", self._critic_losses(batch, bound_weight))
        if self._n_updates % self.policy_delay == 0:
            self._update_actors(batch)

    def _update_actors(self, batch: Batch) -> None:
        if self._n_updates > self._actors_held_until:
            self._descend("actor", self._actor_losses(batch))

    @th.no_grad()
    def _td_targets(self, batch: Batch) -> th.Tensor:
        """``r + discount * min Q'(s', mu'(s'))``"""
        policy, following = self.policy, batch.next_observations
        actions = self._actions(sampled_actions, policy.actor_target.forward(following), following)
        if self.target_policy_noise:
            actions = [
                smoothed(block.action, action, self.target_policy_noise, self.target_noise_clip, self._generator)
                for block, action in zip(self.team.blocks, actions, strict=True)
            ]
        values = reduce(th.minimum, [critic.forward(following, actions) for critic in policy.critic_target])
        targets = td_target(policy.to_critic_units(batch.rewards), batch.discounts, values)
        if self.target_clip is not None:
            targets = policy.to_critic_units(policy.to_reward_units(targets).clamp(*self.target_clip))
        return targets

    def _critic_losses(self, batch: Batch, bound_weight: float = 0.0) -> th.Tensor:
        """``[agents, batch]``, weighted so that the sum is the loss."""
        targets = self._td_targets(batch)
        values = [critic.forward(batch.observations, batch.actions, training=True) for critic in self.policy.critic]
        self._note_values(batch, values[0].detach(), targets)
        losses = reduce(th.add, [td_loss(value, targets, self.critic_loss) for value in values])
        if bound_weight:
            # The weight is relative to half the squared error, which is what Huber's loss starts as.
            weight = bound_weight * (2 if self.critic_loss == "mse" else 1)
            losses = losses + weight * sum(self._bound_losses(batch, value) for value in values)
        return weighted(losses, self._critic_weights(self.policy.critic[0], batch))

    def _bound_losses(self, batch: Batch, values: th.Tensor) -> th.Tensor:
        assert batch.returns is not None
        assert batch.steps_left is not None
        bounds = self.policy.to_critic_units(self.return_bound_decay**batch.steps_left * batch.returns)
        return return_bound_loss(values, bounds) * (batch.steps_left >= 0)

    def _actor_losses(self, batch: Batch) -> th.Tensor:
        """Each actor climbs its own online critic, through its own action only."""
        actor, observations = self.policy.actor, batch.observations
        outputs = actor.forward(observations, training=True)
        values = self._climbed_values(batch, self._actions(relaxed_actions, outputs, observations))
        return weighted(self._penalized(-values, outputs), actor.loss_weights(observations, batch.counted))

    def _climbed_values(self, batch: Batch, own: list[th.Tensor]) -> th.Tensor:
        others = batch.actions if self.other_actions == "replay" else [action.detach() for action in own]
        return self.policy.critic[0].with_own_actions(batch.observations, others, own)

    def _penalized(self, losses: th.Tensor, outputs: list[th.Tensor], share: float = 1.0) -> th.Tensor:
        if not self.preactivation_penalty:
            return losses
        return losses.add(join([out.square().mean(1) for out in outputs]), alpha=share * self.preactivation_penalty)

    def _uses_returns(self) -> bool:
        return self.return_bound > 0

    def _actions(self, head: Callable, outputs: list[th.Tensor], observations: Observations) -> list[th.Tensor]:
        return [
            head(block.action, output, mask, self._generator)
            for block, output, mask in zip(self.team.blocks, outputs, observations.masks, strict=True)
        ]

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("other_actions", self.other_actions, ("replay", "current"))
        for name in ("policy_delay", "target_update_interval"):
            setattr(self, name, check_count(name, getattr(self, name)))
        for name in ("target_policy_noise", "target_noise_clip", "return_bound", "preactivation_penalty"):
            setattr(self, name, check_number(name, getattr(self, name)))
        self.return_bound_decay = check_number("return_bound_decay", self.return_bound_decay, high=1.0, above=True)
        if (limits := self.target_clip) is not None:
            pair = isinstance(limits, tuple | list) and len(limits) == 2 and all(isinstance(x, Real) for x in limits)
            if not (pair and limits[0] < limits[1]):
                raise ValueError(f"target_clip must be (low, high) with low below high, not {limits!r}.")
