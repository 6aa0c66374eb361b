"""From AEC and Gymnasium envs to PettingZoo's parallel API."""

import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel

from sb3_marl.agents import SOLO_AGENT

RESET_API = (
    "Since PettingZoo 1.23 and Gymnasium 0.26, the API is reset(seed=None, options=None), "
    "and it returns (observations, infos). Update the env."
)
STEP_API = (
    "Since PettingZoo 1.21 and Gymnasium 0.26, step returns five values: observations, rewards, terminations, "
    "truncations and infos. Split 'done' into terminated and truncated (a time limit)."
)


def checked_reset(env: Any, **kwargs: Any) -> tuple[Any, Any]:
    try:
        result = env.reset(**kwargs)
    except TypeError as error:
        if "reset()" in str(error) and "argument" in str(error):
            raise ValueError(f"The env's {error}. {RESET_API}") from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError(f"The env's reset() returned a {type(result).__name__}, without infos. {RESET_API}")
    return result


def checked_step(env: Any, actions: Any) -> tuple[Any, ...]:
    result = env.step(actions)
    if not isinstance(result, tuple | list) or len(result) != 5:
        returned = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise ValueError(f"The env's step() returned {returned}. {STEP_API}")
    return tuple(result)


class CheckedGymnasiumEnv(gymnasium.Wrapper):
    """Names the API change when a single-agent env still follows the old one."""

    def reset(self, **kwargs: Any) -> Any:
        return checked_reset(self.env, **kwargs)

    def step(self, action: Any) -> Any:
        return checked_step(self.env, action)


class GymnasiumTeam(ParallelEnv):
    """A Gymnasium env as a team: one agent per entry of its Tuple spaces, or one agent in all."""

    def __init__(self, env: gymnasium.Env, solo: bool) -> None:
        self.env, self.solo = env, solo
        self.metadata, self.render_mode = env.metadata, env.render_mode
        observation_spaces, action_spaces = self._split(env.observation_space), self._split(env.action_space)
        self.possible_agents = [SOLO_AGENT] if solo else [f"agent_{i}" for i in range(len(action_spaces))]
        self.observation_spaces = self._by_agent(observation_spaces)
        self.action_spaces = self._by_agent(action_spaces)
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, info = checked_reset(self.env, seed=seed, **({"options": options} if options else {}))
        self.agents = list(self.possible_agents)
        return self._by_agent(self._split(observations)), self._infos(info)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        # The Tuple has a place for every agent, so one that has ended sends an arbitrary action.
        joint = tuple(actions[a] if a in actions else self.action_spaces[a].sample() for a in self.possible_agents)
        observations, *outcome, info = checked_step(self.env, joint[0] if self.solo else joint)
        rewards, terminated, truncated = (np.broadcast_to(np.ravel(part), len(joint)) for part in outcome)
        if _ended_by_hidden_time_limit(self.env.unwrapped):
            terminated, truncated = np.zeros_like(terminated), terminated | truncated
        ended = self._by_agent(np.logical_or(terminated, truncated))
        self.agents = [agent for agent in self.agents if not ended[agent]]
        by_agent = self._by_agent
        return (
            by_agent(self._split(observations)),
            by_agent(rewards),
            by_agent(terminated),
            by_agent(truncated),
            self._infos(info),
        )

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)

    def _split(self, value: Any) -> list:
        return [value] if self.solo else list(value)

    def _by_agent(self, values: Any) -> dict:
        if len(values) != len(self.possible_agents):
            raise ValueError(f"The env returned {len(values)} entries for {len(self.possible_agents)} agents.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: dict) -> dict:
        infos = {agent: dict(info) for agent in self.possible_agents}
        if "action_mask" in info:
            for agent, mask in self._by_agent(self._split(info["action_mask"])).items():
                infos[agent]["action_mask"] = mask
        return infos


def _ended_by_hidden_time_limit(env: Any) -> bool:
    """lbforaging and rware report their time limits as terminations."""
    packages = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    if "lbforaging" in packages:
        return bool(env.current_step >= env._max_episode_steps and env.field.any())
    # A warehouse has no end of its own: it stops only after a number of steps, or of idle steps.
    return "rware" in packages


def pays_each_agent(env: gymnasium.Env) -> bool:
    """Whether Tuple spaces mean several agents. Only the reward tells, so this takes one step."""
    observations, actions = env.observation_space, env.action_space
    if not (isinstance(observations, spaces.Tuple) and isinstance(actions, spaces.Tuple)):
        return False
    if len(observations) != len(actions):
        return False
    checked_reset(env)
    return np.shape(checked_step(env, actions.sample())[1]) == (len(actions),)


def as_parallel(env: Any) -> ParallelEnv:
    """A PettingZoo env of either API as a parallel one. Anything else is refused."""
    if isinstance(env, AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable", False):
            raise turn_based(str(env))
        env = aec_to_parallel(env)
    if not isinstance(env, ParallelEnv) and not all(hasattr(env, n) for n in ("possible_agents", "reset", "step")):
        hint = "Call its parallel_env()." if inspect.ismodule(env) else "Pass an env, or a function that returns one."
        raise ValueError(f"Expected a PettingZoo or Gymnasium env, but got a {type(env).__name__}. {hint}")
    if not len(getattr(env, "possible_agents", ())):
        raise ValueError(
            "The env has no possible_agents. Networks are built before training, so list every agent that can "
            "ever appear in env.possible_agents."
        )
    if len(set(env.possible_agents)) != len(env.possible_agents):
        raise ValueError(f"The env's possible_agents lists an agent twice: {env.possible_agents}. Make the ids unique.")
    parameters = inspect.signature(env.reset).parameters
    if "seed" not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        raise ValueError(f"The env's reset() takes no seed. {RESET_API}")
    return env


def turn_based(name: str) -> ValueError:
    return ValueError(
        f"{name} is a turn-based AEC env, and these algorithms need agents that act at the same time. If it only "
        "updates once all agents have acted, set metadata['is_parallelizable'] = True; otherwise write it as a "
        "ParallelEnv."
    )
