"""Reads Minari's data sets, which each hold one agent's episodes."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

from sb3_marl.datasets.trajectories import Trajectory
from sb3_marl.utils.validation import import_extra


def minari_episodes(dataset: Any) -> tuple[Iterator[Trajectory], spaces.Space, spaces.Space]:
    """The episodes, the observation space and the action space."""
    if isinstance(dataset, str):
        dataset = import_extra("minari", "minari", "A data set's id").load_dataset(dataset, download=False)
    if not hasattr(dataset, "iterate_episodes"):
        raise ValueError(f"dataset must be a MinariDataset or its id, not a {type(dataset).__name__}.")
    episodes = (
        Trajectory(episode.observations, episode.actions, rewards=episode.rewards, terminated=episode.terminations)
        for episode in dataset.iterate_episodes()
    )
    return episodes, dataset.observation_space, dataset.action_space
