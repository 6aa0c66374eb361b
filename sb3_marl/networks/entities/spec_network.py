"""Builds the layers of a spec, and runs them over named nodes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.kernels.conditions import runs_eagerly_on_cpu
from sb3_marl.networks.entities.layers import LAYERS, AuxiliaryLoss, Context, Dense, Layer
from sb3_marl.networks.entities.nodes import ALWAYS, Input, Node, action_parts
from sb3_marl.networks.entities.picks import Pick
from sb3_marl.networks.layers import join
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.tensors import RnnSequence
from sb3_marl.utils.validation import check_choice, check_keys, keyword_defaults, suggest

MAIN = "main"
_WIRING = ("type", "name", "input", "output")


class Wiring(NamedTuple):
    """A layer's name, the nodes that it reads, and the one that it writes."""

    name: str
    inputs: list[str]
    output: str


class SpecOutputs(NamedTuple):
    """Tensors are ``[slots, width, batch]``. The optional ones are None if no layer gives them."""

    features: th.Tensor
    #: The outputs of an actor that layers supply.
    supplied: th.Tensor | None
    #: The state of all LSTMs after the last step, with one entry per sequence along the last axis.
    next_state: th.Tensor | None
    auxiliary_loss: th.Tensor | None
    #: For each Sequence and Graph that was asked for, the last values of its entities, with zeros for padding:
    #: ``[slots, width, entities, batch]``. The padding that all samples have may be left off.
    embeddings: dict[str, th.Tensor]


class SpecNetwork(nn.Module):
    """An encoder whose layers read and write named nodes, starting from the parts of the observation.

    Its features are the node ``"main"``. A node that is named like a part of the action supplies that part.

    :param action: the layout of the action, if this is an actor's.
    :param argument: what the spec is called, for error messages.
    """

    def __init__(
        self, spec: object, n_slots: int, inputs: Mapping[str, Input], action: ActionLayout | None, argument: str
    ) -> None:
        super().__init__()
        if not isinstance(spec, list | tuple) or not spec:
            raise ValueError(f"{argument} must be a list of layers such as {{'type': 'dense', 'units': 64}}.")
        self.inputs = inputs
        self._action = action
        self._parts = {} if action is None else action_parts(action)
        self.layers = nn.ModuleList()
        #: The same as ``layers``, typed and quicker to walk.
        self._layers: list[Layer] = []
        self.wiring: list[Wiring] = []
        #: The width of all LSTMs' state.
        self.rnn_size = 0
        self._nodes = {name: entry.node for name, entry in inputs.items()}
        #: Observations that auxiliary losses predict. They include hidden entities, so nothing else reads them.
        self._targets: dict[str, str] = {}
        #: The flags of each Sequence's and Graph's entities, unless a layer needs their padding too.
        self._skippable = [entry.exists for entry in inputs.values() if entry.exists is not None]
        #: For each Sequence and Graph, the last node that holds its entities and no others.
        self.embedding_nodes = {name: entry.node for name, entry in inputs.items() if entry.exists is not None}
        #: For each layer, the Sequence or Graph whose entities it writes.
        self._embedded_sets: list[str | None] = []
        for number, entry in enumerate(spec):
            try:
                self._add(entry, number, n_slots)
            except (ValueError, TypeError) as error:
                raise ValueError(f"Layer {number} of {argument}, {entry!r}, cannot be built. {error}") from None
        if MAIN not in self._nodes or self._nodes[MAIN].n_entities is not None:
            raise ValueError(
                f"{argument} must leave a vector in the node {MAIN!r}. After layer {len(spec) - 1}, pool or flatten "
                "the entities into it."
            )
        self.n_features = self._nodes[MAIN].width

        written = {wiring.output for wiring in self.wiring}
        #: The parts of the action that layers write.
        self.supplied = [name for name in self._parts if name in written]
        self.supplied_nodes = [self._nodes[name] for name in self.supplied]
        places = [self._supplied_places(name) for name in self.supplied]
        parts = (Pick(node, own, self._set_of(node)) for node, own in zip(self.supplied_nodes, places, strict=True))
        self.picks = [pick for pick in parts if pick.node.n_entities is not None]
        #: Where the supplied outputs go among an actor's.
        self.action_places = np.concatenate([np.zeros(0, int), *places])

    def forward(
        self,
        observed: th.Tensor,
        sequence: RnnSequence | None = None,
        acting: th.Tensor | None = None,
        set_names: Collection[str] = (),
    ) -> SpecOutputs:
        """``sequence`` and ``acting`` are as ``Lstm`` takes them, with the states of all LSTMs end to end.

        :param set_names: the Sequences and Graphs whose ``embeddings`` are needed.
        """
        context = Context(observed, self._skipped_flags(observed))
        values = {}
        for name, entry in self.inputs.items():
            part = observed[:, entry.columns]
            node = entry.node
            if node.n_entities is not None:
                part = part.unflatten(1, (node.n_entities, node.width)).transpose(1, 2)
            if entry.exists is not None:
                part = part[:, :, : len(context.kept(node))]
            if name in self._targets:
                values[self._targets[name]] = part
            values[name] = context.masked(part, node)
        embeddings = {name: values[name] for name in set_names}
        next_states = []
        state_start = 0
        for layer, wiring, embedded in zip(self._layers, self.wiring, self._embedded_sets, strict=True):
            inputs = [values[name] for name in wiring.inputs]
            if not layer.rnn_size:
                values[wiring.output] = layer(context, *inputs)
                if embedded in embeddings:
                    embeddings[embedded] = values[wiring.output]
                continue
            assert sequence is not None
            own = sequence._replace(state=sequence.state[:, state_start : state_start + layer.rnn_size])
            state_start += layer.rnn_size
            values[wiring.output], next_state = layer(*inputs, own, acting)
            if next_state is not None:
                next_states.append(next_state)
        supplied = [_for_all_entities(context, values[name], self._nodes[name]) for name in self.supplied]
        flat = [part if part.dim() == 3 else part.transpose(1, 2).flatten(1, 2) for part in supplied]
        return SpecOutputs(
            features=values[MAIN],
            supplied=join(flat, dim=1) if flat else None,
            next_state=join(next_states, dim=1) if next_states else None,
            auxiliary_loss=th.stack(context.losses).sum(0) if context.losses else None,
            embeddings={name: context.masked(own, self.embedding_nodes[name]) for name, own in embeddings.items()},
        )

    def choice_flags(self) -> np.ndarray | None:
        """For each logit, the columns of the observation that must be set for it to be chosen, if any must."""
        picks = [name for name in self.supplied if self._nodes[name].is_masked and not self._parts[name][0].is_box]
        if not picks or self._action is None:
            return None
        flags = np.full((self._action.n_logits, max(self._nodes[name].flags.shape[1] for name in picks)), ALWAYS)
        for name in picks:
            node = self._nodes[name]
            leaf, _ = self._parts[name]
            own = np.repeat(node.flags[:, None], node.width, axis=1)
            if len(leaf.categories) > 1:
                own[:, 0] = ALWAYS  # With a choice for each entity, a hidden one gets its first option.
            logits = self._supplied_places(name) - self._action.n_continuous
            n_flags = own.shape[2]
            flags[logits, :n_flags] = own.reshape(-1, n_flags)
        return flags

    def _skipped_flags(self, observed: th.Tensor) -> np.ndarray | None:
        """Which columns flag entities that no sample has. So a pass costs what its largest sample needs."""
        if not self._skippable or not runs_eagerly_on_cpu(observed):
            return None
        skipped = np.zeros(observed.shape[1], bool)
        for columns in self._skippable:
            is_used = (observed.detach()[:, columns].numpy() > 0.5).any((0, 2))
            # One entity always stays, so that no axis is empty.
            n_kept = 1 + np.flatnonzero(is_used).max(initial=0)
            skipped[columns.start + n_kept : columns.stop] = True
        return skipped

    def _supplied_places(self, name: str) -> np.ndarray:
        """The actor's outputs that a node supplies: all of its part, except a first option that picks nobody."""
        _, places = self._parts[name]
        return places[-self._size(self._nodes[name]) :]

    def _add(self, entry: object, number: int, n_slots: int) -> None:
        if not isinstance(entry, Mapping):
            raise ValueError("A layer is a dict with a 'type'.")
        check_choice("Its type", entry.get("type"), LAYERS)
        kind = LAYERS[entry["type"]]
        check_keys("It", entry, [*_WIRING, *keyword_defaults(kind)])
        options = {key: value for key, value in entry.items() if key not in _WIRING}
        inputs = entry.get("input", MAIN)
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        if not inputs or (len(inputs) > 1 and not kind.joins_inputs):
            raise ValueError("Its input must be one node; only concat, entity_concat and message_passing take several.")
        output = entry.get("output", inputs[0] if kind is AuxiliaryLoss else MAIN)
        target = options.pop("target", None)
        if target is not None:
            inputs.append(self._target(target))
        for name in inputs:
            if name not in self._nodes:
                raise ValueError(f"There is no node {name!r} yet. {suggest(name, self._nodes)}")
        is_head = output in self._parts and kind is Dense
        if is_head:
            options.setdefault("activation", None)
        layer = kind(n_slots, *(self._nodes[name] for name in inputs), **options)
        if output in self._parts:
            self._check_action(output, layer.node)
        if is_head and isinstance(layer, Dense):
            layer.linear.start_small()
        if layer.needs_all_entities:
            needed = {flag for name in inputs for flag in self._nodes[name].flags.flat}
            self._skippable = [columns for columns in self._skippable if columns.start not in needed]
        self._nodes[output] = layer.node
        embedded = self._set_of(layer.node)
        self._embedded_sets.append(embedded)
        if embedded is not None:
            self.embedding_nodes[embedded] = layer.node
        self.layers.append(layer)
        self._layers.append(layer)
        self.rnn_size += layer.rnn_size
        self.wiring.append(Wiring(str(entry.get("name", f"{entry['type']}_{number}")), inputs, output))

    def _set_of(self, node: Node) -> str | None:
        """The Sequence or Graph whose entities a node holds, if it holds no others."""
        return next(
            (name for name, own in self.embedding_nodes.items() if np.array_equal(own.columns, node.columns)), None
        )

    def _target(self, name: str) -> str:
        """The node that an auxiliary loss predicts. For an observation, that is a copy with its hidden entities."""
        if name not in self.inputs:
            return name
        entry = self.inputs[name]
        self._targets[name] = f"{name} (as a target)"
        self._nodes[self._targets[name]] = replace(entry.node, flags=entry.padding)
        return self._targets[name]

    def _check_action(self, name: str, node: Node) -> None:
        leaf, places = self._parts[name]
        categories: Sequence[int] = leaf.categories.tolist()
        if node.n_entities is not None and len(categories) == 1:
            fits = len(places) - self._size(node) in (0, 1)  # One more option, the first, picks nobody.
        elif node.n_entities is not None and categories:
            fits = categories == [node.width] * node.n_entities
        else:
            fits = len(places) == self._size(node)
        if not fits:
            raise ValueError(
                f"It writes the action {name!r}, whose space {leaf.space} does not fit {node.width} outputs for each "
                f"of {node.n_entities or 1}. Change its units."
            )

    @staticmethod
    def _size(node: Node) -> int:
        return node.width * (node.n_entities or 1)


def _for_all_entities(context: Context, values: th.Tensor, node: Node) -> th.Tensor:
    """A node's values, with zeros for the entities that are hidden or were skipped."""
    values = context.masked(values, node)
    if node.n_entities is None or values.shape[2] == node.n_entities:
        return values
    zeros = values.new_zeros(*values.shape[:2], node.n_entities, values.shape[3])
    return zeros.index_copy(2, th.from_numpy(context.kept(node)), values)
