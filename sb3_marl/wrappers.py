"""Wrappers that change who plays and who is paid. Each takes any env that an algorithm takes, and is a ``VecEnv``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED
from sb3_marl.envs.make import as_vec_env
from sb3_marl.envs.reward_wrappers import ScoreBy, TeamReward
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.evaluation.controllers import Controller, make_controllers, sampling_from
from sb3_marl.spaces.roster import PRESENT, STATE, JointObservation, Roster
from sb3_marl.utils.validation import listing

__all__ = ["FixedAgents", "ScoreBy", "TeamReward"]


class FixedAgents(MultiAgentVecWrapper):
    """Drives some agents with fixed policies. To a learner they are part of the env.

    :param env: the env to wrap.
    :param policies: ``{id or pattern: policy}``. A policy is a model, the path of a checkpoint, or a function from
        ``{agent: observation}`` to ``{agent: action}``.
    :param deterministic: whether models take their likeliest discrete actions.
    """

    def __init__(self, env: Any, policies: Mapping[Any, Any], deterministic: bool = True) -> None:
        super().__init__(as_vec_env(env))
        inner = self.inner_roster
        if inner.n_frames > 1:
            raise ValueError("FixedAgents got a VecFrameStack. Wrap them the other way round, or stack with SuperSuit.")
        self._deterministic, self._next_seed = deterministic, np.random.default_rng().integers(2**62, size=1)
        self._controllers = self._make_controllers(policies)
        self._fixed = _driven_by(self._controllers)
        if len(self._fixed) == len(inner):
            raise ValueError(
                "policies covers every agent, so none is left to learn. To score them, use evaluate_agents."
            )
        self.roster = Roster({a: inner.agent_spaces[a] for a in inner.agents if a not in self._fixed}, inner.state_size)
        self.observation_space, self.action_space = self.roster.observation_space, self.roster.action_space

        self._rows = [inner.index[agent] for agent in self.roster.agents]
        self._columns = inner.columns_of_all(self.roster.agents)
        #: For each of our keys, the inner key and the entries to take from it.
        self._sources: dict[str, tuple[str, Any]] = {PRESENT: (PRESENT, self._rows)}
        if inner.state_size:
            self._sources[STATE] = STATE, np.arange(inner.state_size)
        for block in self.roster.blocks:
            source, seats = inner.locate(block.agents[0])[0], [inner.locate(agent)[1] for agent in block.agents]
            self._sources |= {key: (source.keys[field], seats) for field, key in block.keys.items()}
            if block.mask_key and source.mask_key:
                self._sources[block.mask_key] = source.mask_key, seats

    def set_policies(self, policies: Mapping[Any, Any]) -> None:
        """Swap the policies of some or all of the fixed agents, for example for a newer snapshot of the learner."""
        controllers = self._make_controllers(policies)
        swapped = _driven_by(controllers)
        if learners := swapped - self._fixed:
            raise ValueError(f"{listing(learners)} learn in this env. Build a new FixedAgents to fix other agents.")
        for old in self._controllers:
            if agents := [agent for agent in old.agents if agent not in swapped]:
                controllers.append(
                    Controller(old.policy, self.inner_roster, agents, self._deterministic, self.num_envs)
                )
                controllers[-1].memory[:] = old.memory
        self._controllers = controllers

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._next_seed[:] = np.random.default_rng(seed).integers(2**62)
        return super().seed(seed)

    def running_arrays(self) -> list[np.ndarray]:
        return [*super().running_arrays(), self._next_seed, *(c.memory for c in self._controllers if c.memory.size)]

    def reset(self) -> JointObservation:
        for controller in self._controllers:
            controller.start_episodes(self.num_envs)
        return self._visible(super().reset(), axis=1)

    def step_async(self, actions: np.ndarray) -> None:
        joint = np.zeros((self.num_envs, self.inner_roster.action_size), np.float32)
        joint[:, self._columns] = actions
        self._next_seed += 1
        with sampling_from(None if self._deterministic else int(self._next_seed[0])):
            for controller in self._controllers:
                controller.act(self.inner_observation, joint)
        self.venv.step_async(self.inner_roster.cast_actions(joint))

    def step_wait(self) -> VecEnvStepReturn:
        observation, dones, infos = self.step_inner()
        ended = np.array([info[TERMINATED] | info[TRUNCATED] for info in infos])
        for controller in self._controllers:
            controller.forget(dones, ended)
        for info in infos:
            info.update({key: info[key][self._rows] for key in (REWARDS, TERMINATED, TRUNCATED)})
            if "terminal_observation" in info:
                info["terminal_observation"] = self._visible(info["terminal_observation"], axis=0)
        rewards = np.array([info[REWARDS].mean() for info in infos])
        return self.scored(self._visible(observation, axis=1), rewards, dones, infos)

    def _make_controllers(self, policies: Any) -> list[Controller]:
        if not isinstance(policies, Mapping) or not policies:
            raise ValueError(f"policies must be a dict such as {{'adversary_*': 'opponent.zip'}}, not {policies!r}.")
        return make_controllers(policies, self.inner_roster, self._deterministic, self.num_envs, "policies")

    def _visible(self, observation: JointObservation, axis: int) -> JointObservation:
        return {key: observation[source].take(entries, axis) for key, (source, entries) in self._sources.items()}


def _driven_by(controllers: list[Controller]) -> set[Any]:
    return {agent for controller in controllers for agent in controller.agents}
