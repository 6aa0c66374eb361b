"""From an actor module to an ONNX model, through torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch as th
from torch import nn
from torch.distributions import Bernoulli, Distribution

from sb3_marl.export.sb3_actors import SB3ActorModule
from sb3_marl.policies.actor_module import ActorModule, torch_dtype
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout, Leaf, leaves_of, nest
from sb3_marl.utils.validation import import_extra
from sb3_marl.version import __version__

_OPSET = 18
#: The oldest version of the file format that holds this opset, so that older runtimes open the file too.
_IR_VERSION = 8
#: torch takes an axis of size 1 in an example for one that always has that size.
EXAMPLE_BATCH = 2


def name_of(whole: str, leaf: Leaf) -> str:
    """The name of an input or an output, such as ``observation/own``."""
    return "/".join(map(str, (whole, *leaf.path)))


class FlatActor(nn.Module):
    """An actor with the inputs and outputs of its file: one named tensor for each leaf of a space.

    :param with_mask: whether an action mask is among the inputs.
    """

    def __init__(self, actor: ActorModule | SB3ActorModule, with_mask: bool = False) -> None:
        super().__init__()
        self.actor = actor
        self._action_leaves = leaves_of(actor.action_space)
        #: An example of each input, by name.
        self.examples = {
            name_of("observation", leaf): th.zeros(EXAMPLE_BATCH, *leaf.shape, dtype=torch_dtype(leaf))
            for leaf in leaves_of(actor.observation_space)
        }
        self.output_names = [name_of("action", leaf) for leaf in self._action_leaves]
        if with_mask:
            self.examples[MASK_KEY] = th.ones(EXAMPLE_BATCH, ActionLayout(actor.action_space).n_logits, dtype=th.bool)
        if actor.state_size:
            self.examples["state"] = th.zeros(EXAMPLE_BATCH, actor.state_size)
            self.output_names.append("next_state")
        self._input_names = list(self.examples)
        self.eval()

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        observation = nest(self.actor.observation_space, iter(inputs))
        named = zip(self._input_names, inputs, strict=True)
        options = {name: tensor for name, tensor in named if name in (MASK_KEY, "state")}
        result = self.actor(observation, **options)
        actions, *next_state = result if self.actor.state_size else [result]
        outputs = []
        for leaf in self._action_leaves:
            part = actions
            for key in leaf.path:
                part = part[key]
            outputs.append(part)
        return (*outputs, *next_state)


def to_onnx(actor: nn.Module, inputs: Mapping[str, th.Tensor], output_names: Sequence[str]) -> bytes:
    """The contents of the file. The actor must be on the CPU.

    :param inputs: an example of each, by name.
    """
    onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
    import_extra("onnxscript", "onnx", "Exporting to ONNX")
    examples = tuple(inputs.values())
    # A mistake in the arguments gets the actor's own error here, and not the exporter's.
    with th.no_grad():
        actor(*examples)
    try:
        with _quietly(), _unchecked_distributions(), th.no_grad():
            # Left to trace the module itself, torch.onnx would settle for a fixed batch without a word.
            any_batch = tuple({0: th.export.Dim.DYNAMIC} for _ in examples)
            program = th.export.export(actor, examples, dynamic_shapes=(any_batch,), strict=False)
            exported = th.onnx.export(
                program,
                input_names=list(inputs),
                output_names=output_names,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            "torch cannot write this actor as ONNX for a batch of any size. In a module of your own, write x.shape[0] "
            f"for len(x), and do not branch on a tensor's values. torch says: {str(error).strip().splitlines()[0]}"
        ) from error

    assert exported is not None
    model = exported.model_proto
    graph = model.graph
    # The exporter's notes hold stack traces, and with them the paths of this machine.
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
    # A runtime infers the inner shapes anew, in terms of the batch's name.
    graph.ClearField("value_info")
    for tensor in (*graph.input, *graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.ir_version = _IR_VERSION
    model.producer_name = "sb3_marl"
    model.producer_version = __version__
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """SB3's stochastic policies build distributions, whose checks of their arguments branch on the data."""
    try:
        Bernoulli(probs=2.0)  # torch has no public way to read the setting.
        checked_before = False
    except ValueError:
        checked_before = True
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checked_before)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns, logs and prints about torch's internals, which a user can do nothing about."""
    disabled_before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_before)
