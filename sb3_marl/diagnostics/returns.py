"""The returns of the latest episodes alone. SB3's mean of 100 episodes can go on rising through a collapse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.means import Means
from sb3_marl.envs.transition import EpisodeInfo

_EPISODES_PER_REDUCTION = 512


class Returns(NamedTuple):
    """Means over some episodes. NaN marks what none of them had."""

    mean: float
    success_rate: float
    by_agent: np.ndarray


class RecentReturns:
    def __init__(self, n_agents: int) -> None:
        self._waiting: list[EpisodeInfo] = []
        self._whole = Means(2)
        self._by_agent = Means(n_agents)

    def add(self, episodes: Sequence[EpisodeInfo]) -> None:
        self._waiting.extend(episodes)
        if len(self._waiting) >= _EPISODES_PER_REDUCTION:
            self._reduce()

    def take(self) -> Returns:
        """The means of the episodes since the last call."""
        self._reduce()
        mean, success_rate = self._whole.take().tolist()
        return Returns(mean, success_rate, self._by_agent.take())

    def _reduce(self) -> None:
        episodes = self._waiting
        if not episodes:
            return
        self._waiting = []
        means = [episode["r"] for episode in episodes]
        successes = [np.mean(episode["is_success"]) if "is_success" in episode else np.nan for episode in episodes]
        whole = np.array([means, successes], float).T
        by_agent = np.array([episode["agents"] for episode in episodes])
        self._whole.add(whole, ~np.isnan(whole))
        self._by_agent.add(by_agent, ~np.isnan(by_agent))
