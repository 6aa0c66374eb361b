"""Saves and restores a batched task in the middle of its episodes, for an exact resume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor

from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.contract import layers_of
from sb3_marl.envs.learned_reward import LearnedReward
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper


def snapshot_env(venv: VecEnv, own_arrays: list[np.ndarray], observation: object) -> dict[str, Any] | None:
    """The state of the episodes in progress. It is None unless ``venv`` is a batched task that can be saved.

    :param own_arrays: what the caller keeps of those episodes, such as their returns so far.
    """
    task = venv.unwrapped
    saved = task._save_episodes() if isinstance(task, BatchedTask) else None
    if saved is None:
        return None
    return {"task": saved, "counters": own_arrays + _wrappers_arrays(venv), "observation": observation}


def restore_env(venv: VecEnv, own_arrays: list[np.ndarray], snapshot: Mapping[str, Any]) -> bool:
    """Put ``venv`` and ``own_arrays`` back to the snapshot. Returns False for another task, or other wrappers."""
    task = venv.unwrapped
    arrays = own_arrays + _wrappers_arrays(venv)
    same_wrappers = [array.shape for array in arrays] == [array.shape for array in snapshot["counters"]]
    if not (isinstance(task, BatchedTask) and same_wrappers and task._restore_episodes(snapshot["task"])):
        return False
    for array, saved in zip(arrays, snapshot["counters"], strict=True):
        array[...] = saved
    return True


def _wrappers_arrays(venv: VecEnv) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    for layer in layers_of(venv):
        if isinstance(layer, VecMonitor):
            arrays += [layer.episode_returns, layer.episode_lengths]
        elif isinstance(layer, VecFrameStack):
            arrays += [part.stacked_obs for part in layer.stacked_obs.sub_stacked_observations.values()]
        elif isinstance(layer, MultiAgentVecWrapper | LearnedReward):
            arrays += layer.running_arrays()
    return arrays
