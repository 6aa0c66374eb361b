"""RLlib's form: dicts by agent, where an observation asks an agent to act and ``"__all__"`` ends the episode."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_marl.envs.api_checks import checked_reset, checked_step, options_argument
from sb3_marl.envs.forms.base import FormAdapter, StepResult
from sb3_marl.envs.layers import get_env_attr
from sb3_marl.spaces.roster import AgentID

ALL = "__all__"
COMMON = "__common__"


class RLlibEpisode:
    """Follows who acts in one episode, and turns ``"__all__"`` into each agent's own flags."""

    def __init__(self) -> None:
        #: The agents that act at the next step.
        self.agents: list[AgentID] = []
        #: The agents that lost their observation without ending.
        self._waiting: set[AgentID] = set()

    def start(self, observations: Mapping, candidates: Iterable[AgentID]) -> None:
        self.agents = [agent for agent in candidates if agent in observations]
        self._waiting = set()

    def advance(self, acted: Collection[AgentID], result: Sequence[Any], candidates: Iterable[AgentID]) -> StepResult:
        """:param candidates: the agents that an observation may call to act."""
        observations, rewards, terminated, truncated, infos = result
        candidates = list(candidates)
        # A bare flag, as from Gymnasium's TimeLimit, holds for everyone.
        terminated = terminated if isinstance(terminated, Mapping) else {ALL: terminated}
        truncated = truncated if isinstance(truncated, Mapping) else {ALL: truncated}
        terminations = {}
        truncations = {}
        for agent in [*acted, *observations]:
            # An agent's own flags come first: "__all__" is terminated also when some agents ran out of time.
            key = agent if terminated.get(agent) or truncated.get(agent) else ALL
            terminations[agent] = bool(terminated.get(key))
            truncations[agent] = bool(truncated.get(key))
        for agent in self._waiting - terminations.keys():
            # With no new observation to bootstrap from, a waiting agent takes no truncation from "__all__".
            truncations[agent] = bool(truncated.get(agent))
            terminations[agent] = bool(terminated.get(agent) or (terminated.get(ALL) and not truncations[agent]))
        playing = [agent for agent in candidates if agent in terminations]
        playing = [agent for agent in playing if not (terminations[agent] or truncations[agent])]
        self.agents = [agent for agent in playing if agent in observations]
        self._waiting = {agent for agent in playing if agent not in observations}
        is_over = terminated.get(ALL) or truncated.get(ALL)
        if not self.agents and not is_over and not self._waiting.isdisjoint(acted):
            raise ValueError(
                "The env's step() gave no agent an observation, but the episode has not ended, so nobody can act. "
                "Let step() run on until it is some agent's turn, and return the rewards summed up to there."
            )
        return observations, rewards, terminations, truncations, infos


class RLlibAdapter(FormAdapter):
    """RLlib's ``MultiAgentEnv``, or any other env whose results are dicts by agent."""

    def __init__(self, env: Any) -> None:
        agent_spaces = {
            agent: (_space_of(env, agent, "observation"), _space_of(env, agent, "action")) for agent in _agents_of(env)
        }
        super().__init__(env, agent_spaces)
        self._episode = RLlibEpisode()
        self._state = get_env_attr(env, "state", None)
        if not callable(self._state) or is_inherited_stub(self._state):
            self._state = None
            self.state_space = None

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = checked_reset(self.env, seed=seed, **options_argument(options))
        self._episode.start(observations, self._candidates(observations))
        self.agents = self._episode.agents
        return observations, self._masks.add_from_method(self._by_agent_and_common(infos), observations)

    def step(self, actions: dict) -> StepResult:
        observations, rewards, terminated, truncated, infos = checked_step(self.env, actions)
        if not isinstance(rewards, Mapping):
            rewards = dict.fromkeys(actions, rewards)
        result = observations, rewards, terminated, truncated, self._by_agent_and_common(infos)
        result = self._episode.advance(actions, result, self._candidates(observations))
        self.agents = self._episode.agents
        observations, rewards, terminations, truncations, infos = result
        terminated_agents = [agent for agent, flag in terminations.items() if flag]
        infos = self._masks.add_from_method(infos, observations, terminated_agents)
        return observations, rewards, terminations, truncations, infos

    def state(self) -> np.ndarray:
        if self._state is None:
            raise NotImplementedError
        return self._state()

    def rewards_each_agent(self) -> bool:
        """Whether Dict spaces mean several agents. Only the results of a step tell, so this takes one."""
        observations, infos = self.reset()
        actions = {a: self._masks.legal_action(a, observations[a], infos.get(a)) for a in self.agents}
        _, reward, terminated, _, _ = checked_step(self.env, actions)
        return isinstance(reward, Mapping) or isinstance(terminated, Mapping)

    def _candidates(self, observations: Any) -> list[AgentID]:
        if not isinstance(observations, Mapping):
            raise ValueError(f"The env's observations are a {type(observations).__name__}. Return a dict by agent.")
        # Unknown agents stay in, so that they are reported and not dropped.
        unknown = [key for key in observations if key not in self.action_spaces and key not in (ALL, COMMON)]
        return self.possible_agents + unknown

    def _by_agent_and_common(self, infos: Mapping | None) -> dict:
        """Entries that belong to no agent go under ``"__common__"``, where RLlib keeps them."""
        by_agent = {key: value for key, value in (infos or {}).items() if key in self.action_spaces}
        common = {key: value for key, value in (infos or {}).items() if key not in self.action_spaces}
        if isinstance(common.get(COMMON), Mapping):
            common |= common.pop(COMMON)
        if not common:
            return by_agent
        return self._masks.add_shared(by_agent, common) | {COMMON: common}


def declared_agents(env: Any) -> list[AgentID]:
    """The agents that an env lists, in any of the ways that RLlib's versions have had. Empty if it lists none."""
    # RLlib copies this set into possible_agents, in an order that changes from one process to the next.
    old_ids = get_env_attr(env, "_agent_ids", None)
    possible_agents = get_env_attr(env, "possible_agents", None)
    if possible_agents is not None and len(possible_agents) and set(possible_agents) != old_ids:
        return list(possible_agents)
    get_agent_ids = get_env_attr(env, "get_agent_ids", None)
    if not old_ids and callable(get_agent_ids):
        old_ids = get_agent_ids()
    if old_ids:
        return sorted(old_ids, key=lambda agent: (type(agent).__name__, agent))
    action_spaces = get_env_attr(env, "action_spaces", None)
    return list(action_spaces) if isinstance(action_spaces, Mapping) else []


def is_inherited_stub(method: Any) -> bool:
    """Whether this is ``ParallelEnv``'s placeholder for a method that the env has not defined."""
    stubs = ParallelEnv.observation_space, ParallelEnv.action_space, ParallelEnv.state
    return getattr(method, "__func__", None) in stubs


def _agents_of(env: Any) -> list[AgentID]:
    declared = declared_agents(env)
    if declared:
        return declared
    first_agents = list(checked_reset(env)[0])
    action_space = get_env_attr(env, "action_space", None)
    if isinstance(action_space, spaces.Dict) and set(first_agents) <= set(action_space.spaces):
        return list(action_space.spaces)
    return first_agents


def _space_of(env: Any, agent: AgentID, kind: str) -> spaces.Space:
    """Looks where RLlib does, in its order. ``kind`` is ``"observation"`` or ``"action"``."""
    getter = get_env_attr(env, f"get_{kind}_space", None)
    by_agent = get_env_attr(env, f"{kind}_spaces", None)
    space = get_env_attr(env, f"{kind}_space", None)
    entries: Any = space.spaces if isinstance(space, spaces.Dict) else space
    if callable(getter):
        space = getter(agent)
    elif isinstance(by_agent, Mapping):
        space = by_agent.get(agent)
    elif isinstance(entries, Mapping) and agent in entries:
        space = entries[agent]
    elif callable(space) and not is_inherited_stub(space):
        space = space(agent)
    if space is None or callable(space):
        raise ValueError(f"The env gives no {kind} space for agent {agent!r}. Add it to the dict env.{kind}_spaces.")
    return space
