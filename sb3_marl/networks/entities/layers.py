"""The layer types of a ``network_spec``. Each is built from its input nodes, and names its output node in ``node``.

A vector is ``[slots, width, batch]``, and a set of entities ``[slots, width, entities, batch]``.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional

from sb3_marl.networks.entities.attention import attention
from sb3_marl.networks.entities.message_passing import as_rows, pooled_messages
from sb3_marl.networks.entities.nodes import ALWAYS, Ends, Node, entities
from sb3_marl.networks.layers import MASKED, StackedLayerNorm, StackedLinear, uniform_parameter
from sb3_marl.networks.lstm_scan import lstm_scan
from sb3_marl.spaces.tensors import RnnSequence
from sb3_marl.utils.validation import check_choice, check_count, check_flag, check_number

_ACTIVATIONS: dict[str | None, Callable[[th.Tensor], th.Tensor]] = {
    "relu": th.relu,
    "tanh": th.tanh,
    "elu": functional.elu,
    "silu": functional.silu,
    None: lambda values: values,
}


class Context:
    """What the layers of one pass share: which entities are visible, and the auxiliary losses so far.

    :param observed: the encoder's input, which holds the entities' flags.
    :param skipped: for each column, whether it is the flag of an entity that is padding throughout the batch. Such
        entities are left out of all values.
    """

    def __init__(self, observed: th.Tensor, skipped: np.ndarray | None = None) -> None:
        self._observed = observed
        self._skipped = skipped
        self._visible: dict[int, th.Tensor] = {}
        #: The auxiliary losses, each ``[slots, 1, batch]``.
        self.losses: list[th.Tensor] = []

    def visible(self, node: Node) -> th.Tensor:
        """Which of the node's entities are visible: bool ``[slots, 1, entities, batch]``."""
        if id(node.flags) not in self._visible:
            self._visible[id(node.flags)] = flags_set(self._observed, node.flags[self.kept(node)])[:, None]
        return self._visible[id(node.flags)]

    def kept(self, node: Node) -> np.ndarray:
        """The indices of the node's entities that its values hold."""
        if self._skipped is None:
            return np.arange(len(node.flags))
        return np.flatnonzero(~(self._skipped[node.flags] & (node.flags != ALWAYS)).any(1))

    def links(self, ends: Ends, n_edges: int, n_entities: int) -> th.Tensor:
        """int64 ``[slots, edges, batch, 2]``: the two entities that each of the first edges connects."""
        shares = self._observed.detach()[:, ends.columns].unflatten(1, (-1, 2))[:, :n_edges]
        # The clamp is for agents that are absent, whose observations may hold anything.
        return (shares * len(ends.entity_flags)).round().long().clamp(0, n_entities - 1).transpose(2, 3)

    def masked(self, values: th.Tensor, node: Node, fill: float = 0.0) -> th.Tensor:
        """The values, with ``fill`` for the entities that are not visible."""
        return th.where(self.visible(node), values, fill) if node.is_masked else values


def flags_set(observed: th.Tensor, flags: np.ndarray) -> th.Tensor:
    """For each row of ``flags``, whether all of those columns of ``observed`` are set."""
    columns = th.as_tensor(flags, device=observed.device)
    values = observed.detach().index_select(1, columns.flatten().clamp(min=0)).unflatten(1, flags.shape)
    return values.masked_fill((columns == ALWAYS)[..., None], 1.0).amin(2) > 0.5


def without_hidden(
    observed: th.Tensor, flags: np.ndarray, categories: Sequence[int], mask: th.Tensor | None
) -> th.Tensor:
    """An ``[agents, logits, batch]`` action mask that also forbids picking a hidden entity.

    :param flags: an encoder's ``choice_flags``.
    :param categories: the number of options of each choice.
    """
    visible = flags_set(observed, flags)
    mask = th.ones_like(visible) if mask is None else mask
    parts = []
    for both, allowed in zip((visible & mask).split(categories, 1), mask.split(categories, 1), strict=True):
        # An agent must choose something. Hidden entities' logits are all 0, so the choice then tells nothing of them.
        has_no_option = ~both.any(1, keepdim=True)
        parts.append(both | (allowed & has_no_option))
    return th.cat(parts, dim=1)


def _on_features(module: StackedLinear | StackedLayerNorm, values: th.Tensor) -> th.Tensor:
    """Apply a layer to a vector, or to each entity. Entities join the batch, so nothing passes between them."""
    if values.dim() == 3:
        return module(values)
    return module(values.flatten(2)).unflatten(2, values.shape[2:])


def _on_a_diagonal(parts: list[np.ndarray]) -> np.ndarray:
    """A block-diagonal matrix of the parts, with ``ALWAYS`` elsewhere."""
    rows = []
    for i, part in enumerate(parts):
        rows.append([part if i == j else np.full((len(part), other.shape[1]), ALWAYS) for j, other in enumerate(parts)])
    return np.block(rows)


def _require_entities(node: Node) -> int:
    if node.n_entities is None:
        raise ValueError("Its input is a vector, and it needs a set of entities.")
    return node.n_entities


class Layer(nn.Module):
    """Its constructor takes the number of slots, its input nodes, and then the options that a spec can set."""

    #: Whether it takes several inputs.
    joins_inputs: ClassVar[bool] = False
    #: What it outputs.
    node: Node
    #: The width of its RNN state. A layer that has one is called as ``Lstm`` is.
    rnn_size = 0
    #: Whether an entity's place matters to it, so that padding cannot be skipped in its inputs.
    needs_all_entities = False


class Slice(Layer):
    """Entries ``start`` to ``stop`` of a vector: as a vector, or as this many entities of equal width.

    :param of: the width of the vector that these places are meant for.
    """

    def __init__(
        self,
        n_slots: int,
        node: Node,
        *,
        start: int = 0,
        stop: int | None = None,
        n_entities: int | None = None,
        of: int | None = None,
    ) -> None:
        super().__init__()
        if node.n_entities is not None:
            raise ValueError("Its input is a set of entities, and it needs a vector.")
        if of not in (None, node.width):
            raise ValueError(
                f"It is written for a vector of {of}, and gets one of {node.width}. Adapt the spec to this env, or set "
                "it to None for the default one."
            )
        self.start = check_count("start", start, 0)
        self.stop = check_count("stop", node.width if stop is None else stop, self.start + 1)
        width = self.stop - self.start
        count = 1 if n_entities is None else check_count("n_entities", n_entities)
        if self.stop > node.width or width % count:
            raise ValueError(f"Its input has {node.width} entries. Stay within them, and take a multiple of {count}.")
        self.node = Node(width) if n_entities is None else entities(width // count, count)

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        part = values[:, self.start : self.stop]
        count = self.node.n_entities
        return part if count is None else part.unflatten(1, (count, -1)).transpose(1, 2)


class Dense(Layer):
    """A linear layer and an activation, for a vector or for each entity."""

    def __init__(self, n_slots: int, node: Node, *, units: int = 64, activation: str | None = "relu") -> None:
        super().__init__()
        check_choice("activation", activation, _ACTIVATIONS)
        self.node = node.with_width(check_count("units", units))
        self.activation = activation
        self.linear = StackedLinear(n_slots, node.width, self.node.width, hidden=activation is not None)

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        return _ACTIVATIONS[self.activation](_on_features(self.linear, values))


class LayerNorm(Layer):
    """LayerNorm, for a vector or for each entity."""

    def __init__(self, n_slots: int, node: Node) -> None:
        super().__init__()
        self.node = node
        self.norm = StackedLayerNorm(n_slots, node.width)

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        return _on_features(self.norm, values)


class Lstm(Layer):
    """An LSTM, whose state is zeroed where an episode starts, and held while its agent does not act."""

    def __init__(self, n_slots: int, node: Node, *, units: int = 64) -> None:
        super().__init__()
        if node.n_entities is not None:
            raise ValueError("Its input is a set of entities. Put entity_pooling or flatten_outer first.")
        units = check_count("units", units)
        self.node = Node(units)
        self.rnn_size = 2 * units
        self.linear = StackedLinear(n_slots, node.width, 4 * units, hidden=False)
        self.recurrent_weight = uniform_parameter(n_slots, 4 * units, units, fan_in=units)
        with th.no_grad():
            self.linear.bias[:, units : 2 * units] += 1  # The forget gate starts open.

    def forward(
        self, values: th.Tensor, sequence: RnnSequence, acting: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """The hidden state at each step, and the RNN state after the last. A replayed sequence leaves none.

        :param sequence: folded, with a ``[slots, size, members * sequences]`` state, and ``starts`` like ``acting``.
        :param acting: bool ``[slots, 1, members, steps, sequences]``. None is a single step in which everyone acts.
        """
        if acting is None:
            hidden, cell = self._step(self.linear(values), sequence.state)
            return hidden, th.cat([hidden, cell], dim=1)
        starts = th.zeros_like(acting) if sequence.starts is None else sequence.starts
        if sequence.burn_in is not None:
            return self._replay(values, sequence.state, starts, acting, sequence.burn_in), None

        outputs = []
        state = sequence.state.unflatten(2, (acting.shape[2], -1))
        by_step = self.linear(values).unflatten(2, acting.shape[2:]).unbind(3)
        for from_input, is_start, acts in zip(by_step, starts.unbind(3), acting.unbind(3), strict=True):
            state = state.masked_fill(is_start, 0.0)
            hidden, cell = self._step(from_input, state)
            outputs.append(hidden)
            state = th.where(acts, th.cat([hidden, cell], dim=1), state)
        return th.stack(outputs, dim=3).flatten(2), state.flatten(2)

    def _replay(
        self, values: th.Tensor, state: th.Tensor, starts: th.Tensor, acting: th.Tensor, burn_in: int
    ) -> th.Tensor:
        """What the loop in ``forward`` computes, but faster. Unlike that loop, it has no second derivative."""
        n_members, _, n_sequences = shape = acting.shape[2:]

        def steps_first(tensor: th.Tensor) -> th.Tensor:
            return tensor.movedim(3, 0).flatten(3)

        hiddens = lstm_scan(
            inputs=steps_first(values.unflatten(2, shape)),
            weight=th.cat([self.linear.weight, self.recurrent_weight, self.linear.bias], dim=2),
            state=state,
            keeps=steps_first(~starts).float(),
            acts=steps_first(acting).float(),
            burn_in=burn_in,
        )
        return hiddens.unflatten(3, (n_members, n_sequences)).movedim(0, 3).flatten(2)

    def _step(self, from_input: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The next hidden state and cell. The gates are torch's: input, forget, cell and output."""
        hidden, cell = state.chunk(2, dim=1)
        gates = from_input + (self.recurrent_weight @ hidden.flatten(2)).view_as(from_input)
        i, f, g, o = gates.chunk(4, dim=1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell


class Concat(Layer):
    """Joins features. Beside a set of entities, a vector is repeated for each entity."""

    joins_inputs = True

    def __init__(self, n_slots: int, *nodes: Node) -> None:
        super().__init__()
        sets = [node for node in nodes if node.n_entities is not None]
        width = sum(node.width for node in nodes)
        counts = {node.n_entities for node in sets}
        if len(counts) > 1:
            raise ValueError(f"Its inputs have {counts} entities. To join along entities, use entity_concat.")
        self.node = Node(width)
        if sets:
            flags = np.hstack([node.flags for node in sets])
            columns = np.hstack([node.columns for node in sets])
            ends = next((node.ends for node in sets if node.ends is not None), None)
            self.node = Node(width, sets[0].n_entities, flags, columns, ends)
        self.needs_all_entities = len({frozenset(node.flags.flat) for node in sets}) > 1

    def forward(self, context: Context, *parts: th.Tensor) -> th.Tensor:
        if self.node.n_entities is not None:
            count = next(part.shape[2] for part in parts if part.dim() == 4)
            parts = tuple(part if part.dim() == 4 else part[:, :, None].expand(-1, -1, count, -1) for part in parts)
        return th.cat(parts, dim=1)


class EntityConcat(Layer):
    """Joins sets of entities of one width into a single set. A vector counts as one entity."""

    joins_inputs = True

    def __init__(self, n_slots: int, *nodes: Node) -> None:
        super().__init__()
        widths = {node.width for node in nodes}
        if len(widths) > 1:
            raise ValueError(f"Its inputs have the widths {sorted(widths)}. Make them equal with dense layers.")
        sets = [entities(node.width, 1) if node.n_entities is None else node for node in nodes]
        flags = _on_a_diagonal([node.flags for node in sets])
        self.node = Node(nodes[0].width, len(flags), flags, _on_a_diagonal([node.columns for node in sets]))

    def forward(self, context: Context, *parts: th.Tensor) -> th.Tensor:
        return th.cat([part if part.dim() == 4 else part[:, :, None] for part in parts], dim=2)


class ResidualSelfAttention(Layer):
    """Each entity attends to the visible ones, and the result is added to it."""

    def __init__(
        self,
        n_slots: int,
        node: Node,
        *,
        heads: int = 2,
        layer_norm: bool = True,
        post_layer_norm: bool = False,
        mlp_layers: int = 0,
    ) -> None:
        super().__init__()
        _require_entities(node)
        check_flag("layer_norm", layer_norm)
        check_flag("post_layer_norm", post_layer_norm)
        self.node = node
        self.heads = check_count("heads", heads)
        width = node.width
        if width % self.heads:
            raise ValueError(f"Its input is {width} wide, which {heads} heads cannot share. Make it a multiple.")
        self.norm = LayerNorm(n_slots, node) if layer_norm else None
        self.queries_keys_values = StackedLinear(n_slots, width, 3 * width, hidden=False)
        self.linear = StackedLinear(n_slots, width, width, hidden=False)
        self.mlp = nn.ModuleList(
            Dense(n_slots, node, units=width) for _ in range(check_count("mlp_layers", mlp_layers, 0))
        )
        self.post_norm = LayerNorm(n_slots, node) if post_layer_norm else None

    def forward(self, context: Context, inputs: th.Tensor) -> th.Tensor:
        normed = inputs if self.norm is None else self.norm(context, inputs)
        projected = _on_features(self.queries_keys_values, normed).unflatten(1, (3, self.heads, -1))
        bias = th.where(context.visible(self.node), 0.0, MASKED) if self.node.is_masked else None
        attended = attention(projected, bias).flatten(1, 2)

        outputs = inputs + _on_features(self.linear, attended)
        for dense in self.mlp:
            outputs = outputs + dense(context, outputs)
        return outputs if self.post_norm is None else self.post_norm(context, outputs)


class MessagePassing(Layer):
    """Each node of a Graph pools messages from its neighbours, and a residual layer adds the result to it.

    A message is ``relu(W node + V edge)``, as in GINE (Hu et al. 2020). Every edge carries one in each direction, with
    weights for each, so it counts at both of its ends and keeps its direction.
    """

    joins_inputs = True

    def __init__(self, n_slots: int, *nodes: Node, pool: str = "sum") -> None:
        super().__init__()
        check_choice("pool", pool, ("sum", "mean", "max"))
        ends = nodes[-1].ends
        if len(nodes) != 2 or ends is None or not any(np.array_equal(ends.entity_flags, f) for f in nodes[0].flags.T):
            raise ValueError("Its input must be the nodes and then the edges of one Graph, as in ['g', 'g/edges'].")
        self.node, self._edges = nodes
        self._ends = ends
        self.pool = pool
        width = self.node.width
        self.from_nodes = StackedLinear(n_slots, width, 2 * width, hidden=False)
        self.from_edges = StackedLinear(n_slots, self._edges.width, 2 * width, hidden=False)
        self.linear = StackedLinear(n_slots, 2 * width, width, hidden=False)

    def forward(self, context: Context, nodes: th.Tensor, edges: th.Tensor) -> th.Tensor:
        links = context.links(self._ends, edges.shape[2], nodes.shape[2])
        is_used = context.visible(self._edges)[:, 0, :, :, None]
        from_nodes = as_rows(self.from_nodes, nodes)
        pooled = pooled_messages(from_nodes, as_rows(self.from_edges, edges), links, is_used, self.pool)
        update = self.linear(th.cat([nodes.flatten(2), pooled.mT], dim=1)).relu()
        return nodes + update.unflatten(2, nodes.shape[2:])


class _Largest(th.autograd.Function):
    """``amax`` over the entities, with the same gradient. torch computes that through bool tensors, which are slow."""

    @staticmethod
    def forward(ctx: Any, values: th.Tensor) -> th.Tensor:
        largest = values.amax(2)
        ctx.save_for_backward(values, largest)
        return largest

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> th.Tensor:
        values, largest = ctx.saved_tensors
        # This is 1 at the largest values and 0 at the others. Ties share the gradient.
        chosen = (values - largest[:, :, None]).sign_().add_(1)
        return chosen.mul_((gradient / chosen.sum(2))[:, :, None])


def _largest(values: th.Tensor) -> th.Tensor:
    return _Largest.apply(values) if values.requires_grad else values.amax(2)


class EntityPooling(Layer):
    """The mean or the maximum over the visible entities, or 0 if none is visible."""

    def __init__(self, n_slots: int, node: Node, *, pool: str = "mean") -> None:
        super().__init__()
        check_choice("pool", pool, ("mean", "max"))
        _require_entities(node)
        self.node = Node(node.width)
        self._input = node
        self.pool = pool

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        if not self._input.is_masked:
            return values.sum(2) / values.shape[2] if self.pool == "mean" else _largest(values)
        count = context.visible(self._input).sum(2)
        if self.pool == "mean":
            return context.masked(values, self._input).sum(2) / count.clamp(min=1)
        return th.where(count > 0, _largest(context.masked(values, self._input, MASKED)), 0.0)


class CircularConvolution(Layer):
    """A convolution that wraps around, along the entities or along a vector's entries. It suits a lidar's rays."""

    needs_all_entities = True

    def __init__(
        self, n_slots: int, node: Node, *, filters: int = 8, kernel_size: int = 3, activation: str | None = "relu"
    ) -> None:
        super().__init__()
        self._input = entities(1, node.width) if node.n_entities is None else node
        size = check_count("kernel_size", kernel_size)
        self.shifts = [(size - 1) // 2 - tap for tap in range(size)]
        taps = self._input.with_width(size * self._input.width)
        self.dense = Dense(n_slots, taps, units=check_count("filters", filters), activation=activation)
        self.node = self.dense.node

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        values = context.masked(values if values.dim() == 4 else values[:, None], self._input)
        return self.dense(context, th.cat([values.roll(shift, dims=2) for shift in self.shifts], dim=1))


class FlattenOuter(Layer):
    """A set of entities as one vector, entity after entity, with zeros for the hidden ones."""

    needs_all_entities = True

    def __init__(self, n_slots: int, node: Node) -> None:
        super().__init__()
        self.node = Node(node.width * _require_entities(node))
        self._input = node

    def forward(self, context: Context, values: th.Tensor) -> th.Tensor:
        return context.masked(values, self._input).transpose(1, 2).flatten(1, 2)


class AuxiliaryLoss(Layer):
    """The mean squared distance to a target node, or to zero. It passes its input on."""

    needs_all_entities = True

    def __init__(self, n_slots: int, node: Node, target: Node | None = None, *, weight: float = 1.0) -> None:
        super().__init__()
        if target is not None and (target.width, target.n_entities) != (node.width, node.n_entities):
            raise ValueError(
                f"Its input has (width, entities) {node.width, node.n_entities}, and its target "
                f"{target.width, target.n_entities}. Make them equal."
            )
        self.node = node
        #: The node whose visible entities count in the loss.
        self._counted = target or node
        self._weight = check_number("weight", weight)

    def forward(self, context: Context, values: th.Tensor, target: th.Tensor | None = None) -> th.Tensor:
        errors = (values if target is None else values - target.detach()).square().mean(1, keepdim=True)
        if self._counted.n_entities is not None:
            errors = context.masked(errors, self._counted).sum(2) / context.visible(self._counted).sum(2).clamp(min=1)
        context.losses.append(self._weight * errors)
        return values


LAYERS: dict[str, type[Layer]] = {
    "dense": Dense,
    "slice": Slice,
    "layernorm": LayerNorm,
    "lstm": Lstm,
    "concat": Concat,
    "entity_concat": EntityConcat,
    "residual_sa_block": ResidualSelfAttention,
    "message_passing": MessagePassing,
    "entity_pooling": EntityPooling,
    "circ_conv1d": CircularConvolution,
    "flatten_outer": FlattenOuter,
    "auxiliary_loss": AuxiliaryLoss,
}
