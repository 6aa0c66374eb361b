"""Scores a team, agent by agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.agents import AgentID
from sb3_marl.base.algorithm import TeamAlgorithm
from sb3_marl.checks import check_count, listing
from sb3_marl.controllers import Controller, make_controllers, sampling_from
from sb3_marl.envs.worlds import Worlds
from sb3_marl.registry import as_vec_env
from sb3_marl.tables import format_table


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of ``evaluate_agents``. It prints as a table."""

    #: For each agent, its undiscounted return in each episode.
    returns: dict[AgentID, np.ndarray]
    #: The number of steps of each episode.
    lengths: np.ndarray

    @property
    def mean(self) -> float:
        """The return, averaged over agents and episodes."""
        return float(np.mean(list(self.returns.values())))

    def __repr__(self) -> str:
        named = [*self.returns.items(), ("mean over agents", np.mean(list(self.returns.values()), axis=0))]
        rows = [[name, *(f"{x:.2f}" for x in (r.mean(), r.std(), r.min(), r.max()))] for name, r in named]
        table = format_table(["agent", "return", "std", "min", "max"], rows, numbers=True)
        return f"{table}\n{len(self.lengths)} episodes of {self.lengths.mean():.1f} steps on average"


def evaluate_agents(
    model: Any, env: Any, n_eval_episodes: int = 10, deterministic: bool = True, seed: int | None = None
) -> Evaluation:
    """Play episodes, and return each agent's returns.

    :param model: a model, a checkpoint's path, or a function from ``{agent: observation}`` to ``{agent: action}``.
        For cross-play, a dict of those by agent or pattern: ``{"adversary_*": first, "agent_*": second}``.
    :param env: anything that an algorithm takes as its env.
    :param n_eval_episodes: the number of episodes.
    :param deterministic: take the likeliest discrete actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``, and sampled actions repeat.
    """
    venv = as_vec_env(env)
    try:
        with sampling_from(None if seed is None else check_count("seed", seed, 0)):
            return play(model, venv, n_eval_episodes, deterministic, seed)
    finally:
        if isinstance(env, str) or callable(env):
            venv.close()


def play(
    model: Any,
    venv: VecEnv,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    before_step: Callable[[], bool] | None = None,
) -> Evaluation:
    """Internal. Every copy plays one episode per round, so that short episodes are not favoured.

    :param before_step: returns False to stop early, with the rounds that are complete.
    """
    n_episodes = check_count("n_eval_episodes", n_episodes)
    seed = None if seed is None else check_count("seed", seed, 0)
    worlds = Worlds(venv)
    team, controllers = worlds.team, _controllers(model, worlds, deterministic)
    for policy in (controller.policy for controller in controllers):
        if isinstance(policy, TeamAlgorithm) and policy.env is not None and _roots(policy.env) & _roots(venv):
            policy._last_obs = None  # Its episodes end here, so training must not go on from them.
    returns, lengths = np.zeros((n_episodes, len(team))), np.zeros(n_episodes, int)
    for first in range(0, n_episodes, venv.num_envs):
        if seed is not None:
            venv.seed(seed + first)
        observation, timestep = worlds.reset(), 0
        playing = np.arange(min(venv.num_envs, n_episodes - first))
        while len(playing):
            if before_step is not None and not before_step():
                return Evaluation(dict(zip(team.agents, returns[:first].T, strict=True)), lengths[:first])
            joint = np.zeros((venv.num_envs, team.action_size), np.float32)
            for controller in controllers:
                controller.act(worlds.read(observation), joint)
            step = worlds.step(worlds.to_env(joint), timestep := timestep + 1)
            returns[first + playing] += step.rewards[playing]
            lengths[first + playing] += 1
            observation, playing = step.new_obs, playing[~step.dones[playing]]
    return Evaluation(dict(zip(team.agents, returns.T.copy(), strict=True)), lengths)


def _roots(venv: VecEnv) -> set[int]:
    """The identities of what holds the worlds' state."""
    held = [getattr(env, "env", env) for env in getattr(venv.unwrapped, "envs", ())]
    return {id(venv.unwrapped), *(id(getattr(env, "unwrapped", env)) for env in held)}


def _controllers(model: Any, worlds: Worlds, deterministic: bool) -> list[Controller]:
    team = worlds.team
    if not isinstance(model, Mapping):
        return [Controller(model, team, team.agents, deterministic)]
    controllers = make_controllers(model, team, deterministic, "model")
    driven = {agent for controller in controllers for agent in controller.agents}
    if idle := [agent for agent in team.agents if agent not in driven]:
        raise ValueError(f"No model drives {listing(idle)}. Add an entry for them.")
    return controllers
