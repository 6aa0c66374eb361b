"""The bookkeeping between agents and slots, which actors and critics have in common.

The package's docstring draws stacks, slots and folding.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.custom import CustomModules
from sb3_marl.networks.entities.picks import ActionReader, Pick
from sb3_marl.networks.entities.spec_network import SpecNetwork
from sb3_marl.networks.extractors import extractor_input
from sb3_marl.networks.layers import LayerStyle, index_buffer, join
from sb3_marl.networks.losses import group_sums, group_weights, weighted
from sb3_marl.spaces.groups import Stack, group_numbers
from sb3_marl.spaces.roster import Block, Roster
from sb3_marl.spaces.tensors import Observations, RnnSequence, take_samples

#: The lists that hold an ordinary torch module for each slot, and what one agent's weights call that module.
_MODULE_LISTS = {"extractors.": "extractor.", "custom.slots.": "custom."}


class EncoderFactory(NamedTuple):
    """How a network gets its features from an observation. With none of these, the observation is flattened."""

    #: Builds one slot's SB3 features extractor, or returns None if the block has none.
    make_extractor: Callable[[Block], nn.Module | None] | None = None
    #: Builds the stacked ``SpecNetwork`` that comes next, for inputs of a given width.
    make_encoder: Callable[[Stack, int], SpecNetwork] | None = None
    #: By block, the width of features that another network makes, and that arrive in place of the vectors.
    borrowed: Mapping[int, int] | None = None
    #: By block, the parts of an action that are about entities.
    picks: Mapping[int, Sequence[Pick]] = {}


class Encoded(NamedTuple):
    """What the encoders of one stack make of a batch."""

    #: ``[agents, features, batch]``
    features: th.Tensor
    #: The outputs of an actor that the encoder supplies itself, folded.
    supplied: th.Tensor | None = None
    #: ``[agents, size, sequences]``: the RNN state after the last step. A replayed sequence leaves none.
    next_state: th.Tensor | None = None
    #: ``[agents, entities, features, batch]``, for each Sequence and Graph that a critic's actions pick from.
    embeddings: Mapping[str, th.Tensor] = {}


class StackNetwork(nn.Module):
    """The networks of one stack, as far as their features. Subclasses add the layers that follow.

    Every weight has the slot as its first axis, except those of ordinary torch modules (features extractors, and a
    user's actors or critics), of which there is a list with one for each slot. A batch may hold any number of rows for
    each slot: all of its members, or fewer if the batch is packed.
    """

    #: Where this stack's agents are within their block.
    rows_in_block: th.Tensor | None

    def __init__(self, stack: Stack, encoder_factory: EncoderFactory, style: LayerStyle) -> None:
        super().__init__()
        self.stack = stack
        self.block = stack.block
        self.n_slots = stack.n_slots
        self.n_members = stack.n_members
        self._batch_norm = style.batch_norm
        index_buffer(self, "rows_in_block", np.array(stack.agents) - self.block.rows.start, len(self.block))

        make_extractor = encoder_factory.make_extractor
        extractors = [make_extractor(self.block) for _ in stack.groups] if make_extractor else []
        self.extractors = nn.ModuleList(extractor for extractor in extractors if extractor is not None)
        self._has_extractors = len(self.extractors) > 0
        layout = self.block.observation
        self.n_features: int = layout.size + sum(math.prod(shape) for shape in layout.image_shapes.values())
        if self._has_extractors:
            self.n_features = self.extractors[0].features_dim  # type: ignore[assignment]
        if encoder_factory.borrowed is not None:
            self.n_features = encoder_factory.borrowed[self.block.index]
        self.encoder: SpecNetwork | None = None
        if encoder_factory.make_encoder is not None:
            self.encoder = encoder_factory.make_encoder(stack, self.n_features)
            self.n_features = self.encoder.n_features
        embedding_nodes = {} if self.encoder is None else self.encoder.embedding_nodes
        #: For a network that takes actions.
        self.action_reader = ActionReader(
            self.block.action.width,
            encoder_factory.picks.get(self.block.index, ()),
            {name: node.width for name, node in embedding_nodes.items()},
        )
        #: The width of one agent's RNN state, and where it begins in an array that holds other networks' states too.
        self.rnn_size = 0 if self.encoder is None else self.encoder.rnn_size
        self.rnn_start = 0
        #: A user's modules, if a subclass runs those in place of its own layers.
        self.custom: CustomModules | None = None
        #: The encoder's auxiliary losses of the last training pass, with the observations of that pass.
        self.auxiliary: tuple[th.Tensor, Observations] | None = None

    def select(self, of_block: th.Tensor, observations: Observations) -> th.Tensor:
        """This stack's rows out of its block's, slot by slot."""
        packing = observations.packing
        rows = self.rows_in_block if packing is None else packing.by_group[self.block.index]
        return of_block if rows is None else of_block.index_select(0, rows)

    def select_from_all(self, of_all: th.Tensor, observations: Observations) -> th.Tensor:
        """This stack's rows out of all agents', slot by slot."""
        packing = observations.packing
        rows = self.block.rows if packing is None else packing.blocks[self.block.index]
        return self.select(of_all[rows], observations)

    def fold(self, per_agent: th.Tensor) -> th.Tensor:
        """``[agents, features, batch]`` to ``[slots, features, members * batch]``."""
        if self.n_members == 1:
            return per_agent
        if self.n_slots == 1:
            n_rows, width, batch_size = per_agent.shape
            return per_agent.transpose(0, 1).reshape(1, width, n_rows * batch_size)
        return per_agent.unflatten(0, (self.n_slots, -1)).transpose(1, 2).flatten(2)

    def unfold(self, per_slot: th.Tensor, batch_size: int) -> th.Tensor:
        """The inverse of ``fold``."""
        if self.n_members == 1:
            return per_slot
        if self.n_slots == 1:
            return per_slot.reshape(per_slot.shape[1], -1, batch_size).transpose(0, 1)
        return per_slot.unflatten(2, (-1, batch_size)).transpose(1, 2).flatten(0, 1)

    def encode(self, observations: Observations, training: bool = False) -> Encoded:
        """The features of this stack's agents. An LSTM reads ``observations.sequence``."""
        sequence = observations.sequence if self.rnn_size else None
        steps = observations if sequence is None or sequence.observations is None else sequence.observations
        features = self.select(steps.vectors[self.block.index], observations)
        images = steps.images[self.block.index]
        if images or self._has_extractors:
            own_images = {name: self.select(image, observations) for name, image in images.items()}
            features = self.extract(features, own_images, training)
        if self.encoder is None:
            return Encoded(features)

        folded, acting = (None, None) if sequence is None else self._fold_sequence(sequence, steps)
        outputs = self.encoder(self.fold(features), folded, acting, self.action_reader.set_names)
        next_state = None
        if sequence is not None and outputs.next_state is not None:
            next_state = self.unfold(outputs.next_state.detach(), sequence.state.shape[2])

        def of_samples(per_step: th.Tensor) -> th.Tensor:
            if sequence is None or sequence.places is None:
                return per_step
            return take_samples(per_step.unflatten(2, (-1, features.shape[2])), sequence.places).flatten(2)

        batch_size = observations.acting.shape[1]
        if training and outputs.auxiliary_loss is not None:
            self.auxiliary = self.unfold(of_samples(outputs.auxiliary_loss), batch_size).squeeze(1), observations
        supplied = None if outputs.supplied is None else of_samples(outputs.supplied)
        embeddings = {}
        for name, by_feature in outputs.embeddings.items():
            flat = self.unfold(of_samples(by_feature.transpose(1, 2).flatten(1, 2)), batch_size)
            embeddings[name] = flat.unflatten(1, (-1, by_feature.shape[1]))
        return Encoded(self.unfold(of_samples(outputs.features), batch_size), supplied, next_state, embeddings)

    def read_actions(self, observations: Observations, actions: list[th.Tensor], encoded: Encoded) -> th.Tensor:
        """This stack's rows of the actions, with the entities that they pick: ``[agents, width, batch]``."""
        own = self.select(actions[self.block.index], observations)
        observed = self.select(observations.vectors[self.block.index], observations)
        return self.action_reader.read(own, observed, encoded.embeddings)

    def _fold_sequence(self, sequence: RnnSequence, steps: Observations) -> tuple[RnnSequence, th.Tensor | None]:
        """This stack's part of a sequence, and where its agents act, as ``Lstm`` takes them."""
        own_state = sequence.state[:, self.rnn_start : self.rnn_start + self.rnn_size]
        state = self.fold(self.select_from_all(own_state, steps))
        if sequence.starts is None and steps.all_acting:
            return RnnSequence(state), None
        n_sequences = own_state.shape[2]
        shape = self.n_slots, 1, state.shape[2] // n_sequences, -1, n_sequences
        acting = (self.select_from_all(steps.acting, steps) > 0).view(shape)
        starts = None if sequence.starts is None else self.select_from_all(sequence.starts, steps).reshape(shape)
        return RnnSequence(state, starts, burn_in=sequence.burn_in), acting

    def extract(self, vectors: th.Tensor, images: Mapping[str, th.Tensor], training: bool) -> th.Tensor:
        """``[agents, features, batch]``: the features extractors' outputs, or else the flattened observations.

        :param vectors: ``[agents, features, batch]``, for this stack's agents.
        :param images: ``[agents, batch, channels, height, width]`` from 0 to 255, for the same.
        """
        if not (self._has_extractors or images):
            return vectors
        if not self._has_extractors:
            return th.cat([vectors, *(image.flatten(2).mT / 255.0 for image in images.values())], dim=1)
        n_rows = vectors.shape[0] // self.n_slots
        outputs = []
        for slot, extractor in enumerate(self.extractors):
            members = slice(slot * n_rows, (slot + 1) * n_rows)
            inputs = extractor_input(
                self.block.observation,
                vectors[members].mT.flatten(0, 1),
                {name: image[members].flatten(0, 1) for name, image in images.items()},
            )
            outputs.append(extractor.train(training)(inputs).unflatten(0, (n_rows, -1)).mT)
        return th.cat(outputs)

    def sample_labels(self, observations: Observations, training: bool) -> tuple[th.Tensor | None, th.Tensor | None]:
        """What layers need to know of each sample, as ``[slots, 1, members * batch]``.

        :return: the samples that BatchNorm takes its statistics from, if it takes any; and in a packed batch, the
            member that each sample is from.
        """
        batch_norm_mask = members = None
        if training and self._batch_norm:
            batch_norm_mask = self.fold(self.select_from_all(observations.acting[:, None], observations))
        if observations.members is not None:
            members = self.fold(self.select_from_all(observations.members[:, None], observations))
        return batch_norm_mask, members

    def clip_gradients(self, max_norm: float) -> None:
        """Clip each slot on its own, so that one agent's large gradient does not shrink another's."""
        stacked = [p.grad for p in self._stacked_parameters if p.grad is not None]
        of_modules = [
            (slot, [p.grad for p in module.parameters() if p.grad is not None])
            for modules in self.module_lists
            for slot, module in enumerate(modules)
        ]
        norms = [th.linalg.vector_norm(gradient, dim=tuple(range(1, gradient.dim()))) for gradient in stacked]
        squares = th.stack(norms).square().sum(0) if norms else next(self.parameters()).new_zeros(self.n_slots)
        for slot, gradients in of_modules:
            squares[slot] += sum(gradient.square().sum() for gradient in gradients)
        factors = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        by_n_axes = {n_axes: factors.view(-1, *[1] * (n_axes - 1)) for n_axes in {grad.dim() for grad in stacked}}
        for gradient in stacked:
            gradient.mul_(by_n_axes[gradient.dim()])
        for slot, gradients in of_modules:
            for gradient in gradients:
                gradient.mul_(factors[slot])

    @cached_property
    def module_lists(self) -> list[nn.ModuleList]:
        """The lists that hold an ordinary torch module for each slot."""
        return [self.extractors] if self.custom is None else [self.extractors, self.custom.slots]

    @cached_property
    def _stacked_parameters(self) -> list[nn.Parameter]:
        """Cached, because walking the modules at every update would cost more than the clipping."""
        return [parameter for name, parameter in self.named_parameters() if is_stacked(name)]


def is_stacked(name: str) -> bool:
    """Whether the tensor of this name in a stack's state dict has the slot as its first axis."""
    return not name.startswith(tuple(_MODULE_LISTS))


_Network = TypeVar("_Network", bound=StackNetwork)


class AgentNetworks(nn.Module, Generic[_Network]):
    """One kind of network (the actors, say) for the whole roster, as a list of stacks."""

    #: The number of each agent's group.
    group_of_agent: th.Tensor
    takes_packed_batches = True

    def __init__(self, roster: Roster, networks: Sequence[_Network]) -> None:
        super().__init__()
        self.roster = roster
        self.stacks = nn.ModuleList(networks)
        #: The same as ``stacks``, typed and quicker to walk.
        self.networks = tuple(networks)
        self.n_groups = sum(network.n_slots for network in networks)
        self.rnn_size = max(network.rnn_size for network in networks)
        #: Whether each agent's network reads nothing of another agent, given its own inputs. An encoder or a layer
        #: that does, as one that passes messages, says so with a class attribute ``decentralized = False``.
        self.decentralized = all(getattr(module, "decentralized", True) for module in self.modules())
        groups = [group for network in networks for group in network.stack.groups]
        numbers = group_numbers(groups)
        index_buffer(self, "group_of_agent", numbers)
        self._group_sizes = tuple(len(groups[number]) for number in numbers)
        #: For each block, its stacks, and the order that sorts their agents as the roster does.
        self.stacks_of_block = []
        for block in roster.blocks:
            own = [number for number, network in enumerate(networks) if network.block is block]
            agents = [agent for number in own for agent in networks[number].stack.agents]
            self.stacks_of_block.append(own)
            index_buffer(self, f"order_{block.index}", np.argsort(agents), len(block))
        in_stacks = [agent for network in networks for agent in network.stack.agents]
        self.stacks_are_blocks = len(networks) == len(roster.blocks) and in_stacks == sorted(in_stacks)

    def encode(self, observations: Observations, training: bool = False) -> list[Encoded]:
        """Run the encoders alone. ``forward`` can go on from the result, which has an entry for each stack."""
        return [network.encode(observations, training) for network in self.networks]

    def features(self, encoded: Sequence[Encoded], observations: Observations) -> list[th.Tensor]:
        """Per block, the ``[agents, features, batch]`` features within the result of ``encode``."""
        return self.by_block([part.features for part in encoded], observations)

    def next_state(self, encoded: Sequence[Encoded], observations: Observations) -> th.Tensor:
        """The ``[all agents, size, sequences]`` RNN state within the result of ``encode``."""
        states = [part.next_state for part in encoded if part.next_state is not None]
        return join(self.by_block(states, observations))

    def by_block(self, by_stack: Sequence[th.Tensor], observations: Observations) -> list[th.Tensor]:
        """Regroup one ``[agents, ...]`` tensor per stack into one per block, in the order of the batch's rows."""
        if self.stacks_are_blocks:
            return list(by_stack)
        packing = observations.packing
        by_block = []
        for block, numbers in enumerate(self.stacks_of_block):
            joined = join([by_stack[number] for number in numbers])
            order = getattr(self, f"order_{block}") if packing is None else packing.by_row[block]
            by_block.append(joined if order is None else joined.index_select(0, order))
        return by_block

    def groups_in(self, observations: Observations) -> th.Tensor:
        """The number of each row's group: ``group_of_agent``, for a batch that may be packed."""
        return observations.for_rows(self.group_of_agent)

    def locate(self, index: int) -> tuple[_Network, int, int]:
        """The stack that serves an agent, its slot there, and its place among that slot's members."""
        network = next(network for network in self.networks if index in network.stack.agents)
        slot, member = divmod(network.stack.agents.index(index), network.n_members)
        return network, slot, member

    def agent_state(self, index: int) -> dict[str, th.Tensor]:
        """Views of the weights that serve one agent, under names that do not depend on its slot."""
        network, slot, _ = self.locate(index)
        views = {}
        for name, tensor in network.state_dict().items():
            if is_stacked(name):
                views[name] = tensor[slot]
            for list_name, module_name in _MODULE_LISTS.items():
                prefix = f"{list_name}{slot}."
                if name.startswith(prefix):
                    views[module_name + name.removeprefix(prefix)] = tensor
        return views

    def averaged(self, losses: th.Tensor, observations: Observations, importance: th.Tensor | None = None) -> th.Tensor:
        """``[agents, batch]`` losses, weighted so that their sum is each group's mean over the samples that count.

        :param importance: ``[batch]`` weights from prioritized replay.
        """
        ranks = observations.ranks
        if observations.all_counted and (ranks is None or ranks.all_acting) and observations.packing is None:
            weights = _equal_weights(self._group_sizes, observations.acting.shape[1], losses.device)
        else:
            weights = group_weights(observations.counted, self.groups_in(observations), ranks)
        return weighted(losses, weights, importance)

    def group_means(self, values: th.Tensor, observations: Observations) -> th.Tensor:
        """``[agents, 1]``: the mean of ``[agents, batch]`` values over the counted samples of each agent's group."""
        ranks = observations.ranks
        sums = self.averaged(values, observations).sum(1, keepdim=True)
        return group_sums(sums, self.groups_in(observations), None if ranks is None else ranks.mean)

    def take_auxiliary_losses(self) -> list[th.Tensor]:
        """The encoders' auxiliary losses from the last training pass, as one weighted total per stack."""
        totals = []
        for network in self.networks:
            if network.auxiliary is not None:
                losses, observations = network.auxiliary
                network.auxiliary = None
                weights = group_weights(observations.counted, self.groups_in(observations), observations.ranks)
                totals.append((losses * network.select_from_all(weights, observations)).sum())
        return totals

    def clip_gradients(self, max_norm: float) -> None:
        for network in self.networks:
            network.clip_gradients(max_norm)


@lru_cache(maxsize=16)
def _equal_weights(group_sizes: tuple[int, ...], batch_size: int, device: th.device) -> th.Tensor:
    """The result of ``group_weights`` if every sample counts.

    :param group_sizes: the size of each agent's group.
    """
    with th.inference_mode(False):
        n_samples = th.tensor(group_sizes, device=device)[:, None] * batch_size
        return th.ones(len(group_sizes), batch_size, device=device) / n_samples
