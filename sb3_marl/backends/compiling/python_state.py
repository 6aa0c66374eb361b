"""The Python values that traced code may have read, to tell quickly whether any has changed since.

A snapshot starts at the model and at the globals of the user's functions. From each object it goes on to the attributes
whose names that code mentions, and from each container to all its items.
"""

import pickle
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Set
from datetime import date
from functools import cached_property, partial
from itertools import zip_longest
from numbers import Number
from operator import getitem, is_
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.compiling.errors import NotCompilableError
from sb3_marl.backends.compiling.reads import Reads, is_library, is_standard

_PLAIN = (Number, np.generic, str, bytes, type(None), range, slice, th.dtype, th.device)
#: The graph's inputs come from these, so it follows their contents.
_INPUTS = (th.Tensor, th.Generator)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
#: The attributes through which a callable holds values: closures, default arguments, and what it is bound to.
_OF_CALLABLES = frozenset({"__closure__", "cell_contents", "__defaults__", "__kwdefaults__", "__self__", "__func__"})
_OF_WRAPPERS = frozenset({"fget", "func", "args", "keywords"})
#: These attributes of a policy's layers are set in each pass, before they are read.
_SET_IN_EACH_PASS = frozenset({"training", "auxiliary"})
#: These lead from any object to all of the process.
_NEVER = frozenset({"__dict__", "__class__", "__globals__", "__builtins__", "__weakref__"})
_MOST_VALUES = 200_000


class Snapshot:
    """:param function: what is traced, which may be bound to other objects than the model."""

    def __init__(self, model: Any, function: Callable, reads: Reads) -> None:
        self._model = model
        self._function = function
        names = (reads.attributes | _OF_CALLABLES | _OF_WRAPPERS | {"_modules"}) - _NEVER
        # torch's many tables of hooks would be most of a snapshot. ``Hooks`` watches those that matter.
        self._names = frozenset(name for name in names if not (name.startswith("_") and "_hook" in name))
        self._variables = list(reads.variables)
        self._uses_reflection = reads.uses_reflection
        self._walk = self._new_walk()

    def changes(self) -> list[str]:
        """The names of the values that have changed."""
        if self._has_same_objects():
            return []
        # An object may have been replaced by an equal one, as ``learn`` does with the settings.
        walk = self._new_walk()
        for before, now in zip_longest(self._walk.values, walk.values):
            if before != now:
                return [(before or now)[0]]
        self._walk = walk
        return []

    def refusal(self) -> NotCompilableError | None:
        """Why no snapshot can tell that the code would do the same again."""
        return None if self._walk.refusal is None else NotCompilableError(self._walk.refusal)

    def _new_walk(self) -> "_Walk":
        walk = _Walk(self._model, self._names, self._uses_reflection)
        walk.visit("the model", self._model)
        walk.visit("the policy", self._model.policy)
        walk.visit("the update", self._function)
        for namespace, names in self._variables:
            walk.visit_namespace(namespace, names)
        return walk

    def _has_same_objects(self) -> bool:
        """The usual case. These loops run in C, at some 30 nanoseconds for each value."""
        walk = self._walk
        try:
            return (
                list(map(len, walk.containers)) == walk.sizes
                and all(map(is_, map(getitem, walk.holders, walk.keys), walk.items))
                and all(read() == value for read, value in walk.readers)
            )
        except LookupError:
            return False


class _Identity:
    """Equal only for the very same object, which it keeps alive. A tensor's own ``==`` compares its numbers."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _comparable(value: object) -> object:
    """Numbers, strings, arrays and generators count by value, containers by their items, and all else by identity."""
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, _GENERATORS):
        return pickle.dumps(value)  # Its state, to compare. It is never loaded.
    if isinstance(value, list | tuple | dict | set | frozenset | deque):
        return type(value), len(value)
    return _Identity(value)


class _Walk:
    def __init__(self, model: Any, names: Set[str], uses_reflection: bool) -> None:
        #: Every value that was met, with the name of the variable or attribute that led to it.
        self.values: list[tuple[str, object]] = []
        #: For the quick check: the containers with their sizes, ``holders[i][keys[i]] is items[i]``, and for what is
        #: in no dict or list, a function that reads it again.
        self.containers: list[Any] = []
        self.sizes: list[int] = []
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.items: list[object] = []
        self.readers: list[tuple[Callable[[], object], object]] = []
        self.refusal: str | None = None

        self._model = model
        self._layers = {id(layer) for layer in model.policy.modules()}
        self._names = names
        self._uses_reflection = uses_reflection
        self._visited: dict[int, object] = {}

    def visit(self, name: str, value: object) -> None:
        self.values.append((name, _comparable(value)))
        if isinstance(value, (*_PLAIN, *_INPUTS)) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if len(self.values) > _MOST_VALUES:
            self.refusal = f"it reads {name}, among more Python values than can be checked for each update"
        elif isinstance(value, Iterator) or _is_a_clock(value):
            self.refusal = f"it reads {name}, which may give another value each time"
        elif isinstance(value, (np.ndarray, *_GENERATORS)):
            self._watch(partial(_comparable, value))
        elif isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType) and _is_of_a_library(value):
            return
        else:
            self._visit_items(name, value)
            self._visit_attributes(value)

    def visit_namespace(self, namespace: Any, names: Set[str]) -> None:
        self._watch_size(namespace)
        for name in sorted(key for key in namespace if key in names):
            self._visit_item(name, namespace, name)

    def _visit_items(self, name: str, container: object) -> None:
        if isinstance(container, dict):
            self._watch_size(container)
            for key in container:
                self.values.append((name, _comparable(key)))
                self._visit_item(name, container, key)
        elif isinstance(container, list | deque):
            self._watch_size(container)
            for index in range(len(container)):
                self._visit_item(name, container, index)
        elif isinstance(container, tuple):
            for item in container:
                self.visit(name, item)
        elif isinstance(container, set | frozenset):
            self._watch(partial(frozenset, container))
            self.values.append((name, frozenset(container)))

    def _visit_attributes(self, owner: object) -> None:
        classes = owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__
        names = self._names_of(owner)
        if isinstance(owner, type) or any("__dict__" in vars(cls) for cls in classes):
            self.visit_namespace(vars(owner), names)
        for cls in classes:
            if not _is_of_a_library(cls):
                self.visit(cls.__name__, cls)
            if isinstance(owner, type):
                continue
            # Slots, and the attributes of types that are written in C.
            for name in sorted(names & vars(cls).keys()):
                if isinstance(vars(cls)[name], MemberDescriptorType | GetSetDescriptorType):
                    self._visit_slot(name, owner)

    def _names_of(self, owner: Any) -> Set[str]:
        if owner is self._model:
            # The ``Recorder`` notes what is read from the updater.
            return (self._names | (self._model.SETTINGS.keys() if self._uses_reflection else set())) - {"updater"}
        names = self._names - _caches_of(owner)
        if self._uses_reflection and _is_the_users(owner):
            spelled_out = vars(owner) if isinstance(owner, type) else object.__dir__(owner)
            names |= {name for name in spelled_out if not name.startswith("__")}
        return names - _SET_IN_EACH_PASS if id(owner) in self._layers else names

    def _visit_item(self, name: str, holder: Any, key: object) -> None:
        self.holders.append(holder)
        self.keys.append(key)
        self.items.append(holder[key])
        self.visit(name, holder[key])

    def _visit_slot(self, name: str, owner: object) -> None:
        self._watch(lambda: _Identity(_slot(owner, name)))
        self.visit(name, _slot(owner, name))

    def _watch_size(self, container: Any) -> None:
        self.containers.append(container)
        self.sizes.append(len(container))

    def _watch(self, read: Callable[[], object]) -> None:
        self.readers.append((read, read()))


def _caches_of(owner: object) -> set[str]:
    """Our own objects fill these when a plain pass first needs them, with what they could compute again."""
    if not type(owner).__module__.startswith("sb3_marl."):
        return set()
    attributes = (item for cls in type(owner).__mro__ for item in vars(cls).items())
    return {"_full_weights", *(name for name, value in attributes if isinstance(value, cached_property))}


def _slot(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # It is empty.
        return None


def _is_of_a_library(value: Any) -> bool:
    return is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _is_the_users(owner: object) -> bool:
    """A ``SimpleNamespace`` is, but no module or class of Python's own."""
    if isinstance(owner, ModuleType | type):
        return not is_standard(owner.__name__ if isinstance(owner, ModuleType) else owner.__module__)
    return not _is_of_a_library(type(owner))


def _is_a_clock(value: object) -> bool:
    is_of_time = isinstance(value, BuiltinFunctionType) and value.__self__ is time
    return is_of_time or (isinstance(value, type) and issubclass(value, date))
