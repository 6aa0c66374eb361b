"""Lets a ``VecEnv``'s observations say whose they are, for a model that was trained with other agents."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_marl.envs.contract import roster_of
from sb3_marl.spaces.roster import Roster


class ObservationWithRoster(dict[str, np.ndarray]):
    """A joint observation, with the roster that its arrays follow."""

    roster: Roster


class WithRoster(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._shown_roster = roster_of(venv)

    def reset(self) -> VecEnvObs:
        return self._with_roster(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        return self._with_roster(observation), rewards, dones, infos

    def _with_roster(self, arrays: VecEnvObs) -> ObservationWithRoster:
        assert isinstance(arrays, dict)
        observation = ObservationWithRoster(arrays)
        observation.roster = self._shown_roster
        return observation
