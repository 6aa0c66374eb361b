"""From a name, a factory or an env to a ``VecEnv``."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import pettingzoo
from pettingzoo.env_registry.exceptions import PettingZooRegistryError
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.batched import BatchedTask, monitored
from sb3_marl.envs.forms.detect import as_team
from sb3_marl.envs.forms.unsupported import OLD_GYM, refuse_foreign_vector_env
from sb3_marl.envs.jaxmarl import make_jaxmarl_task
from sb3_marl.envs.monitor_files import with_monitor_files
from sb3_marl.envs.names import NAME
from sb3_marl.envs.openspiel import make_game
from sb3_marl.envs.vectorize import vectorize
from sb3_marl.envs.vmas import VmasTask, is_vmas, make_scenario
from sb3_marl.envs.wrapping import read_wrapper, wrapper_refused
from sb3_marl.utils.validation import check_count, check_keys, suggest

_TEAM_PREFIX = "team/"

#: They are named and not imported, so that the core does not depend on any game.
BATCHED_TASKS = {
    "batched/simple_spread": "sb3_marl.tasks.mpe.spread:Spread",
    "batched/simple_speaker_listener": "sb3_marl.tasks.mpe.communication:SpeakerListener",
    "batched/simple_reference": "sb3_marl.tasks.mpe.communication:Reference",
    "batched/simple_adversary": "sb3_marl.tasks.mpe.deception:Adversary",
    "batched/simple_push": "sb3_marl.tasks.mpe.deception:Push",
    "batched/simple_tag": "sb3_marl.tasks.mpe.chase:Tag",
    "batched/simple_crypto": "sb3_marl.tasks.mpe.communication:Crypto",
    "batched/simple_world_comm": "sb3_marl.tasks.mpe.chase:WorldComm",
    "batched/learning_rates": "sb3_marl.tasks.learning_rates:LearningRates",
    "batched/rescue": "sb3_marl.tasks.rescue:Rescue",
    "batched/traffic_junction": "sb3_marl.tasks.traffic_junction:TrafficJunction",
    "batched/hide_and_seek": "sb3_marl.tasks.hide_and_seek:HideAndSeek",
    "batched/tictactoe": "sb3_marl.tasks.board_games:TicTacToe",
    "batched/connect_four": "sb3_marl.tasks.board_games:ConnectFour",
}


def make_vec_env(
    env: Any,
    n_envs: int = 1,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    n_workers: int = 0,
    *,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_class: Callable[..., Any] | None = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
) -> VecEnv:
    """Build an SB3 ``VecEnv`` that holds ``n_envs`` copies of an env.

    :param env: a function that returns an env of any supported form; a PettingZoo id (``"mpe/simple_spread-v4"``);
        a batched task, by name (``"batched/simple_spread"``) or class; a VMAS scenario
        (``"vmas/navigation"``); an OpenSpiel game (``"openspiel/kuhn_poker"``); an env of JaxMARL
        (``"jaxmarl/3m"``); a Gymnasium id; ``"module:callable"``; or, for one env, an env.
        ``"team/"`` before the name of a Gymnasium env applies ``as_team``.
    :param n_envs: the number of envs.
    :param seed: env ``i`` starts from ``seed + i``.
    :param env_kwargs: arguments for the env's constructor.
    :param n_workers: processes that share the envs among them; 0 keeps them in this process.
    :param monitor_dir: a folder for SB3's monitor files: ``monitor.csv`` for the mean over agents, and
        ``agents/<id>/monitor.csv`` for each agent. Rows are added to the files that are there.
    :param wrapper_class: a class or function that wraps each env, in the env's own API. Monitors see its rewards.
        A batched task cannot have one.
    :param wrapper_kwargs: arguments for ``wrapper_class``, after the env.
    """
    n_envs = check_count("n_envs", n_envs)
    n_workers = check_count("n_workers", n_workers, 0)
    if n_workers > n_envs:
        raise ValueError(f"n_workers={n_workers} is more than n_envs={n_envs}. Each worker needs at least one env.")
    if not isinstance(env_kwargs, Mapping | None):
        raise ValueError(f"env_kwargs must be a dict of arguments, not {env_kwargs!r}.")
    seed = None if seed is None else check_count("seed", seed, 0)
    kwargs = dict(env_kwargs or {})
    wrap = read_wrapper(wrapper_class, wrapper_kwargs)
    monitor_folder = None if monitor_dir is None else _monitor_folder(monitor_dir)

    make_task = _batched(env)
    if make_task is None:
        venv = _vectorized(_resolve(env), n_envs, n_workers, kwargs, wrap)
    elif wrap is not None:
        raise wrapper_refused()
    elif n_workers:
        raise ValueError("A batched task steps all of its envs in one process. Use n_workers=0.")
    else:
        venv = monitored(make_task(n_envs, **kwargs))
    if isinstance(env, str):
        setattr(venv.unwrapped, NAME, env)
    if monitor_folder is not None:
        venv = with_monitor_files(venv, monitor_folder)
    if seed is not None:
        venv.seed(seed)
    return venv


def _monitor_folder(monitor_dir: object) -> Path:
    """The path is absolute, so that the files stay where they are if the working folder changes."""
    if not isinstance(monitor_dir, str | os.PathLike):
        raise ValueError(f"monitor_dir must be the path of a folder, not {monitor_dir!r}.")
    folder = Path(monitor_dir).resolve()
    if folder.is_file():
        raise ValueError(f"monitor_dir must be a folder, but {folder} is a file.")
    return folder


def _vectorized(
    source: Any, n_envs: int, n_workers: int, kwargs: dict[str, Any], wrap: Callable[[Any], Any] | None
) -> VecEnv:
    """:param source: a factory, or an env that is already built."""
    if is_factory(source):
        build = partial(source, **kwargs)
        return vectorize(build if wrap is None else lambda: wrap(build()), n_envs, n_workers)
    if n_envs > 1 or n_workers or kwargs:
        raise ValueError(
            "An env that is already built cannot be copied or given env_kwargs. Pass a function that builds it, "
            "such as simple_spread_v4.parallel_env, without calling it."
        )
    if not is_vmas(source):
        return vectorize(lambda: source if wrap is None else wrap(source))
    if wrap is not None:
        raise wrapper_refused()
    return monitored(VmasTask(source))


def as_vec_env(env: Any) -> VecEnv:
    """A ``VecEnv`` as it is; anything else as one env."""
    refuse_foreign_vector_env(env)
    return env if isinstance(env, VecEnv) else make_vec_env(env)


def make_env(env: Any, env_kwargs: Mapping[str, Any] | None = None) -> Any:
    """One env, before any adapter."""
    make_task = _batched(env)
    if make_task is not None:
        return make_task(1, **env_kwargs or {})
    source = _resolve(env)
    made = source(**env_kwargs or {}) if is_factory(source) else source
    return VmasTask(made) if is_vmas(made) else made


def is_factory(source: Any) -> bool:
    """Whether calling this builds an env. An env that is a torch module, as in TorchRL, is callable too."""
    is_env = hasattr(source, "reset") and hasattr(source, "step") and not isinstance(source, type)
    return callable(source) and not is_env


def is_batched(env: Any) -> bool:
    """Whether this name or class stands for a task that steps all of its envs at once."""
    return _batched(env) is not None


def check_env_name(name: str) -> None:
    """Refuse a name that stands for nothing, without building the env."""
    _batched(name)


def _batched(env: Any) -> Callable[..., BatchedTask] | None:
    """What builds ``env`` from a number of envs, if it is a batched task."""
    if isinstance(env, str):
        if env.startswith("vmas/"):
            return partial(make_scenario, env.removeprefix("vmas/"))
        if env.startswith("openspiel/"):
            return partial(make_game, env.removeprefix("openspiel/"))
        if env.startswith("jaxmarl/"):
            return partial(make_jaxmarl_task, env.removeprefix("jaxmarl/"))
        env = _resolve(BATCHED_TASKS.get(env, env))
    return partial(_make_task, env) if isinstance(env, type) and issubclass(env, BatchedTask) else None


def _make_task(task_class: type[BatchedTask], n_envs: int, /, **kwargs: Any) -> BatchedTask:
    parameters = inspect.signature(task_class.__init__).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys("This task", kwargs, list(parameters)[2:])
    return task_class(n_envs, **kwargs)


def _resolve(name: Any) -> Any:
    """The factory that a name stands for. Anything else is returned as it is."""
    if not isinstance(name, str):
        return name
    if name.startswith(_TEAM_PREFIX) and name not in gymnasium.registry:
        return partial(_make_team, _resolve(name.removeprefix(_TEAM_PREFIX)))
    module_name, colon, entry = name.rpartition(":")
    if colon:
        try:
            module = importlib.import_module(module_name)
        except (ImportError, ValueError, TypeError) as error:
            raise ValueError(
                f"The env {name!r} needs the module {module_name!r}, which failed to import ({error}). "
                "Install it, or put its folder on PYTHONPATH."
            ) from error
        found: Any = module
        for part in entry.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found
        if entry not in gymnasium.registry and "/" not in entry:
            _refuse_old_gym_id(entry)
            known = [key for key, value in vars(module).items() if callable(value)] + list(gymnasium.registry)
            raise ValueError(f"{module_name!r} has no function or registered env {entry!r}. {suggest(entry, known)}")
    return _registered(entry)


def _make_team(factory: Callable[..., Any], /, **env_kwargs: Any) -> pettingzoo.ParallelEnv:
    return as_team(factory(**env_kwargs))


def _refuse_old_gym_id(name: str) -> None:
    old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    # Before gym 0.24, the registry kept its dict in env_specs.
    if name in getattr(old_registry, "env_specs", old_registry):
        raise ValueError(f"{name!r} is registered with {OLD_GYM}")


def _registered(name: str) -> Callable[..., Any]:
    """A factory that holds the spec itself, so that a worker process needs no registry."""
    if name in gymnasium.registry:
        # Gymnasium's checker would complain about a list of rewards; the adapter has checks of its own.
        return partial(gymnasium.make, gymnasium.registry[name], disable_env_checker=True)
    importlib.import_module("mpe2")  # Registers the "mpe/" ids.
    for api in ("parallel", "aec"):
        spec = _pettingzoo_spec(api, name)
        if spec is not None:
            return partial(pettingzoo.make, api, spec)
    _refuse_old_gym_id(name)
    known = [*gymnasium.registry, *pettingzoo.parallel_registry, *pettingzoo.aec_registry, *BATCHED_TASKS]
    if name.startswith("batched/"):
        known = list(BATCHED_TASKS)
    raise ValueError(f"Unknown env {name!r}. {suggest(name, known)} If a package registers it, write 'package:{name}'.")


def _pettingzoo_spec(api: Any, name: str) -> pettingzoo.EnvSpec | None:
    try:
        return pettingzoo.spec(api, name)
    except PettingZooRegistryError:
        return None
