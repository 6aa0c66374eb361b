"""Envs in this process."""

from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_marl.envs.adapter import JointEnv
from sb3_marl.envs.contract import TIMED_OUT
from sb3_marl.envs.layers import get_env_attr, set_env_attr, user_layers


class LocalVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that does not copy joint observations and infos again: the adapter's are fresh.

    Its ``set_attr``, ``env_method`` and ``env_is_wrapped`` reach every layer of the user's env.
    """

    def step_wait(self) -> VecEnvStepReturn:
        if not isinstance(self.envs[0], JointEnv):
            return super().step_wait()
        results = []
        for env_index, (env, action) in enumerate(zip(self.envs, self.actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            info[TIMED_OUT] = truncated
            if terminated or truncated:
                info["terminal_observation"] = observation
                observation, self.reset_infos[env_index] = env.reset()
            results.append((observation, reward, terminated or truncated, info))
        observations, rewards, dones, infos = zip(*results, strict=True)
        stacked = {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
        return stacked, np.array(rewards, np.float32), np.array(dones), list(infos)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for env in self._get_target_envs(indices):
            set_env_attr(env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = []
        for env in self._get_target_envs(indices):
            if isinstance(env, JointEnv) and method_name in ("observation_space", "action_space"):
                # On the adapter these are the joint spaces, and on the env they are methods that take an agent.
                method = get_env_attr(env.env, method_name)
            else:
                method = env.get_wrapper_attr(method_name)
            results.append(method(*args, **kwargs))
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:
            # SB3 asks this to learn whether ``info["episode"]`` is filled in, which one behind the adapter does not do.
            return super().env_is_wrapped(Monitor, indices)
        envs = self._get_target_envs(indices)
        return [any(isinstance(layer, wrapper_class) for layer in user_layers(env)) for env in envs]
