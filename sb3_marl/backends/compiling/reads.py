"""Finds the names that traced code reads, from the bytecode of each function that runs.

It listens through ``sys.settrace``, as a debugger does. That is for one thread, and changes no class.
"""

import dis
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

#: Their globals and classes are taken never to change. Any other package's code counts as the user's.
_LIBRARIES = frozenset(
    {"sb3_marl", "stable_baselines3", "gymnasium", "torch", "numpy", "typing_extensions", "builtins"}
)
#: The modules of those libraries that read the attributes of a model and its layers.
_READERS = ("sb3_marl.", "stable_baselines3.", "torch.nn.modules.")
#: But for ``max_grad_norm``, what these read reaches a graph in other ways: as inputs, or as the updater's answers.
_MACHINERY = ("sb3_marl.backends.", "sb3_marl.kernels.", "sb3_marl.training.updater")
#: What these call has no part in the result, such as a log's handler or a module that is being imported.
_ASIDES = frozenset({"importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "weakref"})
#: With one of these, code can read an attribute whose name it does not spell out.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter"})


def is_library(module: object) -> bool:
    return _package_of(module) in _LIBRARIES


def is_standard(module: object) -> bool:
    # The methods of a named tuple are generated, in a module of their own.
    return _package_of(module) in sys.stdlib_module_names or str(module).startswith("namedtuple_")


class Reads:
    """What the functions that have run so far may have read. It errs on the side of too much.

    :param before_new_code: called before a function of the user's runs for the first time, once its names are added.
    """

    def __init__(self, before_new_code: Callable[[], None]) -> None:
        #: Names of attributes, of whichever object.
        self.attributes: set[str] = set()
        #: The globals and the imports of the user's functions: each namespace, with the names that are read from it.
        self.variables: list[tuple[dict[str, object], frozenset[str]]] = []
        #: Whether the user's code computes names of attributes, and whether it opens a file.
        self.uses_reflection = False
        self.opens_files = False
        self._before_new_code = before_new_code
        # By id, since equal code may have other globals.
        self._seen: dict[int, CodeType] = {}
        self._of_the_user: set[int] = set()
        self._outer_frames: set[FrameType] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.gettrace()
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        sys.settrace(self._hear_call)
        try:
            # In a thread of its own, the backward pass of a user's autograd function would go unheard.
            with th.autograd.set_multithreading_enabled(False), _DeafWithinOperators():
                yield
        finally:
            sys.settrace(before)
            self._outer_frames = set()

    def _hear_call(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        key = id(code)
        if key in self._seen:
            return
        module = _module_of(frame)
        if is_standard(module):
            # Such as ``os.environ.get``. Only the calls that the user's code makes count, and not the tracer's own.
            if frame.f_back and id(frame.f_back.f_code) in self._of_the_user and not self._is_aside(frame):
                self._seen[key] = code
                self._of_the_user.add(key)
                self.attributes.update(code.co_names)
                self.opens_files |= "open" in code.co_names
        elif is_library(module):
            self._seen[key] = code
            if module.startswith(_MACHINERY):
                self.attributes.update({"max_grad_norm"} & set(code.co_names))
            elif module.startswith(_READERS):
                self.attributes.update(code.co_names, [code.co_name])
        elif not self._is_aside(frame):
            self._seen[key] = code
            self._of_the_user.add(key)
            self._add_users_code(code, frame.f_globals)
            self._before_new_code()

    def _add_users_code(self, code: CodeType, namespace: dict[str, object]) -> None:
        instructions = list(dis.get_instructions(code))
        global_names = frozenset(step.argval for step in instructions if step.opname.endswith("_GLOBAL"))
        imports = frozenset(_package_of(step.argval) for step in instructions if step.opname == "IMPORT_NAME")
        self.variables.append((namespace, global_names))
        if imports:
            self.variables.append((sys.modules, imports))  # type: ignore[arg-type]
        strings = [constant for constant in code.co_consts if isinstance(constant, str)]
        self.attributes.update(code.co_names, strings, [code.co_name])
        self.uses_reflection |= not _REFLECTION.isdisjoint(code.co_names)
        self.opens_files |= "open" in global_names

    def _is_aside(self, frame: FrameType) -> bool:
        frames = (caller for caller, _ in traceback.walk_stack(frame))
        calls = takewhile(lambda caller: caller not in self._outer_frames, frames)
        return any(_package_of(_module_of(call)) in _ASIDES or _is_for_garbage(call.f_code) for call in calls)


class _DeafWithinOperators(TorchDispatchMode):
    """The tracer makes thousands of calls for each operator. Listening to those would make it three times as slow."""

    def __torch_dispatch__(
        self, operator: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> Any:
        listener = sys.gettrace()
        sys.settrace(None)
        try:
            return operator(*args, **(kwargs or {}))
        finally:
            sys.settrace(listener)


def _is_for_garbage(code: CodeType) -> bool:
    """Whether the garbage collector calls this, which it may do in the middle of any function."""
    return code.co_name == "__del__" or any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
