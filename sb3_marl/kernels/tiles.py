"""Work on one tile, a dense ``[rows, width]`` matrix with a column for each sample: moving it, and LayerNorm.

Outside a tile, a slot's tensor is ``[rows, members, batch]`` with any strides. A stride of 0 repeats an entry.
"""

from typing import Any

import numpy as np
from numpy import float32

from sb3_marl.kernels.chains import EPSILON
from sb3_marl.kernels.vectors import after, helper, summing_helper

#: A tile's first column among all ``members * batch``, its number of samples, and the size of a batch.
Span = tuple[int, int, int]


@helper
def clear(values: Any, size: int) -> None:
    for i in range(size):
        values[i] = 0


@summing_helper
def row_sum(row: Any, width: int) -> float32:
    total = float32(0)
    for i in range(width):
        total += row[i]
    return total


@helper
def add_to_tile(tile: Any, n_rows: int, width: int, span: Span, tensor: Any, strides: np.ndarray) -> None:
    """Add a tensor's entries for the tile's samples to the tile."""
    _, n_samples, _ = span
    stride = strides[3]
    column = 0
    while column < n_samples:
        offset, length = _run_from(column, span, strides)
        for row in range(n_rows):
            target = after(tile, row * width + column)
            source = after(tensor, row * strides[1] + offset)
            if stride:
                for i in range(length):
                    target[i] += source[i * stride]
            else:
                repeated = source[0]
                for i in range(length):
                    target[i] += repeated
        column += length


@helper
def add_to_tensor(tile: Any, n_rows: int, width: int, span: Span, tensor: Any, strides: np.ndarray) -> None:
    """The reverse of ``add_to_tile``, and so also its gradient. The batch's stride must be 0 or 1."""
    _, n_samples, _ = span
    column = 0
    while column < n_samples:
        offset, length = _run_from(column, span, strides)
        for row in range(n_rows):
            source = after(tile, row * width + column)
            target = after(tensor, row * strides[1] + offset)
            if strides[3]:
                for i in range(length):
                    target[i] += source[i]
            else:
                target[0] += row_sum(source, length)
        column += length


@helper
def _run_from(column: int, span: Span, strides: np.ndarray) -> tuple[int, int]:
    """Where a tile's column lies in a row of the tensor, and how many columns from there on are of the same member."""
    first, n_samples, batch_size = span
    member = (first + column) // batch_size
    sample = first + column - member * batch_size
    return member * strides[2] + sample * strides[3], min(n_samples - column, batch_size - sample)


@helper
def normalize(tile: Any, n_rows: int, width: int, scales: Any) -> None:
    """Give each column a mean of 0 and a variance of 1, in place.

    :param scales: a row that gets each column's inverse deviation.
    """
    means = scales
    clear(means, width)
    for row in range(n_rows):
        for i in range(width):
            means[i] += tile[row * width + i]
    for row in range(n_rows):
        for i in range(width):
            tile[row * width + i] -= means[i] / float32(n_rows)
    _column_means(tile, tile, n_rows, width, scales)
    for i in range(width):
        scales[i] = float32(1) / np.sqrt(scales[i] + float32(EPSILON))
    for row in range(n_rows):
        for i in range(width):
            tile[row * width + i] *= scales[i]


@helper
def normalize_backward(gradient: Any, normalized: Any, n_rows: int, width: int, scales: Any, spare: Any) -> None:
    """``g = scale * (g - mean(g) - normalized * mean(g * normalized))``, in place.

    :param spare: room for two rows.
    """
    means = spare
    projections = after(spare, width)
    clear(means, width)
    for row in range(n_rows):
        for i in range(width):
            means[i] += gradient[row * width + i] / float32(n_rows)
    _column_means(gradient, normalized, n_rows, width, projections)
    for row in range(n_rows):
        for i in range(width):
            place = row * width + i
            gradient[place] = scales[i] * (gradient[place] - means[i] - normalized[place] * projections[i])


@helper
def _column_means(left: Any, right: Any, n_rows: int, width: int, means: Any) -> None:
    """The mean of ``left * right`` in each column."""
    share = float32(1) / float32(n_rows)
    clear(means, width)
    for row in range(n_rows):
        for i in range(width):
            means[i] += share * left[row * width + i] * right[row * width + i]
