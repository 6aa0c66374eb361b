"""The two matrix products of an MLP, with their sums held in vector registers.

Numba cannot be made to keep a block of sums in registers, so these are written as LLVM instructions. A *tile* is a
dense ``[rows, width]`` matrix of floats, with a column for each sample. Its width is a multiple of ``STRIP``.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_marl.kernels.vectors import FLOATS, LANES, Intrinsic

#: A block has 12 vectors of sums at most. With their factors, they fill the 16 registers that AVX2 has.
_VECTORS_PER_STRIP = 2
_ROWS_PER_BLOCK = (6, 4, 1)
_LEFT_ROWS_PER_BLOCK = (3, 1)
_RIGHT_ROWS_PER_BLOCK = (4, 1)
#: The samples that go through a product together.
STRIP = _VECTORS_PER_STRIP * LANES

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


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
        code = _Code(builder)
        row_offsets = [None, *(code.in_register(output_stride, row) for row in range(1, max(_ROWS_PER_BLOCK)))]

        for strip in code.blocks(width, [STRIP]):
            columns = strip[::LANES]
            for rows in code.blocks(n_outputs, _ROWS_PER_BLOCK):
                places = [[code.place(outputs, row, width, column) for column in columns] for row in rows]
                sums = [[code.variable(_VECTOR(None)) for _ in columns] for _ in rows]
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
        code = _Code(builder)

        for left_rows in code.blocks(n_left, _LEFT_ROWS_PER_BLOCK):
            for right_rows in code.blocks(n_right, _RIGHT_ROWS_PER_BLOCK):
                sums = [[code.variable(_VECTOR(None)) for _ in right_rows] for _ in left_rows]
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


class _Code:
    """Writes instructions. A Python loop repeats them in the code, while ``blocks`` writes a loop that the CPU runs."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def blocks(self, count: ir.Value, sizes: Sequence[int]) -> Iterator[list[ir.Value]]:
        """Loop over ``range(count)`` in blocks of the first size, then over the rest in blocks of the next size."""
        builder = self._builder
        start = _INDEX(0)
        for size in sizes:
            n_blocks = builder.udiv(builder.sub(count, start), _INDEX(size))
            with cgutils.for_range(builder, n_blocks) as loop:
                first = builder.add(start, builder.mul(loop.index, _INDEX(size)))
                yield [builder.add(first, _INDEX(number)) for number in range(size)]
                last_block = builder.block
            self._forbid_unrolling(last_block.terminator)
            start = builder.add(start, builder.mul(n_blocks, _INDEX(size)))

    def _forbid_unrolling(self, branch_back: ir.Instruction) -> None:
        """Unrolled, the loops run out of registers, and take longer to build."""
        module = self._builder.module
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = loop, module.add_metadata(["llvm.loop.unroll.disable"])  # LLVM wants a loop to name itself.
        branch_back.set_metadata("llvm.loop", loop)

    def place(self, matrix: ir.Value, row: ir.Value, stride: ir.Value, column: ir.Value | None = None) -> ir.Value:
        start = self._builder.gep(matrix, [self._builder.mul(row, stride)])
        return start if column is None else self._builder.gep(start, [column])

    def in_register(self, stride: ir.Value, factor: int) -> ir.Value:
        """``stride * factor``, hidden from LLVM, which would else add up the strides anew in the innermost loop."""
        product = self._builder.mul(stride, _INDEX(factor))
        return self._builder.asm(ir.FunctionType(_INDEX, [_INDEX]), "", "=r,0", [product], side_effect=False)

    def variable(self, value: ir.Value) -> ir.Value:
        """LLVM turns it into a register."""
        return cgutils.alloca_once_value(self._builder, value)

    def load(self, place: ir.Value, vector: ir.VectorType = _VECTOR) -> ir.Value:
        return self._builder.load(self._builder.bitcast(place, vector.as_pointer()), align=4)

    def store(self, place: ir.Value, values: ir.Value) -> None:
        self._builder.store(values, self._builder.bitcast(place, values.type.as_pointer()), align=4)

    def broadcast(self, place: ir.Value) -> ir.Value:
        """A vector with this float in every lane."""
        first = self._builder.insert_element(_VECTOR(ir.Undefined), self._builder.load(place), _LANE(0))
        return self._shuffle(first, first, [0] * LANES)

    def add_product(self, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
        product = self._builder.fmul(left, right, flags=["contract"])
        self._builder.store(self._builder.fadd(self._builder.load(total), product, flags=["contract"]), total)

    def sum_lanes(self, vectors: list[ir.Value]) -> ir.Value:
        """A short vector that holds the sum of each of one or four vectors."""
        if len(vectors) == 1:
            return self._pick(self.sum_lanes(vectors * 4), [0])
        first, second, third, fourth = vectors
        # After two rounds, every run of four lanes holds a part of each vector's sum.
        sums = self._add_halves(
            self._add_halves(first, second, size=1), self._add_halves(third, fourth, size=1), size=2
        )
        while sums.type.count > 4:
            half = sums.type.count // 2
            low = self._pick(sums, range(half))
            sums = self._builder.fadd(low, self._pick(sums, range(half, 2 * half)))
        return sums

    def _add_halves(self, left: ir.Value, right: ir.Value, size: int) -> ir.Value:
        """In each run of four lanes, add each vector's two halves, and interleave those sums in pieces of this size."""
        pattern = (0, LANES, 1, LANES + 1) if size == 1 else (0, 1, LANES, LANES + 1)
        low = [run + lane for run in range(0, LANES, 4) for lane in pattern]
        high = [lane + 2 for lane in low]
        return self._builder.fadd(self._shuffle(left, right, low), self._shuffle(left, right, high))

    def _pick(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self._shuffle(vector, vector, lanes)

    def _shuffle(self, left: ir.Value, right: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """A vector of these lanes. Those of the right vector are numbered after those of the left one."""
        return self._builder.shuffle_vector(left, right, ir.VectorType(_LANE, len(lanes))(list(lanes)))
