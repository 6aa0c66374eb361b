"""The entry ``"neighbors"`` of a Dict observation, which says whose messages an agent hears. Internal.

It has a flag for each of the env's ``possible_agents``. Only a policy with messages reads it so.
"""

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.layouts import ObservationLayout
from sb3_marl.spaces.roster import AgentID, Roster

NEIGHBORS = "neighbors"


def has_neighbors(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and NEIGHBORS in space.spaces


def flag_columns(layout: ObservationLayout) -> np.ndarray:
    """``[frames, flags]``: where the flags are in the observation's vector. There are none if it has no such entry."""
    frame = layout.frame
    columns = np.zeros(0, int)
    for leaf, place in zip(frame.leaves, frame.places, strict=True):
        if leaf.path == (NEIGHBORS,) and isinstance(place, slice):
            columns = np.r_[place]
    return frame.size * np.arange(layout.n_frames)[:, None] + columns


def check_neighbors(roster: Roster) -> None:
    n_agents = len(roster.env_agents)
    for block in roster.blocks:
        agent = block.agents[0]
        space = roster.agent_spaces[agent][0]
        if not has_neighbors(space):
            continue
        assert isinstance(space, spaces.Dict)
        if roster.from_logs:
            raise ValueError(
                f"Logs do not tell which agent each flag of {NEIGHBORS!r} stands for. Build the model from the env, "
                "and pass the logs to load_replay_buffer or behavior_cloning."
            )
        flags = space[NEIGHBORS]
        if not (isinstance(flags, spaces.MultiBinary | spaces.Box) and flags.shape == (n_agents,)):
            raise ValueError(
                f"With message_size, the observation's {NEIGHBORS!r} says whom an agent hears, but agent {agent!r} has "
                f"{flags} there. Make it MultiBinary({n_agents}), with a flag for each of possible_agents, or give "
                "that entry another key."
            )
        if len(space.spaces) == 1:
            raise ValueError(f"Agent {agent!r} observes only {NEIGHBORS!r}. Give it another entry, even a constant.")


def without_neighbors(roster: Roster) -> Roster:
    """The roster as networks see it. Without the flags, their weights do not depend on the number of agents."""
    if not any(has_neighbors(space) for space, _ in roster.agent_spaces.values()):
        return roster
    stripped: dict[AgentID, tuple[spaces.Space, spaces.Space]] = {}
    for block in roster.blocks:
        space, action_space = roster.agent_spaces[block.agents[0]]
        if isinstance(space, spaces.Dict):
            space = spaces.Dict([(key, part) for key, part in space.spaces.items() if key != NEIGHBORS])
        stripped |= dict.fromkeys(block.agents, (space, action_space))
    return roster.with_spaces(stripped)
