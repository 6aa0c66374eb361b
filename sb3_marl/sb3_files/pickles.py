"""Reads a pickle as a description of what it would do. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.storage.archive import CheckpointError

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
#: Opcodes that push their own argument are told by these parts of their names.
_LITERALS = ("INT", "FLOAT", "UNICODE", "STRING", "BYTES", "BYTEARRAY", "LONG1", "LONG4")
#: How many items an opcode takes from the stack. Those that are not listed take all since the last mark.
_N_OPERANDS = {
    "POP": 1,
    "APPEND": 1,
    "SETITEM": 2,
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "STACK_GLOBAL": 2,
    "REDUCE": 2,
    "NEWOBJ": 2,
    "NEWOBJ_EX": 3,
}
_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Name:
    """A class or function, as text."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """What unpickling would get by calling ``function``, and would then give its ``state`` and ``entries``."""

    function: object
    arguments: tuple
    state: Any = None
    entries: dict = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Name) else "?"


def describe(pickled: bytes) -> Any:
    """Follow a pickle's stack machine. Return plain values as they are, and a ``Name`` or a ``Call`` for all else."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, object] = {}

    def pop_operands(code: str) -> list[Any]:
        start = len(stack) - _N_OPERANDS[code] if code in _N_OPERANDS else marks.pop()
        operands = stack[start:]
        del stack[start:]
        return operands

    for opcode, argument, _ in pickletools.genops(pickled):
        code = opcode.name
        match code:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "POP" | "POP_MARK":
                pop_operands(code)
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_operands(code)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop_operands(code)
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = pop_operands(code)
                entries = stack[-1].entries if isinstance(stack[-1], Call) else stack[-1]
                # Other keys are dropped, since hashing a deeply nested tuple can be very slow.
                pairs = zip(items[::2], items[1::2], strict=True)
                entries.update((key, value) for key, value in pairs if type(key) in (str, int))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = pop_operands(code) if argument is None else argument.split(" ", 1)
                stack.append(Name(module, name) if type(module) is str and type(name) is str else None)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = pop_operands(code)
                stack.append(Call(function, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            case _ if any(part in code for part in _LITERALS):
                stack.append(argument)
            case _:
                raise CheckpointError(f"one of its pickles has the instruction {code}, which SB3 does not write")
    return stack[-1]


class Rebuilder:
    """Makes arrays and spaces of their descriptions. Names and other calls stay as they are."""

    def __init__(self) -> None:
        self._n_parts = 0

    def value(self, described: Any) -> Any:
        # A pickle can refer to one part many times, or to itself.
        self._n_parts += 1
        if self._n_parts > _MOST_PARTS:
            raise CheckpointError(f"one of its pickles has more than the limit of {_MOST_PARTS:,} parts")
        match described:
            case list() | tuple():
                return [self.value(item) for item in described]
            case dict(entries) | Call(name="OrderedDict", entries=dict(entries)):
                return {key: self.value(item) for key, item in entries.items()}
            case Call(name="_reconstruct", state=(_, shape, dtype, fortran, raw)):
                return _numbers(raw, dtype).reshape(shape, order="F" if fortran else "C")
            case Call(name="_frombuffer", arguments=(raw, dtype, shape, order, *_)):
                return _numbers(raw, dtype).reshape(shape, order=order)
            case Call(name="scalar", arguments=(dtype, raw)):
                return _numbers(raw, dtype).item()
            case Call(function=Name(module=module), state=dict(fields)) if ".spaces." in module:
                return self._space(described.name, fields)
        return described

    def _space(self, kind: str, fields: dict[str, object]) -> spaces.Space:
        def part(name: str, default: object = None) -> Any:
            return self.value(fields.get(name, default))

        match kind:
            case "Box":
                low = part("low")
                return spaces.Box(low, part("high"), dtype=low.dtype)
            case "Discrete":
                return spaces.Discrete(part("n"), start=part("start", 0))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(part("nvec"), start=part("start"))
            case "MultiBinary":
                return spaces.MultiBinary(part("n"))
            case "Dict":
                return spaces.Dict(list(part("spaces").items()))
        raise CheckpointError(f"it has a {kind} space, which SB3's own policies do not take")


def _numbers(raw: bytes, described_dtype: Call) -> np.ndarray:
    dtype = np.dtype(described_dtype.arguments[0]).newbyteorder(described_dtype.state[1])
    if dtype.kind not in "biuf":
        raise CheckpointError("one of its arrays holds something other than numbers")
    return np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="))
