"""Describes a board of connect four by its open lines, so that a small network need not learn what a line is."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_marl.tasks.board_games import winning_lines

_N_ROWS = 6
_N_COLUMNS = 7
_N_CELLS = _N_ROWS * _N_COLUMNS
#: One number tells a line's contents: its own discs, plus 5 for each of the opponent's.
_CODES_OF_OPEN_LINES = (2, 3, 10, 15)


class ConnectFourLines(BaseFeaturesExtractor):
    """A features extractor for connect four. It has no weights, and looks no move ahead.

    For each empty cell, it counts the lines of four through it that hold two or three discs of one player and none of
    the other. It gives those counts for the whole board, and again for the two lowest empty cells of each column,
    beside the discs themselves. It reads raw boards, so pass ``normalize_observations=False``.
    """

    lines: th.Tensor
    codes: th.Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        board = getattr(observation_space, "spaces", {}).get("observation", observation_space)
        if board.shape != (_N_ROWS, _N_COLUMNS, 2):
            raise ValueError(f"ConnectFourLines reads a board of shape (6, 7, 2), but got {observation_space}.")
        n_kinds = len(_CODES_OF_OPEN_LINES)
        super().__init__(observation_space, (2 + n_kinds) * _N_CELLS + 2 * n_kinds * _N_COLUMNS)
        cells = th.tensor(winning_lines((_N_ROWS, _N_COLUMNS), 4))
        # ``[69 lines, 42 cells]``: 1 where a line runs through a cell.
        self.register_buffer("lines", th.zeros(len(cells), _N_CELLS).scatter(1, cells, 1.0), persistent=False)
        self.register_buffer(
            "codes", th.tensor(_CODES_OF_OPEN_LINES, dtype=th.float32)[:, None, None], persistent=False
        )

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        boards = observations["observation"] if isinstance(observations, dict) else observations
        # With the batch last, every step below works on long rows.
        own, other = boards.flatten(1, 2).permute(2, 1, 0).contiguous()
        empty = 1 - own - other
        is_open = (1 - (self.lines @ (own + 5 * other) - self.codes).abs()).relu()
        counts = (self.lines.T @ is_open).clamp(max=3) * empty

        by_row = empty.view(_N_ROWS, _N_COLUMNS, -1)  # Row 0 is the top.
        playable = th.cat([by_row[:-1] - by_row[1:], by_row[-1:]])
        counts_by_row = counts.view(len(counts), _N_ROWS, _N_COLUMNS, -1)
        at_playable = (counts_by_row * playable).sum(1)
        above_playable = (counts_by_row[:, :-1] * playable[1:]).sum(1)
        # These few decide most moves, so they are scaled up to be learned from first.
        parts = [own, other, counts.flatten(0, 1), 3 * at_playable.flatten(0, 1), 3 * above_playable.flatten(0, 1)]
        return th.cat(parts).T
