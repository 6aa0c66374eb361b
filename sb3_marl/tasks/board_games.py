"""Tic-tac-toe and connect four, with the agents, spaces and rules of PettingZoo's. Internal."""

from abc import abstractmethod
from collections.abc import Mapping
from itertools import product
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.kernels.building import kernel
from sb3_marl.tasks.drawing import draw_discs

#: Who acts, by whose turn it is.
_ACTING = np.eye(2, dtype=bool)
#: The first player's mark, the second's, and an empty cell.
_MARKS = np.array(["X", "O", "."])
_COLORS = np.array([(0.85, 0.25, 0.25), (0.15, 0.15, 0.15), (0.95, 0.95, 0.95)])
_EMPTY = 2


class InARow(BatchedTask):
    """Two players take turns to mark a cell, and the first with a full line wins 1 from the other.

    A forbidden move ends the game, and costs its player 1.

    :param render_mode: ``"rgb_array"`` or ``"human"``.
    """

    frames_per_second = 2
    shape: ClassVar[tuple[int, int]]
    line_length: ClassVar[int]
    n_actions: ClassVar[int]

    def __init__(self, n_envs: int, *, render_mode: str | None = None) -> None:
        observation_space = spaces.Dict(
            {
                "observation": spaces.Box(0, 1, (*self.shape, 2), np.int8),
                "action_mask": spaces.Box(0, 1, (self.n_actions,), np.int8),
            }
        )
        players = Role(2, observation_space, spaces.Discrete(self.n_actions))
        n_cells = self.shape[0] * self.shape[1]
        super().__init__(n_envs, {"player": players}, n_cells, render_mode=render_mode, has_turns=True)
        self._lines = _lines_through_cells(self.shape, self.line_length)
        self._lines.flags.writeable = False  # Only writeable arrays are saved with a run.
        #: The board as each player sees it: ``[envs, players, cells, (own marks, the other's marks)]``.
        self.views = np.zeros((self.num_envs, 2, n_cells, 2), np.int8)
        #: Each player's marks again, with a bit for each cell.
        self.bits = np.zeros((self.num_envs, 2), np.int64)
        #: How many more times each action can be taken.
        self.room = np.zeros((self.num_envs, self.n_actions), np.int64)
        self.n_moves = np.zeros(self.num_envs, np.int64)
        self.is_over = np.zeros(self.num_envs, bool)
        self._first_layouts = self._layouts()

    @abstractmethod
    def as_shown(self, cells: np.ndarray) -> np.ndarray:
        """A value for each cell, in the rows and columns that a person sees."""

    def restart(self, copies: np.ndarray) -> None:
        self.views[copies] = 0
        self.bits[copies] = 0
        self.room[copies] = self.max_cycles // self.n_actions
        self.n_moves[copies] = 0
        self.is_over[copies] = False

    def acting(self) -> dict[str, np.ndarray]:
        return {"player": _ACTING.take(self.n_moves % 2, axis=0)}

    def observe(self) -> dict[str, dict[str, np.ndarray]]:
        masks = self.acting()["player"][:, :, None] & (self.room > 0)[:, None]
        return {"player": {"observation": self.views.reshape(self.num_envs, 2, *self.shape, 2), "action_mask": masks}}

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        moves = np.asarray(actions["player"], np.int64)
        arrays = moves, self.views, self.bits, self.room, self.n_moves, self.is_over
        # Numba's code checks no bounds, and a user may have replaced an array.
        if moves.shape != (self.num_envs, 2) or self._layouts() != self._first_layouts:
            raise ValueError(
                f"The actions must be {(self.num_envs, 2)}, and the game's arrays must keep their types and shapes: "
                f"{self._first_layouts}. Change them in place."
            )
        rewards = np.zeros((self.num_envs, 2))
        _play.run(*arrays, self._lines, rewards)
        return {"player": rewards}

    def terminated(self) -> dict[str, np.ndarray]:
        return {"player": self.is_over[:, None]}

    def draw(self, copy: int) -> np.ndarray:
        owners = self.as_shown(self._owners(copy))
        rows, columns = np.indices(owners.shape).reshape(2, -1)
        centres = np.stack([columns - columns.mean(), rows.mean() - rows], axis=1)
        return draw_discs(centres, np.full(owners.size, 0.45), _COLORS[owners.ravel()], max(owners.shape) / 2)

    def _layouts(self) -> list[tuple[np.dtype, tuple[int, ...]]]:
        return [(array.dtype, array.shape) for array in (self.views, self.bits, self.room, self.n_moves, self.is_over)]

    def _owners(self, env_index: int) -> np.ndarray:
        """For each cell, the player that has marked it, or ``_EMPTY``."""
        marks = self.views[env_index, 0]
        return np.where(marks.any(axis=1), marks.argmax(axis=1), _EMPTY)


class TicTacToe(InARow):
    """PettingZoo's ``tictactoe_v3``. An action is a cell, and cells are numbered column by column."""

    shape = (3, 3)
    line_length = 3
    n_actions = 9

    def as_shown(self, cells: np.ndarray) -> np.ndarray:
        return cells.reshape(self.shape).T

    def describe(self, copy: int) -> str:
        """An empty cell shows the action that marks it."""
        owners = self._owners(copy)
        labels = np.where(owners == _EMPTY, np.arange(self.n_actions).astype(str), _MARKS[owners])
        return "\n".join(" ".join(row) for row in self.as_shown(labels))

    def _agent_id(self, role: str, number: int) -> str:
        return f"{role}_{number + 1}"


class ConnectFour(InARow):
    """PettingZoo's ``connect_four_v3``. An action is a column, and cells are numbered row by row from the top."""

    shape = (6, 7)
    line_length = 4
    n_actions = 7

    def as_shown(self, cells: np.ndarray) -> np.ndarray:
        return cells.reshape(self.shape)

    def describe(self, copy: int) -> str:
        """The last line holds each column's action."""
        rows = [*self.as_shown(_MARKS[self._owners(copy)]), map(str, range(self.n_actions))]
        return "\n".join(" ".join(row) for row in rows)


@kernel(
    "void(int64[:, :], int8[:, :, :, :], int64[:, :], int64[:, :], int64[:], boolean[:], "
    "Array(int64, 2, 'C', readonly=True), float64[:, ::1])"
)
def _play(
    moves: np.ndarray,
    views: np.ndarray,
    bits: np.ndarray,
    room: np.ndarray,
    n_moves: np.ndarray,
    is_over: np.ndarray,
    lines: np.ndarray,
    rewards: np.ndarray,
) -> None:
    """Make one move in each env. The arrays are ``InARow``'s."""
    n_envs, n_actions = room.shape
    n_cells = len(lines)
    for env in range(n_envs):
        mover = n_moves[env] % 2
        move = moves[env, mover]
        if not (0 <= move < n_actions and 0 < room[env, move] <= n_cells // n_actions):
            rewards[env, mover] = -1
            is_over[env] = True
            continue

        # An action fills its cells from the last row to the first. In tic-tac-toe, it has only one.
        room[env, move] -= 1
        cell = room[env, move] * n_actions + move
        n_moves[env] += 1
        views[env, mover, cell, 0] = 1
        views[env, 1 - mover, cell, 1] = 1
        bits[env, mover] |= 1 << cell

        is_over[env] = n_moves[env] == n_cells
        for number in range(lines.shape[1]):
            if bits[env, mover] & lines[cell, number] == lines[cell, number]:
                rewards[env, mover] = 1
                rewards[env, 1 - mover] = -1
                is_over[env] = True


def winning_lines(shape: tuple[int, int], length: int) -> list[list[int]]:
    """The cells of each row, column and diagonal of this length. Cells are numbered row by row."""
    n_rows, n_columns = shape
    lines = []
    for row, column, (down, right) in product(range(n_rows), range(n_columns), [(0, 1), (1, 0), (1, 1), (1, -1)]):
        places = [(row + step * down, column + step * right) for step in range(length)]
        if all(0 <= y < n_rows and 0 <= x < n_columns for y, x in places):
            lines.append([y * n_columns + x for y, x in places])
    return lines


def _lines_through_cells(shape: tuple[int, int], length: int) -> np.ndarray:
    """``[cells, lines]``: the winning lines through each cell, with a bit set for each of their cells."""
    bits = {sum(1 << cell for cell in line) for line in winning_lines(shape, length)}
    lines = [[line for line in bits if line >> cell & 1] for cell in range(shape[0] * shape[1])]
    # A cell with fewer lines than others repeats some, so that all fit in one array.
    width = max(map(len, lines))
    return np.array([np.resize(np.array(own, np.int64), width) for own in lines])
