"""One slot of each stacked layer. A vector is ``[batch, width]``, and a set ``[batch, entities, width]``."""

from typing import Any

import numpy as np
from torch import nn

from sb3_marl.export.builder import Builder, Value
from sb3_marl.networks.entities import layers
from sb3_marl.networks.entities.graph import MAIN, Graph
from sb3_marl.networks.entities.nodes import ALWAYS, Node
from sb3_marl.networks.layers import EPSILON, StackedBatchNorm, StackedLayers, StackedLinear


class SlotWriter:
    """:param observed: the vector that the network reads, which holds the entities' flags, and its ``width``."""

    def __init__(self, add: Builder, slot: int, observed: Value, width: int) -> None:
        self._add, self._slot, self._observed, self._width = add, slot, observed, width
        self._flags: dict[bytes, Value] = {}
        #: The parts of the LSTMs' next state.
        self.next_state: list[Value] = []
        self._state, self._state_read = "", 0

    def linear(self, layer: StackedLinear, value: Value, more_bias: Any = 0.0) -> Value:
        product = self._add("MatMul", value, layer.weight[self._slot].T)
        return self._add("Add", product, layer.bias[self._slot, :, 0] + more_bias)

    def norm(self, layer: Any, value: Value) -> Value:
        weight, bias = layer.weight[self._slot, :, 0], layer.bias[self._slot, :, 0]
        if not isinstance(layer, StackedBatchNorm):
            return self._add("LayerNormalization", value, weight, bias, epsilon=EPSILON)
        statistics = layer.running_mean[self._slot, :, 0], layer.running_var[self._slot, :, 0]
        return self._add("BatchNormalization", value, weight, bias, *statistics, epsilon=EPSILON)

    def mlp(self, rest: StackedLayers, value: Value) -> Value:
        for norm, linear in rest.steps:
            value = value if norm is None else self.norm(norm, value)
            if isinstance(rest.activation, nn.Module):
                value = self._add.traced(rest.activation, {value: linear.weight.shape[2:]})
            else:
                value = self._add("Relu", value)
            value = self.linear(linear, value)
        return value

    def graph(self, graph: Graph, state: Value) -> tuple[Value, list[Value]]:
        """The features, and the outputs that the graph supplies."""
        add, self._state, values = self._add, state, {}
        for name, entry in graph.inputs.items():
            part, node = add.columns(self._observed, *entry.columns.indices(self._width)[:2]), entry.node
            values[name] = part if node.n_entities is None else self._masked(add.reshape(part, -1, node.width), node)
        nodes = {name: entry.node for name, entry in graph.inputs.items()}
        for layer, (_, inputs, output) in zip(graph.layers, graph.wiring, strict=True):
            read = inputs[:1] if isinstance(layer, layers.AuxiliaryLoss) else inputs
            values[output] = self._layer(layer, [values[name] for name in read], [nodes[name] for name in read])
            nodes[output] = layer.node  # type: ignore[assignment]
        return values[MAIN], [add("Flatten", self._masked(values[name], nodes[name])) for name in graph.supplied]

    def flags_set(self, flags: np.ndarray) -> Value:
        """bool ``[batch, rows of flags]``: whether all of a row's columns are set."""
        if (key := repr(flags.shape).encode() + flags.tobytes()) not in self._flags:
            add, needed = self._add, np.zeros((self._width, len(flags)))
            needed[flags[flags != ALWAYS], np.nonzero(flags != ALWAYS)[0]] = 1
            unset = add.cast(add("LessOrEqual", self._observed, 0.5))
            self._flags[key] = add("Less", add("MatMul", unset, needed), 0.5)
        return self._flags[key]

    def _masked(self, value: Value, node: Node, fill: float = 0.0) -> Value:
        if not node.is_masked:
            return value
        return self._add("Where", self._add.reshape(self.flags_set(node.flags), -1, 1), value, fill)

    def _layer(self, layer: Any, values: list[Value], nodes: list[Node]) -> Value:
        add, value, node = self._add, values[0], nodes[0]
        match layer:
            case layers.Dense():
                value = self.linear(layer.linear, value)
                if layer.activation == "silu":
                    return add("Mul", value, add("Sigmoid", value))
                return add(layer.activation.capitalize(), value) if layer.activation else value
            case layers.Slice():
                value = add.columns(value, layer.start, layer.stop)
                return value if layer.node.n_entities is None else add.reshape(value, -1, layer.node.width)
            case layers.LayerNorm():
                return self.norm(layer.norm, value)
            case layers.Lstm():
                return self._lstm(layer, value)
            case layers.Concat() if layer.node.n_entities is None:
                return add.join(values)
            case layers.Concat():
                return add.join(self._as_sets(values, nodes, layer.node.n_entities))
            case layers.EntityConcat():
                return add.join(self._as_sets(values, nodes, 1), axis=1)
            case layers.ResidualSelfAttention():
                return self._attention(layer, value, node)
            case layers.EntityPooling():
                return self._pooled(layer.pool, value, node)
            case layers.CircularConvolution():
                count = layer.node.n_entities or 1
                taps = (np.arange(count)[:, None] - layer.shifts) % count
                value = add.reshape(add("Gather", self._masked(value, node), taps, axis=1), count, -1)
                return self._layer(layer.dense, [value], nodes)
            case layers.FlattenOuter():
                return add("Flatten", self._masked(value, node))
            case layers.AuxiliaryLoss():
                return value
        raise NotImplementedError(f"{type(layer).__name__} has no ONNX form.")

    def _as_sets(self, values: list[Value], nodes: list[Node], repeats: Any) -> list[Value]:
        add = self._add
        return [
            add("Tile", add.reshape(value, 1, node.width), [1, repeats, 1]) if node.n_entities is None else value
            for value, node in zip(values, nodes, strict=True)
        ]

    def _lstm(self, layer: layers.Lstm, value: Value) -> Value:
        add, units, start = self._add, layer.node.width, self._state_read
        self._state_read += layer.memory_size
        hidden, cell = (add.columns(self._state, first, first + units) for first in (start, start + units))
        recurrent = add("MatMul", hidden, layer.recurrent_weight[self._slot].T)
        gates = add("Add", self.linear(layer.linear, value), recurrent)
        take, keep, new, show = (
            add(function, add.columns(gates, number * units, (number + 1) * units))
            for number, function in enumerate(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"))
        )
        cell = add("Add", add("Mul", keep, cell), add("Mul", take, new))
        self.next_state += [hidden := add("Mul", show, add("Tanh", cell)), cell]
        return hidden

    def _attention(self, layer: layers.ResidualSelfAttention, value: Value, node: Node) -> Value:
        add, heads, size = self._add, layer.heads, node.width // layer.heads
        normed = value if layer.norm is None else self.norm(layer.norm.norm, value)
        parts = add.reshape(self.linear(layer.queries_keys_values, normed), -1, 3 * heads, size)
        parts = add("Transpose", parts, perm=[0, 2, 1, 3])
        queries, keys, offered = (add.columns(parts, number * heads, (number + 1) * heads) for number in range(3))
        scores = add("Mul", add("MatMul", queries, add("Transpose", keys, perm=[0, 1, 3, 2])), size**-0.5)
        if node.is_masked:
            scores = add("Where", add.reshape(self.flags_set(node.flags), 1, 1, -1), scores, layers.HIDDEN)
        attended = add("Transpose", add("MatMul", add("Softmax", scores), offered), perm=[0, 2, 1, 3])
        value = add("Add", value, self.linear(layer.linear, add.reshape(attended, -1, node.width)))
        for dense in layer.mlp:
            value = add("Add", value, self._layer(dense, [value], [node]))
        return value if layer.post_norm is None else self.norm(layer.post_norm.norm, value)

    def _pooled(self, pool: str, value: Value, node: Node) -> Value:
        add = self._add
        if not node.is_masked:
            return add("ReduceMean" if pool == "mean" else "ReduceMax", value, [1], keepdims=0)
        count = add("ReduceSum", add.cast(self.flags_set(node.flags)), [1])
        if pool == "mean":
            return add("Div", add("ReduceSum", self._masked(value, node), [1], keepdims=0), add("Max", count, 1.0))
        largest = add("ReduceMax", self._masked(value, node, layers.HIDDEN), [1], keepdims=0)
        return add("Where", add("Greater", count, 0.0), largest, 0.0)
