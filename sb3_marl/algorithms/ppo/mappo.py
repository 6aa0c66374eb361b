"""MAPPO and IPPO."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from sb3_marl.agents import PRESENT
from sb3_marl.algorithms.ppo.on_policy import OnPolicyTeamAlgorithm
from sb3_marl.algorithms.ppo.policies import POLICIES, MlpPolicy, log_probs_of
from sb3_marl.batches import Memory, action_tensors, batch_last
from sb3_marl.buffers.rollouts import MEMORIES, STARTS
from sb3_marl.checks import check_count, check_flag, check_keys, check_number, keyword_defaults, without_sb3_defaults
from sb3_marl.groups import Groups, Scope
from sb3_marl.losses import clipped_surrogate_loss, standardized, td_loss, weighted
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

        figures, buffer.pos = defaultdict(list), 0
        extra = {
            "advantages": advantages,
            "returns": returns,
            "outputs": outputs.T.cpu().numpy().reshape(returns.shape),
        }
        for batch in (b for _ in range(self.n_epochs) for b in buffer.minibatches(extra, self.batch_size, self._rng)):
            losses, measured = self._losses(batch)
            for name, values in measured.items():
                figures[name].append(values)
            if self.target_kl is not None and self._largest_of_an_actor(measured["approx_kl"]) > 1.5 * self.target_kl:
                break
            networks = [policy.actor, *policy.critic]
            loss = descend("PPO", networks, policy.optimizer, losses, self.max_grad_norm, self.num_timesteps)
            self.logger.record("train/loss", loss)
            self._n_updates += 1
        # Only now, so that the updates saw the observations as the rollout's actions did.
        if policy.normalizer is not None:
            policy.normalizer.refresh()

        for name, rows in figures.items():
            n_groups = (policy.critic[0] if name == "value_loss" else policy.actor).n_groups
            self.logger.record(f"train/{name}", th.stack(rows).mean(0).sum().item() / n_groups)
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.arrays["values"][present], returns[present])
        )
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _losses(self, batch: dict[str, np.ndarray]) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """``[agents, batch]`` losses, weighted so that their sum is the loss; and each agent's part of some figures."""
        policy, device = self.policy, self.device
        observations, starts = policy.tensors(batch), th.as_tensor(batch[STARTS], device=device)
        memories = [Memory(batch_last(batch[name], device), starts) for name in MEMORIES if any(policy.memory_sizes)]
        choices, values = policy.assess(observations, memories, training=True)
        old_log_probs, advantages, returns = (
            batch_last(batch[key], device) for key in ("log_probs", "advantages", "returns")
        )

        if self.normalize_advantage:
            advantages = standardized(advantages, observations.present, policy.actor.group_of_agent)
        log_probs = log_probs_of(choices, action_tensors(self.team, batch["actions"], device))
        log_ratios = (log_probs - old_log_probs) * observations.present
        ratios, clip_range = log_ratios.exp(), self._scheduled(self.clip_range)
        surrogate = clipped_surrogate_loss(ratios, advantages, clip_range)
        entropy = join([choice.entropy() for choice in choices])

        if (reach := self._scheduled(self.clip_range_vf)) is not None:
            before = batch_last(batch["outputs"], device)
            values = before + (values - before).clamp(-reach, reach)
        value_losses = weighted(
            td_loss(values, policy.to_critic_units(returns)), policy.critic[0].loss_weights(observations)
        )

        weights = policy.actor.loss_weights(observations)
        with th.no_grad():
            moved = ratios - 1
            parts = th.stack([surrogate, -entropy, moved - log_ratios, moved.abs() > clip_range]) * weights
            measured = dict(
                zip(("policy_gradient_loss", "entropy_loss", "approx_kl", "clip_fraction"), parts.sum(2), strict=True)
            )
            measured["value_loss"] = value_losses.sum(1)
        return weighted(surrogate - self.ent_coef * entropy, weights) + self.vf_coef * value_losses, measured

    def _largest_of_an_actor(self, parts: th.Tensor) -> float:
        return th.zeros_like(parts).index_add_(0, self.policy.actor.group_of_agent, parts).max().item()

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
