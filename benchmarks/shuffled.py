"""An env whose features are in a random order. A method that assumes nothing about them learns as well there."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import JointObservation, Roster


class ShuffledFeatures(MultiAgentVecWrapper):
    """For agents that observe a flat ``Box``. Those with equal spaces get the same order."""

    def __init__(self, venv: VecEnv, seed: int) -> None:
        super().__init__(venv)
        rng = np.random.default_rng(seed)
        self._orders = {}
        agent_spaces = {}
        for block in self.inner_roster.blocks:
            self._orders[block.index] = order = rng.permutation(block.observation.size)
            box = block.observation.space
            shuffled = spaces.Box(box.low[order], box.high[order], dtype=box.dtype)
            agent_spaces |= dict.fromkeys(block.agents, (shuffled, block.action.space))
        self.roster = Roster(agent_spaces, self.inner_roster.state_size)
        self.observation_space = self.roster.observation_space

    def reset(self) -> JointObservation:
        return self._shuffled(super().reset())

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        infos = list(infos)
        for env_index in np.flatnonzero(dones):
            infos[env_index]["terminal_observation"] = self._shuffled(infos[env_index]["terminal_observation"])
        return self._shuffled(observation), rewards, dones, infos

    def policy_for(self, team: Any) -> Callable[[dict], dict]:
        """A function that acts here as this function or model does in the inner env."""

        def act(observations: dict) -> dict:
            orders = {agent: self._orders[self.roster.locate(agent)[0].index] for agent in observations}
            seen = {agent: own[np.argsort(orders[agent])] for agent, own in observations.items()}
            return team(seen) if callable(team) else team.predict(seen, deterministic=True)[0]

        return act

    def _shuffled(self, observation: Any) -> JointObservation:
        keys = {block.keys[VECTOR]: self._orders[block.index] for block in self.roster.blocks}
        return {key: array[..., keys[key]] if key in keys else array for key, array in observation.items()}
