"""Generative adversarial self-imitation."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.agents import PRESENT, TeamObservation
from sb3_marl.algorithms.ddpg.variants import IDDPG
from sb3_marl.base.episodes import record_per_agent
from sb3_marl.batches import Batch, Observations, action_tensors, batch_last
from sb3_marl.buffers.episodes import Episode, EpisodeBuffer, suffix_of
from sb3_marl.checks import check_count, check_number
from sb3_marl.losses import discriminator_loss, group_weights, imitation_reward, weighted
from sb3_marl.networks.discriminators import Discriminators
from sb3_marl.networks.heads import sampled_actions

#: The ramp grows by a factor of e this many times on its way to 1.
_RAMP_STEEPNESS = 6


class _Drawn(NamedTuple):
    """Steps of stored episodes."""

    episodes: Episode
    rows: np.ndarray
    #: ``[agents, rows]``: 1 where a step counts for an agent.
    counted: th.Tensor


class GASIL(IDDPG):
    """Independent DDPG whose expert is its own past (Hao et al. 2019, arXiv 1909.11468).

    It takes MADDPG's arguments, with ``gradient_steps`` counting rounds of three updates, and these:

    :param imitation_weight: the weight of the imitation reward, in the env's reward units, once the ramp is up.
        None is the root mean square of each agent's rewards, or 1 without ``normalize_rewards``.
    :param return_bound: the weight of the return lower bound in updates on the best episodes, once the ramp is up.
    :param confidence: a discriminator weights a step by ``c ** (steps to the episode's end)``. This is ``c`` at
        the foot and at the top of the ramp.
    :param ramp_episodes: at episode ``e`` the ramp is ``min(1, exp(6 * (e / ramp_episodes - 1)))``.
    :param n_best_episodes: how many of its best episodes each agent keeps.
    :param n_recent_episodes: how many of the latest are kept.
    :param episodes_per_update: how many of each a round draws. Of their steps, it uses ``batch_size`` at most.
    :param n_suffixes: this many random suffixes of each episode compete too, and all rank by discounted return.
    """

    algorithm_name = "GASIL"
    _episode_buffer: EpisodeBuffer

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        imitation_weight: float | None = None,
        return_bound: float = 1.0,
        confidence: tuple[float, float] = (0.8, 1.0),
        ramp_episodes: int = 12_000,
        n_best_episodes: int = 32,
        n_recent_episodes: int = 32,
        episodes_per_update: int = 8,
        n_suffixes: int = 0,
        **kwargs: Any,
    ) -> None:
        self.imitation_weight, self.confidence, self.ramp_episodes = imitation_weight, confidence, ramp_episodes
        self.n_best_episodes, self.n_recent_episodes = n_best_episodes, n_recent_episodes
        self.episodes_per_update, self.n_suffixes = episodes_per_update, n_suffixes
        super().__init__(policy, env, *args, return_bound=return_bound, **kwargs)

    def dump_logs(self) -> None:
        if self.policy.can_train and len(scores := self._episode_buffer.scores):
            ranked = np.isfinite(scores)
            means = np.where(ranked, scores, 0).sum(0) / np.where(ranked.any(0), ranked.sum(0), np.nan)
            record_per_agent(self.logger, "train/best_score", self._labels, means)
            self.logger.record("train/ramp", self._ramp())
        super().dump_logs()

    def _update(self, batch: Batch) -> None:
        """A round: plain replay, the discriminators, the best episodes, and the recent ones."""
        self._update_on(batch, bound_weight=0.0)
        if not self._episode_buffer.best:
            return
        size, count = batch.rewards.shape[1], self.episodes_per_update
        best = self._drawn(size, *self._episode_buffer.draw_best(count, self._rng))
        recent = self._drawn(size, self._episode_buffer.draw_recent(count, self._rng))
        self._update_discriminators(best, recent)
        self._update_on(self._with_imitation_reward(best), self.return_bound * self._ramp())
        self._update_on(self._with_imitation_reward(recent), bound_weight=0.0)

    def _update_discriminators(self, best: _Drawn, recent: _Drawn) -> None:
        seen, taken = self._steps(best)
        with th.no_grad():
            current = self._actions(sampled_actions, self.policy.actor.forward(seen), seen)
        expert_weights = self._confidence_weights(best)
        for learner, weights in (
            ((seen, current), expert_weights),
            (self._steps(recent), self._confidence_weights(recent)),
        ):
            judge = self.policy.trained["discriminator"].forward
            losses = (
                weighted(discriminator_loss(judge(seen, taken, training=True), expert=True), expert_weights),
                weighted(discriminator_loss(judge(*learner, training=True), expert=False), weights),
            )
            self._descend("discriminator", th.cat(losses, dim=1))

    def _confidence_weights(self, drawn: _Drawn) -> th.Tensor:
        foot, top = self.confidence
        steps_left = batch_last(drawn.episodes["steps_left"][drawn.rows], self.device)
        weights = drawn.counted * (foot + (top - foot) * self._ramp()) ** steps_left
        return group_weights(weights, self.policy.trained["discriminator"].group_of_agent)

    def _ramp(self) -> float:
        return math.exp(min(0.0, _RAMP_STEEPNESS * (self._episode_num / self.ramp_episodes - 1)))

    def _drawn(self, most: int, episodes: Episode, drawn_for: Any = True) -> _Drawn:
        counted = episodes[f"observation/{PRESENT}"] & drawn_for
        rows = self._rng.permutation(len(counted))[:most]
        return _Drawn(episodes, rows, batch_last(counted[rows], self.device))

    def _steps(self, drawn: _Drawn) -> tuple[Observations, list[th.Tensor]]:
        assert self.replay_buffer is not None
        observation = self.replay_buffer.observation_at(drawn.rows, drawn.episodes)
        return self._inputs(observation, drawn.episodes["actions"][drawn.rows])

    def _inputs(self, observation: TeamObservation, actions: np.ndarray) -> tuple[Observations, list[th.Tensor]]:
        return self.policy.normalized(self.policy.tensors(observation)), action_tensors(self.team, actions, self.device)

    @th.no_grad()
    def _with_imitation_reward(self, drawn: _Drawn) -> Batch:
        assert self.replay_buffer is not None
        episodes = drawn.episodes
        observation = self.replay_buffer.observation_at(np.arange(len(episodes["actions"])), episodes)
        bonus = imitation_reward(
            self.policy.trained["discriminator"].forward(*self._inputs(observation, episodes["actions"]))
        )
        weight = self._reward_size() if self.imitation_weight is None else self.imitation_weight
        bonus = bonus.cpu().numpy().T * observation[PRESENT] * np.float32(weight * self._ramp())
        episodes = episodes | {"rewards": episodes["rewards"] + bonus}
        batch = self.replay_buffer.read(drawn.rows, self.n_steps, self.gamma, arrays=episodes)
        return self._normalized(batch)._replace(counted=drawn.counted)

    def _reward_size(self) -> np.ndarray:
        """``[agents]``: the reward that the critics count as 1."""
        moments = self.policy.reward_moments
        return np.ones(len(self.team)) if moments is None else moments.deviations()[:, 0]

    def _uses_returns(self) -> bool:
        return True

    def _close_episodes(self, copies: np.ndarray) -> None:
        assert self.replay_buffer is not None
        for rows in self.replay_buffer.close_episodes(copies, self.gamma):
            episode = self.replay_buffer.copy_steps(rows)
            present = episode[f"observation/{PRESENT}"]
            starts = [0, *np.sort(1 + self._rng.permutation(len(rows) - 1)[: self.n_suffixes]).tolist()]
            scores = episode["returns"][starts] if self.n_suffixes else episode["rewards"].sum(0, keepdims=True)
            scores = np.where([present[start:].any(0) for start in starts], scores, -np.inf)
            unit = self.imitation_weight or self._reward_size()
            self._episode_buffer.add(episode, [suffix_of(episode, start) for start in starts], scores, unit)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.imitation_weight is not None:
            self.imitation_weight = check_number("imitation_weight", self.imitation_weight)
        for name in ("ramp_episodes", "n_best_episodes", "n_recent_episodes", "episodes_per_update"):
            setattr(self, name, check_count(name, getattr(self, name)))
        self.n_suffixes = check_count("n_suffixes", self.n_suffixes, 0)
        pair = (self.confidence,) * 2 if isinstance(self.confidence, Real) else self.confidence
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ValueError(f"confidence must be a number or a pair such as (0.8, 1.0), not {self.confidence!r}.")
        foot, top = (check_number("confidence", value, high=1.0, above=True) for value in pair)
        self.confidence = foot, top

    def _build_for_training(self) -> None:
        super()._build_for_training()
        policy = self.policy
        judges = Discriminators(self.team, policy.sharing.actors, policy.critic_widths, policy.front_end("critic"))
        self._add_network("discriminator", judges)
        self._episode_buffer = EpisodeBuffer(len(self.team), self.n_best_episodes, self.n_recent_episodes)
        self._fix_settings("n_best_episodes", "n_recent_episodes")

    def _get_extra(self, name: str) -> dict[str, Any]:
        return super()._get_extra(name) | {"episodes": self._episode_buffer.get_state()}

    def _set_extra(self, name: str, value: Mapping[str, Any]) -> None:
        super()._set_extra(name, value)
        if "episodes" in value and self.policy.can_train:
            self._episode_buffer.set_state(value["episodes"])
