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
_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Name:
    """A class or function, as text."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """What unpickling would get by calling ``function``, and would then give its ``state`` and ``entries``."""

    function: Any
    arguments: tuple
    state: Any = None
    entries: dict = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Name) else "?"


def describe(pickled: bytes) -> Any:
    """Plain values, with a ``Name`` or a ``Call`` for all else."""
    stack, marks, memo = list[Any](), list[int](), dict[int, Any]()

    def take(count: int | None = None) -> list[Any]:
        """The last items, or those since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(pickled):
        match code := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "POP" | "POP_MARK":
                take(1 if code == "POP" else None)
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(code[-1]) if code[-1].isdigit() else None)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = take(1 if code == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = take(2 if code == "SETITEM" else None)
                if isinstance(target := stack[-1], Call):
                    target = target.entries
                target.update(pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) in (str, int))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = take(2) if argument is None else argument.split(" ", 1)
                stack.append(Name(module, name) if type(module) is type(name) is str else None)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(Call(*take(3 if code == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                stack[-1].state = stack.pop()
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

    def _space(self, kind: str, fields: dict[str, Any]) -> spaces.Space:
        def part(name: str, default: Any = None) -> Any:
            return self.value(fields.get(name, default))

        match kind:
            case "Box":
                return spaces.Box(low := part("low"), part("high"), dtype=low.dtype)
            case "Discrete":
                return spaces.Discrete(part("n"), start=part("start", 0))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(part("nvec"), start=part("start"))
            case "MultiBinary":
                return spaces.MultiBinary(part("n"))
            case "Dict":
                return spaces.Dict(list(part("spaces").items()))
        raise CheckpointError(f"it has a {kind} space, which SB3's own policies do not take")


def _numbers(raw: Any, described_dtype: Call) -> np.ndarray:
    dtype = np.dtype(described_dtype.arguments[0]).newbyteorder(described_dtype.state[1])
    if dtype.kind not in "biuf":
        raise CheckpointError("one of its arrays holds something other than numbers")
    return np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="))
