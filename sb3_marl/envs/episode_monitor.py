"""The ``VecMonitor`` of multi-agent envs."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn


class EpisodeMonitor(VecMonitor):
    """Reports ``info["episode"]`` in Python numbers, as SB3's ``Monitor`` does. ``VecMonitor``'s are float32."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.episode_returns = np.zeros(self.num_envs)  # type: ignore[assignment]

    def reset(self) -> VecEnvObs:
        observation = super().reset()
        self.episode_returns = np.zeros(self.num_envs)  # type: ignore[assignment]
        return observation

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = super().step_wait()
        for env_index in dones.nonzero()[0].tolist():
            episode = infos[env_index]["episode"]
            episode.update(r=float(episode["r"]), l=int(episode["l"]))
        return observation, rewards, dones, infos
