"""Wrappers that change who plays and who gets which reward. Each takes any env, and is a ``VecEnv``."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.as_roster import show_infos
from sb3_marl.envs.contract import TERMINATED, TRUNCATED, by_agent
from sb3_marl.envs.driver import observe_waiting
from sb3_marl.envs.make import as_vec_env
from sb3_marl.envs.reward_wrappers import ScoreBy, TeamReward
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.messages.muting import losing_messages
from sb3_marl.players.lineup import agents_by_policy, players_for
from sb3_marl.players.player import Player, Pool
from sb3_marl.players.policies import RandomPolicy
from sb3_marl.spaces.roster import AgentID, JointObservation
from sb3_marl.spaces.views import AgentView
from sb3_marl.utils.seeds import sampling_from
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
        self._deterministic = deterministic
        #: All of the wrapper's randomness comes from this counter. It is an array, so that a checkpoint restores it.
        self._seed_counter = np.random.default_rng().integers(2**62, size=1)
        self._opponents = self._make_opponents(policies)
        fixed = _agents_of(self._opponents)
        learners = tuple(agent for agent in inner.agents if agent not in fixed)
        if not learners:
            raise ValueError(
                "policies covers every agent, so none is left to learn. To score them, use evaluate_agents."
            )
        self._view = AgentView.of_sides(inner, [learners])
        self.roster = self._view.roster
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space

    @property
    def hears_waiting_agents(self) -> bool:
        return any(player.policy.hears_others for player in _players_of(self._opponents))

    def set_policies(self, policies: Mapping[Any, Any]) -> None:
        """Swap the policies of some or all of the fixed agents, for example for a newer snapshot of the learner."""
        opponents = self._make_opponents(policies)
        swapped = _agents_of(opponents)
        learners = swapped.intersection(self.roster.agents)
        if learners:
            raise ValueError(f"{listing(learners)} learn in this env. Build a new FixedAgents to fix other agents.")
        self._draw_from_pools(opponents, np.arange(self.num_envs))
        self._opponents = opponents + [old for old in self._opponents if old.release(swapped)]
        if self.hears_waiting_agents:
            observe_waiting(self.venv, True)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seed_counter[:] = np.random.default_rng(seed).integers(2**62)
        return super().seed(seed)

    def running_arrays(self) -> list[np.ndarray]:
        arrays = [*super().running_arrays(), self._seed_counter]
        for opponent in self._opponents:
            if isinstance(opponent, Pool):
                arrays.append(opponent.in_charge)
            arrays += [part for player in _players_of([opponent]) for part in player.rnn_state]
        return arrays

    def reset(self) -> JointObservation:
        for opponent in self._opponents:
            opponent.start_episodes(self.num_envs)
        self._draw_from_pools(self._opponents, np.arange(self.num_envs))
        super().reset()
        return self._view.observation(self.inner_observation)

    def step_async(self, actions: np.ndarray) -> None:
        joint = np.zeros((self.num_envs, self.inner_roster.action_size), np.float32)
        self._view.write_actions(joint, np.arange(self.num_envs), np.reshape(actions, (self.num_envs, -1)))
        seed = self._next_seed()
        is_random = any(isinstance(player.policy, RandomPolicy) for player in _players_of(self._opponents))
        # These agents are part of the env, so muting the team that plays in it leaves their messages alone.
        with sampling_from(seed if is_random or not self._deterministic else None), losing_messages(0.0):
            for opponent in self._opponents:
                opponent.act(self.inner_observation, joint)
        self.venv.step_async(self.inner_roster.cast_actions(joint))

    def step_wait(self) -> VecEnvStepReturn:
        _, dones, infos = self.step_inner()
        ended = by_agent(infos, TERMINATED) | by_agent(infos, TRUNCATED) | dones[:, None]
        for player in _players_of(self._opponents):
            player.reset_rnn_state(ended)
        if dones.any():
            self._draw_from_pools(self._opponents, np.flatnonzero(dones))
        rewards = show_infos(self._view, infos)
        return self.scored(self._view.observation(self.inner_observation), rewards.mean(axis=1), dones, infos)

    def _make_opponents(self, policies: object) -> list[Player | Pool]:
        if not isinstance(policies, Mapping) or not policies:
            raise ValueError(f"policies must be a dict such as {{'adversary_*': 'opponent.zip'}}, not {policies!r}.")
        roster = self.inner_roster
        opponents: list[Player | Pool] = []
        for policy, agents in agents_by_policy(policies, roster, "policies"):
            if not isinstance(policy, list):
                opponents += players_for(policy, roster, agents, self._deterministic, self.num_envs)
                continue
            if not policy:
                raise ValueError(f"The pool for {listing(agents)} is empty. List at least one policy.")
            members = [players_for(member, roster, agents, self._deterministic, self.num_envs) for member in policy]
            opponents.append(Pool(dict(enumerate(members)), self.num_envs))
        return opponents

    def _next_seed(self) -> int:
        self._seed_counter += 1
        return int(self._seed_counter[0])

    def _draw_from_pools(self, opponents: list[Player | Pool], env_indices: np.ndarray) -> None:
        for pool in opponents:
            if isinstance(pool, Pool):
                rng = np.random.default_rng(self._next_seed())
                pool.in_charge[env_indices] = rng.integers(len(pool.members), size=len(env_indices))


def _players_of(opponents: Iterable[Player | Pool]) -> list[Player]:
    nested = (opponent.players if isinstance(opponent, Pool) else [opponent] for opponent in opponents)
    return [player for players in nested for player in players]


def _agents_of(opponents: Iterable[Player | Pool]) -> set[AgentID]:
    return {agent for player in _players_of(opponents) for agent in player.agents}
