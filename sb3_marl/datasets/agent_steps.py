"""Each agent's episodes end to end, which is how files and large logs hold them."""

from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from sb3_marl.datasets.trajectories import (
    STEP_ARRAYS,
    Episode,
    Nested,
    Trajectory,
    count_rows,
    map_arrays,
    rows_of,
)
from sb3_marl.spaces.roster import AgentID


class AgentSteps(TypedDict):
    """The arrays of ``Trajectory``, for all episodes."""

    agent: AgentID
    observations: Nested
    actions: Nested
    #: The agent's number of steps in each episode, which is 0 where it took no part.
    lengths: np.ndarray
    action_masks: NotRequired[np.ndarray]
    terminated: NotRequired[np.ndarray]
    #: The numbers of the episodes that came without ``terminated``, and count as having no termination.
    unmarked_episodes: NotRequired[np.ndarray]
    #: NaN in an episode that has none.
    rewards: NotRequired[np.ndarray]
    steps: NotRequired[np.ndarray]
    #: A row for each of the episodes whose numbers are in ``final_episodes``.
    final_observations: NotRequired[Nested]
    final_episodes: NotRequired[np.ndarray]


def joined(episodes: Sequence[Episode], agent: AgentID) -> AgentSteps:
    own = {number: episode[agent] for number, episode in enumerate(episodes) if agent in episode}
    trajectories = list(own.values())
    observations, actions = map_arrays(lambda *arrays: np.concatenate(arrays), *trajectories)
    lengths = np.array([count_rows(episode[agent]) if agent in episode else 0 for episode in episodes])
    entry: AgentSteps = {"agent": agent, "observations": observations, "actions": actions, "lengths": lengths}

    # What stands in where only some episodes have an array, for a number of steps and a step's shape.
    stand_ins: dict[str, Callable[[int, tuple[int, ...]], np.ndarray]] = {
        "action_masks": lambda n_steps, shape: np.ones((n_steps, *shape), bool),
        "terminated": lambda n_steps, _: np.zeros(n_steps, bool),
        "rewards": lambda n_steps, _: np.full(n_steps, np.nan, np.float32),
        "steps": lambda n_steps, _: np.arange(n_steps, dtype=np.int32),
    }
    for name in STEP_ARRAYS:
        arrays = [getattr(trajectory, name) for trajectory in trajectories]
        given = [array for array in arrays if array is not None]
        if given:
            entry[name] = np.concatenate(  # type: ignore[literal-required]
                [
                    stand_ins[name](n_steps, given[0].shape[1:]) if array is None else array
                    for array, n_steps in zip(arrays, lengths[lengths > 0], strict=True)
                ]
            )
    unmarked = [number for number, trajectory in own.items() if trajectory.terminated is None]
    if unmarked and "terminated" in entry:
        entry["unmarked_episodes"] = np.array(unmarked)

    finals = {number: each.final_observation for number, each in own.items() if each.final_observation is not None}
    if finals:
        entry["final_observations"] = map_arrays(lambda *arrays: np.stack(arrays), *finals.values())
        entry["final_episodes"] = np.array(list(finals))
    return entry


def split(entries: Sequence[AgentSteps]) -> list[Episode]:
    """The inverse of ``joined``, for all agents. The trajectories hold views."""
    episodes: list[Episode] = [{} for _ in entries[0]["lengths"]]
    for entry in entries:
        pair = (entry["observations"], entry["actions"])
        lengths = entry["lengths"]
        stops = lengths.cumsum()
        for number in np.flatnonzero(lengths):
            rows = slice(stops[number] - lengths[number], stops[number])
            arrays: dict[str, Any] = {name: entry[name][rows] for name in STEP_ARRAYS if name in entry}  # type: ignore[literal-required]
            if "rewards" in arrays and np.isnan(arrays["rewards"]).all():
                del arrays["rewards"]
            episodes[number][entry["agent"]] = Trajectory(*rows_of(pair, rows), **arrays)
        for number in entry.get("unmarked_episodes", ()):
            episodes[number][entry["agent"]].terminated = None
        for row, number in enumerate(entry.get("final_episodes", ())):
            episodes[number][entry["agent"]].final_observation = rows_of(entry["final_observations"], row)
    return episodes


def episode_of_each_row(entry: AgentSteps) -> np.ndarray:
    return np.repeat(np.arange(len(entry["lengths"])), entry["lengths"])


def step_of_each_row(entry: AgentSteps) -> np.ndarray:
    """Without ``"steps"``, an agent acts at every step from an episode's first."""
    if "steps" in entry:
        return entry["steps"]
    lengths = entry["lengths"]
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def has_rewards(entry: AgentSteps) -> bool:
    return "rewards" in entry and not np.isnan(entry["rewards"]).any()
