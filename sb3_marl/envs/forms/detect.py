"""Finds an env's form, and chooses its adapter."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from sb3_marl.envs.api_checks import checked_reset
from sb3_marl.envs.contract import HAS_TURNS, is_nested
from sb3_marl.envs.forms.aec import AECTurns
from sb3_marl.envs.forms.base import FormAdapter
from sb3_marl.envs.forms.conversions import ConvertedTurns
from sb3_marl.envs.forms.gymnasium_env import GymnasiumAdapter, has_masks, has_tuple_spaces
from sb3_marl.envs.forms.pettingzoo_env import as_parallel
from sb3_marl.envs.forms.rllib import RLlibAdapter, declared_agents, is_inherited_stub
from sb3_marl.envs.forms.smac import SMAC_METHODS, SmacAdapter
from sb3_marl.envs.forms.unsupported import refuse_foreign_vector_env, refuse_functional_env, refuse_unknown_form
from sb3_marl.envs.layers import env_layers, get_env_attr, packages_of
from sb3_marl.spaces.roster import SOLO_AGENT, Roster, sized_spaces

_FORM_NAMES = {
    GymnasiumAdapter: "Gymnasium, with one agent for each entry of its Tuple spaces",
    RLlibAdapter: "RLlib, with dicts by agent",
    SmacAdapter: "SMAC and EPyMARL, with lists by agent",
}
_SOLO_FORM = "Gymnasium, with one agent"


class Form(NamedTuple):
    #: What ``check_env`` calls the form.
    name: str
    #: The env with PettingZoo's parallel API; None for a single agent that SB3's own ``VecEnv`` can carry.
    parallel_env: Any
    #: Whether the user passes one agent's arrays, and not dicts by agent.
    solo: bool = False


def read_form(env: Any) -> Form:
    """Find the env's form. Where nothing else tells, the env is reset and stepped, with legal actions."""
    refuse_foreign_vector_env(env)
    if isinstance(env, FormAdapter):
        return _form_of(env)
    if isinstance(env, AECEnv) or _is_pettingzoo(env):
        return _pettingzoo_form(env)
    if _is_smac(env):
        return _form_of(SmacAdapter(env))
    if isinstance(env, gymnasium.Env):
        return _gymnasium_form(env)
    refuse_functional_env(env)
    if "gym" not in packages_of(env) and hasattr(env, "step") and declared_agents(env):
        return _form_of(RLlibAdapter(env))
    refuse_unknown_form(env)


def as_team(env: gymnasium.Env) -> ParallelEnv:
    """Read a Gymnasium env as one agent for each entry of its Tuple or Dict spaces, even if they share one reward.

    Each agent gets the whole reward. Where an env is named, the prefix ``team/`` does the same.

    :param env: its observation and action spaces must be Tuples of one length, or Dicts with the same keys.
    :return: a PettingZoo ``ParallelEnv``. A Tuple's agents are ``agent_0``, ``agent_1`` and so on.
    """
    if not isinstance(env, gymnasium.Env):
        raise ValueError(
            f"as_team takes a Gymnasium env, not a {type(env).__name__}. For a function, pass "
            "lambda: as_team(make_env()), and for a name, put 'team/' before it."
        )
    if has_tuple_spaces(env.observation_space, env.action_space):
        return GymnasiumAdapter(env, solo=False)
    if _has_dict_spaces(env.observation_space, env.action_space):
        return RLlibAdapter(env)
    raise ValueError(
        "A team needs one observation and one action for each agent, in Tuple spaces of one length or Dict spaces "
        f"with the same keys. This env has {env.observation_space} and {env.action_space}. If it changes its "
        "spaces at reset(), reset it first."
    )


def one_agent_warning(roster: Roster) -> str | None:
    """What to tell a user whose env looks like a team, but is read as one agent."""
    if not roster.solo:
        return None
    observation_space, action_space = roster.agent_spaces[SOLO_AGENT]
    if not (has_tuple_spaces(observation_space, action_space) or _has_dict_spaces(observation_space, action_space)):
        return None
    assert isinstance(action_space, spaces.Tuple | spaces.Dict)
    if len(action_space) < 2:
        return None
    return (
        f"The env's spaces have {len(action_space)} entries each, but it gives one reward, so it is read as one agent "
        f"that sees and does everything. For a team of {len(action_space)} that share the reward, pass "
        "sb3_marl.as_team(env), or put 'team/' before the env's name."
    )


def _pettingzoo_form(env: Any) -> Form:
    parallel_env = as_parallel(env)
    if isinstance(parallel_env, AECTurns | ConvertedTurns):
        return Form("PettingZoo AEC with turns, stepped a move at a time", parallel_env)
    if isinstance(env, AECEnv):
        return Form("PettingZoo AEC, stepped a cycle at a time", parallel_env)
    has_turns = getattr(env, "metadata", {}).get(HAS_TURNS)
    return Form("PettingZoo parallel with turns" if has_turns else "PettingZoo parallel", parallel_env)


def _form_of(adapter: FormAdapter) -> Form:
    return Form(_FORM_NAMES[type(adapter)], adapter)


def _is_pettingzoo(env: Any) -> bool:
    """A PettingZoo env's spaces are methods. One that gives them as RLlib does is read in RLlib's form."""
    space_method = getattr(env, "observation_space", None)
    if not callable(space_method) or (is_inherited_stub(space_method) and hasattr(env, "get_observation_space")):
        return False
    if hasattr(env, "possible_agents"):
        return hasattr(env, "reset") and hasattr(env, "step")
    return isinstance(env, ParallelEnv) and not declared_agents(env)


def _is_smac(env: Any) -> bool:
    if isinstance(env, gymnasium.Env) and isinstance(getattr(env, "action_space", None), spaces.Tuple):
        return False
    return all(callable(getattr(env, name, None)) for name in SMAC_METHODS)


def _gymnasium_form(env: gymnasium.Env) -> Form:
    if _answers_by_agent(env):
        return _form_of(RLlibAdapter(env))
    observation_space = getattr(env, "observation_space", None)
    action_space = getattr(env, "action_space", None)
    if observation_space is None or action_space is None:
        raise ValueError(
            "The env lacks an observation_space or an action_space. Set both, or for several agents set "
            "possible_agents and the dicts observation_spaces and action_spaces."
        )
    if has_tuple_spaces(observation_space, action_space):
        adapter = GymnasiumAdapter(env, solo=False)
        if adapter.rewards_each_agent():
            return _form_of(adapter)
    own_spaces = sized_spaces(SOLO_AGENT, observation_space, action_space, env.metadata)
    Roster({SOLO_AGENT: own_spaces})  # Refuses unsupported spaces by name.
    needs_adapter = is_nested(observation_space, action_space) or has_masks(env)
    if type(env.action_space) is not type(action_space):
        # highway-env applies a new configuration at its next reset, and has_masks may have made that.
        return _gymnasium_form(env)
    return Form(_SOLO_FORM, GymnasiumAdapter(env, solo=True) if needs_adapter else None, solo=True)


def _answers_by_agent(env: gymnasium.Env) -> bool:
    """Whether a Gymnasium env has RLlib's form. A list of agents is no proof: one agent may drive them all."""
    observation_space = getattr(env, "observation_space", None)
    action_space = getattr(env, "action_space", None)
    has_rllib_base = any(cls.__name__ == "MultiAgentEnv" for layer in env_layers(env) for cls in type(layer).__mro__)
    has_dict_spaces = _has_dict_spaces(observation_space, action_space)
    if not (has_rllib_base or has_dict_spaces or declared_agents(env) or get_env_attr(env, "agents", None) is not None):
        return False
    observations = checked_reset(env, infos_by_position=True)[0]
    if not isinstance(observations, Mapping):
        return False
    if not isinstance(observation_space, spaces.Dict) or observations.keys().isdisjoint(observation_space.spaces):
        return True  # The dict is not one observation of the space, so its keys are agents.
    if has_dict_spaces and not has_rllib_base:
        return RLlibAdapter(env).rewards_each_agent()
    return has_rllib_base


def _has_dict_spaces(observation_space: Any, action_space: Any) -> bool:
    if isinstance(observation_space, spaces.Dict) and isinstance(action_space, spaces.Dict):
        return set(observation_space.spaces) == set(action_space.spaces)
    return False
