"""What Python decided while a graph was traced. The graph is only right for as long as all of that still holds."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
import torch as th
from torch import nn
from torch.utils import _pytree as pytree

_Answer = TypeVar("_Answer")
_MISSING = object()


class _Condition(NamedTuple):
    question: Callable[[], object]
    answer: object

    def holds(self) -> bool:
        now = self.question()
        return now is self.answer or (not isinstance(now, th.Tensor | np.ndarray) and now == self.answer)


class Conditions:
    def __init__(self) -> None:
        #: The answers of the updater, which are meant to vary, and the attributes that were read, which are not.
        self._answers: list[_Condition] = []
        self._attributes: dict[tuple[int, str], _Condition] = {}
        self._is_recording = False

    def hold(self) -> bool:
        return all(condition.holds() for condition in (*self._answers, *self._attributes.values()))

    def changed_attributes(self) -> list[str]:
        return [name for (_, name), condition in self._attributes.items() if not condition.holds()]

    def ask(self, question: Callable[[], _Answer]) -> _Answer:
        answer = question()
        self._answers.append(_Condition(question, answer))
        return answer

    def note_read(self, owner: object, name: str) -> None:
        if not self._is_recording:
            return
        with self.paused():
            value = getattr(owner, name)
        if type(value) in (dict, list):  # It may be edited in place, so its containers are copied.
            value = pytree.tree_map(lambda leaf: leaf, value)
        self._attributes.setdefault((id(owner), name), _Condition(partial(getattr, owner, name), value))

    @contextmanager
    def recording_reads_of(self, model: object) -> Iterator[None]:
        """Without this, a setting or a layer's number that a callback changes would keep its old value in the graph."""

        def is_setting(owner: object, name: str) -> bool:
            if owner is not model or name == "updater" or name.startswith("__"):
                return False
            # Methods and properties are no values. What they read is noted in its turn.
            found = inspect.getattr_static(model, name, _MISSING)
            return found is not _MISSING and (name in vars(model) or not hasattr(found, "__get__"))

        self._is_recording = True
        with self._noting_reads(type(model), is_setting), self._noting_reads(nn.Module, _is_number_of_a_layer):
            yield
        self._is_recording = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_recording = self._is_recording
        self._is_recording = False
        yield
        self._is_recording = was_recording

    @contextmanager
    def _noting_reads(self, owners: type, matters: Callable[[object, str], bool]) -> Iterator[None]:
        read = owners.__getattribute__

        def read_and_note(owner: object, name: str) -> object:
            if matters(owner, name):
                self.note_read(owner, name)
            return read(owner, name)  # type: ignore[call-arg,arg-type]

        with patch.object(owners, "__getattribute__", read_and_note):
            yield


def layouts_of(tensors: Sequence[th.Tensor]) -> tuple[tuple[int, ...], ...]:
    """Kernels trust these, and assigning to a weight's ``data`` can change them."""
    return tuple(map(th.Tensor.stride, tensors))


def _is_number_of_a_layer(layer: object, name: str) -> bool:
    """Such as a dropout rate or a temperature. The numbers of our own layers never change."""
    if name == "training" or type(layer).__module__.startswith("sb3_marl."):
        return False
    return isinstance(inspect.getattr_static(layer, name, None), Number)
