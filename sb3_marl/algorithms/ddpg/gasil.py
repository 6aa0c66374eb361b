"""Generative adversarial self-imitation."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.algorithms.ddpg.return_bound import with_lower_bounds
from sb3_marl.algorithms.ddpg.variants import IDDPG
from sb3_marl.buffers.batches import Batch
from sb3_marl.buffers.episodes import Episode, EpisodeBuffer, episode_ending_at, suffix_of
from sb3_marl.buffers.store import Store
from sb3_marl.buffers.timelines import SequenceOptions, read_sequences
from sb3_marl.buffers.transitions import NOW, ReplaySteps, ReturnOptions
from sb3_marl.buffers.whole_returns import steps_left, whole_returns
from sb3_marl.diagnostics.episodes import record_per_agent
from sb3_marl.envs.transition import Transition
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.imitation_losses import discriminator_loss, imitation_reward
from sb3_marl.networks.losses import group_weights, weighted
from sb3_marl.spaces.roster import ACTING
from sb3_marl.spaces.tensors import Observations, action_tensors, batch_last
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.training.updater import Loss
from sb3_marl.utils.settings import count, number, optional, setting
from sb3_marl.utils.validation import check_number

#: The ramp grows by a factor of e this many times on its way to 1.
_RAMP_STEEPNESS = 6


class _Selection(NamedTuple):
    """Some steps of stored episodes."""

    episodes: ReplaySteps
    rows: np.ndarray
    #: ``[all rows of the episodes, agents]``: whether a step counts for an agent.
    counts: np.ndarray
    #: In the same shape, how many more steps follow in that agent's life.
    steps_left: np.ndarray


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
        super().build_networks()
        groups = policy.sharing.actors
        policy.discriminator = Discriminators(
            policy.network_roster, groups, policy.critic_widths, policy.encoder_factory("critic", recurrent=False)
        )
        self.add_optimizer("discriminator", policy.discriminator)
        self._episode_buffer = EpisodeBuffer(len(self.roster), self.n_best_episodes, self.n_recent_episodes)

    def why_not_packed(self) -> str | None:
        return "each agent keeps its own best episodes"

    def observe(self, transition: Transition) -> None:
        super().observe(transition)
        store = self._buffer().store
        for last_row in store.newest_rows(len(transition.actions))[transition.ended]:
            self._keep_episode(episode_ending_at(store, last_row))

    def _learn_from(self, batch: Batch) -> None:
        """A round: plain replay, the discriminators, the best episodes, the recent ones, and then the targets."""
        OffPolicyLearner._learn_from(self, batch)
        if self.trainer.ranks.all("update", bool(self._episode_buffer.best)):
            batch_size = batch.rewards.shape[1]
            best = self._select(batch_size, *self._episode_buffer.draw_best(self.episodes_per_update, self.rng))
            recent = self._select(batch_size, self._episode_buffer.draw_recent(self.episodes_per_update, self.rng))
            self.updater.run(self.update_discriminators, (self._steps_of(best), self._steps_of(recent)))
            best_batch = self._with_imitation_reward(best, batch_size)
            OffPolicyLearner._learn_from(self, self._with_bound(best_batch, best))
            OffPolicyLearner._learn_from(self, self._with_imitation_reward(recent, batch_size))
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

    def _readable(self, episodes: Store) -> ReplaySteps:
        """Episodes that can be read like the replay buffer. They hold today's learned reward and prices of costs."""
        steps = replace(self._buffer().steps, store=episodes, device_copy=None)
        episodes.arrays["rewards"] = steps.rewards_at(np.arange(episodes.size), self.relabel)
        return replace(steps, prices={})

    def _select(self, n_steps: int, episodes: Store, drawn_for: np.ndarray | bool = True) -> _Selection:
        """:param drawn_for: ``[steps, agents]``: the agents for which each step was drawn."""
        counts = episodes.arrays[NOW + ACTING] & drawn_for
        rows = self.rng.permutation(episodes.size)[:n_steps]
        return _Selection(self._readable(episodes), rows, counts, steps_left(episodes.arrays))

    def _steps_of(self, selection: _Selection) -> _Steps:
        episodes, rows, counts, _ = selection
        foot, top = self.confidence
        n_steps_left = batch_last(selection.steps_left[rows], self.device)
        confidences = batch_last(counts[rows], self.device) * (foot + (top - foot) * self._ramp()) ** n_steps_left
        observations, actions = self._inputs(episodes, rows)
        if self.policy.has_lstms:  # The discriminators judge single steps, but the actors need what came before.
            shape = SequenceOptions(1, self.burn_in)
            batch = read_sequences(episodes, rows, shape, ReturnOptions(), self.rng).batch
            observations = self._normalized(batch).observations
        weights = group_weights(confidences, self.discriminator.group_of_agent, self.updater.backend.ranks)
        return _Steps(observations, actions, weights)

    def _inputs(self, episodes: ReplaySteps, rows: np.ndarray) -> tuple[Observations, list[th.Tensor]]:
        observations = self.policy.normalized(self.policy.tensors(episodes.observation_at(rows)))
        return observations, action_tensors(self.roster, episodes.store.arrays["actions"][rows], self.device)

    @th.no_grad()
    def _with_imitation_reward(self, selection: _Selection, batch_size: int) -> Batch:
        """Every step of the episodes gets its bonus, because an n-step return reads past the selected rows."""
        episodes, rows, counts, _ = selection
        arrays = episodes.store.arrays
        logits = self.discriminator(*self._inputs(episodes, np.arange(episodes.store.size)))
        weight = self._reward_size() if self.imitation_weight is None else self.imitation_weight
        bonus = imitation_reward(logits).cpu().numpy().T * arrays[NOW + ACTING] * np.float32(weight * self._ramp())
        rewarded = replace(episodes, store=Store.of(arrays | {"rewards": arrays["rewards"] + bonus}))
        options = ReturnOptions(self.n_steps, self.gamma)
        if self.policy.has_lstms:
            shape = SequenceOptions(min(self.sequence_length, batch_size), self.burn_in)
            drawn = np.resize(rows, batch_size // shape.length)
            batch, rows, _ = read_sequences(rewarded, drawn, shape, options, self.rng)
        else:
            batch, _ = rewarded.read(rows, options, self.rng)
        loss_mask = batch.observations.counted * batch_last(counts[rows.ravel()], self.device)
        return self._normalized(batch._replace(observations=batch.observations._replace(loss_mask=loss_mask)))

    def _with_bound(self, batch: Batch, selection: _Selection) -> Batch:
        if not self.return_bound:
            return batch
        rows = batch.columns["rows"].cpu().numpy()
        outcomes = whole_returns(selection.episodes.store.arrays, self.gamma)[rows], selection.steps_left[rows]
        weight = self.return_bound * self._ramp()
        return with_lower_bounds(batch, outcomes, self.policy, weight, self.return_bound_decay, self.critic_loss)

    def _reward_size(self) -> np.ndarray:
        """``[agents]``: the reward that the critics count as 1."""
        moments = self.policy.reward_moments
        return np.ones(len(self.roster)) if moments is None else moments.deviations()[:, 0]

    def _keep_episode(self, episode: Episode) -> None:
        """Let a finished episode and some of its suffixes compete for a place among the best."""
        kept = self._episode_buffer
        if self.n_suffixes and kept.gamma not in (None, self.gamma):
            for scores, old in zip(kept.scores, kept.best, strict=True):
                scores += self._scores(old, [0], self.gamma)[0] - self._scores(old, [0], kept.gamma)[0]
        kept.gamma = self.gamma

        acting = episode[NOW + ACTING]
        starts = [0, *np.sort(1 + self.rng.permutation(len(acting) - 1)[: self.n_suffixes]).tolist()]
        takes_part = [acting[start:].any(0) for start in starts]
        scores = np.where(takes_part, self._scores(episode, starts, self.gamma), -np.inf)
        unit = self.imitation_weight or self._reward_size()
        kept.add(episode, [suffix_of(episode, start) for start in starts], scores, unit)

    def _scores(self, episode: Episode, starts: list[int], gamma: float) -> np.ndarray:
        """``[starts, agents]``: the sum of the rewards, or with suffixes the discounted return from each start."""
        steps = self._readable(Store.of(episode)).store.arrays
        return np.asarray(whole_returns(steps, gamma)[starts] if self.n_suffixes else steps["rewards"].sum(0)[None])

    def _init_parts(self) -> None:
        super()._init_parts()
        self._episode_buffer = EpisodeBuffer(0, self.n_best_episodes, self.n_recent_episodes)

    def _keep_newest_steps(self, n_steps: int) -> None:
        super()._keep_newest_steps(n_steps)
        self._episode_buffer = EpisodeBuffer(len(self.roster), self.n_best_episodes, self.n_recent_episodes)

    def _get_buffer_state(self) -> dict[str, Any]:
        return super()._get_buffer_state() | {"episodes": self._episode_buffer.get_state()}

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        episodes = self._episode_buffer
        if "episodes" in state and self.policy.can_train:
            episodes = EpisodeBuffer(len(self.roster), self.n_best_episodes, self.n_recent_episodes)
            episodes.set_state(state["episodes"], self._buffer().arrays.keys())
        super()._set_buffer_state(state)
        self._episode_buffer = episodes
