"""MAPPO and IPPO."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from sb3_marl.agents import PRESENT
from sb3_marl.algorithms.ppo.figures import Figures, Terms
from sb3_marl.algorithms.ppo.minibatches import Minibatch, minibatches_of
from sb3_marl.algorithms.ppo.on_policy import OnPolicyTeamAlgorithm
from sb3_marl.algorithms.ppo.policies import POLICIES, MlpPolicy, log_probs_of
from sb3_marl.batches import Memory, batch_last
from sb3_marl.checks import check_count, check_flag, check_keys, check_number, keyword_defaults, without_sb3_defaults
from sb3_marl.groups import Groups, Scope
from sb3_marl.losses import clipped_surrogate_loss, td_loss, weighted
from sb3_marl.networks.descent import descend
from sb3_marl.networks.stacks import join
from sb3_marl.schedules import storable_schedule


class MAPPO(OnPolicyTeamAlgorithm):
    """PPO with critics that see the whole team (Yu et al. 2022, arXiv 2103.01955).

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"MlpLstmPolicy"``, ``"EntityPolicy"``
        or ``"EntityLstmPolicy"``.
    :param env: a PettingZoo or Gymnasium env, an env's name, or a ``make_vec_env`` result.
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0).
    :param n_steps: steps of each env copy in a rollout. None shares 2,048 among the copies, with 16 at least.
    :param batch_size: joint steps in a minibatch.
    :param n_epochs: passes over a rollout.
    :param gamma: the discount.
    :param gae_lambda: from 0 (one-step advantages) to 1 (whole returns).
    :param clip_range: how far the probability ratio may move with any gain; a number or a function of the progress.
    :param clip_range_vf: the same for the values, in normalised units; None does not clip them.
    :param normalize_advantage: standardise the advantages of each actor in each minibatch.
    :param ent_coef: the weight of the entropy.
    :param vf_coef: the weight of the critics' loss.
    :param max_grad_norm: clip each network's gradient to this norm.
    :param target_kl: end a round of updates once any actor has moved by 1.5 times this.
    :param sequence_length: consecutive steps that an LSTM is trained through.
    :param policy_groups: who shares an actor, as in ``MADDPG``.
    :param critic_groups: who shares a critic; None follows ``policy_groups``.
    :param critic_scope: whom a critic sees, as in ``MADDPG``.
    :param stats_window_size: episodes that logged returns average over.
    :param tensorboard_log: a folder for TensorBoard logs.
    :param policy_kwargs: the networks' options, such as ``net_arch``.
    :param verbose: 1 prints the logs.
    :param seed: seeds the model, its env and the global generators.
    :param device: ``"cpu"``, ``"cuda"`` or ``"auto"``.
    """

    algorithm_name = "MAPPO"
    policy_aliases = POLICIES

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        *,
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 5,
        gamma: float = 0.95,
        gae_lambda: float = 0.9,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.01,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        target_kl: float | None = None,
        sequence_length: int = 16,
        policy_groups: Groups = "independent",
        critic_groups: Groups | None = None,
        critic_scope: Scope | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        unknown = without_sb3_defaults(unknown, use_sde=False, rollout_buffer_class=None)
        check_keys(type(self).__name__, unknown, keyword_defaults(type(self)))
        # The env is attached in ``_start``: SB3's constructor would check it against a single agent's rules.
        sb3_arguments: Any = policy, None, learning_rate, n_steps, gamma, gae_lambda, ent_coef, vf_coef, max_grad_norm
        super().__init__(  # type: ignore[misc]
            *sb3_arguments,
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.batch_size, self.n_epochs, self.sequence_length = batch_size, n_epochs, sequence_length
        self.clip_range: Any = clip_range
        self.clip_range_vf: Any = clip_range_vf
        self.normalize_advantage, self.target_kl = normalize_advantage, target_kl
        self.policy_groups, self.critic_groups, self.critic_scope = policy_groups, critic_groups, critic_scope
        if _init_setup_model:
            self._start(env)

    def train(self) -> None:
        """Learn from the full rollout, and empty it."""
        policy, buffer = self.policy, self.rollout_buffer
        if buffer is None or not buffer.full:
            raise ValueError("There is no full rollout to learn from. Call learn(), which collects one and trains.")
        update_learning_rate(policy.optimizer, self._current_rate())
        advantages, present = self._advantages(), buffer.arrays[PRESENT]
        returns = advantages + buffer.arrays["values"]
        # What the critics put out, before their units change.
        outputs = policy.to_critic_units(batch_last(buffer.arrays["values"].reshape(-1, len(self.team)), self.device))
        if policy.value_moments is not None:
            policy.value_moments.update(returns.reshape(-1, len(self.team), 1), present.reshape(-1, len(self.team)))
            policy.value_moments.refresh()
        if policy.normalizer is not None:
            # The first rollout was played blind, for lack of statistics, but its update can learn from what was seen.
            policy.normalizer.refresh(only_blind=True)

        extra = {
            "advantages": advantages,
            "returns": returns,
            "outputs": outputs.T.cpu().numpy().reshape(returns.shape),
        }
        buffer.pos = 0
        networks, clip_range = [policy.actor, *policy.critic], self._scheduled(self.clip_range)
        figures = Figures(clip_range, policy.actor.n_groups, policy.critic[0].n_groups)
        for step, batch in enumerate(self._minibatches(extra)):
            losses, terms = self._losses(batch, clip_range)
            figures.add(terms)
            if step > 0 and self.target_kl is not None and self._largest_divergence(terms) > 1.5 * self.target_kl:
                break
            loss = descend("PPO", networks, policy.optimizer, losses, self.max_grad_norm, self.num_timesteps)
            self.logger.record("train/loss", loss)
            self._n_updates += 1
        # Only now, so that the updates saw the observations as the rollout's actions did.
        if policy.normalizer is not None:
            policy.normalizer.refresh()

        for name, mean in figures.means().items():
            self.logger.record(f"train/{name}", mean)
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.arrays["values"][present], returns[present])
        )
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _minibatches(self, extra: dict[str, np.ndarray]) -> Iterator[Minibatch]:
        for _ in range(self.n_epochs):
            for drawn, count in self.rollout_buffer.draws(extra, self.batch_size, self._rng):
                yield from minibatches_of(drawn, count, self.policy, self.normalize_advantage)

    def _losses(self, batch: Minibatch, clip_range: float) -> tuple[th.Tensor, Terms]:
        """``[agents, batch]`` losses, weighted so that their sum is the loss; and what they are made of."""
        policy, observations = self.policy, batch.observations
        choices, values = policy.assess(observations, [Memory(*memory) for memory in batch.memories], training=True)
        log_ratios = log_probs_of(choices, batch.actions) - batch.log_probs
        if not observations.all_present:
            log_ratios = log_ratios * observations.present
        surrogate = clipped_surrogate_loss(log_ratios.exp(), batch.advantages, clip_range)
        entropy = join([choice.entropy() for choice in choices])

        if (reach := self._scheduled(self.clip_range_vf)) is not None:
            values = batch.outputs + (values - batch.outputs).clamp(-reach, reach)
        value_losses = weighted(td_loss(values, batch.targets), policy.critic[0].loss_weights(observations))

        weights = policy.actor.loss_weights(observations)
        actor_losses = weighted(surrogate.sub(entropy, alpha=self.ent_coef), weights)
        terms = Terms(surrogate.detach(), entropy.detach(), log_ratios.detach(), weights, value_losses.detach())
        return actor_losses.add(value_losses, alpha=self.vf_coef), terms

    def _largest_divergence(self, terms: Terms) -> float:
        by_agent = weighted(terms.divergences(), terms.weights).sum(1)
        return th.zeros_like(by_agent).index_add_(0, self.policy.actor.group_of_agent, by_agent).max().item()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_flag("normalize_advantage", self.normalize_advantage)
        self.n_epochs = check_count("n_epochs", self.n_epochs)
        self.ent_coef, self.vf_coef = check_number("ent_coef", self.ent_coef), check_number("vf_coef", self.vf_coef)
        self.clip_range = storable_schedule("clip_range", self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = storable_schedule("clip_range_vf", self.clip_range_vf)
        if self.target_kl is not None:
            self.target_kl = check_number("target_kl", self.target_kl, above=True)


class IPPO(MAPPO):
    """Independent PPO: each critic sees only its own agent."""

    algorithm_name = "IPPO"
    default_scope = "self"
