"""Action masks from an env's ``action_masks()`` method, and actions that obey a mask."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.forms.base import wrapped_attribute
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout
from sb3_marl.spaces.roster import AgentID, action_layouts, agent_context, split_masks

#: The name that sb3-contrib's MaskablePPO calls.
MASK_METHOD = "action_masks"


def given_mask(observation: Any, info: Mapping | None) -> Any:
    """The mask in one agent's info or observation, or None."""
    mask = (info or {}).get(MASK_KEY)
    if mask is None and isinstance(observation, Mapping):
        return observation.get(MASK_KEY)
    return mask


def legal_action(space: spaces.Space, mask: Any, agent: AgentID) -> Any:
    """The first allowed choice, and the value nearest to 0, in the types that training sends."""
    layout = ActionLayout(space)
    packed = np.zeros(layout.size, np.float32)
    if mask is not None and layout.categories:
        with agent_context("action mask", agent):
            allowed = layout.pack_mask(mask)
        packed[layout.n_continuous :] = [part.argmax() for part in np.split(allowed, layout.offsets[1:])]
    return layout.unpack_each(packed[None])[0]


class MaskMethod:
    """Calls an env's mask method, if it has one, for the agents whose info and observation hold no mask.

    :param solo: whether the method returns one agent's mask, and not one for each agent.
    :param names: the method's possible names.
    """

    def __init__(
        self,
        env: Any,
        action_spaces: Mapping[AgentID, spaces.Space],
        solo: bool = False,
        names: Iterable[str] = (MASK_METHOD,),
    ) -> None:
        methods = [wrapped_attribute(env, name) for name in names]
        self._method = next(filter(callable, methods), None)
        self._solo = solo
        self._layouts: dict[AgentID, ActionLayout] = {}
        self._takes_agent = False
        if self._method is not None:
            self._layouts = action_layouts(action_spaces)
            parameters = inspect.signature(self._method).parameters.values()
            self._takes_agent = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)

    @property
    def exists(self) -> bool:
        return self._method is not None and any(layout.categories for layout in self._layouts.values())

    def add_to(self, infos: dict, observations: Mapping, terminated: Collection[AgentID] = ()) -> dict:
        """``infos`` with masks. A terminated agent needs none, and the method may fail once the game is over."""
        if not self.exists or not isinstance(observations, Mapping):
            return infos
        infos = infos or {}
        unmasked = [
            agent
            for agent in self._layouts
            if agent in observations
            and agent not in terminated
            and given_mask(observations[agent], infos.get(agent)) is None
        ]
        if not unmasked:
            return infos
        masks = self._call(unmasked)
        return infos | {agent: {**(infos.get(agent) or {}), MASK_KEY: masks.get(agent)} for agent in unmasked}

    def _call(self, agents: list[AgentID]) -> Mapping[AgentID, Any]:
        assert self._method is not None
        if self._takes_agent:
            return {agent: self._method(agent) for agent in agents}
        if self._solo:
            masks = self._method()
            return masks if isinstance(masks, Mapping) else {agents[0]: masks}
        return split_masks(self._method(), self._layouts, f"The result of the env's {MASK_METHOD}()")
