"""Forms that training does not take, each refused with its cause and its conversion."""

import inspect
from typing import Any, NoReturn

import gymnasium
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.contract import layers_of
from sb3_marl.envs.forms.base import innermost
from sb3_marl.envs.layers import packages_of

OLD_GYM = (
    "the old gym package, which Gymnasium has replaced. Port it with 'import gymnasium as gym', or wrap it in Shimmy's "
    "GymV21CompatibilityV0(env=env), or GymV26CompatibilityV0 if its step returns five values. Several agents need "
    "Tuple spaces, not lists."
)
_ONE_COPY = "Pass a function that builds one copy to make_vec_env(factory, n_envs=...)."
_OPENSPIEL = "Name it instead, as in make_vec_env('openspiel/kuhn_poker', env_kwargs={'players': 3})."

#: An attribute that identifies a form, the form, and what to do. The first match counts.
_GIVEAWAYS = [
    ("from_table", "a set of logs", "This needs an env. ImplicitQLearning and evaluate_offline take logs."),
    ("behavior_specs", "a Unity ML-Agents env", "Wrap it in UnityParallelEnv from mlagents_envs.envs."),
    ("rollout", "a TorchRL env", "Pass the PettingZoo, Gymnasium or VMAS env that it wraps."),
    ("new_initial_state", "an OpenSpiel game", _OPENSPIEL),
    ("get_time_step", "an OpenSpiel env", _OPENSPIEL),
    (
        "observation_spec",
        "a dm_env env",
        "Wrap it with Shimmy: DmControlCompatibilityV0, or MeltingPotCompatibilityV0 for Melting Pot.",
    ),
    ("num_envs", "a vector env, which holds many copies", _ONE_COPY),
    (
        "get_avail_actions",
        "like SMAC's envs, but lacks a method",
        "Define get_obs(), and get_env_info() with n_agents, n_actions and obs_shape.",
    ),
]


def refuse_foreign_vector_env(env: Any) -> None:
    if any(type(layer).__module__.startswith(("supersuit.vector", "supersuit.aec_vector")) for layer in layers_of(env)):
        raise ValueError(
            "SuperSuit's vector envs make each agent look like an env of its own, and lose time limits. Pass the "
            "ParallelEnv from before pettingzoo_env_to_vec_env_v1, or make_vec_env(factory, n_envs=...) for copies. "
            "SuperSuit's other wrappers work."
        )
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ValueError("Gymnasium's vector envs are not supported. Use make_vec_env(factory, n_envs=...).")
    # Isaac Lab and PufferLib derive theirs from gymnasium.Env, or from nothing.
    if not isinstance(env, VecEnv) and hasattr(env, "single_action_space") and getattr(env, "num_envs", 1) > 1:
        raise ValueError(f"{type(env).__name__} is a vector env, which holds many copies. {_ONE_COPY}")


def refuse_functional_env(env: Any) -> None:
    """JaxMARL, gymnax, Jumanji and Brax hand the state in and out, and start from a random key."""
    if not callable(getattr(env, "reset", None)) or inspect.ismodule(env):
        return
    required = [p.name for p in inspect.signature(env.reset).parameters.values() if p.default is p.empty]
    if required[:1] in (["key"], ["rng"]):
        raise ValueError(
            f"{type(env).__name__} is a JAX-style env: its reset() takes a random key, and its step() takes the state. "
            "Wrap it in a PettingZoo ParallelEnv that keeps the key and the state, and returns NumPy arrays. "
            "JaxMARL's SMAX and Overcooked need only a name, as in make_vec_env('jaxmarl/3m')."
        )


def refuse_unknown_form(env: Any) -> NoReturn:
    name = type(innermost(env)).__name__
    if inspect.ismodule(env):
        raise ValueError(f"Expected a PettingZoo or Gymnasium env, but got a {name}. Call its parallel_env().")
    if isinstance(env, list | tuple):
        raise ValueError(f"Expected one env, but got a {name}. {_ONE_COPY}")
    if "gym" in packages_of(env):
        raise ValueError(f"{name} is an env of {OLD_GYM}")
    for attribute, form, conversion in _GIVEAWAYS:
        if hasattr(env, attribute):
            raise ValueError(f"{name} is {form}. {conversion}")
    if hasattr(env, "reset") and hasattr(env, "step"):
        raise ValueError(
            f"{name} has reset() and step(), but no form that is known here. Derive it from gymnasium.Env for one "
            "agent, or list its agents in possible_agents as PettingZoo and RLlib do."
        )
    raise ValueError(
        f"Expected a PettingZoo or Gymnasium env, but got a {name}. Pass an env, or a function that returns one."
    )
