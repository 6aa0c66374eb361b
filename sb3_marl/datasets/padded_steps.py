"""Pads the Sequence and Graph observations in a user's episodes, so that they become arrays like any others."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from sb3_marl.datasets.rosters import GivenSpaces, spaces_by_agent
from sb3_marl.datasets.trajectories import STEP_ARRAYS, Trajectory
from sb3_marl.spaces.roster import SOLO_AGENT, agent_context, sized_spaces
from sb3_marl.spaces.sets.padding import Padding
from sb3_marl.spaces.sets.sizes import Path, Size, sets_in, size_of, with_other_sizes


def padded_episodes(
    episodes: Sequence[Any], observation_space: GivenSpaces, action_space: GivenSpaces
) -> tuple[Sequence[Any], GivenSpaces]:
    """The episodes, padded to the largest sizes in them, and observation spaces whose sizes hold all of them."""
    given = observation_space.values() if isinstance(observation_space, Mapping) else [observation_space]
    if not any(space is not None and sets_in(space) for space in given):
        return episodes, observation_space
    episodes = [dict(episode) if isinstance(episode, Mapping) else {SOLO_AGENT: episode} for episode in episodes]
    agents = list(dict.fromkeys(agent for episode in episodes for agent in episode))
    action_spaces = spaces_by_agent(action_space, agents, "action_space")
    sized = {
        agent: sized_spaces(agent, space, action_spaces.get(agent, spaces.Tuple([])))[0]
        for agent, space in spaces_by_agent(observation_space, agents, "observation_space").items()
    }
    # Anything but a pair is refused when the episodes are checked.
    entries = [
        (episode, agent)
        for episode in episodes
        for agent, pair in episode.items()
        if agent in sized and isinstance(pair, tuple | list) and len(pair) == 2
    ]

    # Agents with equal spaces must stay alike, so all get the same size for a set at the same path.
    largest = {path: Size(1, 1) for space in sized.values() for path in sets_in(space)}
    paddings = {agent: Padding(space) for agent, space in sized.items()}
    for episode, agent in entries:
        with agent_context("observation", agent, " in the demonstrations"):
            for steps in _observations_of(episode[agent], sized[agent]):
                for path, size in paddings[agent].largest_sizes(steps, paddings[agent].count_steps(steps)).items():
                    largest[path] = largest[path].holding(size)

    paddings = {agent: Padding(with_other_sizes(space, largest)) for agent, space in sized.items()}
    for episode, agent in entries:
        with agent_context("observation", agent, " in the demonstrations"):
            episode[agent] = _padded(episode[agent], sized[agent], paddings[agent])
    return episodes, {agent: _holding(space, largest) for agent, space in sized.items()}


def _holding(space: spaces.Space, largest: Mapping[Path, Size]) -> spaces.Space:
    sizes = {path: size_of(part).holding(largest[path]) for path, part in sets_in(space).items()}
    return with_other_sizes(space, sizes)


def _observations_of(pair: Any, space: spaces.Space) -> list[Any]:
    """The observations of a trajectory, and its final one if it has that, each as a batch."""
    final = getattr(pair, "final_observation", None)
    return [_by_part(space, steps) for steps in ([pair[0]] if final is None else [pair[0], [final]])]


def _padded(pair: Any, space: spaces.Space, padding: Padding) -> Trajectory:
    steps = _by_part(space, pair[0])
    final = getattr(pair, "final_observation", None)
    return Trajectory(
        padding.pad(steps, padding.count_steps(steps)),
        pair[1],
        final_observation=None if final is None else padding.pad(final),
        **{name: getattr(pair, name, None) for name in STEP_ARRAYS},
    )


def _by_part(space: spaces.Space, steps: Any) -> Any:
    """From a list of dicts or tuples to a dict or a tuple of lists. A Sequence's own tuples stay whole."""
    if not (isinstance(steps, list) and isinstance(space, spaces.Dict | spaces.Tuple)):
        return steps
    try:
        if isinstance(space, spaces.Dict):
            return {key: _by_part(part, [step[key] for step in steps]) for key, part in space.spaces.items()}
        return tuple(_by_part(part, [step[key] for step in steps]) for key, part in enumerate(space.spaces))
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"lacks a part of its space, {space}") from None
