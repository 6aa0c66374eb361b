"""Wrappers that change who plays and who is paid. Each takes any env that an algorithm takes, and is a ``VecEnv``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED
from sb3_marl.envs.make import as_vec_env
from sb3_marl.envs.reward_wrappers import ScoreBy, TeamReward
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.players.controllers import Controller, PoolController, agents_by_policy, sampling_from
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, JointObservation, Roster
from sb3_marl.utils.validation import listing

__all__ = ["FixedAgents", "ScoreBy", "TeamReward"]


class FixedAgents(MultiAgentVecWrapper):
    """Drives some agents with fixed policies. To a learner they are part of the env.

    :param env: the env to wrap.
    :param policies: ``{id or pattern: policy}``. A policy is a model, the path of a checkpoint, ``"random"``, or a
        function from ``{agent: observation}`` to ``{agent: action}``. ``(model, "player_0")`` lets that agent of the
        model play. A list of policies is a pool, from which each episode draws one.
    :param deterministic: whether models take their likeliest discrete actions.
    """

    def __init__(self, env: Any, policies: Mapping[Any, Any], deterministic: bool = True) -> None:
        super().__init__(as_vec_env(env))
        inner = self.inner_roster
        if inner.n_frames > 1:
            raise ValueError("FixedAgents got a VecFrameStack. Wrap them the other way round, or stack with SuperSuit.")
        self._deterministic = deterministic
        #: All of the wrapper's randomness comes from this counter. It is an array, so that a checkpoint restores it.
        self._seed_counter = np.random.default_rng().integers(2**62, size=1)
        self._controllers = self._make_controllers(policies)
        self._fixed = _driven_by(self._controllers)
        if len(self._fixed) == len(inner):
            raise ValueError(
                "policies covers every agent, so none is left to learn. To score them, use evaluate_agents."
            )
        learners = {agent: inner.agent_spaces[agent] for agent in inner.agents if agent not in self._fixed}
        self.roster = Roster(learners, inner.state_size, has_turns=inner.has_turns)
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space
        self._rows = np.array([inner.index[agent] for agent in self.roster.agents])
        self._columns = inner.columns_of_all(self.roster.agents)
        self._sources = self._find_sources()

    def set_policies(self, policies: Mapping[Any, Any]) -> None:
        """Swap the policies of some or all of the fixed agents, for example for a newer snapshot of the learner."""
        controllers = self._make_controllers(policies)
        swapped = _driven_by(controllers)
        learners = swapped - self._fixed
        if learners:
            raise ValueError(f"{listing(learners)} learn in this env. Build a new FixedAgents to fix other agents.")
        self._draw_from_pools(controllers, np.arange(self.num_envs))
        for old in self._controllers:
            old.release(swapped)
        self._controllers = controllers + [old for old in self._controllers if old.agents]

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seed_counter[:] = np.random.default_rng(seed).integers(2**62)
        return super().seed(seed)

    def running_arrays(self) -> list[np.ndarray]:
        arrays = [*super().running_arrays(), self._seed_counter]
        for controller in self._controllers:
            arrays += controller.running_arrays()
        return arrays

    def reset(self) -> JointObservation:
        for controller in self._controllers:
            controller.start_episodes(self.num_envs)
        self._draw_from_pools(self._controllers, np.arange(self.num_envs))
        return self._visible(super().reset(), axis=1)

    def step_async(self, actions: np.ndarray) -> None:
        joint = np.zeros((self.num_envs, self.inner_roster.action_size), np.float32)
        joint[:, self._columns] = actions
        seed = self._next_seed()
        samples = any(controller.samples for controller in self._controllers)
        with sampling_from(seed if samples else None):
            for controller in self._controllers:
                controller.act(self.inner_observation, joint)
        self.venv.step_async(self.inner_roster.cast_actions(joint))

    def step_wait(self) -> VecEnvStepReturn:
        observation, dones, infos = self.step_inner()
        ended = np.array([info[TERMINATED] | info[TRUNCATED] for info in infos])
        for controller in self._controllers:
            controller.forget(dones, ended)
        if dones.any():
            self._draw_from_pools(self._controllers, np.flatnonzero(dones))
        for info in infos:
            info.update({key: info[key][self._rows] for key in (REWARDS, TERMINATED, TRUNCATED)})
            if "terminal_observation" in info:
                info["terminal_observation"] = self._visible(info["terminal_observation"], axis=0)
        rewards = np.array([info[REWARDS].mean() for info in infos])
        return self.scored(self._visible(observation, axis=1), rewards, dones, infos)

    def _make_controllers(self, policies: object) -> list[Controller | PoolController]:
        if not isinstance(policies, Mapping) or not policies:
            raise ValueError(f"policies must be a dict such as {{'adversary_*': 'opponent.zip'}}, not {policies!r}.")
        roster = self.inner_roster
        controllers: list[Controller | PoolController] = []
        for policy, agents in agents_by_policy(policies, roster, "policies"):
            if not isinstance(policy, list):
                controllers.append(Controller(policy, roster, agents, self._deterministic, self.num_envs))
                continue
            if not policy:
                raise ValueError(f"The pool for {listing(agents)} is empty. List at least one policy.")
            members = [Controller(member, roster, agents, self._deterministic, self.num_envs) for member in policy]
            controllers.append(PoolController(members, self.num_envs))
        return controllers

    def _next_seed(self) -> int:
        self._seed_counter += 1
        return int(self._seed_counter[0])

    def _draw_from_pools(self, controllers: list[Controller | PoolController], env_indices: np.ndarray) -> None:
        for controller in controllers:
            if isinstance(controller, PoolController):
                controller.draw(env_indices, np.random.default_rng(self._next_seed()))

    def _find_sources(self) -> dict[str, tuple[str, np.ndarray]]:
        """For each key of the learners' observation, the inner env's key and the entries to take from it."""
        inner = self.inner_roster
        sources = {ACTING: (ACTING, self._rows)}
        if inner.has_turns:
            sources[WAITING] = (WAITING, self._rows)
        if inner.state_size:
            sources[STATE] = (STATE, np.arange(inner.state_size))
        for block in self.roster.blocks:
            inner_block, _ = inner.locate(block.agents[0])
            indices = np.array([inner_block.agents.index(agent) for agent in block.agents])
            for field, key in block.keys.items():
                sources[key] = (inner_block.keys[field], indices)
            if block.mask_key and inner_block.mask_key:
                sources[block.mask_key] = (inner_block.mask_key, indices)
        return sources

    def _visible(self, observation: JointObservation, axis: int) -> JointObservation:
        return {key: observation[source].take(entries, axis) for key, (source, entries) in self._sources.items()}


def _driven_by(controllers: list[Controller | PoolController]) -> set[AgentID]:
    return {agent for controller in controllers for agent in controller.agents}
