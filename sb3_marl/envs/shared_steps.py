"""A step's arrays in memory that the env workers share with the learner, so that they need no pickling."""

import os
import sys
from collections.abc import Mapping
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TIMED_OUT, TRUNCATED, step_info
from sb3_marl.spaces.roster import ACTING

#: By env, the entries of its info that are not among the shared arrays. Most steps have none.
OtherInfos = dict[int, dict[str, Any]]
_IN_EVERY_INFO = (REWARDS, TERMINATED, TRUNCATED, TIMED_OUT)


class SharedSteps:
    """One record for each env: its joint action, and all that the step returns for it.

    :param name: that of the memory to attach to. Without one, new memory is made.
    :raises OSError: if the system has too little shared memory.
    """

    def __init__(
        self, observation_space: spaces.Dict, action_space: spaces.Space, n_envs: int, name: str | None = None
    ) -> None:
        per_agent = observation_space[ACTING].shape
        observation = [(key, space.dtype, space.shape) for key, space in observation_space.items()]
        fields: list[tuple] = [
            ("action", action_space.dtype, action_space.shape),
            ("observation", np.dtype(observation, align=True)),
            ("mean_reward", np.float32),
            ("done", bool),
            (REWARDS, np.float64, per_agent),
            (TERMINATED, bool, per_agent),
            (TRUNCATED, bool, per_agent),
            (TIMED_OUT, bool),
        ]
        record = np.dtype(fields, align=True)
        self.memory = _reserve(n_envs * record.itemsize) if name is None else SharedMemory(name)
        records = np.ndarray(n_envs, record, self.memory.buf)
        self._columns = {field: records[field] for field, *_ in fields}
        self._observations = {key: records["observation"][key] for key in observation_space}
        self.actions = self._columns["action"]

    def write(self, first_index: int, result: VecEnvStepReturn) -> OtherInfos:
        """Put in the results of a worker's envs, and return what has no place here."""
        observations: Any = result[0]
        _, mean_rewards, dones, infos = result
        env_indices = slice(first_index, first_index + len(infos))
        for key, column in self._observations.items():
            column[env_indices] = observations[key]
        self._columns["mean_reward"][env_indices] = mean_rewards
        self._columns["done"][env_indices] = dones
        other_infos = {}
        for env_index, info in enumerate(infos, first_index):
            for key in _IN_EVERY_INFO:
                self._columns[key][env_index] = info[key]
            if len(info) > len(_IN_EVERY_INFO):
                other_infos[env_index] = {key: value for key, value in info.items() if key not in _IN_EVERY_INFO}
        return other_infos

    def read(self, other_infos: Mapping[int, Mapping[str, Any]]) -> VecEnvStepReturn:
        """The results of all envs. They are copied out, since the next step overwrites them."""
        columns = self._columns
        infos = list(map(step_info, columns[REWARDS].copy(), columns[TERMINATED].copy(), columns[TRUNCATED].copy()))
        for env_index in np.flatnonzero(columns[TIMED_OUT]).tolist():
            infos[env_index][TIMED_OUT] = True
        for env_index, entries in other_infos.items():
            infos[env_index].update(entries)
        observations = {key: column.copy() for key, column in self._observations.items()}
        return observations, columns["mean_reward"].copy(), columns["done"].copy(), infos


def _reserve(size: int) -> SharedMemory:
    """Linux grants any size, and kills the process that writes beyond what ``/dev/shm`` holds. So claim it all now."""
    memory = SharedMemory(create=True, size=size)
    if sys.platform == "linux":
        try:
            os.posix_fallocate(memory._fd, 0, size)  # type: ignore[attr-defined]
        except OSError:
            memory.close()
            memory.unlink()
            raise
    return memory
