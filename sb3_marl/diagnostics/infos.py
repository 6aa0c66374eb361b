"""What an env says in its agents' infos: whether an episode was a success, and numbers of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.envs.batched import LazyInfos
from sb3_marl.envs.contract import INFOS, SUCCESS
from sb3_marl.utils.text import log_label

#: An env that puts a counter into its keys would otherwise grow the logs without end.
MOST_KEYS = 32
#: SB3's console table cuts keys at 36 characters, and fails if two become equal.
_LONGEST_LABEL = 28
_NOT_THE_ENVS = (SUCCESS, "TimeLimit.truncated", "terminal_observation")
_LARGEST = 1e300
# These are asked about every entry at every step. A union would be built anew each time, and Mapping alone is slow.
_OF_NUMPY = (np.generic, np.ndarray)
_OF_PYTHON = (float, int)
_MAPPINGS = (dict, Mapping)

Info = Mapping[str, Any]


def as_number(value: object) -> float | None:
    """A finite number or a flag as a float, and None for anything else."""
    if isinstance(value, _OF_NUMPY) and value.ndim == 0:
        value = value.item()
    return float(value) if isinstance(value, _OF_PYTHON) and abs(value) < _LARGEST else None


class Successes:
    """Keeps each agent's latest ``is_success``, since an agent that ends early is not in its episode's last info."""

    def __init__(self) -> None:
        self._latest: dict[int, dict[object, float]] = {}

    def add(self, env_index: int, info: Info) -> None:
        if INFOS not in info:
            return
        for agent, own in info[INFOS].items():
            success = as_number(own[SUCCESS]) if isinstance(own, _MAPPINGS) and SUCCESS in own else None
            if success is not None:
                self._latest.setdefault(env_index, {})[agent] = success

    def end_episode(self, env_index: int, last_info: Info) -> Any:
        """The env's own verdict, or else the share of successes among the agents that gave one, or else None."""
        by_agent = self._latest.pop(env_index, {})
        if last_info.get(SUCCESS) is not None:
            return last_info[SUCCESS]
        return sum(by_agent.values()) / len(by_agent) if by_agent else None


class EnvNumbers:
    """The mean of each number in the infos, over the agents and steps that reported it.

    :param solo: the env is a Gymnasium env, whose one agent's info is the whole info.
    """

    def __init__(self, solo: bool) -> None:
        self._solo = solo
        self._labels: dict[object, str] = {}
        self._sums: dict[object, float] = {}
        self._counts: dict[object, int] = {}

    def add(self, infos: Sequence[Info]) -> None:
        if isinstance(infos, LazyInfos):  # A batched task has no infos of its own.
            return
        for info in infos:
            if self._solo:
                self._add_own(info)
            elif INFOS in info:
                for own in info[INFOS].values():
                    if isinstance(own, _MAPPINGS):
                        self._add_own(own)

    def record(self, logger: Logger) -> None:
        """Log the means since the last call."""
        for key, total in self._sums.items():
            logger.record(f"env/{self._labels[key]}", total / self._counts[key])
        self._sums.clear()
        self._counts.clear()

    def _add_own(self, info: Mapping) -> None:
        for key, value in info.items():
            number = as_number(value)
            if number is None or key in _NOT_THE_ENVS:
                continue
            if key not in self._labels:
                if len(self._labels) == MOST_KEYS:
                    continue
                self._labels[key] = self._new_label(key)
            self._sums[key] = self._sums.get(key, 0.0) + number
            self._counts[key] = self._counts.get(key, 0) + 1

    def _new_label(self, key: object) -> str:
        """Safe in a CSV header, a console table and a TensorBoard tag, and unlike the labels so far."""
        label = log_label(key, _LONGEST_LABEL)
        return label if label and label not in self._labels.values() else f"{label}#{len(self._labels)}"
