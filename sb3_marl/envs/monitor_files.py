"""The files of ``monitor_dir``, in the format of SB3's ``Monitor``.

    monitor.csv                 the mean over agents
    agents/<id>/monitor.csv     one agent's own returns

SB3's ``load_results`` joins all monitor files of a folder, and does not look below it. So each file has a folder.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED, by_agent, roster_of
from sb3_marl.envs.episode_log import EpisodeLog
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation

_LONGEST_NAME = 48
_WINDOWS_DEVICES = r"con|prn|aux|nul|com\d|lpt\d"


def with_monitor_files(venv: VecEnv, folder: Path) -> VecEnv:
    """:param venv: it reports ``info["episode"]``."""
    return _SoloMonitor(venv, folder) if roster_of(venv).solo else _TeamMonitor(venv, folder)


class _SoloMonitor(VecEnvWrapper):
    """One agent's return is the team's, so it has one file."""

    def __init__(self, venv: VecEnv, folder: Path) -> None:
        super().__init__(venv)
        self._file = EpisodeLog(folder)
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, np.int64)

    def reset(self) -> VecEnvObs:
        self._returns[:] = 0
        self._lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        self._returns += rewards
        self._lengths += 1
        # A user's own Monitor would miss the episodes that a wrapper around it ends, and that wrapper's rewards.
        self._file.append(self._returns[dones], self._lengths[dones])
        self._returns[dones] = 0
        self._lengths[dones] = 0
        return observation, rewards, dones, infos

    def close(self) -> None:
        self._file.flush()
        super().close()


class _TeamMonitor(MultiAgentVecWrapper):
    """An agent's length is the number of steps at which it acted. It has no row for an episode that it missed."""

    def __init__(self, venv: VecEnv, folder: Path) -> None:
        super().__init__(venv)
        agents = self.roster.agents
        self._team_file = EpisodeLog(folder)
        self._agent_files = [
            EpisodeLog(folder / "agents" / name, agent=str(agent))
            for agent, name in zip(agents, _folder_names(agents), strict=True)
        ]
        shape = (self.num_envs, len(agents))
        self._agent_returns = np.zeros(shape)
        self._agent_lengths = np.zeros(shape, np.int64)
        self._took_part = np.zeros(shape, bool)

    def reset(self) -> JointObservation:
        self._forget(np.arange(self.num_envs))
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        self._agent_lengths += self.inner_observation[ACTING]
        observation, mean_rewards, dones, infos = self.venv.step_wait()
        self._remember(observation)
        rewards = by_agent(infos, REWARDS)
        self._agent_returns += rewards
        # Each life ends with a flag. An agent may also win or lose before its first turn.
        self._took_part |= by_agent(infos, TERMINATED) | by_agent(infos, TRUNCATED) | (rewards != 0)
        ended = np.flatnonzero(dones)
        if len(ended):
            reports = [infos[env_index]["episode"] for env_index in ended]
            self._team_file.append([report["r"] for report in reports], [report["l"] for report in reports])
            for row, file in enumerate(self._agent_files):
                played = ended[self._took_part[ended, row]]
                file.append(self._agent_returns[played, row], self._agent_lengths[played, row])
            self._forget(ended)
        return observation, mean_rewards, dones, infos

    def close(self) -> None:
        for file in (self._team_file, *self._agent_files):
            file.flush()
        super().close()

    def running_arrays(self) -> list[np.ndarray]:
        return [*super().running_arrays(), self._agent_returns, self._agent_lengths, self._took_part]

    def _forget(self, env_indices: np.ndarray) -> None:
        self._agent_returns[env_indices] = 0
        self._agent_lengths[env_indices] = 0
        self._took_part[env_indices] = False


def _folder_names(agents: Sequence[AgentID]) -> list[str]:
    """An id is its own folder's name if that is safe on every file system. Others get ``#`` and their index."""
    ids = [str(agent) for agent in agents]
    uses = Counter(text.lower() for text in ids)
    names = []
    for index, text in enumerate(ids):
        name = re.sub(r"[^\w-]", "_", text)[:_LONGEST_NAME]
        # Some file systems ignore case, or how an accent is encoded.
        is_unique = uses[text.lower()] == 1 and text.isascii()
        is_allowed = name != "" and not re.fullmatch(_WINDOWS_DEVICES, name.lower())
        names.append(name if name == text and is_unique and is_allowed else f"{name}#{index}")
    return names
