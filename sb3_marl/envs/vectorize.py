"""Builds a ``VecEnv`` from an env factory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_marl.agents import SOLO_AGENT, Team
from sb3_marl.envs.adapter import TeamEnv
from sb3_marl.envs.contract import is_nested, layers_of, speaks_contract
from sb3_marl.envs.local import LocalVecEnv
from sb3_marl.envs.parallel import CheckedGymnasiumEnv, GymnasiumTeam, as_parallel, checked_reset, pays_each_agent
from sb3_marl.envs.workers import WorkerVecEnv
from sb3_marl.layouts import MASK_KEY


def vectorize(factory: Callable[[], Any], n_envs: int = 1, n_workers: int = 0) -> VecEnv:
    venv: VecEnv
    if n_workers:
        venv = WorkerVecEnv(lambda: as_world(factory()), n_envs, n_workers)
    else:
        envs = [factory() for _ in range(n_envs)]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < n_envs:
            raise ValueError("The env factory returned the same env twice. Make it build a new env at every call.")
        venv = LocalVecEnv([partial(as_world, env) for env in envs])
    return VecMonitor(venv) if speaks_contract(venv) else venv


def as_world(env: Any) -> gymnasium.Env:
    """The Gymnasium env for one slot. A plain single-agent env stays what it is in SB3."""
    refuse_foreign_vector_env(env)
    if isinstance(env, VecEnv):
        raise ValueError("The env factory returned a VecEnv. Return one env, or hand the VecEnv to the model directly.")
    if isinstance(env, TeamEnv):
        return env
    if not isinstance(env, gymnasium.Env):
        return TeamEnv(as_parallel(env))
    if pays_each_agent(env):
        return TeamEnv(GymnasiumTeam(env, solo=False))
    Team({SOLO_AGENT: (env.observation_space, env.action_space)})  # Refuses unsupported spaces by name.
    chooses = not isinstance(env.action_space, spaces.Box)
    if is_nested(env.observation_space, env.action_space) or (chooses and MASK_KEY in checked_reset(env)[1]):
        return TeamEnv(GymnasiumTeam(env, solo=True), solo=True)  # SB3's own VecEnv classes cannot carry these.
    env = CheckedGymnasiumEnv(env)
    return env if is_wrapped(env, Monitor) else Monitor(env)


def refuse_foreign_vector_env(env: Any) -> None:
    if any(type(layer).__module__.startswith(("supersuit.vector", "supersuit.aec_vector")) for layer in layers_of(env)):
        raise ValueError(
            "SuperSuit's vector envs make each agent look like an env of its own, and lose time limits. Pass the "
            "ParallelEnv from before pettingzoo_env_to_vec_env_v1, or make_vec_env(factory, n_envs=...) for copies. "
            "SuperSuit's other wrappers work."
        )
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ValueError("Gymnasium's vector envs are not supported. Use make_vec_env(factory, n_envs=...).")
