"""A PettingZoo env as one Gymnasium env, which stock ``VecEnv`` classes can hold."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from sb3_marl.envs.api_checks import checked_reset, checked_step, is_placeholder, options_argument, reward_number
from sb3_marl.envs.contract import HAS_TURNS, INFOS, ROSTER, STALE, StateError, step_info
from sb3_marl.envs.cycles import stepper_of
from sb3_marl.envs.faulty_wrappers import refuse_faulty_wrappers
from sb3_marl.envs.forms.aec import AECAdapter, AECTurns
from sb3_marl.envs.forms.conversions import ConvertedTurns
from sb3_marl.envs.forms.masks import given_mask, legal_action
from sb3_marl.envs.layers import find_layer, get_env_attr, set_env_attr, unwrapped, user_layers
from sb3_marl.envs.lives import Ending, Lives
from sb3_marl.spaces.layouts import VECTOR, ActionLayout, ObservationLayout
from sb3_marl.spaces.roster import ACTING, SOLO_AGENT, STATE, WAITING, AgentID, JointObservation, Roster, sized_spaces

#: A ``VecEnv`` relies on the adapter's version of these, whatever the user's env calls by the same names.
_ADAPTER_NAMES = {"observation_space", "action_space", "reset", "step", "render", "close"}
_ADAPTER_NAMES |= {"_report_state", "_report_waiting"}


class JointEnv(gymnasium.Env):
    """Packs the agents' dicts into arrays, and sends each acting agent its part of the joint action."""

    def __init__(self, env: ParallelEnv, solo: bool = False) -> None:
        refuse_faulty_wrappers(env)
        self.env = env
        self._stepper = stepper_of(env)
        self._aec = find_layer(env, AECAdapter)
        self._infos_stand = find_layer(env, AECTurns | ConvertedTurns) is not None
        self._state_layout = _state_layout(env)
        agent_spaces = {agent: spaces_of(env, agent) for agent in env.possible_agents}
        self.metadata = dict(getattr(env, "metadata", {}))
        state_size = self._state_layout.size if self._state_layout else 0
        has_turns = bool(self.metadata.get(HAS_TURNS)) and not solo
        self.roster = Roster(agent_spaces, state_size, solo, has_turns=has_turns)
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space
        self.render_mode = getattr(env, "render_mode", None)
        self._reports_state = False
        self._lives = Lives([])
        #: An env may look up an action for everyone in ``env.agents``, so those that are done get one too.
        self._idle_actions: dict[AgentID, Any] = {}
        #: What the last step returned, and what each waiting agent last observed.
        self._last = self.roster.blank()
        self._last_of_waiting = self.roster.blank()
        self._steps = 0

    def _report_state(self, enabled: bool) -> None:
        """The state stays 0 until a learner asks for it, because ``state()`` can cost as much as a step."""
        self._reports_state = enabled

    def _report_waiting(self, enabled: bool) -> None:
        """Without fresh observations, an AEC env's waiting agents keep their last ones."""
        if isinstance(self._aec, AECTurns):
            self._aec.observes_waiting = enabled

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[JointObservation, dict]:
        observations, infos = checked_reset(self.env, seed=seed, **options_argument(options))
        self._steps = 0
        self._lives = Lives(self._listed_agents(), lists_the_dead=self._aec is None)
        self._last_of_waiting = self.roster.blank()
        self._idle_actions = {}
        if not self._lives.acting:
            raise ValueError("The env has no agents after reset(). Set env.agents to those that act first.")
        _require_dict("reset", "observations", observations)
        if self.roster.has_turns:
            self._admit(self._observers(observations))
        return self._observe(observations, infos, acted=[], ended=[]), {}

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
        observations, rewards_by_agent, terminations, truncations, infos = checked_step(self._stepper, actions)
        self._steps += 1
        _require_dict("step", "observations", observations)
        _require_dict("step", "rewards", rewards_by_agent)
        _require_dict("step", "terminations", terminations)
        _require_dict("step", "truncations", truncations)

        rewards = self._rewards(rewards_by_agent)
        endings = self._advance_lives(observations, terminations, truncations, infos or {})
        terminated = [False] * len(roster)
        truncated = [False] * len(roster)
        for agent, ending in endings.items():
            terminated[roster.index[agent]] = ending is Ending.TERMINATED
            truncated[roster.index[agent]] = ending is Ending.TRUNCATED

        info = step_info(np.array(rewards), np.array(terminated), np.array(truncated))
        if roster.solo:
            info = copy.deepcopy(infos[SOLO_AGENT]) | info
        elif any(len(value) for value in (infos or {}).values() if isinstance(value, Mapping)):
            info[INFOS] = copy.deepcopy(infos)
            if self._infos_stand:
                info[STALE] = [agent for agent in infos if agent not in self._lives.acting and agent not in endings]
        done = not self._lives.acting
        timed_out = any(truncated)
        observation = self._observe(observations, infos, acted, list(endings))
        return observation, sum(rewards) / len(roster), done and not timed_out, done and timed_out, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        # Closing an mpe2 env quits pygame for all the others, and it holds nothing else unless it has a window.
        if self.render_mode == "human" or not type(unwrapped(self.env)).__module__.startswith("mpe2."):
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

    def _observers(self, observations: Mapping) -> list[AgentID]:
        return [agent for agent in self.roster.agents if observations.get(agent) is not None]

    def _admit(self, observers: list[AgentID]) -> None:
        """In a game of turns, an agent waits even before its first move: if it is observed, or in an AEC env."""
        players = [] if self._aec is None else self._aec.loop.players()
        self._lives.admit(observers, [agent for agent in players if agent in self.roster.index])

    def _rewards(self, rewards_by_agent: Mapping) -> list[float]:
        """Each agent's reward, whether or not it acted."""
        when = self._when
        rewards = [0.0] * len(self.roster)
        for agent, index in self.roster.index.items():
            reward = rewards_by_agent.get(agent, 0.0)
            if not is_placeholder(reward) or agent in self._lives.acting:
                rewards[index] = reward_number(reward, agent, when)
        return rewards

    def _advance_lives(
        self, observations: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping
    ) -> dict[AgentID, Ending]:
        """Returns the lives that this step has ended."""
        reports = {agent: Ending.TRUNCATED for agent, flag in truncations.items() if flag}
        reports |= {agent: Ending.TERMINATED for agent, flag in terminations.items() if flag}

        def layout_of(agent: AgentID) -> ActionLayout:
            return self.roster.locate(agent)[0].action

        def mask_of(agent: AgentID) -> np.ndarray | None:
            return given_mask(layout_of(agent), observations.get(agent), infos.get(agent), agent, self._when)

        def has_legal_action(agent: AgentID) -> bool:
            mask = mask_of(agent)
            return mask is None or bool(layout_of(agent).allows_an_action(mask))

        observers = self._observers(observations)
        endings = self._lives.advance(self._listed_agents(), reports, observers, has_legal_action)
        if self.roster.has_turns:
            self._admit(observers)
        self._idle_actions = {
            agent: legal_action(layout_of(agent), mask_of(agent))
            for agent in self._lives.dead
            if has_legal_action(agent)
        }
        return endings

    def _observe(
        self, observations: Mapping, infos: Mapping | None, acted: list[AgentID], ended: list[AgentID]
    ) -> JointObservation:
        roster = self.roster
        when = self._when
        infos = infos or {}
        packed = roster.blank()
        for agent in self._lives.acting:
            if agent not in observations:
                raise ValueError(
                    f"Agent {agent!r} is in env.agents{when}, but has no observation. Return one, or remove the agent."
                )
            packed[ACTING][roster.index[agent]] = True
            roster.write(packed, agent, observations[agent], when=when, info=infos.get(agent))

        for agent in self._lives.waiting:
            if observations.get(agent) is not None:
                roster.write(self._last_of_waiting, agent, observations[agent], when=when, with_mask=False)
            elif agent in acted:
                roster.copy_observation(agent, self._last, self._last_of_waiting)
            if roster.has_turns:
                packed[WAITING][roster.index[agent]] = True
                roster.copy_observation(agent, self._last_of_waiting, packed)

        for agent in ended:
            if packed[ACTING][roster.index[agent]]:
                continue  # It has respawned.
            if observations.get(agent) is not None:
                with_mask = agent in acted and not roster.has_turns
                roster.write(packed, agent, observations[agent], when=when, with_mask=with_mask, info=infos.get(agent))
            else:
                roster.copy_observation(agent, self._last if agent in acted else self._last_of_waiting, packed)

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


def _require_dict(method: str, name: str, value: object) -> None:
    # Asking ``dict`` first is much quicker than asking ``Mapping``.
    if not isinstance(value, (dict, Mapping)):
        raise ValueError(f"The env's {method}() returned a {type(value).__name__} as {name}. Return a dict by agent.")


def spaces_of(env: Any, agent: AgentID) -> tuple[spaces.Space, spaces.Space]:
    try:
        observation_space = env.observation_space(agent)
        action_space = env.action_space(agent)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"The env gives no spaces for agent {agent!r} ({error!r}). Define the methods observation_space(agent) "
            "and action_space(agent) for everyone in possible_agents."
        ) from error
    return sized_spaces(agent, observation_space, action_space, getattr(env, "metadata", None))


def _state_layout(env: Any) -> ObservationLayout | None:
    """The layout of ``state()``. None if there is none, if its size varies, or if it is a picture."""
    if getattr(type(unwrapped(env)), "state", None) in (None, ParallelEnv.state, AECEnv.state):
        return None
    space = getattr(env, "state_space", None)
    if space is None:
        checked_reset(env, seed=None)
        try:
            given = env.state()
        except NotImplementedError:
            return None
        state = np.asarray(None if isinstance(given, spaces.GraphInstance) else given)
        if state.dtype.kind not in "biuf" or (state.dtype == np.uint8 and state.ndim == 3):
            return None
        space = spaces.Box(-np.inf, np.inf, state.shape)
    try:
        layout = ObservationLayout(space)
    except ValueError:
        return None
    return None if layout.image_shapes else layout
