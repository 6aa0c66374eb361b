"""Runs an update once, and records its tensor operations as a graph whose every tensor is an input."""

import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from sb3_marl.backends.compiling.conditions import Conditions, layouts_of
from sb3_marl.backends.compiling.errors import NotCompilableError
from sb3_marl.backends.compiling.faster_forms import FASTER_FORMS
from sb3_marl.backends.compiling.recorder import Recorder

_READS = {"__bool__", "__float__", "__int__", "__array__", "item", "tolist", "numpy"}
_DRAWS: dict[Callable, Callable[..., th.Tensor]] = {th.rand: th.Tensor.uniform_, th.randn: th.Tensor.normal_}


class Noise(NamedTuple):
    """An input of the graph that is drawn anew for each update."""

    values: th.Tensor
    draw: Callable[..., th.Tensor]
    generator: th.Generator | None


class Trace(NamedTuple):
    #: Takes the state, and then ``inputs``. Returns the steps' results, each step's loss sizes, and the metrics.
    module: fx.GraphModule
    #: The batch, and then all else: numbers, noise, and any tensor that the update has found elsewhere.
    inputs: list[th.Tensor]
    noise: list[Noise]
    conditions: Conditions
    recorder: Recorder


def trace(
    model: Any,
    update: Callable[[Any], None],
    batch: Any,
    leaves: Sequence[th.Tensor],
    state: Sequence[th.Tensor],
) -> Trace:
    """The model is left as it was.

    :param leaves: the tensors in ``batch``, no two of which share memory.
    :param state: the tensors of the policy and of its optimisers.
    """
    conditions = Conditions(model, update)
    updater = model.updater
    recorder = Recorder(updater, conditions, model.device)
    mode = TracingMode(model.device)

    def recorded_update(*_inputs: th.Tensor) -> list[th.Tensor]:
        # The tracer knows its inputs by identity, so the networks need not be told of them.
        with conditions.recording_reads(), mode:
            update(batch)
        results = th.cat([*recorder.step_results, recorder.is_stopped[None]]).float()
        recorder.metric_names = list(updater.metrics)
        return [results, *recorder.loss_sizes, *(values.clone() for values in updater.metrics.values())]

    saved = [tensor.detach().clone() for tensor in state]
    backend = updater.backend
    counters = updater.state_dict()
    try:
        updater.backend = recorder
        with refusing_draws_outside_torch(model):
            module = make_fx(recorded_update, decomposition_table=FASTER_FORMS)(*state, *leaves)
    finally:
        updater.backend = backend
        updater.metrics = {}
        updater.load_state_dict(counters)
        with th.no_grad():
            th._foreach_copy_(list(state), saved)

    inputs = list(leaves)
    make_inputs_of_the_rest(module, inputs, model.device, conditions)
    return Trace(module, inputs, mode.noise, conditions, recorder)


@contextmanager
def refusing_draws_outside_torch(model: Any) -> Iterator[None]:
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


def make_inputs_of_the_rest(
    module: fx.GraphModule, inputs: list[th.Tensor], device: th.device, conditions: Conditions
) -> None:
    """Turn the graph's constants into inputs, and append their tensors to ``inputs``."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    input_for: dict[int, fx.Node] = {}
    constants: list[th.Tensor] = []

    def as_input(tensor: th.Tensor) -> fx.Node:
        if id(tensor) not in input_for:
            with graph.inserting_after(placeholders[-1]):
                placeholders.append(graph.placeholder(f"input_{len(inputs)}"))
            input_for[id(tensor)] = placeholders[-1]
            constants.append(tensor)
            inputs.append(tensor.to(device))  # A CUDA graph cannot upload a constant.
            if inputs[-1] is not tensor:
                conditions.expect_constant("a tensor on another device", tensor.tolist)
        return input_for[id(tensor)]

    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(getattr(module, node.target), th.Tensor):
            node.replace_all_uses_with(as_input(getattr(module, node.target)))
            graph.erase_node(node)
        elif node.target is th.ops.aten.lift_fresh_copy.default:
            node.target = th.ops.aten.clone.default
    conditions.expect_constant("a tensor's shape", partial(layouts_of, constants))
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()


class TracingMode(TorchFunctionMode):
    """Sees each call of torch while tracing. It takes draws of noise out of the graph, and refuses to read tensors."""

    def __init__(self, device: th.device) -> None:
        super().__init__()
        self.noise: list[Noise] = []
        self._device = device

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

    def _noise_input(
        self, draw: Callable[..., th.Tensor], *shape: Any, generator: th.Generator | None, **options: Any
    ) -> th.Tensor:
        """Inductor cannot take a generator, and before torch 2.13 neither can the tracer."""
        options["device"] = self._device
        with disable_proxy_modes_tracing():
            values = th.zeros(*shape, **options)
        self.noise.append(Noise(values, draw, generator))
        return values.clone()  # The update may change its noise in place.
