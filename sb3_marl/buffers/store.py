"""A ring of rows with named columns. Replay, rollouts and imitation all keep their steps in one."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from sb3_marl.utils.validation import format_bytes, total_memory

Arrays = dict[str, np.ndarray]
#: Loading holds this much of a store twice.
BYTES_PER_MOVE = 4 * 2**20


class Column(NamedTuple):
    """The shape and the dtype of one row's entry."""

    shape: tuple[int, ...]
    dtype: type | np.dtype


Columns = Mapping[str, tuple[tuple[int, ...], type | np.dtype]]


class StoreState(TypedDict):
    #: The rows in use, in the ring's order.
    arrays: Arrays
    #: The row that is written next, which in a full ring is the oldest.
    position: int


def columns_of(arrays: Mapping[str, np.ndarray]) -> dict[str, Column]:
    """The columns that would hold these ``[rows, ...]`` arrays."""
    return {name: Column(array.shape[1:], array.dtype) for name, array in arrays.items()}


class Store:
    """One row for each step of each env. Once it is full, new rows replace the oldest.

    A step of all envs fills consecutive rows, so one env's steps lie ``n_envs`` rows apart::

        row         0   1   2   3   4   5
        step        0   0   1   1   2   2
        env         0   1   0   1   0   1

    :param what: names the store in the error that is raised if it cannot fit in memory.
    :param setting: the setting that this error asks the user to lower.
    """

    def __init__(self, capacity: int, columns: Columns, what: str = "A store", setting: str = "its size") -> None:
        self.capacity = capacity
        #: Each column's ``[capacity, ...]`` array. Rows take no memory until they are written.
        self.arrays: Arrays = {}
        self.row_bytes = 0
        #: The number of rows in use, and the row that is written next.
        self.size = 0
        self.position = 0
        #: The number of rows that have ever been written, from which a copy can tell what it lacks.
        self.n_written = 0
        self._what = what
        self._setting = setting
        self.add_columns(columns)

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """A full store of these ``[rows, ...]`` arrays, which are not copied."""
        store = cls(len(next(iter(arrays.values()))), {})
        store.arrays = dict(arrays)
        store.row_bytes = sum(array[:1].nbytes for array in arrays.values())
        store.size = store.n_written = store.capacity
        return store

    def add_columns(self, columns: Columns) -> None:
        """The rows so far hold zeros in them. If they would not fit in memory, nothing changes."""
        if not columns:
            return
        added_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        row_bytes = self.row_bytes + added_bytes
        memory = total_memory()
        if row_bytes * self.capacity > memory:
            raise ValueError(
                f"{self._what} needs {format_bytes(row_bytes * self.capacity)}, but this machine has "
                f"{format_bytes(memory)} of memory. Lower {self._setting} ({memory // 2 // row_bytes:,} steps would "
                "fill half of the memory), or shrink the observations."
            )
        self.row_bytes = row_bytes
        self.arrays |= {name: np.zeros((self.capacity, *shape), dtype) for name, (shape, dtype) in columns.items()}

    def add(self, step: Mapping[str, ArrayLike]) -> slice | np.ndarray:
        """Write one step of all envs, or a block of steps up to the capacity, and return the rows.

        :param step: a ``[rows, ...]`` array for each column. Any but the first may be one value for all rows. Other
            names are ignored.
        """
        n_rows = np.shape(step[next(iter(self.arrays))])[0]
        end = self.position + n_rows
        # A slice is quicker to write to.
        rows = slice(self.position, end) if end <= self.capacity else np.arange(self.position, end) % self.capacity
        for name, array in self.arrays.items():
            array[rows] = step[name]
        self.position = end % self.capacity
        self.size = min(self.size + n_rows, self.capacity)
        self.n_written += n_rows
        return rows

    def take(self, rows: np.ndarray, names: Iterable[str] | None = None) -> Arrays:
        """Copies of these rows, of all columns or of the named ones."""
        return {name: self.arrays[name].take(rows, axis=0) for name in (self.arrays if names is None else names)}

    def newest_rows(self, count: int) -> np.ndarray:
        """The latest ``count`` rows at most, oldest first."""
        return np.arange(self.position - min(count, self.size), self.position) % self.capacity

    def ages(self, rows: np.ndarray) -> np.ndarray:
        """How many rows have been written since each of these."""
        return (self.position - 1 - rows) % self.capacity

    def clear(self) -> None:
        self.size = 0
        self.position = 0

    def state_dict(self) -> StoreState:
        """Its arrays are views."""
        return {"arrays": {name: array[: self.size] for name, array in self.arrays.items()}, "position": self.position}

    def load_state_dict(self, state: StoreState) -> None:
        """Take over saved rows, or raise a ``ValueError`` and change nothing. Arrays that are not views are emptied."""
        saved = state["arrays"]
        size = n_rows_in(state)
        if size > self.capacity:
            setting = self._setting
            raise ValueError(f"it holds {size:,} steps, more than {setting}={self.capacity:,}. Raise {setting}")
        for name, array in self.arrays.items():
            if name not in saved:
                raise ValueError(f"it has no {name!r}")
            if saved[name].shape != (size, *array.shape[1:]) or saved[name].dtype != array.dtype:
                raise ValueError(f"its array {name!r} has the wrong shape or type")
        if not 0 <= state["position"] <= size:
            raise ValueError("its position is outside it")

        # A ring that had wrapped is unrolled if it now has more room, so that the oldest rows still go first.
        first_row = state["position"] % size if 0 < size < self.capacity else 0
        for name, array in self.arrays.items():
            _move_rows(saved[name], array, first_row)
        self.position = state["position"] % size if size == self.capacity else size
        self.size = size
        self.n_written += size


def n_rows_in(state: StoreState) -> int:
    return len(next(iter(state["arrays"].values())))


def newest_part(state: StoreState, n_rows: int) -> StoreState:
    """A saved store, cut down to its newest ``n_rows`` rows at most."""
    size = n_rows_in(state)
    if size <= n_rows:
        return state
    kept = np.arange(state["position"] - n_rows, state["position"]) % size
    return {"arrays": {name: array[kept] for name, array in state["arrays"].items()}, "position": n_rows}


def _move_rows(source: np.ndarray, target: np.ndarray, first_row: int) -> None:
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
