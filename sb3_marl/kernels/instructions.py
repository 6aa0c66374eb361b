"""Writes loops and vector arithmetic as LLVM instructions."""

from collections.abc import Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from sb3_marl.kernels.vectors import LANES

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Code:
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

    def variable(self) -> ir.Value:
        """A vector that starts at 0, and that LLVM keeps in a register."""
        return cgutils.alloca_once_value(self._builder, _VECTOR(None))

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
        first_pair = self._add_halves(first, second, size=1)
        second_pair = self._add_halves(third, fourth, size=1)
        sums = self._add_halves(first_pair, second_pair, size=2)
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
