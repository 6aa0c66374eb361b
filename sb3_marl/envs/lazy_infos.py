"""A batched task's infos, which are only built if someone reads them. Building all can cost as much as the step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.envs.contract import REWARDS, SUCCESS, TERMINATED, TIMED_OUT, TRUNCATED, Info
from sb3_marl.spaces.roster import JointObservation


class MonitorReport(NamedTuple):
    """Each env's return and length so far, and the seconds since the monitor was made."""

    returns: np.ndarray
    lengths: np.ndarray
    seconds: float


@dataclass
class LazyInfos(Sequence[Info]):
    """The infos of one step. The first five fields are those of ``Step``."""

    outcome: JointObservation
    dones: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: ``[envs]``: whether each episode that has ended was a success, if the task says so.
    successes: np.ndarray | None = None
    #: A monitor sets this if any episode has ended.
    episodes: MonitorReport | None = None
    _built: dict[int, Info] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dones)

    def __getitem__(self, index: Any) -> Any:
        wanted = range(len(self.dones))[index]
        return list(map(self._info, wanted)) if isinstance(wanted, range) else self._info(wanted)

    def _info(self, env_index: int) -> Info:
        if env_index in self._built:
            return self._built[env_index]
        info: Info = {
            REWARDS: self.rewards[env_index],
            TERMINATED: self.terminated[env_index],
            TRUNCATED: self.truncated[env_index],
            TIMED_OUT: False,
        }
        if self.dones[env_index]:
            info["terminal_observation"] = {key: array[env_index] for key, array in self.outcome.items()}
            info[TIMED_OUT] = any(self.truncated[env_index].tolist())
            if self.successes is not None:
                info[SUCCESS] = bool(self.successes[env_index])
            if self.episodes is not None:
                returns, lengths, seconds = self.episodes
                info["episode"] = {"r": float(returns[env_index]), "l": int(lengths[env_index]), "t": seconds}
        self._built[env_index] = info
        return info
