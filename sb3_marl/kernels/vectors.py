"""The CPU's vectors, and raw memory, for the code that Numba builds."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from sb3_marl.kernels.building import OPTIONS

_WIDE_ADDITION = """
define void @double(<16 x float>* %place) {
    %values = load <16 x float>, <16 x float>* %place
    %sums = fadd <16 x float> %values, %values
    store <16 x float> %sums, <16 x float>* %place
    ret void
}
"""


def lanes_of(triple: str, cpu_name: str, features: str) -> int:
    """The floats in one vector register: 16 with AVX-512, 8 with AVX, and 4 with NEON or SSE.

    A CPU's name implies features, and a list may add or remove some. So this looks at which registers LLVM uses.
    """
    machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, features)
    assembly = machine.emit_assembly(binding.parse_assembly(_WIDE_ADDITION))
    return 16 if "zmm" in assembly else 8 if "ymm" in assembly else 4


LANES = lanes_of(*cpu_target.target_context.codegen().magic_tuple())

#: Decorates a function that kernels call. A product and a sum may become one instruction. Numba's ``fastmath=True``
#: would also let LLVM assume that there is no NaN, and so hide one from the NaN guard.
helper = register_jitable(fastmath={"contract"}, **OPTIONS)
#: The same for a function that sums up a row, which takes vectors only if its terms may be added in any order.
summing_helper = register_jitable(fastmath={"contract", "reassoc"}, **OPTIONS)

FLOATS = types.CPointer(types.float32)
#: What an intrinsic returns: its signature, and a function that writes its instructions.
Intrinsic = tuple[Any, Callable]


@intrinsic
def floats_at(typing_context: Any, address: Any, offset: Any) -> Intrinsic:
    """A pointer to the float that lies ``offset`` floats after ``address``."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.gep(builder.inttoptr(arguments[0], ir.FloatType().as_pointer()), [arguments[1]])

    return FLOATS(types.int64, types.int64), write


@intrinsic
def after(typing_context: Any, pointer: Any, offset: Any) -> Intrinsic:
    """A pointer to the float that lies ``offset`` floats after another."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.gep(arguments[0], [arguments[1]])

    return FLOATS(FLOATS, types.int64), write


@intrinsic
def power_of_two(typing_context: Any, exponent: Any) -> Intrinsic:
    """``2 ** exponent`` for a whole float from -126 to 127, written straight into the result's bits."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        bits = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], bits), bits(127))
        return builder.bitcast(builder.shl(biased, bits(23)), ir.FloatType())

    return types.float32(types.float32), write
