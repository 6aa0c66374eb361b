"""The key of a graph: the Python values that the traced code may have read, such as settings and users' numbers.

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
from operator import attrgetter, call, getitem, is_
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.compiling import NotCompilableError
from sb3_marl.backends.compiling.reads import Reads, is_library, is_standard
from sb3_marl.backends.protocols import Learner

_PLAIN = (Number, np.generic, str, bytes, type(None), range, slice, th.dtype, th.device)
#: These feed the graph's inputs, so the graph follows their contents.
_INPUTS = (th.Tensor, th.Generator)
_MUTABLE = (np.ndarray, set, np.random.Generator, np.random.RandomState, random.Random)
#: The attributes through which a module, a function, a method, a property or a partial holds values.
_ALWAYS = {"_modules", "_parameters", "_buffers", "__closure__", "cell_contents", "__defaults__", "__kwdefaults__"}
_ALWAYS |= {"__self__", "__func__", "fget", "func", "args", "keywords"}
#: These lead from any object to all of the process.
_NEVER = {"__dict__", "__class__", "__globals__", "__builtins__", "__weakref__"}
#: These attributes of a policy's layers are set in each pass, before they are read.
_SET_IN_EACH_PASS = {"training", "auxiliary"}
#: These attributes of the updater are set by each update, or by tracing it. They are no inputs.
_SET_BY_UPDATES = {"backend", "losses", "metrics"}
_MOST_VALUES = 200_000


def snapshot_of_run(model: Learner, function: Callable, run: Callable[[], object]) -> "Snapshot":
    """Call ``run``, and take a snapshot of what it has read.

    :param function: the function within ``run`` that matters. It may be bound to other objects than the model.
    """
    earlier: list[Snapshot] = []
    reads = Reads(before_new_code=lambda: earlier.append(Snapshot(model, function, reads)))
    with reads.recording():
        run()
    snapshot = Snapshot(model, function, reads)
    if snapshot.refusal or reads.opens_files:
        raise NotCompilableError(snapshot.refusal or "it opens a file")
    snapshot.side_effect = next(filter(None, map(Snapshot.changed, earlier)), None)
    return snapshot


class Snapshot:
    def __init__(self, model: Learner, function: Callable, reads: Reads) -> None:
        #: The name of a value that the traced code has itself changed. A graph would leave that step out.
        self.side_effect: str | None = None
        #: Why no snapshot can tell that the code would do the same again.
        self.refusal: str | None = None
        self._model = model
        self._function = function
        # torch's many tables of hooks would be most of a snapshot. ``Hooks`` watches those that matter.
        names = (reads.attributes | _ALWAYS) - _NEVER
        self._names = {name for name in names if not (name.startswith("_") and "_hook" in name)}
        self._variables = list(reads.variables)
        self._uses_reflection = reads.uses_reflection
        self._walk()
        self._first_values = self._values

    def changed(self) -> str | None:
        """The name of a value that has changed. Usually none has, which takes some 30 nanoseconds a value to see."""
        if self.side_effect or (self._values is self._first_values and self._has_same_objects()):
            return self.side_effect
        # An object may have been replaced by an equal one, as ``learn`` does with the settings.
        self._walk()
        for before, now in zip_longest(self._first_values, self._values):
            if before != now:
                return str((before or now)[0])
        self._first_values = self._values
        return None

    def _has_same_objects(self) -> bool:
        """Each pass over the values runs within C."""
        try:
            has_same_items = all(map(is_, map(getitem, self._containers, self._keys), self._items))
        except LookupError:
            return False
        return (
            has_same_items
            and list(map(len, self._sized)) == self._sizes
            and all(map(is_, map(call, self._attribute_readers), self._attributes))
            and list(map(_comparable, self._mutables)) == self._contents
        )

    def _walk(self) -> None:
        #: Every value that was met, with the name of the variable or attribute that led to it.
        self._values: list[tuple[str, object]] = []
        #: For the quick check: containers and namespaces, with a key and the object that must still be under it.
        self._containers: list[Any] = []
        self._keys: list[object] = []
        self._items: list[object] = []
        #: The same for attributes that are in no namespace.
        self._attribute_readers: list[Callable[[], object]] = []
        self._attributes: list[object] = []
        #: What must keep its length, and what must keep its contents.
        self._sized: list[Any] = []
        self._mutables: list[object] = []
        self._visited: dict[int, object] = {}
        self._layers = {id(layer) for layer in self._model.policy.modules()}
        self._visit("the model", self._model)
        self._visit("the policy", self._model.policy)
        self._visit("the updater", self._model.updater)
        self._visit("the update", self._function)
        for namespace, names in self._variables:
            self._visit_namespace(namespace, names)
        self._sizes = list(map(len, self._sized))
        self._contents = list(map(_comparable, self._mutables))

    def _follow_item(self, name: str, container: Any, key: object) -> None:
        self._containers.append(container)
        self._keys.append(key)
        self._items.append(container[key])
        self._visit(name, self._items[-1])

    def _follow_attribute(self, owner: object, name: str) -> None:
        self._attribute_readers.append(partial(_attribute_or_none, owner, name))
        self._attributes.append(_attribute_or_none(owner, name))
        self._visit(name, self._attributes[-1])

    def _visit(self, name: str, value: object) -> None:
        self._values.append((name, _comparable(value)))
        if isinstance(value, _PLAIN + _INPUTS) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if len(self._values) > _MOST_VALUES:
            self.refusal = f"it reads {name}, among more Python values than can be checked for each update"
        elif isinstance(value, Iterator) or _is_a_clock(value):
            self.refusal = f"it reads {name}, which may give another value each time"
        elif isinstance(value, _MUTABLE):
            self._mutables.append(value)
        elif not (isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType) and _is_librarys(value)):
            self._visit_items(name, value)
            self._visit_attributes(value)

    def _visit_namespace(self, namespace: Any, names: Set[str]) -> None:
        self._sized.append(namespace)
        for name in sorted(key for key in namespace if key in names):
            self._follow_item(name, namespace, name)

    def _visit_items(self, name: str, container: object) -> None:
        if isinstance(container, tuple):
            for item in container:
                self._visit(name, item)
        elif isinstance(container, dict | list | deque):
            self._sized.append(container)
            for key in container if isinstance(container, dict) else range(len(container)):
                self._values.append((name, _comparable(key)))
                self._follow_item(name, container, key)

    def _visit_attributes(self, owner: object) -> None:
        is_class = isinstance(owner, type)
        classes = owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__
        names = self._names_of(owner)
        if is_class or any("__dict__" in vars(cls) for cls in classes):
            self._visit_namespace(vars(owner), names)
        for cls in classes:
            if not _is_librarys(cls):
                self._visit(cls.__name__, cls)
            for name in [] if is_class else sorted(names & vars(cls).keys()):
                if _is_computed_in_c(vars(cls)[name]):
                    self._follow_attribute(owner, name)

    def _names_of(self, owner: Any) -> Set[str]:
        if owner is self._model:
            return self._names | (owner.SETTINGS.keys() if self._uses_reflection else set())
        if owner is self._model.updater:
            return self._names - _SET_BY_UPDATES
        names = self._names - _caches_of(owner)
        if self._uses_reflection and _is_the_users(owner):
            spelled_out = vars(owner) if isinstance(owner, type) else object.__dir__(owner)
            names |= {name for name in spelled_out if not name.startswith("__")}
        return names - _SET_IN_EACH_PASS if id(owner) in self._layers else names


def _comparable(value: object) -> object:
    """Numbers, strings, arrays, sets and generators count by value, containers by their items, and all else by id."""
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, _MUTABLE):
        return pickle.dumps(value)  # A generator's state, to compare. It is never loaded.
    if isinstance(value, list | tuple | dict | deque):
        return type(value), len(value)
    return id(value), value  # Holding the object keeps its id from being reused. Its own ``==`` is never reached.


def _caches_of(owner: object) -> set[str]:
    """Our own objects fill these when an eager pass first needs them, with what they could compute again."""
    if not type(owner).__module__.startswith("sb3_marl."):
        return set()
    attributes = (item for cls in type(owner).__mro__ for item in vars(cls).items())
    return {name for name, value in attributes if isinstance(value, cached_property)}


def _is_computed_in_c(descriptor: object) -> bool:
    """A slot, an attribute of a C type, or ``property(attrgetter(...))``. No bytecode tells what these read."""
    if isinstance(descriptor, property):
        return isinstance(descriptor.fget, attrgetter)
    return isinstance(descriptor, MemberDescriptorType | GetSetDescriptorType)


def _attribute_or_none(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell of a closure.
        return None


def _is_librarys(value: Any) -> bool:
    return is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _is_the_users(owner: object) -> bool:
    """A ``SimpleNamespace`` is, but no module or class of Python's own."""
    if isinstance(owner, ModuleType | type):
        return not is_standard(owner.__name__ if isinstance(owner, ModuleType) else owner.__module__)
    return not _is_librarys(type(owner))


def _is_a_clock(value: object) -> bool:
    is_of_time = isinstance(value, BuiltinFunctionType) and value.__self__ is time
    return is_of_time or (isinstance(value, type) and issubclass(value, date))
