"""Builds a ``VecEnv`` from an env factory."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.adapter import JointEnv
from sb3_marl.envs.contract import roster_of, speaks_contract
from sb3_marl.envs.episode_monitor import EpisodeMonitor
from sb3_marl.envs.forms.base import innermost
from sb3_marl.envs.forms.detect import Form, one_agent_warning, read_form
from sb3_marl.envs.forms.gymnasium_env import CheckedGymnasiumEnv
from sb3_marl.envs.forms.unsupported import refuse_foreign_vector_env
from sb3_marl.envs.local import LocalVecEnv
from sb3_marl.envs.workers import WorkerVecEnv


def vectorize(factory: Callable[[], Any], n_envs: int = 1, n_workers: int = 0) -> VecEnv:
    venv: VecEnv
    if n_workers:
        venv = WorkerVecEnv(lambda: as_gymnasium_env(factory()), n_envs, n_workers)
    else:
        envs = [factory() for _ in range(n_envs)]
        if len({id(innermost(env)) for env in envs}) < n_envs:
            raise ValueError("The env factory returned the same env twice. Make it build a new env at every call.")
        venv = LocalVecEnv([partial(as_gymnasium_env, env) for env in envs])
    if not speaks_contract(venv):
        return venv
    # This process warns, because a worker's warnings would not reach the user's filters.
    warning = one_agent_warning(roster_of(venv))
    if warning:
        warnings.warn(warning, stacklevel=4)
    return EpisodeMonitor(venv)


def as_gymnasium_env(env: Any) -> gymnasium.Env:
    """One env, as the Gymnasium env that a ``VecEnv`` holds."""
    refuse_foreign_vector_env(env)
    if isinstance(env, VecEnv):
        raise ValueError("The env factory returned a VecEnv. Return one env, or hand the VecEnv to the model directly.")
    return env if isinstance(env, JointEnv) else adapted(env, read_form(env))


def adapted(env: Any, form: Form) -> gymnasium.Env:
    """A plain single-agent env stays what it is in SB3."""
    if form.parallel_env is not None:
        return JointEnv(form.parallel_env, form.solo)
    env = CheckedGymnasiumEnv(env)
    return env if is_wrapped(env, Monitor) else Monitor(env)
