"""Finished episodes, in the logs and in checkpoints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.envs.transition import EpisodeInfo
from sb3_marl.spaces.roster import AgentID
from sb3_marl.utils.text import log_label

#: SB3's console table cuts keys at 36 characters, and fails if two become equal.
_LONGEST_LABEL = 20
_MOST_AGENTS_PRINTED = 12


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
        sum_over_agents = np.nansum([episode["agents"] for episode in episodes]) / len(episodes)
        logger.record("rollout/ep_rew_sum", sum_over_agents.item())
        record_per_agent(logger, "rollout/ep_rew", log_labels(agents), mean_returns(episodes))
    if successes:
        logger.record("rollout/success_rate", np.mean(successes).item())
