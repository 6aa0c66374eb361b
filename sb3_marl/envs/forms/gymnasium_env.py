"""Gymnasium's form: one agent, or one agent for each entry of Tuple spaces."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_marl.envs.forms.base import FormAdapter, StepResult, packages_of
from sb3_marl.envs.forms.masks import MASK_METHOD, MaskMethod, given_mask, legal_action
from sb3_marl.envs.parallel import checked_reset, checked_step
from sb3_marl.spaces.layouts import MASK_KEY
from sb3_marl.spaces.roster import SOLO_AGENT, numbered_agents


class CheckedGymnasiumEnv(gymnasium.Wrapper):
    """A single-agent env that needs no adapter. Names the API change when it still follows the old one."""

    def reset(self, **kwargs: Any) -> Any:
        return checked_reset(self.env, **kwargs)

    def step(self, action: Any) -> Any:
        result = checked_step(self.env, action)
        if MASK_KEY in result[4] and not isinstance(self.action_space, spaces.Box):
            warnings.warn(
                f"The env's step() gives an {MASK_KEY!r}, but its reset() gave none, so masks are not obeyed. "
                "Put one in the info of reset() too.",
                stacklevel=1,
            )
        return result


class GymnasiumAdapter(FormAdapter):
    """A Gymnasium env with one agent per entry of its Tuple spaces, or with ``solo`` one agent in all."""

    def __init__(self, env: gymnasium.Env, solo: bool) -> None:
        self._solo = solo
        pairs = list(zip(self._split(env.observation_space), self._split(env.action_space), strict=True))
        super().__init__(env, dict(zip(numbered_agents(len(pairs)), pairs, strict=True)))
        # SMAClite has Tuple spaces, and gives its masks as SMAC does.
        names = [MASK_METHOD] if solo else [MASK_METHOD, "get_avail_actions"]
        self._mask_method = MaskMethod(env, self.action_spaces, solo, names)
        self._observations: dict = {}
        self._infos: dict = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, info = checked_reset(self.env, seed=seed, **({"options": options} if options else {}))
        self.agents = list(self.possible_agents)
        self._remember(observations, info, game_over=False)
        return self._observations, self._infos

    def step(self, actions: dict) -> StepResult:
        observations, reward, terminated, truncated, info = checked_step(self.env, self._joint_action(actions))
        # A tuple cannot leave an agent out, so the reward in the place of one that has ended means nothing.
        rewards = {agent: value for agent, value in self._for_each(reward, "reward").items() if agent in self.agents}
        terminations = self._for_each(terminated, "terminated")
        truncations = self._for_each(truncated, "truncated")
        if _ended_by_hidden_time_limit(self.env.unwrapped):
            truncations = {agent: terminations[agent] or truncations[agent] for agent in self.possible_agents}
            terminations = dict.fromkeys(self.possible_agents, False)
        game_over = all(terminations[agent] for agent in self.agents)
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        self._remember(observations, info, game_over)
        return self._observations, rewards, terminations, truncations, self._infos

    def pays_each_agent(self) -> bool:
        """Whether the Tuple spaces mean several agents. Only the reward tells, so this takes one step."""
        observations, info = checked_reset(self.env)
        if not hasattr(observations, "__len__") or len(observations) != len(self.possible_agents):
            return False
        self._remember(observations, info, game_over=False)
        reward = checked_step(self.env, self._joint_action({}))[1]
        return np.shape(reward) in [(len(self.possible_agents),), (len(self.possible_agents), 1)]

    def _joint_action(self, actions: dict) -> Any:
        """The Tuple has a place for every agent, so one that has ended sends a legal action that means nothing."""
        joint = []
        for agent, space in self.action_spaces.items():
            if agent in actions:
                joint.append(actions[agent])
            else:
                joint.append(legal_action(space, given_mask(self._observations[agent], self._infos[agent]), agent))
        return joint[0] if self._solo else tuple(joint)

    def _remember(self, observations: Any, info: dict, game_over: bool) -> None:
        self._observations = self._by_agent(self._split(observations))
        self._infos = {agent: dict(info) for agent in self.possible_agents}
        if not self._solo and info.get(MASK_KEY) is not None:
            masks = self._split_masks(info[MASK_KEY])
            for agent in self.possible_agents:
                self._infos[agent][MASK_KEY] = masks.get(agent)
        if not game_over:
            self._infos = self._mask_method.add_to(self._infos, self._observations)

    def _split(self, value: Any) -> list:
        return [value] if self._solo else list(value)

    def _for_each(self, value: Any, name: str) -> dict:
        """From one value for all agents, or one for each."""
        if isinstance(value, Mapping):
            raise ValueError(
                f"The env's step() returned a dict as {name!r}, but its spaces name no agents. If it has RLlib's "
                "form, list its agents in env.possible_agents."
            )
        values = np.ravel(value)
        n_agents = len(self.possible_agents)
        if len(values) not in (1, n_agents):
            raise ValueError(
                f"The env returned {len(values)} entries for {n_agents} agents as {name!r}. Return one value, or one "
                "for each entry of its Tuple spaces."
            )
        return self._by_agent(np.broadcast_to(values, n_agents))


def has_tuple_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    """Whether the spaces could hold one observation and one action for each agent."""
    if isinstance(observation_space, spaces.Tuple) and isinstance(action_space, spaces.Tuple):
        return len(observation_space) == len(action_space)
    return False


def has_masks(env: gymnasium.Env) -> bool:
    """Whether a single agent's info or ``action_masks()`` forbids actions. This may reset the env."""
    if isinstance(env.action_space, spaces.Box):
        return False
    return MaskMethod(env, {SOLO_AGENT: env.action_space}).exists or MASK_KEY in checked_reset(env)[1]


def _ended_by_hidden_time_limit(env: Any) -> bool:
    """lbforaging and rware report their time limits as terminations."""
    packages = packages_of(env)
    if "lbforaging" in packages:
        return bool(env.current_step >= env._max_episode_steps and env.field.any())
    # A warehouse has no end of its own: it stops only after a number of steps, or of idle steps.
    return "rware" in packages
