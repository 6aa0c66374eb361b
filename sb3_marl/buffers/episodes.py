"""Whole episodes for self-imitation: each agent's best ones, and the latest."""

from collections import deque
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from sb3_marl.buffers.links import (
    DONES,
    N_ENVS,
    NEXT_STEP,
    check_links,
    rows_of_episodes,
)
from sb3_marl.buffers.store import Arrays, Store
from sb3_marl.buffers.timelines import SEGMENTS
from sb3_marl.buffers.transitions import RNN_STATES

#: The replay buffer's columns for the steps of one episode, as if there were one env.
Episode = Arrays

#: Every new episode lowers the stored scores by this many units, so that it displaces an older one that is as good.
AGEING = 0.01


def episode_ending_at(store: Store, last_row: int) -> Episode:
    """A copy of an episode, as far back as the store still holds it."""
    episode = store.take(rows_of_episodes(store, np.array([last_row])).rows)
    episode.pop("priorities", None)
    return episode | {N_ENVS: np.ones_like(episode[N_ENVS]), NEXT_STEP: episode[NEXT_STEP].clip(max=1)}


def suffix_of(episode: Episode, start: int) -> Episode:
    return {name: array[start:] for name, array in episode.items()}


def join_episodes(episodes: list[Episode]) -> Store:
    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    if RNN_STATES in arrays:
        # A suffix starts from a stored state, so no sequence may run into it from the episode before.
        is_suffix = [episode[RNN_STATES][0].any() for episode in episodes]
        arrays[SEGMENTS] = np.repeat(np.cumsum(is_suffix), [len(episode[DONES]) for episode in episodes])
    return Store.of(arrays)


class EpisodeBuffer:
    """Each agent ranks episodes by its own score. One that is among the best of several agents is held once."""

    def __init__(self, n_agents: int, n_best: int, n_recent: int) -> None:
        self.n_best = n_best
        self.best: list[Episode] = []
        #: ``[best episodes, agents]``, with minus infinity where an episode is not among that agent's best.
        self.scores = np.zeros((0, n_agents))
        self.recent: deque[Episode] = deque(maxlen=n_recent)
        #: The discount of the scores, if they are discounted returns.
        self.gamma: float | None = None

    def add(
        self, episode: Episode, candidates: list[Episode], scores: np.ndarray, unit: float | np.ndarray = 1.0
    ) -> None:
        """:param candidates: the episode and any of its suffixes, with their ``[candidates, agents]`` scores.
        :param unit: the size of a typical reward, for all agents or for each.
        """
        self.recent.append(episode)
        pool = self.best + candidates
        scores = np.concatenate([self.scores - AGEING * unit, scores])
        np.put_along_axis(scores, np.argsort(-scores, axis=0, kind="stable")[self.n_best :], -np.inf, axis=0)
        kept = np.flatnonzero(np.isfinite(scores).any(axis=1))
        self.best = [pool[index] for index in kept]
        self.scores = scores[kept]

    def draw_best(self, count: int, rng: np.random.Generator) -> tuple[Store, np.ndarray]:
        """``count`` episodes for each agent, joined, and for each step the agents that it was drawn for."""
        # One order for all, so that agents with equal rewards draw the same episodes.
        order = rng.permutation(len(self.best))
        ranked = np.isfinite(self.scores[order])
        drawn = ranked & (ranked.cumsum(axis=0) <= count)
        episodes = [self.best[index] for index in order[drawn.any(axis=1)]]
        lengths = [len(episode[DONES]) for episode in episodes]
        return join_episodes(episodes), np.repeat(drawn[drawn.any(axis=1)], lengths, axis=0)

    def draw_recent(self, count: int, rng: np.random.Generator) -> Store:
        return join_episodes([self.recent[index] for index in rng.permutation(len(self.recent))[:count]])

    def get_state(self) -> dict[str, Any]:
        return {"best": self.best, "scores": self.scores, "recent": list(self.recent), "gamma": self.gamma}

    def set_state(self, state: Mapping[str, Any], columns: Container[str]) -> None:
        """:param columns: those that new episodes will have. The saved ones lose any others."""
        best, recent = (
            [{name: array for name, array in episode.items() if name in columns} for episode in state[kind]]
            for kind in ("best", "recent")
        )
        for episode in best + recent:
            check_links(episode, position=0)
        self.best = best
        self.scores = state["scores"].reshape(len(best), self.scores.shape[1])
        self.recent = deque(recent, maxlen=self.recent.maxlen)
        self.gamma = state["gamma"]
