"""The bookkeeping between agents and slots, which actors and critics have in common.

The package's docstring draws stacks, slots and folding.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.distributed.ranks import ALONE, updating_ranks, updating_with
from sb3_marl.networks.custom import CustomModules
from sb3_marl.networks.entities.layers import Context
from sb3_marl.networks.entities.picks import Pick
from sb3_marl.networks.extractors import extractor_input
from sb3_marl.networks.layers import LayerStyle
from sb3_marl.networks.losses import group_weights, weighted, with_importance
from sb3_marl.spaces.groups import Stack, group_numbers
from sb3_marl.spaces.roster import Block, Roster
from sb3_marl.spaces.tensors import Memory, Observations, ObservationSequence, take_samples

if TYPE_CHECKING:
    from sb3_marl.networks.entities.graph import Graph

#: The lists that hold an ordinary torch module for each slot, and what one agent's weights call that module.
_MODULE_LISTS = {"extractors.": "extractor.", "custom.slots.": "custom."}


class EncoderFactory(NamedTuple):
    """How a network gets its features from an observation. With none of these, the observation is flattened."""

    #: Builds one slot's SB3 features extractor, or returns None if the block has none.
    make_extractor: Callable[[Block], nn.Module | None] = lambda block: None
    #: Builds the stacked ``Graph`` that comes next, for inputs of a given width.
    make_encoder: Callable[[Stack, int], "Graph"] | None = None
    #: By block, the width of features that another network makes, and that arrive in place of the vectors.
    borrowed: Mapping[int, int] | None = None
    #: By block, the parts of an action that are about entities.
    picks: Mapping[int, Sequence[Pick]] = {}

    def action_width(self, block: Block) -> int:
        """The width of one of the block's actions, once it is ``described``."""
        return block.action.width + sum(pick.width for pick in self.picks.get(block.index, ()))

    def described(self, observations: Observations, actions: list[th.Tensor]) -> list[th.Tensor]:
        """The actions, with the features of the entities that they pick."""
        if not self.picks:
            return actions
        described = []
        for index, action in enumerate(actions):
            picked = [pick.describe(observations.vectors[index], action) for pick in self.picks.get(index, ())]
            described.append(join([action, *picked], dim=1))
        return described


def index_buffer(module: nn.Module, name: str, indices: Sequence | np.ndarray, total: int | None = None) -> None:
    """Register indices that follow the module's device, or None if they would select all of ``total`` in order."""
    selects_all = total is not None and np.array_equal(indices, np.arange(total))
    buffer = None if selects_all else th.as_tensor(np.asarray(indices, np.int64))
    module.register_buffer(name, buffer, persistent=False)


def take_rows(tensor: th.Tensor, rows: th.Tensor | None) -> th.Tensor:
    """The rows that an ``index_buffer`` names."""
    return tensor if rows is None else tensor.index_select(0, rows)


def join(tensors: Sequence[th.Tensor], dim: int = 0) -> th.Tensor:
    """``th.cat`` without the copy when there is only one."""
    return tensors[0] if len(tensors) == 1 else th.cat(list(tensors), dim)


class StackNetwork(nn.Module):
    """The networks of one stack, as far as their features. Subclasses add the layers that follow.

    Every weight has the slot as its first axis, except those of ordinary torch modules (features extractors, and a
    user's actors or critics), of which there is a list with one for each slot.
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

        extractors = [encoder_factory.make_extractor(self.block) for _ in stack.groups]
        self.extractors = nn.ModuleList(extractor for extractor in extractors if extractor is not None)
        self._has_extractors = len(self.extractors) > 0
        layout = self.block.observation
        self.n_features: int = layout.size + sum(math.prod(shape) for shape in layout.image_shapes.values())
        if self._has_extractors:
            self.n_features = self.extractors[0].features_dim  # type: ignore[assignment]
        if encoder_factory.borrowed is not None:
            self.n_features = encoder_factory.borrowed[self.block.index]
        self.encoder: Graph | None = None
        if encoder_factory.make_encoder is not None:
            self.encoder = encoder_factory.make_encoder(stack, self.n_features)
            self.n_features = self.encoder.n_features
        #: Where its LSTMs' state begins, in a memory that holds the state of other networks too.
        self.memory_start = 0
        #: A user's modules, if a subclass runs those in place of its own layers.
        self.custom: CustomModules | None = None
        #: The encoder's auxiliary losses of the last training pass, with the observations of that pass.
        self.auxiliary: tuple[th.Tensor, Observations] | None = None

    @property
    def rnn_size(self) -> int:
        """The width of one agent's LSTM state, or 0."""
        return 0 if self.encoder is None else self.encoder.rnn_size

    def select(self, per_agent: th.Tensor) -> th.Tensor:
        """This stack's agents out of the block's, slot by slot."""
        return take_rows(per_agent, self.rows_in_block)

    def fold(self, per_agent: th.Tensor) -> th.Tensor:
        """``[agents, features, batch]`` to ``[slots, features, members * batch]``."""
        if self.n_members == 1:
            return per_agent
        if self.n_slots == 1:
            return per_agent.transpose(0, 1).reshape(1, per_agent.shape[1], self.n_members * per_agent.shape[2])
        return per_agent.unflatten(0, (self.n_slots, self.n_members)).transpose(1, 2).flatten(2)

    def unfold(self, per_slot: th.Tensor) -> th.Tensor:
        """The inverse of ``fold``."""
        if self.n_members == 1:
            return per_slot
        if self.n_slots == 1:
            return per_slot.reshape(-1, self.n_members, per_slot.shape[2] // self.n_members).transpose(0, 1)
        return per_slot.unflatten(2, (self.n_members, -1)).transpose(1, 2).flatten(0, 1)

    def features(self, observations: Observations, training: bool = False) -> th.Tensor:
        """``[agents, features, batch]`` for this stack's agents."""
        return self.encode(observations, training)[0]

    def encode(self, observations: Observations, training: bool) -> tuple[th.Tensor, th.Tensor | None]:
        """The features, and any of an actor's outputs that the encoder supplies. Only the latter are folded."""
        encoder = self.encoder
        history = (
            observations.memory if self.rnn_size and isinstance(observations.memory, ObservationSequence) else None
        )
        read = observations if history is None else history.observations
        vectors = self.select(read.vectors[self.block.index])
        images = {name: self.select(image) for name, image in read.images[self.block.index].items()}
        inputs = self.extract(vectors, images, training)
        if encoder is None:
            return inputs, None

        def of_samples(folded: th.Tensor) -> th.Tensor:
            if history is None:
                return folded
            return take_samples(folded.unflatten(2, (self.n_members, -1)), history.places).flatten(2)

        inputs = self.fold(inputs)
        context = Context(inputs)
        agents = self.stack.agents
        memory = observations.memory
        own_state = slice(self.memory_start, self.memory_start + encoder.rnn_size)
        if encoder.rnn_size:
            assert memory is not None
            context.state = self.fold(memory.state[agents, own_state]).unflatten(2, (self.n_members, -1))
            shape = (self.n_slots, 1, self.n_members, *memory.starts.shape[1:])
            context.starts = memory.starts[agents].reshape(shape)
            context.acting = (read.acting[agents] > 0).view(shape)
            context.burn_in = None if history is None else history.burn_in
        features, supplied = encoder.forward(inputs, context)
        if isinstance(memory, Memory) and encoder.rnn_size:
            next_state = th.cat(context.next_state, dim=1).detach()
            memory.after[agents, own_state] = self.unfold(next_state.flatten(2))
        if training and context.losses:
            losses = self.unfold(of_samples(th.stack(context.losses).sum(0))).squeeze(1)
            self.auxiliary = (losses, observations)
        return self.unfold(of_samples(features)), None if supplied is None else of_samples(supplied)

    def extract(self, vectors: th.Tensor, images: Mapping[str, th.Tensor], training: bool) -> th.Tensor:
        """``[agents, features, batch]``: the features extractors' outputs, or else the flattened observations.

        :param vectors: ``[agents, features, batch]``, for this stack's agents.
        :param images: ``[agents, batch, channels, height, width]`` from 0 to 255, for the same.
        """
        if not (self._has_extractors or images):
            return vectors
        if not self._has_extractors:
            return th.cat([vectors, *(image.flatten(2).mT / 255.0 for image in images.values())], dim=1)
        outputs = []
        for slot, extractor in enumerate(self.extractors):
            members = slice(slot * self.n_members, (slot + 1) * self.n_members)
            inputs = extractor_input(
                self.block.observation,
                vectors[members].mT.flatten(0, 1),
                {name: image[members].flatten(0, 1) for name, image in images.items()},
            )
            outputs.append(extractor.train(training)(inputs).unflatten(0, (self.n_members, -1)).mT)
        return th.cat(outputs)

    def batch_norm_mask(self, observations: Observations, training: bool) -> th.Tensor | None:
        """``[slots, 1, members * batch]``: the samples that BatchNorm learns its statistics from, if it learns any."""
        if not (training and self._batch_norm):
            return None
        return self.fold(self.select(observations.acting[self.block.rows, None]))

    def members_in(self, observations: Observations) -> th.Tensor | None:
        """For a packed roster, what ``MemberBias`` needs."""
        if observations.members is None:
            return None
        return self.fold(self.select(observations.members[self.block.rows, None]))

    def slot_state(self, slot: int) -> dict[str, th.Tensor]:
        """Views of one slot's weights, under names that do not depend on the slot."""
        views = {}
        for name, tensor in self.state_dict().items():
            if _is_stacked(name):
                views[name] = tensor[slot]
            for list_name, module_name in _MODULE_LISTS.items():
                prefix = f"{list_name}{slot}."
                if name.startswith(prefix):
                    views[module_name + name.removeprefix(prefix)] = tensor
        return views

    def copy_of_slot(self, slot: int, agent: int) -> Self:
        """A stack of one slot with ``agent`` as its one member, which shares no tensor with this stack."""
        # ``deepcopy`` takes what its memo holds for the copy of an object, so the other slots are never copied.
        memo: dict[int, object] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if _is_stacked(name):
                part = tensor.detach()[slot : slot + 1].clone()
                memo[id(tensor)] = nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part
        for modules in self._module_lists():
            memo[id(modules)] = copy.deepcopy(modules[slot : slot + 1])

        # What training has left on the stack stays behind.
        template = copy.copy(self)
        for name in ("optimizer", "_all_parameters", "_stacked_parameters"):
            vars(template).pop(name, None)
        template.auxiliary = None
        template.stack = Stack(self.block, ((agent,),))
        template.n_slots = 1
        template.n_members = 1
        twin = copy.deepcopy(template, memo)
        twin.rows_in_block = None
        return twin

    def clip_gradients(self, max_norm: float) -> None:
        """Clip each slot on its own, so that one agent's large gradient does not shrink another's."""
        stacked = [p.grad.view(self.n_slots, -1) for p in self._stacked_parameters if p.grad is not None]
        of_modules = [
            (slot, [p.grad for p in module.parameters() if p.grad is not None])
            for modules in self._module_lists()
            for slot, module in enumerate(modules)
        ]
        squares = th.zeros(self.n_slots, device=self._all_parameters[0].device)
        for gradient in stacked:
            squares += gradient.square().sum(1)
        for slot, gradients in of_modules:
            squares[slot] += sum(gradient.square().sum() for gradient in gradients)
        factors = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        if stacked:
            th._foreach_mul_(stacked, [factors[:, None]] * len(stacked))
        for slot, gradients in of_modules:
            for gradient in gradients:
                gradient.mul_(factors[slot])

    def _module_lists(self) -> list[nn.ModuleList]:
        return [self.extractors] if self.custom is None else [self.extractors, self.custom.slots]

    @cached_property
    def _all_parameters(self) -> list[nn.Parameter]:
        """Cached, because walking the modules at every update would cost more than the clipping."""
        return list(self.parameters())

    @cached_property
    def _stacked_parameters(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.named_parameters() if _is_stacked(name)]


def _is_stacked(name: str) -> bool:
    """Whether the tensor of this name in a stack's state dict has the slot as its first axis."""
    return not name.startswith(tuple(_MODULE_LISTS))


_Network = TypeVar("_Network", bound=StackNetwork)


class AgentNetworks(nn.Module, Generic[_Network]):
    """One kind of network (the actors, say) for the whole roster, as a list of stacks."""

    group_of_agent: th.Tensor

    def __init__(self, roster: Roster, networks: Sequence[_Network]) -> None:
        super().__init__()
        self.roster = roster
        self.stacks = nn.ModuleList(networks)
        #: The same as ``stacks``, typed and quicker to walk.
        self.networks = tuple(networks)
        self.n_groups = sum(network.n_slots for network in networks)
        self.rnn_size = max(network.rnn_size for network in networks)
        #: The loss weights of the last batch in which everyone was present.
        self._full_weights = th.empty(0)
        groups = [group for network in networks for group in network.stack.groups]
        index_buffer(self, "group_of_agent", group_numbers(groups))
        self.stacks_of_block = []
        for block in roster.blocks:
            numbers = [number for number, network in enumerate(networks) if network.block is block]
            agents = [agent for number in numbers for agent in networks[number].stack.agents]
            self.stacks_of_block.append(numbers)
            index_buffer(self, f"order_{block.index}", np.argsort(agents), len(block))

    def by_block(self, by_stack: Sequence[th.Tensor]) -> list[th.Tensor]:
        """Regroup one ``[agents, ...]`` tensor per stack into one per block, in the roster's order."""
        return [
            take_rows(join([by_stack[number] for number in numbers]), self._buffers[f"order_{block}"])
            for block, numbers in enumerate(self.stacks_of_block)
        ]

    def locate(self, index: int) -> tuple[_Network, int, int]:
        """The stack that serves an agent, its slot there, and its place among that slot's members."""
        network = next(network for network in self.networks if index in network.stack.agents)
        slot, member = divmod(network.stack.agents.index(index), network.n_members)
        return network, slot, member

    def agent_state(self, index: int) -> dict[str, th.Tensor]:
        """Views of the weights that serve one agent."""
        network, slot, _ = self.locate(index)
        return network.slot_state(slot)

    def loss_weights(self, observations: Observations) -> th.Tensor:
        """``[agents, batch]`` weights that make a summed loss a mean within each group."""
        acting = observations.acting
        ranks = updating_ranks()
        all_acting = observations.all_acting and (ranks.is_alone or ranks.all_acting)
        if observations.loss_mask is not None or not all_acting:
            return group_weights(observations.counted, self.group_of_agent)
        if self._full_weights.shape != acting.shape or self._full_weights.device != acting.device:
            with updating_with(ALONE):  # Every rank has these same counts.
                self._full_weights = group_weights(acting, self.group_of_agent)
        return self._full_weights

    def averaged(self, losses: th.Tensor, observations: Observations, importance: th.Tensor | None = None) -> th.Tensor:
        """``[agents, batch]`` losses, weighted so that their sum is each group's mean over the samples that count.

        :param importance: ``[batch]`` weights from prioritized replay.
        """
        return weighted(losses, with_importance(self.loss_weights(observations), importance))

    def take_auxiliary_losses(self) -> list[th.Tensor]:
        """The encoders' auxiliary losses from the last training pass, as one weighted total per stack."""
        totals = []
        for network in self.networks:
            if network.auxiliary is not None:
                losses, observations = network.auxiliary
                network.auxiliary = None
                totals.append((losses * self.loss_weights(observations)[network.stack.agents]).sum())
        return totals

    def clip_gradients(self, max_norm: float) -> None:
        for network in self.networks:
            network.clip_gradients(max_norm)
