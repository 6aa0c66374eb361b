"""Generative adversarial self-imitation."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.algorithms.ddpg.variants import IDDPG
from sb3_marl.buffers import decisions
from sb3_marl.buffers.episodes import Episode, EpisodeBuffer, suffix_of
from sb3_marl.diagnostics.episodes import record_per_agent
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.imitation_losses import discriminator_loss, imitation_reward
from sb3_marl.networks.losses import group_weights, weighted
from sb3_marl.spaces.roster import ACTING
from sb3_marl.spaces.tensors import Batch, Observations, action_tensors, batch_last
from sb3_marl.training.settings import count, number, optional, setting
from sb3_marl.training.updater import Loss
from sb3_marl.utils.validation import check_number

#: The ramp grows by a factor of e this many times on its way to 1.
_RAMP_STEEPNESS = 6


class _Selection(NamedTuple):
    """Some steps of stored episodes."""

    episodes: Episode
    rows: np.ndarray
    #: ``[agents, rows]``: 1 where a step counts for an agent.
    loss_mask: th.Tensor


class _Steps(NamedTuple):
    """One side of a discriminator's loss."""

    observations: Observations
    actions: list[th.Tensor]
    weights: th.Tensor


def _check_confidence(name: str, value: object) -> tuple[float, float]:
    pair = (value, value) if isinstance(value, Real) else value
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise ValueError(f"{name} must be a number or a pair such as (0.8, 1.0), not {value!r}.")
    return check_number(name, pair[0], high=1.0, above=True), check_number(name, pair[1], high=1.0, above=True)


class GASIL(IDDPG):
    """Independent DDPG whose expert is its own past (Hao et al. 2019, arXiv 1909.11468).

    ``gradient_steps`` counts rounds of three updates: on the replay, on the best episodes, and on the recent ones.
    """

    algorithm_name = "GASIL"
    discriminator: Discriminators

    return_bound: float = setting(
        1.0, "The weight of the return lower bound in updates on the best episodes, once the ramp is up.", number()
    )
    imitation_weight: float | None = setting(
        None,
        "The weight of the imitation reward, in the env's reward units, once the ramp is up. None is the root mean "
        "square of each agent's rewards, or 1 without `normalize_rewards`.",
        optional(number()),
    )
    confidence: tuple[float, float] = setting(
        (0.8, 1.0),
        "A discriminator weights a step by `c ** (steps to the episode's end)`. This is `c` at the foot and at the "
        "top of the ramp.",
        _check_confidence,
    )
    ramp_episodes: int = setting(
        12_000, "At episode `e` the ramp is `min(1, exp(6 * (e / ramp_episodes - 1)))`.", count()
    )
    n_best_episodes: int = setting(32, "How many of its best episodes each agent keeps.", count(), fixed_by="networks")
    n_recent_episodes: int = setting(32, "How many of the latest episodes are kept.", count(), fixed_by="networks")
    episodes_per_update: int = setting(
        8, "How many best and how many recent episodes a round draws. It uses `batch_size` steps at most.", count()
    )
    n_suffixes: int = setting(
        0, "This many random suffixes of each episode compete too, and all rank by discounted return.", count(0)
    )

    def build_networks(self) -> None:
        policy = self.policy
        if policy.has_lstms:
            raise ValueError(
                "GASIL judges and replays single steps of its best episodes, which cannot train an LSTM. Use "
                "VecFrameStack, or IDDPG with this policy."
            )
        super().build_networks()
        groups = policy.sharing.actors
        policy.discriminator = Discriminators(
            self.roster, groups, policy.critic_widths, policy.encoder_factory("critic")
        )
        self.add_optimizer("discriminator", policy.discriminator)
        self._episode_buffer = EpisodeBuffer(len(self.roster), self.n_best_episodes, self.n_recent_episodes)

    def _learn_from(self, batch: Batch) -> None:
        """A round: plain replay, the discriminators, the best episodes, the recent ones, and then the targets."""
        self._run_update(self.update, batch)
        if self.collector.ranks.all("update", bool(self._episode_buffer.best)):
            batch_size = batch.rewards.shape[1]
            best = self._select(batch_size, *self._episode_buffer.draw_best(self.episodes_per_update, self.rng))
            recent = self._select(batch_size, self._episode_buffer.draw_recent(self.episodes_per_update, self.rng))
            self.updater.run(self.update_discriminators, (self._steps_of(best), self._steps_of(recent)))
            best_batch = self._with_return_bound(self._with_imitation_reward(best), self.return_bound * self._ramp())
            self._run_update(self.update, best_batch)
            self._run_update(self.update, self._with_imitation_reward(recent))
        if self.updater.every(self.policy_delay * self.target_update_interval):
            self.updater.update_targets()

    def update(self, batch: Batch) -> None:
        """DDPG's update, without that of the targets."""
        updater = self.updater
        updater.step("critic", self.compute_critic_loss(batch, self.generator))
        if updater.every(self.policy_delay) and updater.actors_may_learn():
            updater.step("actor", self.compute_actor_loss(batch, self.generator))

    def update_discriminators(self, sides: tuple[_Steps, _Steps]) -> None:
        """The best steps are told from today's actions in the same situations, and then from the recent steps."""
        best, recent = sides
        with th.no_grad():
            outputs = self.policy.actor(best.observations)
            current = best._replace(actions=self.policy.sampled_actions(outputs, best.observations, self.generator))
        self.updater.step("discriminator", self.compute_discriminator_loss(best, current))
        self.updater.step("discriminator", self.compute_discriminator_loss(best, recent))

    def compute_discriminator_loss(self, expert: _Steps, learner: _Steps) -> Loss:
        terms = []
        for steps, is_expert in ((expert, True), (learner, False)):
            logits = self.discriminator(steps.observations, steps.actions, training=True)
            terms.append(weighted(discriminator_loss(logits, is_expert), steps.weights))
        return Loss(th.cat(terms, dim=1))

    def dump_logs(self) -> None:
        scores = self._episode_buffer.scores
        if len(scores):
            ranked = np.isfinite(scores)
            means = np.where(ranked, scores, 0).sum(0) / np.where(ranked.any(0), ranked.sum(0), np.nan)
            record_per_agent(self.logger, "train/best_score", self._labels, means)
            self.logger.record("train/ramp", self._ramp())
        super().dump_logs()

    def _ramp(self) -> float:
        return math.exp(min(0.0, _RAMP_STEEPNESS * (self._lifetime_episodes / self.ramp_episodes - 1)))

    def _select(self, n_steps: int, episodes: Episode, drawn_for: np.ndarray | bool = True) -> _Selection:
        """:param drawn_for: ``[steps, agents]``: the agents for which each step was drawn."""
        loss_mask = episodes[f"observation/{ACTING}"] & drawn_for
        rows = self.rng.permutation(len(loss_mask))[:n_steps]
        return _Selection(episodes, rows, batch_last(loss_mask[rows], self.device))

    def _steps_of(self, selection: _Selection) -> _Steps:
        foot, top = self.confidence
        steps_left = batch_last(selection.episodes["steps_left"][selection.rows], self.device)
        confidences = selection.loss_mask * (foot + (top - foot) * self._ramp()) ** steps_left
        observations, actions = self._inputs(selection.episodes, selection.rows)
        return _Steps(observations, actions, group_weights(confidences, self.discriminator.group_of_agent))

    def _inputs(self, episodes: Episode, rows: np.ndarray) -> tuple[Observations, list[th.Tensor]]:
        observations = self.policy.normalized(self.policy.tensors(self._buffer().observation_at(rows, episodes)))
        return observations, action_tensors(self.roster, episodes["actions"][rows], self.device)

    @th.no_grad()
    def _with_imitation_reward(self, selection: _Selection) -> Batch:
        """Every step of the episodes gets its bonus, because an n-step return reads past the selected rows."""
        episodes = selection.episodes
        logits = self.discriminator(*self._inputs(episodes, np.arange(len(episodes["actions"]))))
        weight = self._reward_size() if self.imitation_weight is None else self.imitation_weight
        bonus = imitation_reward(logits).cpu().numpy().T * episodes[f"observation/{ACTING}"]
        column = decisions.REWARDS if decisions.REWARDS in episodes else "rewards"
        episodes = episodes | {column: episodes[column] + bonus * np.float32(weight * self._ramp())}
        batch = self._buffer().read(selection.rows, self.n_steps, self.gamma, arrays=episodes, rng=self.rng)
        loss_mask = batch.observations.counted * selection.loss_mask
        return self._normalized(batch._replace(observations=batch.observations._replace(loss_mask=loss_mask)))

    def _reward_size(self) -> np.ndarray:
        """``[agents]``: the reward that the critics count as 1."""
        moments = self.policy.reward_moments
        return np.ones(len(self.roster)) if moments is None else moments.deviations()[:, 0]

    def _uses_returns(self) -> bool:
        return True

    def _follow_gamma(self) -> None:
        super()._follow_gamma()
        self._episode_buffer.use_gamma(self.gamma, self._buffer().bootstrap_terminal, self.n_suffixes > 0)

    def _close_episodes(self, env_indices: np.ndarray) -> None:
        buffer = self._buffer()
        for rows in buffer.close_episodes(env_indices, self.gamma):
            episode = buffer.copy_steps(rows)
            acting = episode[f"observation/{ACTING}"]
            starts = [0, *np.sort(1 + self.rng.permutation(len(rows) - 1)[: self.n_suffixes]).tolist()]
            scores = episode["returns"][starts] if self.n_suffixes else episode["rewards"].sum(0, keepdims=True)
            scores = np.where([acting[start:].any(0) for start in starts], scores, -np.inf)
            unit = self.imitation_weight or self._reward_size()
            self._episode_buffer.add(episode, [suffix_of(episode, start) for start in starts], scores, unit)

    def _init_parts(self) -> None:
        super()._init_parts()
        self._episode_buffer = EpisodeBuffer(0, self.n_best_episodes, self.n_recent_episodes)

    def _keep_newest_steps(self, n_steps: int) -> None:
        super()._keep_newest_steps(n_steps)
        self._episode_buffer = EpisodeBuffer(len(self.roster), self.n_best_episodes, self.n_recent_episodes)

    def _get_buffer_state(self) -> dict[str, Any]:
        return super()._get_buffer_state() | {"episodes": self._episode_buffer.get_state()}

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        super()._set_buffer_state(state)
        if "episodes" in state and self.policy.can_train:
            self._episode_buffer.set_state(state["episodes"])
