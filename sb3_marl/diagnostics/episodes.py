"""Each agent's return, episode by episode, and its place in the logs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.diagnostics.infos import Successes
from sb3_marl.envs.array_steps import LazyInfos
from sb3_marl.envs.contract import SUCCESS
from sb3_marl.envs.driver import Step
from sb3_marl.envs.transition import EpisodeInfo
from sb3_marl.spaces.roster import AgentID
from sb3_marl.utils.text import log_label

#: SB3's console table cuts keys at 36 characters, and fails if two become equal.
_LONGEST_LABEL = 20
_MOST_AGENTS_PRINTED = 12


class RunningEpisodes:
    """The episodes in progress, one per env copy."""

    def __init__(self, n_envs: int, n_agents: int) -> None:
        self.returns = np.zeros((n_envs, n_agents))
        self.took_part = np.zeros((n_envs, n_agents), bool)
        self.lengths = np.zeros(n_envs, np.int64)
        self._successes = Successes()

    def add(self, acting: np.ndarray, step: Step, ended: np.ndarray) -> list[EpisodeInfo]:
        """Count a step. Return the episodes that ended, in the env copies whose indices are ``ended``."""
        self.returns += step.env_rewards
        self.took_part |= acting
        self.lengths += 1
        if not isinstance(step.infos, LazyInfos):
            for env_index, info in enumerate(step.infos):
                self._successes.add(env_index, info)
        if not len(ended):
            return []
        means = self.returns[ended].mean(axis=1).tolist()
        lengths = self.lengths[ended].tolist()
        by_agent = np.where(self.took_part[ended], self.returns[ended], np.nan)
        reports = _reported(step, ended, self._successes)
        episodes = [
            {"r": mean, "l": length, **reported, "agents": returns}
            for mean, length, reported, returns in zip(means, lengths, reports, by_agent, strict=True)
        ]
        self.returns[ended] = 0
        self.took_part[ended] = False
        self.lengths[ended] = 0
        return episodes


def _reported(step: Step, ended: np.ndarray, successes: Successes) -> list[EpisodeInfo]:
    """What the infos say of the episodes. A monitor's figures win, as it sees rewards before wrappers do."""
    if isinstance(step.infos, LazyInfos) and SUCCESS not in step.infos[ended[0]]:
        # A bare batched task adds only the time, and building an info for each short game would cost more than playing.
        return [{"t": step.infos[ended[0]]["episode"]["t"]}] * len(ended)
    reported = []
    for env_index in ended.tolist():
        info = step.infos[env_index]
        success = successes.end_episode(env_index, info)
        reported.append(info.get("episode", {}) | ({} if success is None else {SUCCESS: success}))
    return reported


def episodes_as_columns(episodes: Sequence[EpisodeInfo]) -> dict[str, np.ndarray]:
    """As a checkpoint holds them."""
    return {key: np.array([episode[key] for episode in episodes]) for key in ("r", "l", "agents")}


def episodes_from_columns(columns: Mapping[str, np.ndarray]) -> list[EpisodeInfo]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def log_labels(agents: Sequence[AgentID]) -> list[str]:
    """Return a distinct name for each agent that is safe in a CSV header, a console table and a TensorBoard tag."""
    labels = [log_label(agent, _LONGEST_LABEL) for agent in agents]
    uses = Counter(labels)
    return [label if label and uses[label] == 1 else f"{label}#{index}" for index, label in enumerate(labels)]


def record_per_agent(logger: Logger, prefix: str, labels: Sequence[str], values: np.ndarray) -> None:
    """Log a value under each agent's label. NaN marks an agent that has nothing to report."""
    exclude = ("stdout", "log") if len(labels) > _MOST_AGENTS_PRINTED else None
    for label, value in zip(labels, values.tolist(), strict=True):
        if not np.isnan(value):
            logger.record(f"{prefix}/{label}", value, exclude=exclude)


def mean_returns(episodes: Sequence[EpisodeInfo]) -> np.ndarray:
    """Return each agent's mean over the episodes that it took part in."""
    returns = np.array([episode["agents"] for episode in episodes])
    counts = np.sum(~np.isnan(returns), axis=0)
    return np.asarray(np.nansum(returns, axis=0) / np.where(counts, counts, np.nan))


def record_episodes(
    logger: Logger, agents: Sequence[AgentID], episodes: Sequence[EpisodeInfo], successes: Sequence[Any]
) -> None:
    """Log the means over the latest episodes, under SB3's keys and for each agent."""
    if episodes:
        logger.record("rollout/ep_rew_mean", np.mean([episode["r"] for episode in episodes]).item())
        logger.record("rollout/ep_len_mean", np.mean([episode["l"] for episode in episodes]).item())
        logger.record(
            "rollout/ep_rew_sum", float(np.nansum([episode["agents"] for episode in episodes]) / len(episodes))
        )
        record_per_agent(logger, "rollout/ep_rew", log_labels(agents), mean_returns(episodes))
    if successes:
        logger.record("rollout/success_rate", np.mean(successes).item())
