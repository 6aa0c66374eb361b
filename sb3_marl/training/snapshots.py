"""The state of a batched task in the middle of its episodes, for exact resume."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor

from sb3_marl.diagnostics.episodes import RunningEpisodes
from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.contract import layers_of
from sb3_marl.envs.learned_reward import LearnedReward
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper


def snapshot_env(venv: VecEnv, episodes: RunningEpisodes, observation: object) -> dict[str, Any] | None:
    """Return None unless ``venv`` is a batched task: other envs' insides are not ours to read."""
    task = venv.unwrapped
    if not isinstance(task, BatchedTask):
        return None
    saved = task._save_episodes()
    if saved is None:
        return None
    return {"task": saved, "counters": _running_arrays(venv, episodes), "observation": observation}


def restore_env(venv: VecEnv, episodes: RunningEpisodes, snapshot: dict[str, Any]) -> bool:
    """Put ``venv`` where the snapshot was taken. Return False if it is another task, or is wrapped differently."""
    task = venv.unwrapped
    arrays = _running_arrays(venv, episodes)
    same_wrappers = [array.shape for array in arrays] == [array.shape for array in snapshot["counters"]]
    if not (isinstance(task, BatchedTask) and same_wrappers and task._restore_episodes(snapshot["task"])):
        return False
    for array, saved in zip(arrays, snapshot["counters"], strict=True):
        array[...] = saved
    return True


def _running_arrays(venv: VecEnv, episodes: RunningEpisodes) -> list[np.ndarray]:
    """Return what the learner and SB3's wrappers remember of the episodes in progress."""
    arrays: list[np.ndarray] = [episodes.returns, episodes.took_part, episodes.lengths]
    for layer in layers_of(venv):
        if isinstance(layer, VecMonitor):
            arrays += [layer.episode_returns, layer.episode_lengths]
        elif isinstance(layer, VecFrameStack):
            arrays += [part.stacked_obs for part in layer.stacked_obs.sub_stacked_observations.values()]
        elif isinstance(layer, MultiAgentVecWrapper):
            arrays += layer.running_arrays()
        elif isinstance(layer, LearnedReward):
            arrays += layer._running_arrays()
    return arrays
