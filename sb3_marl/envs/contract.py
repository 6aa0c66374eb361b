"""What a multi-agent ``VecEnv`` offers beyond SB3's interface.

Its reward is the mean over agents, and an env is done when no agent is left to act. ``get_attr(ROSTER)`` gives the
``Roster``, and each ``info`` holds the per-agent arrays below, in the order of ``roster.agents``.

An agent can get a reward whether it acts, waits or is done. Each of its lives ends with exactly one termination or
truncation, and the joint observation of that step holds its last observation. While it is alive, it acts where
``ACTING`` is set, and waits elsewhere. Only a roster with turns flags those that wait, as ``WAITING``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped

from sb3_marl.spaces.roster import ACTING, SOLO_AGENT, JointObservation, Roster

#: The attribute is named so that no user's env has one like it.
ROSTER = "sb3_marl_roster"
REWARDS = "agent_rewards"
TERMINATED = "agent_terminated"
TRUNCATED = "agent_truncated"
#: The env's own ``{agent: info}``, when there is anything in it.
INFOS = "agent_infos"
#: In an AEC game of turns: the agents that wait, whose entries in ``INFOS`` may stand from earlier moves.
STALE = "agents_with_stale_infos"
#: In an evaluation against random agents: flags for the agents that the model plays.
PLAYED = "agent_played"
#: SB3's key for whether an episode has reached its goal.
SUCCESS = "is_success"
#: SB3's key for whether an episode has ended at a time limit.
TIMED_OUT = "TimeLimit.truncated"
#: The key in an env's ``metadata`` that asks for a roster with turns.
HAS_TURNS = "has_turns"

Info = dict[str, Any]


class Step(NamedTuple):
    """The results of one step of all envs."""

    #: The four values of ``VecEnv.step``. A batched task's infos are ``LazyInfos``, and all others a list.
    new_obs: Any
    mean_rewards: np.ndarray
    dones: np.ndarray
    infos: Sequence[Info]
    #: The observation that the step led to, before any automatic reset.
    outcome: JointObservation
    #: ``[envs, agents]``
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: The env's own rewards, which differ from ``rewards`` under a learned reward.
    env_rewards: np.ndarray


class StateError(ValueError):
    """The env's ``state()`` is unusable. That only matters to critics that read it."""


def speaks_contract(venv: VecEnv) -> bool:
    """Whether ``venv`` offers what this module describes. A stock single-agent ``VecEnv`` does not."""
    return ACTING in getattr(venv.observation_space, "spaces", ())


def layers_of(venv: Any) -> list[Any]:
    """A ``VecEnv``'s wrappers from the outside in, and then the ``VecEnv`` that they wrap."""
    layers = [venv]
    while isinstance(layers[-1], VecEnvWrapper):
        layers.append(layers[-1].venv)
    return layers


def is_nested(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    """Whether a single agent's spaces go beyond the flat Dict of observations that SB3 handles."""
    parts = observation_space.spaces.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    containers = spaces.Dict | spaces.Tuple | spaces.Sequence | spaces.Graph
    return any(isinstance(space, containers) for space in (*parts, action_space))


def needs_our_vec_env(what: str) -> ValueError:
    return ValueError(f"SB3's own VecEnv cannot carry {what}. Build the env with sb3_marl.make_vec_env.")


def roster_of(venv: VecEnv) -> Roster:
    """The roster behind ``venv`` and its wrappers. Wrappers that would corrupt its data are refused."""
    if is_vecenv_wrapped(venv, VecNormalize):
        raise ValueError(
            "VecNormalize is not supported: it would rescale masks, count absent agents and miss each agent's reward. "
            "Remove it. The model normalises by itself and saves its statistics: see normalize_observations and "
            "normalize_rewards in policy_kwargs."
        )
    if not speaks_contract(venv):
        if venv.has_attr(ROSTER) and isinstance(venv.get_attr(ROSTER, 0)[0], Roster):
            raise _changed_by_wrapper()
        if is_nested(venv.observation_space, venv.action_space):
            raise needs_our_vec_env("Sequence, Graph, Tuple or nested spaces")
        return Roster({SOLO_AGENT: (venv.observation_space, venv.action_space)}, solo=True)

    roster: Roster = venv.get_attr(ROSTER, 0)[0]
    shapes = {key: space.shape for key, space in venv.observation_space.spaces.items()}  # type: ignore[attr-defined]
    # VecFrameStack repeats every array along its last axis.
    n_frames = shapes[ACTING][-1] // len(roster)
    if shapes != {key: (*shape[:-1], shape[-1] * n_frames) for key, (shape, _) in roster.fields.items()}:
        raise _changed_by_wrapper()
    if n_frames == 1:
        return roster
    n_frames *= roster.n_frames  # A wrapper may hold a stack of its own.
    flags = roster.solo, n_frames, roster.has_turns, roster.state_is_others
    return Roster(roster.agent_spaces, roster.state_size, *flags, env_agents=roster.env_agents)


def step_info(rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> Info:
    return {REWARDS: rewards, TERMINATED: terminated, TRUNCATED: truncated, TIMED_OUT: False}


def by_agent(infos: Sequence[Info], key: str) -> np.ndarray:
    """One per-agent array of all envs' infos, as ``[envs, agents]``."""
    return np.concatenate([info[key] for info in infos]).reshape(len(infos), -1)


def _changed_by_wrapper() -> ValueError:
    return ValueError(
        "A VecEnv wrapper has changed the layout of the joint observation; only VecFrameStack may. "
        "Change observations on the PettingZoo env instead, for example with SuperSuit's wrappers."
    )
