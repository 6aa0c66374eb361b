"""The base of wrappers that keep to ``contract.py``."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_marl.envs.contract import ROSTER, roster_of, speaks_contract
from sb3_marl.spaces.roster import JointObservation


class MultiAgentVecWrapper(VecEnvWrapper):
    """Keeps the wrapped env's last observation, and makes ``info["episode"]`` the sum of its own rewards."""

    #: Whether the ``VecEnv``'s reward is something other than the mean over agents.
    rescores = False

    @property
    def hears_waiting_agents(self) -> bool:
        """Whether agents that this wrapper plays need fresh observations of those that wait for their turn."""
        return False

    def __init__(self, venv: VecEnv) -> None:
        if not speaks_contract(venv):
            raise ValueError(f"{type(self).__name__} needs an env with several agents, but got a single-agent one.")
        super().__init__(venv)
        self.inner_roster = roster_of(venv)
        self.roster = venv.get_attr(ROSTER, 0)[0]
        self.inner_observation = self.inner_roster.blank((self.num_envs,))
        self._returns = np.zeros(self.num_envs)

    def reset(self) -> JointObservation:
        self._returns[:] = 0
        return self._remember(self.venv.reset())

    def step_inner(self) -> tuple[JointObservation, np.ndarray, list[dict[str, Any]]]:
        observation, _, dones, infos = self.venv.step_wait()
        return self._remember(observation), dones, list(infos)

    def scored(
        self, observation: JointObservation, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> VecEnvStepReturn:
        """The wrapper's result for this step, with ``info["episode"]`` summing these ``[envs]`` rewards."""
        self._returns += rewards
        for env_index in np.flatnonzero(dones):
            if "episode" in infos[env_index]:
                infos[env_index]["episode"] = {**infos[env_index]["episode"], "r": float(self._returns[env_index])}
        self._returns[dones] = 0
        return observation, rewards.astype(np.float32), dones, infos

    def running_arrays(self) -> list[np.ndarray]:
        """What a resumed run must restore, in place."""
        return [self._returns, *self.inner_observation.values()]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == ROSTER:
            return [self.roster for _ in self._get_indices(indices)]
        return super().get_attr(attr_name, indices)

    def _remember(self, observation: Any) -> JointObservation:
        for key, array in self.inner_roster.latest(observation).items():
            self.inner_observation[key][...] = array
        return observation
