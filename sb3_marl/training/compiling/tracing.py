"""Runs an update once, and records its tensor operations as a graph whose every tensor is an input."""

import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch as th
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from sb3_marl.training.compiling.conditions import Conditions
from sb3_marl.training.compiling.faster_forms import FASTER_FORMS
from sb3_marl.training.compiling.recorder import Recorder

if TYPE_CHECKING:
    from sb3_marl.training.algorithm import MultiAgentAlgorithm

_READS = {"__bool__", "__float__", "__int__", "__array__", "item", "tolist", "numpy"}
_DRAWS = {th.ops.aten.rand.generator: th.Tensor.uniform_, th.ops.aten.randn.generator: th.Tensor.normal_}


class NotCompilableError(Exception):
    """Its message says why, and is shown to the user."""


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
    model: "MultiAgentAlgorithm",
    update: Callable[[Any], None],
    batch: Any,
    leaves: Sequence[th.Tensor],
    state: Sequence[th.Tensor],
) -> Trace:
    """The model is left as it was.

    :param leaves: the tensors in ``batch``, no two of which share memory.
    :param state: the tensors of the policy and of its optimisers.
    """
    conditions = Conditions()
    recorder = Recorder(model.updater, conditions, model.device)

    def recorded_update(*_inputs: th.Tensor) -> list[th.Tensor]:
        # The tracer knows its inputs by identity, so the networks need not be told of them.
        with patch.object(model, "updater", recorder), conditions.recording_reads_of(model), RefuseReads():
            update(batch)
        results = th.cat([*recorder.step_results, recorder.is_stopped[None]]).float()
        return [results, *recorder.loss_sizes, *(values.clone() for values in recorder.metrics.values())]

    saved = [tensor.detach().clone() for tensor in state]
    generator_state = model.generator.get_state()
    try:
        with refusing_draws_outside_torch(model):
            module = make_fx(recorded_update, decomposition_table=FASTER_FORMS)(*state, *leaves)
    finally:
        with th.no_grad():
            th._foreach_copy_(list(state), saved)
        model.generator.set_state(generator_state)

    inputs = list(leaves)
    noise = make_inputs_of_the_rest(module, inputs, model.device)
    return Trace(module, inputs, noise, conditions, recorder)


@contextmanager
def refusing_draws_outside_torch(model: "MultiAgentAlgorithm") -> Iterator[None]:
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


def make_inputs_of_the_rest(module: fx.GraphModule, inputs: list[th.Tensor], device: th.device) -> list[Noise]:
    """Turn the graph's constants and its draws of noise into inputs, and append their tensors to ``inputs``."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    input_for: dict[int, fx.Node] = {}

    def as_input(tensor: th.Tensor) -> fx.Node:
        if id(tensor) not in input_for:
            with graph.inserting_after(placeholders[-1]):
                placeholders.append(graph.placeholder(f"input_{len(inputs)}"))
            input_for[id(tensor)] = placeholders[-1]
            inputs.append(tensor.to(device))  # A CUDA graph cannot upload a constant.
        return input_for[id(tensor)]

    noise = []
    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(getattr(module, node.target), th.Tensor):
            node.replace_all_uses_with(as_input(getattr(module, node.target)))
            graph.erase_node(node)
        elif node.target is th.ops.aten.lift_fresh_copy.default:
            node.target = th.ops.aten.clone.default
        elif node.target in _DRAWS:
            source = node.kwargs["generator"]
            values = th.zeros(node.args[0], dtype=node.kwargs.get("dtype"), device=device)
            noise.append(Noise(values, _DRAWS[node.target], source and getattr(module, source.target)))
            # A copy, since the update may change its noise in place.
            node.target = th.ops.aten.clone.default
            node.args = (as_input(values),)
            node.kwargs = {}
    for node in graph.find_nodes(op="get_attr"):
        if node.users:
            raise NotCompilableError(
                f"it draws with {next(iter(node.users)).target}. Draw with th.rand or th.randn, and transform that"
            )
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return noise


class RefuseReads(TorchFunctionMode):
    """A value that Python takes out of a tensor would stay in the graph as a constant."""

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> Any:
        if getattr(func, "__name__", None) in _READS:
            torch_folder = Path(th.__file__).parent
            frames = traceback.extract_stack()[:-1]
            caller = next(frame for frame in reversed(frames) if torch_folder not in Path(frame.filename).parents)
            raise NotCompilableError(
                f"it reads a tensor's value ({caller.filename}, line {caller.lineno}). Branch with th.where instead"
            )
        return func(*args, **(kwargs or {}))
