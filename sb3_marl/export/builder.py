"""An ONNX graph, written one node at a time."""

import copy
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.spaces.layouts import Leaf, Shape
from sb3_marl.utils.validation import import_extra
from sb3_marl.version import __version__

_OPSET, _IR_VERSION = 18, 8
#: A tensor of the graph, by its name.
Value = str


def name_of(whole: str, leaf: Leaf) -> str:
    return "/".join(map(str, (whole, *leaf.path)))


class Builder:
    """``add("Mul", value, 2.0)`` adds a node and returns its output. Every value has the batch as its first axis."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
        self._graph = self._onnx.GraphProto(name="actor")

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        output = f"{operator}_{len(self._graph.node)}"
        self._node(operator, [self._value(given) for given in inputs], output, **attributes)
        return output

    def input(self, name: str, shape: Shape, dtype: Any) -> Value:
        self._graph.input.append(self._described(name, shape, dtype))
        return name

    def output(self, name: str, value: Value, shape: Shape, dtype: Any) -> None:
        self._node("Cast", [value], name, to=self._type(dtype))
        self._graph.output.append(self._described(name, shape, dtype))

    def cast(self, value: Value, dtype: Any = np.float32) -> Value:
        return self("Cast", value, to=self._type(dtype))

    def reshape(self, value: Value, *shape: int) -> Value:
        return self("Reshape", value, [0, *shape])

    def columns(self, value: Value, start: int, stop: int) -> Value:
        """Along the axis after the batch."""
        return self("Slice", value, [start], [stop], [1])

    def join(self, values: Sequence[Value], axis: int = -1) -> Value:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=axis)

    def traced(self, module: nn.Module, inputs: Mapping[Value, Shape]) -> Value:
        """An ordinary torch module, as in evaluation, from float32 inputs with these shapes to one output."""
        if not all(tensor.is_cpu for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module).cpu()  # The file is then the same, whichever device trained the model.
        samples = tuple(th.zeros(2, *shape) for shape in inputs.values())
        names, written = [f"input_{number}" for number in range(len(inputs))], io.BytesIO()
        # The exporter that is built on torch.export takes many seconds even for one layer.
        options: Any = {"dynamo": False, "opset_version": _OPSET, "dynamic_axes": {name: [0] for name in names}}
        try:
            with warnings.catch_warnings(action="ignore"):
                th.onnx.export(module, samples, written, input_names=names, **options)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise ValueError(f"torch cannot write a part of this network as ONNX: {error}") from error
        _check_other_batch(written.getvalue(), [sample[:1] for sample in samples])
        prefix = f"traced_{len(self._graph.node)}/"
        graph = self._onnx.compose.add_prefix_graph(self._onnx.load_from_string(written.getvalue()).graph, prefix)
        for name, value in zip(names, inputs, strict=True):
            self._node("Identity", [value], prefix + name)
        self._graph.node.extend(graph.node)
        self._graph.initializer.extend(graph.initializer)
        return str(graph.output[0].name)

    def serialized(self) -> bytes:
        helper = self._onnx.helper
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="sb3_marl",
            producer_version=__version__,
        )
        self._onnx.checker.check_model(model, full_check=True)
        return bytes(model.SerializeToString())

    def _node(self, operator: str, inputs: list[Value], output: Value, **attributes: Any) -> None:
        self._graph.node.append(self._onnx.helper.make_node(operator, inputs, [output], **attributes))

    def _value(self, given: Any) -> Value:
        """Numbers become constants, in float32 or int64."""
        if isinstance(given, Value):
            return given
        array = given.detach().cpu().numpy() if isinstance(given, th.Tensor) else np.asarray(given)
        array = array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _type(self, dtype: Any) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _described(self, name: str, shape: Shape, dtype: Any) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *map(int, shape)])


def _check_other_batch(traced: bytes, samples: list[th.Tensor]) -> None:
    """A trace takes Python's numbers for constants, and so may hold the size of its own batch."""
    onnxruntime = import_extra("onnxruntime", "onnx", "Exporting to ONNX")
    session = onnxruntime.InferenceSession(traced, providers=["CPUExecutionProvider"])
    given = {f"input_{number}": sample.numpy() for number, sample in enumerate(samples)}
    try:
        outputs = session.run(None, {entry.name: given[entry.name] for entry in session.get_inputs()})[0]
    except Exception:  # onnxruntime's errors have no common base of their own.
        outputs = []
    if len(outputs) != len(samples[0]):
        raise ValueError(
            "A part of this network only traces for one size of batch. In your features extractor, write x.shape[0] "
            "for len(x)."
        )
