"""Checks the columns that an algorithm declares, and what it gives for them at each step."""

import re
from collections.abc import Mapping

import numpy as np

from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.buffers.store import Arrays

#: The buffers and the batches use these themselves.
_TAKEN_NAMES = re.compile(
    "actions|rewards|terminated|truncated|dones|continues|n_envs|next_step|lstm_states|priorities|segments|rows|values|"
    "final_.*values|log_probs|.*advantages|returns|loss_mask|life_starts|successors|trace_weights|value_bounds|"
    "return_bounds|bound_weights"
)


def checked_columns(declared: Mapping[str, AgentColumn]) -> dict[str, AgentColumn]:
    for name, column in declared.items():
        if _TAKEN_NAMES.fullmatch(name) or not name.isidentifier():
            raise ValueError(f"{name!r} cannot name a column. Choose an identifier that the library does not use.")
        if not isinstance(column, AgentColumn) or (column.is_reward and column != AgentColumn(is_reward=True)):
            raise ValueError(f"Column {name!r} must be an AgentColumn, and a reward one float32, not {column!r}.")
    return dict(declared)


def column_entries(
    declared: Mapping[str, AgentColumn], given: Mapping[str, np.ndarray], step_shape: tuple[int, ...]
) -> Arrays:
    """:param step_shape: the numbers of envs and of agents."""
    entries: Arrays = {}
    for name, column in declared.items():
        shape = (*step_shape, *column.shape)
        if name not in given or np.shape(given[name]) != shape:
            found = f"it has the shape {np.shape(given[name])}" if name in given else "it is missing"
            raise ValueError(f"read_columns must give {name!r} as an array of the shape {shape}, but {found}.")
        entries[name] = np.asarray(given[name], column.dtype)
        if not np.isfinite(entries[name]).all():
            raise ValueError(f"The column {name!r} got NaN or infinity. Check what read_columns gives.")
    return entries
