"""The forward and the backward pass of a ``Plan``.

A tile of samples goes through all steps while its activations are in the CPU's cache. The vectors run along the batch,
so weights are read as torch stores them, and no width needs padding. A sample's result does not depend on its batch.
"""

import numpy as np
from numpy import float32

from sb3_marl.kernels.activations import activate, multiply_by_slopes
from sb3_marl.kernels.building import kernel
from sb3_marl.kernels.chains import ADD, ADD_PRODUCT, LAYER_NORM, LINEAR, LOAD, STORE
from sb3_marl.kernels.products import STRIP, add_dot_products, multiply
from sb3_marl.kernels.tiles import add_to_tensor, add_to_tile, clear, normalize, normalize_backward, row_sum
from sb3_marl.kernels.vectors import after, floats_at

#: Columns of a plan's tables: that of a tensor's size among its strides, and that of ``Step.tensor``.
_SIZE = 4
_FIRST_TENSOR = 5
_TABLE = "int64[:, ::1]"
_LIST = "int64[::1]"
_PLAN = f"{_TABLE}, {_LIST}, float32, {_TABLE}"


@kernel(f"void({_PLAN}, {_LIST}, int64, boolean)")
def forward(
    steps: np.ndarray,
    sizes: np.ndarray,
    coefficient: float32,
    strides: np.ndarray,
    addresses: np.ndarray,
    workspace: int,
    keeps_tiles: bool,
) -> None:
    """Write the results to the last tensor. The first four arguments are the plan's.

    :param keeps_tiles: give each tile its own part of the workspace, for a backward pass.
    """
    n_slots, n_columns, batch_size, tile_width, n_rows, padded_columns, _ = sizes
    clear(floats_at(addresses[-1], 0), strides[-1, _SIZE])
    for slot in range(n_slots):
        for first in range(0, n_columns, tile_width):
            n_samples = min(tile_width, n_columns - first)
            width = (n_samples + STRIP - 1) // STRIP * STRIP
            span = first, n_samples, batch_size
            start = n_rows * (slot * padded_columns + first) if keeps_tiles else 0

            for number in range(len(steps)):
                kind, n_inputs, n_outputs, source_row, target_row, own = steps[number]
                source = floats_at(workspace, start + source_row * width)
                target = floats_at(workspace, start + target_row * width)
                tensor = floats_at(addresses[own], slot * strides[own, 0])

                if kind in (LOAD, ADD, ADD_PRODUCT):
                    # The inputs of a product are its second tensor, and have rows of their own.
                    read = own + (kind == ADD_PRODUCT)
                    if kind != ADD:
                        clear(source, n_inputs * width)
                    read_tensor = floats_at(addresses[read], slot * strides[read, 0])
                    add_to_tile(source, n_inputs, width, span, read_tensor, strides[read])

                if kind in (LINEAR, ADD_PRODUCT):
                    bias = floats_at(addresses[own + 1], slot * strides[own + 1, 0])
                    weight = tensor, strides[own, 1], strides[own, 2]
                    shape = n_outputs, n_inputs, width
                    multiply(target, source, shape, weight, (bias, strides[own + 1, 1]), kind == ADD_PRODUCT)
                elif kind == LAYER_NORM:
                    bias = floats_at(addresses[own + 1], slot * strides[own + 1, 0])
                    normalize(source, n_inputs, width, after(target, n_outputs * width))
                    for row in range(n_outputs):
                        gain = tensor[row * strides[own, 1]]
                        shift = bias[row * strides[own + 1, 1]]
                        for i in range(row * width, (row + 1) * width):
                            target[i] = gain * source[i] + shift
                elif kind == STORE:
                    add_to_tensor(source, n_inputs, width, span, tensor, strides[own])
                else:
                    activate(kind, coefficient, source, target, n_outputs * width)


@kernel(f"void({_PLAN}, {_LIST}, int64, {_TABLE}, {_LIST}, int64)")
def backward(
    steps: np.ndarray,
    sizes: np.ndarray,
    coefficient: float32,
    strides: np.ndarray,
    addresses: np.ndarray,
    workspace: int,
    gradient_strides: np.ndarray,
    gradients: np.ndarray,
    scratch: int,
) -> None:
    """Write the gradients whose addresses are not 0. The last of them is given: it is that of the results.

    :param scratch: room for two tiles of any step, and for one more float.
    """
    n_slots, n_columns, batch_size, tile_width, n_rows, padded_columns, most_rows = sizes
    zero = floats_at(scratch, 2 * most_rows * tile_width)
    zero[0] = 0
    # The pass ends at the first step that has a gradient to give.
    first_step = len(steps) - 1
    for index in range(len(gradients) - 2, -1, -1):
        if gradients[index]:
            clear(floats_at(gradients[index], 0), gradient_strides[index, _SIZE])
            while steps[first_step, _FIRST_TENSOR] > index:
                first_step -= 1

    for slot in range(n_slots):
        for first in range(0, n_columns, tile_width):
            n_samples = min(tile_width, n_columns - first)
            width = (n_samples + STRIP - 1) // STRIP * STRIP
            span = first, n_samples, batch_size
            start = n_rows * (slot * padded_columns + first)
            gradient = floats_at(scratch, 0)
            spare = floats_at(scratch, most_rows * tile_width)

            for number in range(len(steps) - 1, first_step - 1, -1):
                kind, n_inputs, n_outputs, source_row, target_row, own = steps[number]
                source = floats_at(workspace, start + source_row * width)
                target = floats_at(workspace, start + target_row * width)
                tensor = floats_at(addresses[own], slot * strides[own, 0])
                tensor_gradient = floats_at(gradients[own], slot * gradient_strides[own, 0])

                if kind in (LINEAR, LAYER_NORM) and gradients[own + 1]:
                    bias_gradient = floats_at(gradients[own + 1], slot * n_outputs)
                    for row in range(n_outputs):
                        bias_gradient[row] += row_sum(after(gradient, row * width), width)

                if kind in (LINEAR, ADD_PRODUCT):
                    if gradients[own]:
                        add_dot_products(tensor_gradient, gradient, source, (n_outputs, n_inputs, width))
                    needs_inputs = number > first_step if kind == LINEAR else gradients[own + 1] != 0
                    if needs_inputs:
                        transposed = tensor, strides[own, 2], strides[own, 1]
                        multiply(spare, gradient, (n_inputs, n_outputs, width), transposed, (zero, 0), False)
                    if kind == LINEAR:
                        gradient, spare = spare, gradient
                elif kind == LAYER_NORM:
                    for row in range(n_outputs):
                        row_gradient = after(gradient, row * width)
                        if gradients[own]:
                            normalized = after(source, row * width)
                            add_dot_products(after(tensor_gradient, row), row_gradient, normalized, (1, 1, width))
                        gain = tensor[row * strides[own, 1]]
                        for i in range(width):
                            row_gradient[i] *= gain
                    normalize_backward(gradient, source, n_inputs, width, after(target, n_outputs * width), spare)
                elif kind == STORE:
                    clear(gradient, n_inputs * width)
                    add_to_tile(gradient, n_inputs, width, span, tensor_gradient, gradient_strides[own])
                else:
                    multiply_by_slopes(kind, coefficient, source, target, gradient, n_outputs * width)

                read = own + (kind == ADD_PRODUCT)
                if kind in (LOAD, ADD, ADD_PRODUCT) and gradients[read]:
                    read_gradient = floats_at(gradients[read], slot * gradient_strides[read, 0])
                    tile = spare if kind == ADD_PRODUCT else gradient
                    add_to_tensor(tile, n_inputs, width, span, read_gradient, gradient_strides[read])
