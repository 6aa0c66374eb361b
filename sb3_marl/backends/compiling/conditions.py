"""What Python decided while a graph was traced. The graph is only right for as long as all of that still holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from torch.nn.modules import module as torch_modules

from sb3_marl.backends.compiling.errors import NotCompilableError
from sb3_marl.backends.compiling.python_state import Snapshot
from sb3_marl.backends.compiling.reads import Reads

_Answer = TypeVar("_Answer")
_KINDS_OF_HOOK = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


class _Condition(NamedTuple):
    question: Callable[[], object]
    answer: object

    def holds(self) -> bool:
        now = self.question()
        return now is self.answer or (not isinstance(now, th.Tensor | np.ndarray) and now == self.answer)


class Conditions:
    """:param function: what is traced."""

    def __init__(self, model: Any, function: Callable) -> None:
        #: The name of a value that the traced code has itself changed. A graph would leave that step out.
        self.side_effect: str | None = None
        self._model = model
        self._function = function
        #: The answers of the updater, which are meant to vary, and by name the values that are not.
        self._answers: list[_Condition] = []
        self._values: list[tuple[str, _Condition]] = []
        self._reads = Reads(self._take_snapshot)
        self._snapshots: list[Snapshot] = []

    def hold(self) -> bool:
        return all(condition.holds() for condition in self._answers) and not self.changed_names()

    def changed_names(self) -> list[str]:
        if self.side_effect is not None:
            return [self.side_effect]
        return [name for name, condition in self._values if not condition.holds()] + self._snapshots[-1].changes()

    def ask(self, question: Callable[[], _Answer]) -> _Answer:
        answer = question()
        self._answers.append(_Condition(question, answer))
        return answer

    def expect_constant(self, name: str, read: Callable[[], object]) -> None:
        self._values.append((name, _Condition(read, read())))

    @contextmanager
    def recording_reads(self) -> Iterator[None]:
        """Without this, a setting or a global that a callback changes would keep its old value in the graph."""
        # In a thread of its own, the backward pass of a user's autograd function would go unheard.
        with th.autograd.set_multithreading_enabled(False), self._reads.recording():
            yield
        self.side_effect = next((name for snapshot in self._snapshots for name in snapshot.changes()), None)
        self._snapshots = [Snapshot(self._model, self._function, self._reads)]
        refusal = self._snapshots[0].refusal()
        if refusal is not None:
            raise refusal
        if self._reads.opens_files:
            raise NotCompilableError("it opens a file")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around code that runs anew for each update."""
        self._reads.is_paused = True
        try:
            yield
        finally:
            self._reads.is_paused = False

    def _take_snapshot(self) -> None:
        self._snapshots.append(Snapshot(self._model, self._function, self._reads))


def layouts_of(tensors: Sequence[th.Tensor]) -> tuple[object, ...]:
    """Kernels trust these, and assigning to a weight's ``data`` can change them."""
    return tuple(map(th.Tensor.stride, tensors)), tuple(map(th.Tensor.size, tensors))


class Hooks:
    """The places where a user may add a hook, which a graph would not call. Looking into them must be quick."""

    def __init__(self, model: Any) -> None:
        layers = model.policy.modules()
        self._tables = [getattr(layer, f"_{kind}") for layer in layers for kind in _KINDS_OF_HOOK]
        self._tables += [getattr(torch_modules, f"_global_{kind}") for kind in _KINDS_OF_HOOK]
        self._parameters = list(model.policy.parameters())
        self._updater = model.updater

    def on_layers(self) -> bool:
        return any(self._tables)

    def on_gradients_or_steps(self) -> bool:
        optimizers = self._updater.optimizers.values()
        on_steps = any(one._optimizer_step_pre_hooks or one._optimizer_step_post_hooks for one in optimizers)
        return on_steps or any(parameter._backward_hooks for parameter in self._parameters)
