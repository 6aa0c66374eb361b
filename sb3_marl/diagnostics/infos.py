"""What an env says in its agents' infos: whether an episode was a success."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.envs.contract import INFOS, SUCCESS

_LARGEST = 1e300
# These are asked about every entry at every step. A union would be built anew each time, and Mapping alone is slow.
_OF_NUMPY = (np.generic, np.ndarray)
_OF_PYTHON = (float, int)
_MAPPINGS = (dict, Mapping)

Info = Mapping[str, Any]


def as_number(value: object) -> float | None:
    """A finite number or a flag, bare or alone in an array, as a float, and None for anything else."""
    if isinstance(value, _OF_NUMPY) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, _OF_PYTHON) and abs(value) < _LARGEST else None


def is_mapping(value: object) -> bool:
    return isinstance(value, _MAPPINGS)


class Successes:
    """Keeps each agent's latest ``is_success``, since an agent that ends early is not in its episode's last info."""

    def __init__(self) -> None:
        self._latest: dict[int, dict[object, float]] = {}

    def add(self, env_index: int, info: Info) -> None:
        if INFOS not in info:
            return
        for agent, own in info[INFOS].items():
            success = as_number(own[SUCCESS]) if is_mapping(own) and SUCCESS in own else None
            if success is not None:
                self._latest.setdefault(env_index, {})[agent] = success

    def end_episode(self, env_index: int, last_info: Info) -> Any:
        """The env's own verdict, or else the share of successes among the agents that gave one, or else None."""
        by_agent = self._latest.pop(env_index, {})
        if last_info.get(SUCCESS) is not None:
            return last_info[SUCCESS]
        return sum(by_agent.values()) / len(by_agent) if by_agent else None
