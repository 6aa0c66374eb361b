"""The agents and spaces of logs that come without an env."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.datasets.agent_steps import AgentSteps
from sb3_marl.datasets.trajectories import map_arrays, step_shapes
from sb3_marl.spaces.groups import per_agent, role_of
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, Roster

#: One space for all agents, or ``{id or pattern: space}``.
GivenSpaces = spaces.Space | Mapping[Any, spaces.Space] | None


def spaces_by_agent(given: GivenSpaces, agents: Sequence[AgentID], argument: str) -> dict[AgentID, spaces.Space]:
    if given is None:
        return {}
    if isinstance(given, spaces.Space):
        return dict.fromkeys(agents, given)
    if not (isinstance(given, Mapping) and all(isinstance(space, spaces.Space) for space in given.values())):
        raise ValueError(f"{argument} must be a Gymnasium space, or a dict of those by agent, not {given!r}.")
    return per_agent(agents, given, argument)


def roster_of_logs(
    entries: Sequence[AgentSteps], observation_space: GivenSpaces = None, action_space: GivenSpaces = None
) -> Roster:
    """The spaces that are not given follow from the arrays. Agents of one role with equal shapes get the same."""
    agents = [entry["agent"] for entry in entries]
    observation_spaces = spaces_by_agent(observation_space, agents, "observation_space")
    action_spaces = spaces_by_agent(action_space, agents, "action_space")
    alike: dict[Hashable, list[AgentSteps]] = defaultdict(list)
    for entry in entries:
        agent = entry["agent"]
        if agent not in observation_spaces:
            observation_spaces[agent] = _nested_space(map_arrays(_observation_box, entry["observations"]))
        if agent not in action_spaces:
            alike[role_of(agent), repr(step_shapes(entry["actions"])), _mask_width(entry)].append(entry)
    for group in alike.values():
        action_spaces |= dict.fromkeys((entry["agent"] for entry in group), _action_space(group))
    agent_spaces = {agent: (observation_spaces[agent], action_spaces[agent]) for agent in agents}
    return Roster(agent_spaces, solo=agents == [SOLO_AGENT], from_logs=True)


def _nested_space(parts: Any) -> spaces.Space:
    if isinstance(parts, dict):
        return spaces.Dict({key: _nested_space(part) for key, part in parts.items()})
    return spaces.Tuple(map(_nested_space, parts)) if isinstance(parts, tuple) else parts


def _observation_box(observations: np.ndarray) -> spaces.Box:
    shape = observations.shape[1:]
    if observations.dtype == np.uint8 and len(shape) in (2, 3):
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape or (1,))


def _mask_width(entry: AgentSteps) -> int:
    return entry["action_masks"].shape[1] if "action_masks" in entry else 0


def _action_space(group: Sequence[AgentSteps]) -> spaces.Space:
    actions = [entry["actions"] for entry in group]
    is_one_choice = all(isinstance(own, np.ndarray) and own.ndim == 1 for own in actions)
    if is_one_choice and _mask_width(group[0]):
        return spaces.Discrete(_mask_width(group[0]))
    return _nested_space(map_arrays(_space_that_holds, *actions))


def _space_that_holds(*actions: np.ndarray) -> spaces.Space:
    """Integers are choices, counted from 0. Other actions get the range that the logs cover."""
    low = np.min([own.min(axis=0) for own in actions], axis=0)
    high = np.max([own.max(axis=0) for own in actions], axis=0)
    if any(own.dtype.kind == "f" for own in actions):
        return spaces.Box(np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32))
    first = np.minimum(low.astype(np.int64), 0)
    n_options = high.astype(np.int64) - first + 1
    return spaces.MultiDiscrete(n_options, start=first) if low.ndim else spaces.Discrete(n_options, start=first)
