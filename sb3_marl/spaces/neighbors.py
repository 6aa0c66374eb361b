"""The entry ``"neighbors"`` of a Dict observation, which says whose messages an agent hears. Internal.

It has a flag for each of the env's ``possible_agents``. Only a policy with messages reads it so.
"""

from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.layouts import ObservationLayout
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.sets.sizes import Path, map_parts, parts_of, set_name

NEIGHBORS = "neighbors"
#: The part of an observation that PettingZoo's envs put beside an action mask. It may hold the flags too.
_BESIDE_MASK = "observation"


def flags_path(space: spaces.Space) -> Path | None:
    """Where the flags are in an observation space, or None if it has none."""
    if not isinstance(space, spaces.Dict):
        return None
    if NEIGHBORS in space.spaces:
        return (NEIGHBORS,)
    inner = space.spaces.get(_BESIDE_MASK)
    if isinstance(inner, spaces.Dict) and NEIGHBORS in inner.spaces:
        return (_BESIDE_MASK, NEIGHBORS)
    return None


def part_at(nested: Any, path: Path) -> Any:
    """The entry of a Dict space or of its observation."""
    return reduce(getitem, path, nested)


def with_flags_for(space: spaces.Space, n_agents: int) -> spaces.Space:
    """The space with any flags made for this number of agents."""
    place = flags_path(space)
    return map_parts(lambda path, part: spaces.MultiBinary(n_agents) if path == place else part, space)


def flag_columns(layout: ObservationLayout) -> np.ndarray:
    """``[frames, flags]``: where the flags are in the observation's vector. There are none if it has no such entry."""
    frame = layout.frame
    path = flags_path(frame.space)
    columns = np.zeros(0, int)
    for leaf, place in zip(frame.leaves, frame.places, strict=True):
        if leaf.path == path and isinstance(place, slice):
            columns = np.r_[place]
    return frame.size * np.arange(layout.n_frames)[:, None] + columns


def check_neighbors(roster: Roster) -> None:
    n_agents = len(roster.env_agents)
    for block in roster.blocks:
        agent = block.agents[0]
        space = roster.agent_spaces[agent][0]
        path = flags_path(space)
        if path is None:
            _refuse_misplaced_flags(agent, space, n_agents)
            continue
        if roster.from_logs:
            raise ValueError(
                f"Logs do not tell which agent each flag of {NEIGHBORS!r} stands for. Build the model from the env, "
                "and pass the logs to load_replay_buffer or behavior_cloning."
            )
        flags = part_at(space, path)
        is_unit_box = isinstance(flags, spaces.Box) and flags.low.min() >= 0 and flags.high.max() <= 1
        if not ((is_unit_box or isinstance(flags, spaces.MultiBinary)) and flags.shape == (n_agents,)):
            raise ValueError(
                f"With message_size, the observation's {NEIGHBORS!r} says whom an agent hears, but agent {agent!r} has "
                f"{flags} there. Make it MultiBinary({n_agents}), with a flag for each of possible_agents, or give "
                "that entry another key."
            )
        if len(part_at(space, path[:-1]).spaces) == 1:
            raise ValueError(f"Agent {agent!r} observes only {NEIGHBORS!r}. Give it another entry, even a constant.")


def _refuse_misplaced_flags(agent: AgentID, space: spaces.Space, n_agents: int) -> None:
    """They would be plain features, and every agent would hear every other."""
    for path, part in parts_of(space):
        if path and str(path[-1]).lower() in (NEIGHBORS, "neighbours") and part.shape == (n_agents,):
            raise ValueError(
                f"Agent {agent!r} observes {set_name(path)!r}, which would not limit whom it hears. For that, spell "
                f"the key {NEIGHBORS!r}, and put it at the top of the Dict. If it is a plain feature, rename it."
            )


def without_neighbors(roster: Roster) -> Roster:
    """The roster as networks see it. Without the flags, their weights do not depend on the number of agents."""
    if not any(flags_path(space) for space, _ in roster.agent_spaces.values()):
        return roster
    stripped: dict[AgentID, tuple[spaces.Space, spaces.Space]] = {}
    for block in roster.blocks:
        space, action_space = roster.agent_spaces[block.agents[0]]
        if (path := flags_path(space)) is not None:
            space = _without(space, path)
        stripped |= dict.fromkeys(block.agents, (space, action_space))
    return roster.with_spaces(stripped)


def _without(space: Any, path: Path) -> spaces.Dict:
    parts = dict(space.spaces)
    if len(path) > 1:
        parts[path[0]] = _without(parts[path[0]], path[1:])
    else:
        del parts[path[0]]
    return spaces.Dict(list(parts.items()))  # From a list, the keys keep their order.
