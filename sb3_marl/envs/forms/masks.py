"""Gathers an env's action masks from its methods and from an info that all agents share, into each agent's info."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.layers import env_layers
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout
from sb3_marl.spaces.masks import (
    MASK_ADVICE,
    MaskKind,
    allowed_actions,
    is_tianshou_form,
    mask_kind,
    read_mask,
    split_masks,
)
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, agent_context

#: The name that sb3-contrib's MaskablePPO calls.
MASK_METHOD = "action_masks"
_NAME_PARTS = (
    ("", "get_"),
    ("", "legal_", "valid_", "available_", "allowed_"),
    ("action_", "actions_", "move_", "moves_"),
    ("masks", "mask"),
)
#: The methods and attributes that give masks: those whose names say so, and SMAC's. One such as ``legal_moves`` is
#: often a helper of the env's own, about other things than its action space.
MASK_METHODS = (*map("".join, product(*_NAME_PARTS)), "get_avail_actions")


class EnvMasks:
    """The action masks of one env's agents.

    :param action_spaces: they are only needed if ``env`` is not PettingZoo's.
    :param solo: whether the env's mask method may return one agent's mask, and not one for each agent.
    """

    def __init__(
        self, env: Any, action_spaces: Mapping[AgentID, spaces.Space] | None = None, solo: bool = False
    ) -> None:
        self._env = env
        self._action_spaces = action_spaces
        self._solo = solo

    @cached_property
    def layouts(self) -> dict[AgentID, ActionLayout]:
        env = self._env
        layouts = {}
        for agent in self._action_spaces or env.possible_agents:
            space = self._action_spaces[agent] if self._action_spaces else env.action_space(agent)
            with agent_context("action space", agent):
                layouts[agent] = ActionLayout(space)
        return layouts

    @cached_property
    def _method(self) -> tuple[Any, str] | None:
        """It is looked for at the first use, since an attribute may only exist after a reset."""
        return find_mask_method(self._env) if any(layout.categories for layout in self.layouts.values()) else None

    def given(self, agent: AgentID, observation: Any, info: Any) -> np.ndarray | None:
        return given_mask(self.layouts[agent], observation, info, agent)

    def legal_action(self, agent: AgentID, observation: Any = None, info: Any = None) -> Any:
        return legal_action(self.layouts[agent], self.given(agent, observation, info))

    def from_shared(self, info: Mapping) -> dict[AgentID, dict]:
        """Each agent's part of the masks in an info that belongs to all of them, under the same keys."""
        layouts = self.layouts
        parts: dict[AgentID, dict] = {agent: {} for agent in layouts}
        if not any(layout.categories for layout in layouts.values()):
            return parts
        for name in [MASK_KEY] if info.get(MASK_KEY) is not None else filter(mask_kind, info):
            if name in layouts or not np.iterable(info[name]) or len(info[name]) == 0:
                continue
            try:
                masks = split_masks(info[name], layouts, f"The env's info[{name!r}]")
            except ValueError:
                is_count_for_each = len(info[name]) == len(layouts) and all(map(np.isscalar, info[name]))
                kind = mask_kind(name)
                is_statistic = kind is MaskKind.FORBIDDEN or (kind is MaskKind.LIST and is_count_for_each)
                if not is_statistic:
                    raise
                masks = {}
            for agent in layouts:
                parts[agent][name] = masks.get(agent)
        return parts

    def add_shared(self, infos: Mapping, shared: Mapping) -> dict:
        """``infos`` by agent, with each agent's part of the masks in ``shared``."""
        parts = self.from_shared(shared)
        return {**infos, **{agent: {**part, **(infos.get(agent) or {})} for agent, part in parts.items() if part}}

    def add_from_method(self, infos: dict, observations: Mapping, terminated: Collection[AgentID] = ()) -> dict:
        """``infos`` with the masks of the env's mask method, for the observed agents that have no other.

        :param terminated: these agents need no mask, and the method may fail once the game is over.
        """
        if self._method is None or not isinstance(observations, Mapping):
            return infos
        infos = infos or {}
        observed = [agent for agent in self.layouts if agent in observations and agent not in terminated]
        unmasked = [agent for agent in observed if self.given(agent, observations[agent], infos.get(agent)) is None]
        if not unmasked:
            return infos
        layer, name = self._method
        masks = (self._call if name == MASK_METHOD else self._call_and_check)(layer, name, unmasked)
        return infos | {agent: {**(infos.get(agent) or {}), MASK_KEY: masks.get(agent)} for agent in unmasked}

    def _call_and_check(self, layer: Any, name: str, agents: list[AgentID]) -> Mapping[AgentID, Any]:
        """For a method that only its name marks as giving masks. An error then says that it was read as one."""
        try:
            masks = self._call(layer, name, agents)
        except Exception as error:
            raise ValueError(
                f"The env's {name} seems to give action masks, but reading it raised {error!r}. {MASK_ADVICE}."
            ) from error
        flags = {}
        for agent in agents:
            if self.layouts[agent].categories:
                with agent_context("action mask", agent):
                    flags[agent] = read_mask(self.layouts[agent], name.removeprefix("get_"), masks.get(agent))
        return flags

    def _call(self, layer: Any, name: str, agents: list[AgentID]) -> Mapping[AgentID, Any]:
        method = getattr(layer, name)
        if self._takes_agent:
            return {agent: method(agent) for agent in agents}
        masks = method() if callable(method) else method
        if not np.iterable(masks):
            return {}
        if self._solo and not self._is_by_agent(masks):
            return {agents[0]: masks}
        return split_masks(masks, self.layouts, f"The result of the env's {name}()")

    @cached_property
    def _takes_agent(self) -> bool:
        assert self._method is not None
        method = getattr(*self._method)
        if not callable(method):
            return False
        first_parameter = next(iter(inspect.signature(method).parameters), "")
        return bool(_required_parameters(method)) or _names_an_agent(first_parameter)

    def _is_by_agent(self, masks: Any) -> bool:
        if isinstance(masks, Mapping):
            return not self.layouts.keys().isdisjoint(masks)
        layouts = self.layouts.values()
        if not isinstance(masks, list | tuple | np.ndarray) or len(layouts) == 1:
            return False
        if all(map(np.isscalar, masks)):
            return len(masks) == sum(layout.n_logits for layout in layouts)
        return len(masks) == len(layouts) and all(isinstance(layout.space, spaces.Discrete) for layout in layouts)


def given_mask(layout: ActionLayout, observation: Any, info: Any, agent: AgentID, when: str = "") -> np.ndarray | None:
    """The flags of the mask in one agent's observation or info, or None."""
    with agent_context("action mask", agent, when):
        return allowed_actions(layout, observation, info)


def legal_action(layout: ActionLayout, allowed: np.ndarray | None) -> Any:
    """The first allowed option of each choice and the values nearest to 0, in the form that training sends."""
    packed = np.zeros(layout.size, np.float32)
    if allowed is not None:
        packed[layout.n_continuous :] = [allowed[choice].argmax() for choice in layout.choices]
    return layout.unpack_each(packed[None])[0]


def loses_mask(layout: ActionLayout, observation_space: spaces.Space, observation: Any, info: Any) -> bool:
    """Whether a single agent has a mask beyond what its observation space declares, which is all that SB3 keeps."""
    if not layout.categories:
        return False
    declared = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    if MASK_KEY in declared:
        return isinstance(info, Mapping) and info.get(MASK_KEY) is not None
    entries = observation.items() if isinstance(observation, Mapping) else ()
    undeclared = {key: value for key, value in entries if key not in declared}
    lost = observation if undeclared and is_tianshou_form(observation) else undeclared
    return given_mask(layout, lost, info, SOLO_AGENT) is not None


def find_mask_method(env: Any) -> tuple[Any, str] | None:
    """The outermost layer and name of a method or attribute that gives masks. sb3-contrib's name comes first."""
    layers = env_layers(env)
    for layer in layers:
        if callable(inspect.getattr_static(layer, MASK_METHOD, None)):
            return layer, MASK_METHOD
    for layer in layers:
        for name in sorted(set(dir(layer)).intersection(MASK_METHODS)):
            if not callable(inspect.getattr_static(layer, name, None)) or _gives_masks(getattr(layer, name)):
                return layer, name
    # A wrapper may hold its env under any name, and pass attributes on.
    return (layers[-1], MASK_METHOD) if callable(getattr(layers[-1], MASK_METHOD, None)) else None


def unread_action_lists(env: Any) -> list[str]:
    """The methods and attributes, such as ``legal_moves``, that a user may expect to be read as masks."""
    names = {name for layer in env_layers(env) for name in dir(layer) if name not in MASK_METHODS}
    return sorted(name for name in names if mask_kind(name.removeprefix("get_")) in (MaskKind.FLAGS, MaskKind.LIST))


def _gives_masks(method: Callable) -> bool:
    """A method that needs more than an agent, such as a board, is one of the env's own helpers."""
    required = _required_parameters(method)
    return not required or (len(required) == 1 and _names_an_agent(required[0]))


def _required_parameters(method: Callable) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def _names_an_agent(parameter: str) -> bool:
    return bool(re.search("agent|player", parameter))
