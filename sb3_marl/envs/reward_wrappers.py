"""Wrappers that share rewards, or choose whose reward is the score. ``sb3_marl.wrappers`` offers them."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED, by_agent
from sb3_marl.envs.make import as_vec_env
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.spaces.groups import Groups, group_numbers, partition, select
from sb3_marl.spaces.roster import ACTING, WAITING, JointObservation
from sb3_marl.utils.validation import check_choice


class TeamReward(MultiAgentVecWrapper):
    """Gives the pooled reward of a team to each member that has taken part in the episode, even if it waits or is dead.

    :param env: the env to wrap.
    :param teams: who pools rewards, written like ``policy_groups``. Their spaces may differ.
    :param pool: ``"sum"``, or ``"mean"`` over the members that are alive or get a reward at this step.
    """

    def __init__(self, env: Any, teams: Groups = "shared", pool: str = "mean") -> None:
        check_choice("pool", pool, ("mean", "sum"))
        super().__init__(as_vec_env(env))
        numbers = group_numbers(partition(self.inner_roster, teams, "teams"))
        #: ``[agents, teams]``
        self._membership = np.eye(max(numbers) + 1)[numbers]
        self._pool = pool
        # A resumed run need not restore these two: in a batched task, all agents are there from the first step, and
        # the roster shows those that wait.
        shape = (self.num_envs, len(self.inner_roster))
        self._took_part = np.ones(shape, bool)
        self._waiting_unseen = np.zeros(shape, bool)

    def reset(self) -> JointObservation:
        observation = super().reset()
        self._took_part = self._shown_alive()
        self._waiting_unseen[:] = False
        return observation

    def step_wait(self) -> VecEnvStepReturn:
        was_alive = self._shown_alive() | self._waiting_unseen
        observation, dones, infos = self.step_inner()
        own_rewards = by_agent(infos, REWARDS)
        pooled = own_rewards @ self._membership
        if self._pool == "mean":
            pooled /= np.maximum((was_alive | (own_rewards != 0)) @ self._membership, 1)
        rewards = np.where(self._took_part, pooled @ self._membership.T, 0.0)
        for info, row in zip(infos, rewards, strict=True):
            info[REWARDS] = row

        shown = self._shown_alive()
        self._took_part[dones] = False
        self._took_part |= shown
        self._waiting_unseen = was_alive & ~shown & ~by_agent(infos, TERMINATED) & ~by_agent(infos, TRUNCATED)
        self._waiting_unseen[dones] = False
        return self.scored(observation, rewards.mean(axis=1), dones, infos)

    def _shown_alive(self) -> np.ndarray:
        return self.inner_observation[ACTING] | self.inner_observation.get(WAITING, False)


class ScoreBy(MultiAgentVecWrapper):
    """Makes the ``VecEnv``'s one reward the mean of some agents only. What each agent learns from is unchanged.

    In a zero-sum game the mean over all is always 0. With this, ``EvalCallback`` picks its best model by one side.

    :param env: the env to wrap.
    :param agents: an id, a pattern such as ``"adversary_*"``, or a list of those.
    """

    rescores = True

    def __init__(self, env: Any, agents: Any) -> None:
        super().__init__(as_vec_env(env))
        self._rows = [self.inner_roster.index[agent] for agent in select(self.inner_roster.agents, agents, "agents")]

    def step_wait(self) -> VecEnvStepReturn:
        observation, dones, infos = self.step_inner()
        return self.scored(observation, by_agent(infos, REWARDS)[:, self._rows].mean(axis=1), dones, infos)
