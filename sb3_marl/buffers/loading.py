"""Checks saved steps against a replay buffer, and moves them into it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_marl.buffers import decisions
from sb3_marl.buffers.columns import N_ENVS, NEXT_ROW, RNN_STATES
from sb3_marl.buffers.decisions import Arrays

if TYPE_CHECKING:
    from sb3_marl.buffers.replay import ReplayBuffer

#: Loading holds this much of a buffer twice.
BYTES_PER_MOVE = 4 * 2**20


def check_fit(buffer: "ReplayBuffer", state: dict[str, Any], saved: Arrays) -> None:
    """Raise a ``ValueError`` unless ``buffer`` can take over this state, whose columns are ``saved``."""
    size = len(saved[NEXT_ROW])
    if size > buffer.buffer_size:
        raise ValueError(f"it holds {size:,} steps, more than buffer_size={buffer.buffer_size:,}. Raise buffer_size")
    if state["bootstrap_terminal"] != buffer.bootstrap_terminal:
        raise ValueError(f"it was filled with bootstrap_terminal={state['bootstrap_terminal']}. Use the same")
    saved_size = saved[RNN_STATES].shape[-1] if RNN_STATES in saved else 0
    if buffer.rnn_size not in (0, saved_size):
        raise ValueError(
            f"it holds {saved_size} numbers of LSTM state for each agent, and this model needs {buffer.rnn_size}. "
            "Load it into a model with the policy and the policy_kwargs that filled it"
        )
    columns = {name: (array.shape[1:], array.dtype) for name, array in buffer.arrays.items()}
    links = [saved[NEXT_ROW]]
    open_rows = [state["open_rows"]]
    for name, dtype in decisions.COLUMNS.items():
        columns.pop(name, None)
        if "open_decisions" in state:
            columns[name] = (len(buffer.roster),), np.dtype(dtype)
    for name, (shape, column_dtype) in columns.items():
        if name not in saved:
            raise ValueError(f"it has no {name!r}. The state is only stored under critic_scope='state'")
        if saved[name].shape != (size, *shape) or saved[name].dtype != column_dtype:
            raise ValueError(f"its array {name!r} has the wrong shape or type")
    if "open_decisions" in state:
        links.append(saved[decisions.LAST_ROWS])
        open_rows.append(state["open_decisions"]["rows"])
    points_outside = any(np.any(rows < 0) for rows in links) or any(np.any(r >= size) for r in links + open_rows)
    if buffer.rnn_size and np.any(saved[N_ENVS] < 1):
        raise ValueError("its numbers of env copies are not all positive")
    if points_outside or not 0 <= state["position"] <= size:
        raise ValueError("its links between steps point outside it")


def move_rows(source: np.ndarray, target: np.ndarray, first_row: int) -> None:
    """Fill the start of ``target`` with ``source``, rotated so that its ``first_row`` comes first.

    The target's rows take no memory until they are written. So the source is cut shorter after each piece that is
    copied from its end, and the two together never take much more than one of them.
    """
    n_rows = len(source)
    rows_per_move = max(1, BYTES_PER_MOVE // max(1, target[0].nbytes))
    for start in reversed(range(0, n_rows, rows_per_move)):
        stop = min(start + rows_per_move, n_rows)
        target[(np.arange(start, stop) - first_row) % n_rows] = source[start:stop]
        if source.flags.owndata:
            source.resize((start, *source.shape[1:]), refcheck=False)
