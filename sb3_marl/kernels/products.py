"""The two matrix products of an MLP, with their sums held in vector registers.

Numba cannot be made to keep a block of sums in registers, so these are written as LLVM instructions. A *tile* is a
dense ``[rows, width]`` matrix of floats, with a column for each sample. Its width is a multiple of ``STRIP``.
"""

from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_marl.kernels.instructions import Code
from sb3_marl.kernels.vectors import FLOATS, LANES, Intrinsic

#: A block has 12 vectors of sums at most. With their factors, they fill the 16 registers that AVX2 has.
_VECTORS_PER_STRIP = 2
_ROWS_PER_BLOCK = (6, 4, 1)
_LEFT_ROWS_PER_BLOCK = (3, 1)
_RIGHT_ROWS_PER_BLOCK = (4, 1)
#: The samples that go through a product together.
STRIP = _VECTORS_PER_STRIP * LANES


@intrinsic
def multiply(
    typing_context: Any, outputs: Any, inputs: Any, shape: Any, weight: Any, bias: Any, adds: Any
) -> Intrinsic:
    """``outputs = weight @ inputs + bias``, for two tiles. With swapped strides, it passes a gradient back.

    :param shape: the rows of the outputs, those of the inputs, and the width of both.
    :param weight: a pointer, the stride of the outputs and that of the inputs.
    :param bias: a pointer and its stride.
    :param adds: start from the outputs as they are, and not from the bias.
    """

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        outputs, inputs, shape, weight, bias, adds = arguments
        n_outputs, n_inputs, width = cgutils.unpack_tuple(builder, shape)
        weights, output_stride, input_stride = cgutils.unpack_tuple(builder, weight)
        biases, bias_stride = cgutils.unpack_tuple(builder, bias)
        code = Code(builder)
        row_offsets = [None, *(code.in_register(output_stride, row) for row in range(1, max(_ROWS_PER_BLOCK)))]

        for strip in code.blocks(width, [STRIP]):
            columns = strip[::LANES]
            for rows in code.blocks(n_outputs, _ROWS_PER_BLOCK):
                places = [[code.place(outputs, row, width, column) for column in columns] for row in rows]
                sums = [[code.variable() for _ in columns] for _ in rows]
                with builder.if_else(adds) as (from_outputs, from_bias):
                    with from_outputs:
                        for place, total in zip(chain(*places), chain(*sums), strict=True):
                            builder.store(code.load(place), total)
                    with from_bias:
                        for row, row_sums in zip(rows, sums, strict=True):
                            for total in row_sums:
                                builder.store(code.broadcast(code.place(biases, row, bias_stride)), total)

                first_row = code.place(weights, rows[0], output_stride)
                for (unit,) in code.blocks(n_inputs, [1]):
                    values = [code.load(code.place(inputs, unit, width, column)) for column in columns]
                    for offset, row_sums in zip(row_offsets, sums, strict=False):
                        factor = code.broadcast(code.place(first_row, unit, input_stride, offset))
                        for total, value in zip(row_sums, values, strict=True):
                            code.add_product(total, factor, value)
                for place, total in zip(chain(*places), chain(*sums), strict=True):
                    code.store(place, builder.load(total))

    index = types.int64
    strided = types.Tuple([FLOATS, index, index]), types.Tuple([FLOATS, index])
    return types.void(FLOATS, FLOATS, types.UniTuple(index, 3), *strided, types.boolean), write


@intrinsic
def add_dot_products(typing_context: Any, results: Any, left: Any, right: Any, shape: Any) -> Intrinsic:
    """``results += left @ right.T``, for two tiles and a dense matrix. This is the gradient of a layer's weights.

    :param shape: the rows of the left tile, those of the right one, and the width of both.
    """

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        results, left, right, shape = arguments
        n_left, n_right, width = cgutils.unpack_tuple(builder, shape)
        code = Code(builder)

        for left_rows in code.blocks(n_left, _LEFT_ROWS_PER_BLOCK):
            for right_rows in code.blocks(n_right, _RIGHT_ROWS_PER_BLOCK):
                sums = [[code.variable() for _ in right_rows] for _ in left_rows]
                for columns in code.blocks(width, [LANES]):
                    left_values = [code.load(code.place(left, row, width, columns[0])) for row in left_rows]
                    for number, row in enumerate(right_rows):
                        right_value = code.load(code.place(right, row, width, columns[0]))
                        for row_sums, left_value in zip(sums, left_values, strict=True):
                            code.add_product(row_sums[number], left_value, right_value)
                for row, row_sums in zip(left_rows, sums, strict=True):
                    totals = code.sum_lanes([builder.load(total) for total in row_sums])
                    place = code.place(results, row, n_right, right_rows[0])
                    code.store(place, builder.fadd(code.load(place, totals.type), totals))

    return types.void(FLOATS, FLOATS, FLOATS, types.UniTuple(types.int64, 3)), write
