"""One PettingZoo world as one Gymnasium env, which stock ``VecEnv`` classes can hold."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from sb3_marl.envs.attributes import get_env_attr, set_env_attr, user_layers
from sb3_marl.envs.contract import INFOS, ROSTER, StateError, step_info
from sb3_marl.envs.cycles import stepper_of
from sb3_marl.envs.faulty_wrappers import refuse_faulty_wrappers
from sb3_marl.envs.forms.masks import given_mask, legal_action
from sb3_marl.envs.lives import Lives
from sb3_marl.envs.parallel import checked_reset, checked_step
from sb3_marl.spaces.layouts import MASK_KEY, VECTOR, ObservationLayout
from sb3_marl.spaces.roster import PRESENT, SOLO_AGENT, STATE, AgentID, JointObservation, Roster, agent_context

#: A ``VecEnv`` relies on the adapter's version of these, whatever the user's env calls by the same names.
_ADAPTER_NAMES = ("observation_space", "action_space", "reset", "step", "render", "close", "_report_state")


class JointEnv(gymnasium.Env):
    """Packs the agents' dicts into arrays, and sends each present agent its part of the joint action."""

    def __init__(self, env: ParallelEnv, solo: bool = False) -> None:
        refuse_faulty_wrappers(env)
        self.env = env
        self._stepper = stepper_of(env)
        self._state_layout = _state_layout(env)
        agent_spaces = {agent: spaces_of(env, agent) for agent in env.possible_agents}
        self.roster = Roster(agent_spaces, self._state_layout.size if self._state_layout else 0, solo)
        self.observation_space, self.action_space = self.roster.observation_space, self.roster.action_space
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        self._reports_state = False
        self._lives = Lives([])
        #: An env may look up an action for everyone in ``env.agents``, so the dead among them get one.
        self._idle_actions: dict[AgentID, Any] = {}
        self._last = self.roster.blank()
        self._steps = 0

    def _report_state(self, enabled: bool) -> None:
        """The state stays 0 until a learner asks for it, because ``state()`` can cost as much as a step."""
        self._reports_state = enabled

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[JointObservation, dict]:
        observations, infos = checked_reset(self.env, seed=seed, **({"options": options} if options else {}))
        self._steps = 0
        self._lives = Lives(self._listed_agents())
        self._idle_actions = {}
        if not self._lives.acting:
            raise ValueError("The env has no agents after reset(). Set env.agents to those that act first.")
        return self._observe(observations, infos, []), {}

    def step(self, action: np.ndarray) -> tuple[JointObservation, float, bool, bool, dict]:
        roster = self.roster
        acted = self._lives.acting
        if np.shape(action) != (roster.action_size,):
            raise ValueError(
                f"This env takes joint actions of {roster.action_size} numbers, but got the shape {np.shape(action)}. "
                "Build it with the env_kwargs that the model was trained with."
            )
        by_index = roster.split_actions(np.asarray(action))
        actions = {agent: by_index[roster.index[agent]] for agent in acted} | self._idle_actions
        observations, paid, terminations, truncations, infos = results = checked_step(self._stepper, actions)
        self._steps += 1
        for name, value in zip(("observations", "rewards", "terminations", "truncations"), results, strict=False):
            if not isinstance(value, Mapping):
                raise ValueError(
                    f"The env's step() returned a {type(value).__name__} as {name}. Return a dict by agent."
                )

        listed = self._listed_agents()
        ended = {agent for agent in listed if terminations.get(agent) or truncations.get(agent)}
        self._advance_lives(listed, ended, observations, infos or {})
        staying = set(self._lives.acting)
        leaving = [agent for agent in acted if agent not in staying]
        rewards, terminated, truncated = [0.0] * len(roster), [False] * len(roster), [False] * len(roster)
        for agent in acted:
            rewards[roster.index[agent]] = reward_number(paid.get(agent, 0.0), agent, self._when)
        respawned = [agent for agent in acted if agent in staying and agent in ended]
        for agent in leaving + respawned:
            # With neither flag, an agent is bootstrapped only if there is a last observation to value.
            ends = bool(terminations.get(agent)) or not (truncations.get(agent) or agent in observations)
            terminated[roster.index[agent]], truncated[roster.index[agent]] = ends, not ends

        info = step_info(np.array(rewards), np.array(terminated), np.array(truncated))
        if roster.solo:
            info = copy.deepcopy(infos[SOLO_AGENT]) | info
        elif any(len(value) for value in (infos or {}).values() if isinstance(value, Mapping)):
            info[INFOS] = copy.deepcopy(infos)
        done, timed_out = not staying, any(truncated)
        observation = self._observe(observations, infos, leaving)
        return observation, sum(rewards) / len(roster), done and not timed_out, done and timed_out, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        # Closing an mpe2 env quits pygame for all the others, and it holds nothing else unless it has a window.
        if self.render_mode == "human" or not type(_unwrapped(self.env)).__module__.startswith("mpe2."):
            self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        """Lets ``get_attr`` and ``env_method`` reach the user's env."""
        if name == ROSTER:
            return self.roster
        if name in _ADAPTER_NAMES:
            return getattr(self, name)
        if name == "env":
            return user_layers(self.env)[0]
        try:
            return get_env_attr(self.env, name)
        except AttributeError:
            if hasattr(self, name):
                return getattr(self, name)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        """Passes new names on to the user's env, once this adapter has all of its own attributes."""
        if "_steps" in self.__dict__ and not hasattr(self, name):
            set_env_attr(self.env, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def _when(self) -> str:
        return f" at step {self._steps} of an episode"

    def _listed_agents(self) -> list[AgentID]:
        if not hasattr(self.env, "agents"):
            raise ValueError("The env has no 'agents'. Keep in env.agents the agents that act at the next step.")
        for agent in self.env.agents:
            if agent not in self.roster.index:
                raise ValueError(f"Agent {agent!r} appeared{self._when}, but is not in possible_agents. Add it there.")
        return list(self.env.agents)

    def _advance_lives(self, listed: list[AgentID], ended: set[AgentID], observations: Mapping, infos: Mapping) -> None:
        masks = {agent: given_mask(observations.get(agent), infos.get(agent)) for agent in ended}

        def has_legal_action(agent: AgentID) -> bool:
            layout = self.roster.locate(agent)[0].action
            if masks[agent] is None or not layout.categories:
                return True
            with agent_context("action mask", agent, self._when):
                return bool(layout.allows_an_action(layout.pack_mask(masks[agent])))

        self._lives.advance(
            listed, ended, lambda agent: observations.get(agent) is not None and has_legal_action(agent)
        )
        self._idle_actions = {
            agent: legal_action(self.roster.agent_spaces[agent][1], masks[agent], agent)
            for agent in self._lives.dead
            if has_legal_action(agent)
        }

    def _observe(self, observations: Any, infos: Any, leaving: list[AgentID]) -> JointObservation:
        roster, when = self.roster, self._when
        if not isinstance(observations, Mapping):
            raise ValueError(f"The env's observations are a {type(observations).__name__}. Return a dict by agent.")
        packed = roster.blank()
        for agent in self._lives.acting:
            if agent not in observations:
                raise ValueError(
                    f"Agent {agent!r} is in env.agents{when}, but has no observation. Return one, or remove the agent."
                )
            packed[PRESENT][roster.index[agent]] = True
        for agent in self._lives.acting + leaving:
            if observations.get(agent) is not None or agent not in leaving:
                mask = ((infos or {}).get(agent) or {}).get(MASK_KEY)
                roster.write(packed, agent, observations[agent], mask, when)
            else:
                block, seat = roster.locate(agent)
                for key in block.keys.values():
                    packed[key][seat] = self._last[key][seat]
        if self._reports_state and self._state_layout:
            packed[STATE][:] = self._state(self._state_layout)
        self._last = packed
        return packed

    def _state(self, layout: ObservationLayout) -> np.ndarray:
        advice = "Correct it, or use a critic_scope other than 'state'."
        try:
            state = self.env.state()
        except Exception as error:  # multiwalker's fails once a walker has been removed.
            raise StateError(f"The env's state(){self._when} raised {error!r}. {advice}") from error
        try:
            return layout.pack(state)[VECTOR]
        except ValueError as error:
            raise StateError(f"The env's state(){self._when} {error}. {advice}") from None


def reward_number(reward: Any, agent: AgentID, when: str) -> float:
    if isinstance(reward, float):
        return reward
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"The reward of agent {agent!r}{when} is {reward!r}. Return one number per agent.")
    return float(array.item())


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def spaces_of(env: Any, agent: AgentID) -> tuple[spaces.Space, spaces.Space]:
    try:
        return env.observation_space(agent), env.action_space(agent)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"The env gives no spaces for agent {agent!r} ({error!r}). Define the methods observation_space(agent) "
            "and action_space(agent) for everyone in possible_agents."
        ) from error


def _state_layout(env: Any) -> ObservationLayout | None:
    """The layout of ``state()``. None if there is none or it is a picture, which would swamp every step."""
    if getattr(type(_unwrapped(env)), "state", None) in (None, ParallelEnv.state, AECEnv.state):
        return None
    space = getattr(env, "state_space", None)
    if space is None:
        checked_reset(env, seed=None)
        try:
            state = np.asarray(env.state())
        except NotImplementedError:
            return None
        if state.dtype.kind not in "biuf" or (state.dtype == np.uint8 and state.ndim == 3):
            return None
        space = spaces.Box(-np.inf, np.inf, state.shape)
    try:
        layout = ObservationLayout(space)
    except ValueError:
        return None
    return None if layout.image_shapes else layout
