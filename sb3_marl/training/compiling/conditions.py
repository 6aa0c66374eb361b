"""What Python decided while an update was traced. Its graph is only right for as long as all of that still holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
import torch as th

_Answer = TypeVar("_Answer")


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
        self._attributes: dict[str, _Condition] = {}
        self._is_recording = False

    def hold(self) -> bool:
        return all(condition.holds() for condition in (*self._answers, *self._attributes.values()))

    def changed_attributes(self) -> list[str]:
        return [name for name, condition in self._attributes.items() if not condition.holds()]

    def ask(self, question: Callable[[], _Answer]) -> _Answer:
        answer = question()
        self._answers.append(_Condition(question, answer))
        return answer

    def note_read(self, owner: object, name: str) -> None:
        if self._is_recording:
            with self.paused():
                self._attributes.setdefault(name, _Condition(partial(getattr, owner, name), getattr(owner, name)))

    @contextmanager
    def recording_reads_of(self, model: object) -> Iterator[None]:
        """Without this, a setting that a callback changes would keep its old value in the graph."""
        read = type(model).__getattribute__
        names = vars(model).keys() - {"updater"}

        def read_and_note(owner: object, name: str) -> object:
            if owner is model and name in names:
                self.note_read(model, name)
            return read(owner, name)

        self._is_recording = True
        with patch.object(type(model), "__getattribute__", read_and_note):
            yield
        self._is_recording = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_recording = self._is_recording
        self._is_recording = False
        yield
        self._is_recording = was_recording
