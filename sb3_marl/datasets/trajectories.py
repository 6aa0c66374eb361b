"""One agent's part of an episode, and the checks on what users pass as one."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from gymnasium.spaces import GraphInstance

from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, plain_id

FORM = "Pass a list of episodes, each {agent: (observations, actions)}, with a row for each step in both."
_SETS = " For a Sequence or a Graph, pass its space too: Demonstrations(episodes, observation_space=...)."
_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".feather", ".json", ".jsonl"}
_LAST_STEP = np.iinfo(np.int32).max
_Steps = TypeVar("_Steps")

#: An array with a row for each step. For a Dict or Tuple space, it is a dict or tuple of those.
Nested: TypeAlias = "np.ndarray | dict[str, Nested] | tuple[Nested, ...]"
#: The optional arrays that have a row for each step, with their dtypes.
STEP_ARRAYS: dict[str, type] = {"action_masks": bool, "terminated": bool, "rewards": np.float32, "steps": np.int32}


class Trajectory(tuple[Any, Any]):
    """One agent's part of an episode. It is the pair ``(observations, actions)``, with optional attributes.

    :param observations: a row for each step that the agent took.
    :param actions: likewise.
    :param action_masks: for each step, a flag for each discrete choice, which is set if the env allowed it.
    :param terminated: for each step, whether it was the last before a termination. A time limit is not one.
    :param rewards: for each step, all that the agent earned from that action until its next.
    :param steps: for each step, its number in the episode. Without them, the agent acts from step 0 on, and never
        waits.
    :param final_observation: what the agent saw after its last action. A further row of ``observations`` is the same.
    """

    action_masks: Any
    terminated: Any
    rewards: Any
    steps: Any
    final_observation: Any

    def __new__(
        cls,
        observations: Any,
        actions: Any,
        *,
        action_masks: Any = None,
        terminated: Any = None,
        rewards: Any = None,
        steps: Any = None,
        final_observation: Any = None,
    ) -> Self:
        trajectory = super().__new__(cls, (observations, actions))
        trajectory.action_masks = action_masks
        trajectory.terminated = terminated
        trajectory.rewards = rewards
        trajectory.steps = steps
        trajectory.final_observation = final_observation
        return trajectory

    def __getnewargs__(self) -> tuple[Any, Any]:
        """Lets ``copy`` and ``pickle`` call the constructor."""
        return self[0], self[1]


Episode = dict[AgentID, Trajectory]


def map_arrays(function: Callable[..., Any], *values: Any) -> Any:
    """Apply ``function`` across equally nested dicts and tuples."""
    if isinstance(values[0], Mapping):
        return {key: map_arrays(function, *(value[key] for value in values)) for key in values[0]}
    if isinstance(values[0], tuple) and not isinstance(values[0], GraphInstance):
        return tuple(map_arrays(function, *parts) for parts in zip(*values, strict=True))
    return function(*values)


def rows_of(value: _Steps, rows: slice | int | None) -> _Steps:
    return map_arrays(lambda array: array[rows], value)


def count_rows(value: Nested) -> int:
    counts: set[int] = set()
    map_arrays(lambda array: counts.add(len(array)), value)
    if len(counts) != 1:
        raise ValueError(f"its parts have {sorted(counts)} rows")
    return counts.pop()


def refuse_table(value: object) -> None:
    """Refuse a DataFrame, or the path of a file that holds one."""
    suffixes = PurePath(value).suffixes if isinstance(value, str | PurePath) else []
    if any(suffix.lower() in _TABLE_SUFFIXES for suffix in suffixes) or hasattr(value, "columns"):
        raise ValueError(
            "A table does not say which of its columns are what. Name them, as in Demonstrations.from_table(table, "
            "episode='day', step='time', agent='unit', observation=['load', 'price'], action='power')."
        ) from None


def checked_episode(episode: object, number: int) -> Episode:
    """A user's episode, as trajectories of arrays. Agents without steps are left out."""
    refuse_table(episode)
    by_agent = episode if isinstance(episode, Mapping) else {SOLO_AGENT: episode}
    checked = {}
    for agent, pair in by_agent.items():
        where = f"agent {agent!r} in episode {number}"
        refuse_table(pair)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ValueError(f"The entry of {where} is not a pair. {FORM}")
        observations, n_observations = _read_part(pair[0], f"observations of {where}")
        actions, n_actions = _read_part(pair[1], f"actions of {where}")
        if n_observations not in (n_actions, n_actions + 1):
            raise ValueError(f"There are {n_observations} observations and {n_actions} actions of {where}. {FORM}")
        if not n_actions:
            continue
        given = pair if isinstance(pair, Trajectory) else Trajectory(observations, actions)
        names = [name for name in STEP_ARRAYS if getattr(given, name) is not None]
        checked[plain_id(agent)] = Trajectory(
            rows_of(observations, slice(n_actions)),
            actions,
            final_observation=_final_observation(given, observations, n_actions, where),
            **{name: _read_step_array(name, getattr(given, name), n_actions, where) for name in names},
        )
    return checked


def _numbers(value: object) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError("it is not an array of numbers with a row for each step")
    if not np.isfinite(array).all():
        raise ValueError(f"row {np.argwhere(~np.isfinite(array))[0, 0]} holds NaN or infinity")
    return array


def _read_part(part: object, description: str) -> tuple[Nested, int]:
    """Return an agent's observations or actions as arrays, and their number of steps."""
    try:
        if isinstance(part, list) and part and isinstance(part[0], Mapping | tuple):
            part = map_arrays(lambda *steps: list(steps), *part)  # From a list of dicts to a dict of lists.
        arrays = map_arrays(_numbers, part)
        return arrays, count_rows(arrays)
    except (ValueError, KeyError, TypeError) as error:
        hint = _SETS if description.startswith("observations") else ""
        raise ValueError(f"Cannot read the {description}: {error}. {FORM}{hint}") from None


def _read_step_array(name: str, value: object, n_steps: int, where: str) -> np.ndarray:
    array, n_rows = _read_part(value, f"{name} of {where}")
    dtype = STEP_ARRAYS[name]
    n_axes = 2 if name == "action_masks" else 1
    if not (isinstance(array, np.ndarray) and array.ndim == n_axes and n_rows == n_steps):
        entry = "one flag" if dtype is bool else "one number"
        row = "a flat row of flags" if n_axes == 2 else entry
        raise ValueError(f"The {name} of {where} must hold {row} for each of its {n_steps} actions.")
    if dtype is bool and not np.isin(array, (0, 1)).all():
        raise ValueError(f"The {name} of {where} must hold only True and False, or 1 and 0.")
    if name == "rewards" and np.abs(array).max() > np.finfo(np.float32).max:
        raise ValueError(f"The rewards of {where} are too large for float32. Give them in larger units.")
    if name == "steps" and not _are_step_numbers(array):
        raise ValueError(f"The steps of {where} must be rising whole numbers, from 0 to {_LAST_STEP:,}.")
    return array.astype(dtype)


def _are_step_numbers(array: np.ndarray) -> bool:
    are_whole = np.all(array == np.floor(array))
    return bool(are_whole and np.all(array[1:] > array[:-1]) and array[0] >= 0 and array[-1] <= _LAST_STEP)


def _final_observation(given: Trajectory, observations: Nested, n_actions: int, where: str) -> Any:
    if given.final_observation is None:
        return rows_of(observations, n_actions) if count_rows(observations) > n_actions else None
    final, _ = _read_part([given.final_observation], f"final_observation of {where}")
    if step_shapes(final) != step_shapes(observations):
        raise ValueError(
            f"The final_observation of {where} has the shape {step_shapes(final)}, and its other observations "
            f"{step_shapes(observations)}. Make them equal."
        )
    return rows_of(final, 0)


def step_shapes(value: Nested) -> Any:
    """The shape of one step's entry in each array."""
    return map_arrays(lambda array: array.shape[1:], value)
