"""What SB3's users would take instead: its PPO, with all agents as copies of one env, through SuperSuit."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import supersuit
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.untuned.tasks import Task
from sb3_marl.envs.make import make_env

N_ENVS = 4


def _unit_space(space: spaces.Space) -> spaces.Space:
    return spaces.Box(-1, 1, space.shape) if isinstance(space, spaces.Box) else space


def _from_unit(action: Any, space: spaces.Space) -> Any:
    if not isinstance(space, spaces.Box):
        return action
    return (space.low + (np.clip(action, -1, 1) + 1) / 2 * (space.high - space.low)).astype(space.dtype)


def with_equal_spaces(task: Task) -> ParallelEnv:
    """The task's env for one policy, which is told its agent. Actions are scaled to [-1, 1], as SB3's docs advise."""
    env = make_env(task.env, task.env_kwargs)
    env.unwrapped.render_mode = None  # SuperSuit reads it, and not every env has one.
    env = supersuit.action_lambda_v1(env, _from_unit, _unit_space)
    env = supersuit.pad_observations_v0(supersuit.flatten_v0(env))
    return supersuit.pad_action_space_v0(supersuit.agent_indicator_v0(env))


def sb3_ppo(task: Task, seed: int) -> dict[str, float]:
    """PPO's defaults under ``VecNormalize``, on the real env, for as long as ``recommend`` gets."""
    deadline = time.process_time() + 60 * task.minutes
    set_random_seed(seed)
    game = with_equal_spaces(task)
    if task.has_deaths:  # Only then, since this wrapper adds an empty step to each episode.
        game = supersuit.black_death_v3(game)
    one_env = supersuit.pettingzoo_env_to_vec_env_v1(game)
    joined = supersuit.concat_vec_envs_v1(one_env, N_ENVS, num_cpus=0, base_class="stable_baselines3")
    joined.venv.reset(seed=seed)  # SuperSuit's VecEnv has no seed(), so PPO cannot do this.
    env = VecNormalize(joined)
    # SB3's 2,048 steps are for one env. Here each agent of each copy counts as one.
    model = PPO("MlpPolicy", env, n_steps=max(2048 // env.num_envs // 64, 2) * 64, device="cpu")
    model.learn(2**62, lambda *_: time.process_time() < deadline)

    def team(observations: dict) -> dict:
        batch = env.normalize_obs(np.stack(list(observations.values())))
        actions, _ = model.predict(batch, deterministic=not task.is_sampled)
        return dict(zip(observations, actions, strict=True))

    score = replace(task, env=partial(with_equal_spaces, task), env_kwargs={}).score(team)
    return {"score": score, "steps": model.num_timesteps * N_ENVS // env.num_envs}
