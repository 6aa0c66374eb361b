"""Traces a function once, into a graph of tensor operations whose every tensor is an input."""

import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from sb3_marl.backends.compiling import NotCompilableError, kernels
from sb3_marl.backends.compiling.snapshot import snapshot_of_run
from sb3_marl.backends.protocols import Learner
from sb3_marl.kernels.conditions import tracing_kernels

_READS = {"__bool__", "__float__", "__int__", "__array__", "item", "tolist", "numpy"}
_DRAWS: dict[Callable, Callable[..., th.Tensor]] = {th.rand: th.Tensor.uniform_, th.randn: th.Tensor.normal_}


class Graph:
    """A subclass says what is traced, by calling ``trace`` from its constructor."""

    def __init__(self, model: Learner) -> None:
        self._model = model
        #: What the graph takes after the state: the batch, and then numbers, noise and any other tensor that it found.
        self.inputs: list[th.Tensor] = []
        #: Before each run, these give the inputs of numbers and noise their new values.
        self.refills: list[Callable[[], object]] = []
        #: The questions that the traced code has branched on.
        self.questions: list[Callable[[], object]] = []
        self._constants: list[th.Tensor] = []
        self._device_generator: th.Generator | None = None

    def trace(self, function: Callable, run: Callable[[], list[th.Tensor]], state: Sequence[th.Tensor]) -> None:
        """Record ``run``, which calls ``function``. The model is left as it was.

        :param state: the tensors that each run passes anew, and that the graph may change in place.
        """
        outputs: list[th.Tensor] = []

        def recorded(*_inputs: th.Tensor) -> list[th.Tensor]:
            # The tracer knows its inputs by identity, so the networks need not be told of them.
            with _TracingMode(self._noise_input), tracing_kernels():
                self.snapshot = snapshot_of_run(self._model, function, lambda: outputs.extend(run()))
            return outputs

        # Without this context, the tracer would make a new fake mode to describe each node, which doubles its time.
        context = TracingContext(FakeTensorMode(allow_fallback_kernels=True))
        with _restoring(self._model, state), _refusing_draws_outside_torch(self._model), tracing(context):
            self.module = make_fx(recorded)(*state, *self.inputs)
        self._make_inputs_of_constants()
        self._answers = [question() for question in self.questions]
        self._first_description = self._describe_constants()
        self._function: kernels.Function = self.module

    def build_kernels(self, state: Sequence[th.Tensor]) -> None:
        # After a side effect, the graph is right for one run only, which is not worth kernels.
        if not self.snapshot.side_effect:
            self._function = kernels.compiled(self.module, [*state, *self.inputs])

    def has_same_answers(self) -> bool:
        return [question() for question in self.questions] == self._answers

    def changed(self) -> str | None:
        """What has changed since the graph was traced, and so makes it wrong."""
        if self._describe_constants() != self._first_description:
            return "a tensor's shape, or a tensor on another device"
        return self.snapshot.changed()

    def run(self, state: Sequence[th.Tensor]) -> Sequence[th.Tensor]:
        with th.no_grad():
            for refill in self.refills:
                refill()
            return self._function(*state, *self.inputs)

    def number_input(self, value: Callable[[], float]) -> th.Tensor:
        """An input without axes, which is ``value()`` in each run."""
        with disable_proxy_modes_tracing():
            number = th.ones((), device=self._model.device)
        self.refills.append(lambda: number.fill_(value()))
        return number

    def _noise_input(self, draw: Callable, *shape: Any, generator: th.Generator | None, **options: Any) -> th.Tensor:
        """Inductor cannot take a generator, and before torch 2.13 neither can the tracer."""
        options["device"] = self._model.device
        with disable_proxy_modes_tracing():
            noise = th.zeros(*shape, **options)
        self.refills.append(partial(self._draw, draw, noise, generator))
        return noise.clone()  # The traced code may change its noise in place.

    def _draw(self, draw: Callable, noise: th.Tensor, generator: th.Generator | None) -> None:
        device = self._model.device
        if generator is not None and device.type != "cpu":
            # The device's generator is seeded from the model's, so that checkpoints need only that one's state.
            self._device_generator = self._device_generator or th.Generator(device)
            generator = self._device_generator.manual_seed(int(th.randint(2**62, (), generator=generator)))
        draw(noise, generator=generator)

    def _make_inputs_of_constants(self) -> None:
        graph = self.module.graph
        last_input = graph.find_nodes(op="placeholder")[-1]
        input_for: dict[int, fx.Node] = {}
        for node in list(graph.nodes):
            if node.target is th.ops.aten.lift_fresh_copy.default:
                node.target = th.ops.aten.clone.default
            tensor = getattr(self.module, node.target) if node.op == "get_attr" else None
            if not isinstance(tensor, th.Tensor):
                continue
            if id(tensor) not in input_for:
                with graph.inserting_after(last_input):
                    last_input = input_for[id(tensor)] = graph.placeholder(f"input_{len(self.inputs)}")
                self.inputs.append(tensor.to(self._model.device))  # A CUDA graph cannot upload a constant.
                self._constants.append(tensor)
            node.replace_all_uses_with(input_for[id(tensor)])
            graph.erase_node(node)
        on_device = set(map(id, self.inputs))
        self._uploaded = [tensor for tensor in self._constants if id(tensor) not in on_device]
        graph.set_codegen(fx.graph.CodeGen())
        self.module.recompile()

    def _describe_constants(self) -> object:
        return layouts_of(self._constants), [tensor.tolist() for tensor in self._uploaded]


def layouts_of(tensors: Sequence[th.Tensor]) -> tuple[object, ...]:
    """Kernels trust these, and assigning to a weight's ``data`` can change them."""
    return tuple(map(th.Tensor.stride, tensors)), tuple(map(th.Tensor.size, tensors))


@contextmanager
def _restoring(model: Learner, state: Sequence[th.Tensor]) -> Iterator[None]:
    """Tracing really runs the code, so undo its changes. A callback may have added weights that ``state`` lacks."""
    state = [*state, *model.policy.parameters(), *model.policy.buffers()]
    saved = [tensor.detach().clone() for tensor in state]
    counters = model.updater.state_dict()
    try:
        yield
    finally:
        model.updater.load_state_dict(counters)
        for tensor, before in zip(state, saved, strict=True):
            tensor.detach().copy_(before)


@contextmanager
def _refusing_draws_outside_torch(model: Learner) -> Iterator[None]:
    """Noise from NumPy or Python would stay in the graph as a constant. The generators are left as they were."""
    own = [value.bit_generator for value in vars(model).values() if isinstance(value, np.random.Generator)]
    generators = [np.random.get_bit_generator(), *own]  # type: ignore[attr-defined]
    numpy_states = [generator.state for generator in generators]
    python_state = random.getstate()
    try:
        with th.random.fork_rng(devices=[]):
            yield
        states_now = [generator.state for generator in generators]
        is_same = map(np.array_equal, pytree.tree_leaves(states_now), pytree.tree_leaves(numpy_states))
        if not all(is_same) or random.getstate() != python_state:
            raise NotCompilableError(
                "it draws with NumPy or random. Draw from self.generator, with th.rand or th.randn"
            )
    finally:
        random.setstate(python_state)
        for generator, state in zip(generators, numpy_states, strict=True):
            generator.state = state


class _TracingMode(TorchFunctionMode):
    """Sees each call of torch while tracing. It takes draws of noise out of the graph, and refuses to read tensors."""

    def __init__(self, noise_input: Callable[..., th.Tensor]) -> None:
        super().__init__()
        self._noise_input = noise_input

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", None)
        if name in _READS:  # A value that Python takes out of a tensor would stay in the graph as a constant.
            torch_folder = Path(th.__file__).parent
            frames = traceback.extract_stack()[:-1]
            caller = next(frame for frame in reversed(frames) if torch_folder not in Path(frame.filename).parents)
            raise NotCompilableError(
                f"it reads a tensor's value ({caller.filename}, line {caller.lineno}). Branch with th.where instead"
            )
        if func in _DRAWS and "generator" in kwargs:
            return self._noise_input(_DRAWS[func], *args, **kwargs)
        if kwargs.get("generator") is not None:
            raise NotCompilableError(f"it draws with {name}. Draw with th.rand or th.randn, and transform that")
        return func(*args, **kwargs)
