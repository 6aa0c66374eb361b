"""Env copies in this process."""

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.adapter import TeamEnv


class LocalVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that does not copy a team's observations and infos again: the adapter's are fresh."""

    def step_wait(self) -> VecEnvStepReturn:
        if not isinstance(self.envs[0], TeamEnv):
            return super().step_wait()
        results = []
        for copy, (env, action) in enumerate(zip(self.envs, self.actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            info["TimeLimit.truncated"] = truncated
            if terminated or truncated:
                info["terminal_observation"] = observation
                observation, self.reset_infos[copy] = env.reset()
            results.append((observation, reward, terminated or truncated, info))
        observations, rewards, dones, infos = zip(*results, strict=True)
        stacked = {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
        return stacked, np.array(rewards, np.float32), np.array(dones), list(infos)
