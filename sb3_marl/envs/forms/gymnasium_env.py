"""Gymnasium's form: one agent, or one agent for each entry of Tuple spaces."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_marl.envs.api_checks import checked_reset, checked_step, options_argument
from sb3_marl.envs.forms.base import FormAdapter, StepResult
from sb3_marl.envs.forms.masks import MASK_METHOD, find_mask_method, given_mask, legal_action, loses_mask
from sb3_marl.envs.layers import get_env_attr, packages_of
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout
from sb3_marl.spaces.roster import SOLO_AGENT, numbered_agents


class CheckedGymnasiumEnv(gymnasium.Wrapper):
    """A single-agent env that needs no adapter. Names the API change when it still follows the old one."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._action_layout = ActionLayout(env.action_space)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = checked_reset(self.env, **kwargs)
        self._refuse_masks(observation, info)
        return observation, info

    def step(self, action: Any) -> Any:
        result = checked_step(self.env, action)
        if not (result[2] or result[3]):
            self._refuse_masks(result[0], result[4])
        return result

    def _refuse_masks(self, observation: Any, info: Any) -> None:
        if loses_mask(self._action_layout, self.observation_space, observation, info):
            raise ValueError(
                "The env gives an action mask now, but gave none at its first reset() and step(), so it was built "
                f"without masks. Put an {MASK_KEY!r} in the info of every reset(), even if it allows everything."
            )


class GymnasiumAdapter(FormAdapter):
    """A Gymnasium env with one agent per entry of its Tuple spaces, or with ``solo`` one agent in all."""

    def __init__(self, env: gymnasium.Env, solo: bool) -> None:
        self._solo = solo
        pairs = list(zip(self._split(env.observation_space), self._split(env.action_space), strict=True))
        super().__init__(env, dict(zip(numbered_agents(len(pairs)), pairs, strict=True)), solo)
        self._observations: dict = {}
        self._infos: dict = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, info = checked_reset(
            self.env, infos_by_position=not self._solo, seed=seed, **options_argument(options)
        )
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

    def rewards_each_agent(self) -> bool:
        """Whether the Tuple spaces mean several agents. Only the reward tells, so this takes one step."""
        observations, info = checked_reset(self.env, infos_by_position=True)
        if not hasattr(observations, "__len__") or len(observations) != len(self.possible_agents):
            return False
        if isinstance(info, list | tuple):
            return True
        self._remember(observations, info, game_over=False)
        reward = checked_step(self.env, self._joint_action({}))[1]
        return np.shape(reward) in [(len(self.possible_agents),), (len(self.possible_agents), 1)]

    def _joint_action(self, actions: dict) -> Any:
        """The Tuple has a place for every agent, so one that has ended sends a legal action that means nothing."""
        joint = [
            actions[a] if a in actions else self._masks.legal_action(a, self._observations[a], self._infos[a])
            for a in self.possible_agents
        ]
        return joint[0] if self._solo else tuple(joint)

    def _remember(self, observations: Any, info: Any, game_over: bool) -> None:
        self._observations = self._by_agent(self._split(observations))
        if self._solo:
            self._infos = {SOLO_AGENT: dict(info)}
        elif isinstance(info, list | tuple):
            self._infos = self._by_agent(info)
        else:
            self._infos = {agent: {**info, **masks} for agent, masks in self._masks.from_shared(info).items()}
        if not game_over:
            self._infos = self._masks.add_from_method(self._infos, self._observations)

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
    """Whether a single agent has masks that SB3's ``VecEnv`` would lose. This may reset the env, and step it once."""
    if isinstance(env.action_space, spaces.Box):
        return False
    if callable(get_env_attr(env, MASK_METHOD, None)):
        return True
    space = env.action_space
    observation, info = checked_reset(env)
    if type(env.action_space) is not type(space):
        return False  # The reset has changed the env's form.
    layout = ActionLayout(env.action_space)
    if loses_mask(layout, env.observation_space, observation, info):
        return True
    if given_mask(layout, observation, None, SOLO_AGENT) is not None:
        return False  # The observation carries it.
    if layout.categories and find_mask_method(env) is not None:
        return True
    observation, _, _, _, info = checked_step(env, legal_action(layout, None))
    return loses_mask(layout, env.observation_space, observation, info)


def _ended_by_hidden_time_limit(env: Any) -> bool:
    """lbforaging and rware report their time limits as terminations."""
    packages = packages_of(env)
    if "lbforaging" in packages:
        return bool(env.current_step >= env._max_episode_steps and env.field.any())
    # A warehouse has no end of its own: it stops only after a number of steps, or of idle steps.
    return "rware" in packages
