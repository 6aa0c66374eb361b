"""Fits an env to a model that was built from logs, which tell neither the agents' order nor who waits."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED, by_agent, roster_of
from sb3_marl.envs.learned_reward import learned_reward_of
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.spaces.roster import JointObservation, Roster
from sb3_marl.spaces.views import AgentView


def laid_out_as(roster: Roster, venv: VecEnv) -> VecEnv:
    """The env in the layout of a roster from logs, if only that differs. Any other env is returned as it is."""
    if not roster.from_logs:
        return venv
    inner = roster_of(venv)
    if roster.difference(inner) is None or roster.agents_difference(inner) is not None:
        return venv
    if learned_reward_of(venv) is not None:
        raise ValueError(
            f"A learned reward needs a model that was built from its env: {roster.difference(inner)}. Build the "
            "model from the env, and pass the logs to load_replay_buffer or behavior_cloning."
        )
    return AsRoster(venv, roster)


class InModelsOrder(dict[str, np.ndarray]):
    """A joint observation that is known to list the agents as the model does. Its arrays carry no ids."""


def check_order_is_known(roster: Roster, venv: VecEnv | None, observation: JointObservation) -> None:
    """:param venv: the model's own env."""
    if not roster.from_logs or len(roster) == 1 or isinstance(observation, InModelsOrder):
        return
    if venv is None or (isinstance(venv, AsRoster) and venv.inner_roster.agents != roster.agents):
        raise ValueError(
            "This model was built from logs, and a VecEnv may list the agents in another order. Call set_env with "
            "that env and step model.get_env(), pass {agent: observation}, or use evaluate_agents."
        )


class AsRoster(MultiAgentVecWrapper):
    """Shows the agents of an env in another roster's arrays."""

    def __init__(self, venv: VecEnv, roster: Roster) -> None:
        super().__init__(venv)
        self._view = AgentView(self.inner_roster, [roster.agents], roster)
        self.roster = roster
        self.observation_space = roster.observation_space
        self.action_space = roster.action_space

    def reset(self) -> JointObservation:
        super().reset()
        return self._observation()

    def step_async(self, actions: np.ndarray) -> None:
        joint = np.zeros((self.num_envs, self.inner_roster.action_size), np.float32)
        self._view.write_actions(joint, np.arange(self.num_envs), np.reshape(actions, (self.num_envs, -1)))
        self.venv.step_async(self.inner_roster.cast_actions(joint))

    def step_wait(self) -> VecEnvStepReturn:
        _, dones, infos = self.step_inner()
        rewards = show_infos(self._view, infos)
        return self.scored(self._observation(), rewards.mean(axis=1), dones, infos)

    def _observation(self) -> JointObservation:
        return InModelsOrder(self._view.observation(self.inner_observation))


def show_infos(view: AgentView, infos: list[dict[str, Any]]) -> np.ndarray:
    """Change a step's infos to those of a view with one side. Returns its ``[envs, agents]`` rewards."""
    results = {key: view.by_agent(by_agent(infos, key)) for key in (REWARDS, TERMINATED, TRUNCATED)}
    for env_index, info in enumerate(infos):
        info.update({key: values[env_index] for key, values in results.items()})
        if "terminal_observation" in info:
            batch = view.whole.latest({key: array[None] for key, array in info["terminal_observation"].items()})
            info["terminal_observation"] = {key: array[0] for key, array in view.observation(batch).items()}
    return results[REWARDS]
