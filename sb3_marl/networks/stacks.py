"""The bookkeeping between agents and slots, which actors and critics have in common."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.entities.layers import Context
from sb3_marl.networks.entities.picks import Pick
from sb3_marl.networks.extractors import extractor_input
from sb3_marl.networks.layers import LayerStyle
from sb3_marl.networks.losses import group_weights, weighted, with_importance
from sb3_marl.spaces.groups import Stack, group_numbers
from sb3_marl.spaces.roster import Block, Roster
from sb3_marl.spaces.tensors import Observations


class EncoderFactory(NamedTuple):
    """How a network gets its features from an observation. With none of these, the observation is flattened."""

    #: Builds one slot's SB3 features extractor, or returns None if the block has none.
    make_extractor: Callable[[Block], nn.Module | None] = lambda block: None
    #: Builds the stacked ``Graph`` that comes next, for inputs of a given width.
    make_encoder: Callable[[Stack, int], Any] | None = None
    #: By block, the width of features that another network makes, and that arrive in place of the vectors.
    borrowed: Mapping[int, int] | None = None
    #: By block, the parts of an action that are about entities.
    picks: Mapping[int, Sequence[Pick]] = {}

    def action_width(self, block: Block) -> int:
        return block.action.width + sum(pick.width for pick in self.picks.get(block.index, ()))

    def described(self, observations: Observations, actions: list[th.Tensor]) -> list[th.Tensor]:
        """The actions, with the features of the entities that they pick."""
        if not self.picks:
            return actions
        return [
            join(
                [action, *(pick.describe(observations.vectors[index], action) for pick in self.picks.get(index, ()))], 1
            )
            for index, action in enumerate(actions)
        ]


def index_buffer(module: nn.Module, name: str, indices: Sequence | np.ndarray, total: int | None = None) -> None:
    """Register indices that follow the module's device, or None if they would select all of ``total`` in order."""
    whole = total is not None and np.array_equal(indices, np.arange(total))
    module.register_buffer(name, None if whole else th.as_tensor(np.asarray(indices, np.int64)), persistent=False)


def take_rows(tensor: th.Tensor, rows: th.Tensor | None) -> th.Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def join(tensors: Sequence[th.Tensor], dim: int = 0) -> th.Tensor:
    """``th.cat`` without the copy when there is only one."""
    return tensors[0] if len(tensors) == 1 else th.cat(list(tensors), dim)


class StackNetwork(nn.Module):
    """The networks of one stack. Every parameter outside ``extractors`` has the slot as its first axis."""

    seats: th.Tensor | None

    def __init__(self, stack: Stack, encoder_factory: EncoderFactory, style: LayerStyle) -> None:
        super().__init__()
        self.stack, self.block = stack, stack.block
        self.n_slots, self.n_members = stack.n_slots, stack.n_members
        self._batch_norm = style.batch_norm
        index_buffer(self, "seats", np.array(stack.agents) - self.block.rows.start, len(self.block))
        extractors = [encoder_factory.make_extractor(self.block) for _ in stack.groups]
        self.extractors = nn.ModuleList(extractor for extractor in extractors if extractor is not None)
        self._has_extractors = len(self.extractors) > 0
        layout = self.block.observation
        flat_size = layout.size + sum(int(np.prod(shape)) for shape in layout.image_shapes.values())
        self.n_features: int = self.extractors[0].features_dim if self._has_extractors else flat_size  # type: ignore[assignment]
        if encoder_factory.borrowed is not None:
            self.n_features = encoder_factory.borrowed[self.block.index]
        self.encoder: Any = (
            None if encoder_factory.make_encoder is None else encoder_factory.make_encoder(stack, self.n_features)
        )
        if self.encoder is not None:
            self.n_features = self.encoder.n_features
        #: The encoder's auxiliary losses of the last training pass, with the observations of that pass.
        self.auxiliary: tuple[th.Tensor, Observations] | None = None

    def select(self, per_agent: th.Tensor) -> th.Tensor:
        """This stack's agents out of the block's, slot by slot."""
        return take_rows(per_agent, self.seats)

    def fold(self, per_agent: th.Tensor) -> th.Tensor:
        """``[agents, features, batch]`` to ``[slots, features, members * batch]``."""
        if self.n_members == 1:
            return per_agent
        if self.n_slots == 1:
            return per_agent.transpose(0, 1).reshape(1, per_agent.shape[1], self.n_members * per_agent.shape[2])
        return per_agent.unflatten(0, (self.n_slots, self.n_members)).transpose(1, 2).flatten(2)

    def unfold(self, per_slot: th.Tensor) -> th.Tensor:
        if self.n_members == 1:
            return per_slot
        if self.n_slots == 1:
            return per_slot.reshape(-1, self.n_members, per_slot.shape[2] // self.n_members).transpose(0, 1)
        return per_slot.unflatten(2, (self.n_members, -1)).transpose(1, 2).flatten(0, 1)

    def features(self, observations: Observations, training: bool = False) -> th.Tensor:
        """``[agents, features, batch]`` for this stack's agents."""
        return self.encode(observations, training)[0]

    def encode(self, observations: Observations, training: bool) -> tuple[th.Tensor, th.Tensor | None]:
        """The features, and any of an actor's outputs that the encoder supplies, which are folded."""
        inputs, encoder, memory = self._extracted(observations, training), self.encoder, observations.memory
        if encoder is None:
            return inputs, None
        context, agents = Context(inputs := self.fold(inputs)), self.stack.agents
        if encoder.memory_size:
            assert memory is not None
            context.state = self.fold(memory.state[agents, : encoder.memory_size]).unflatten(2, (self.n_members, -1))
            shape = (self.n_slots, 1, self.n_members, *memory.starts.shape[1:])
            context.starts = memory.starts[agents].reshape(shape)
            context.present = (observations.present[agents] > 0).view(shape)
        features, supplied = encoder.forward(inputs, context)
        if memory is not None and encoder.memory_size:
            memory.after[agents, : encoder.memory_size] = self.unfold(th.cat(context.next_state, 1).detach().flatten(2))
        if training and context.losses:
            self.auxiliary = self.unfold(th.stack(context.losses).sum(0)).squeeze(1), observations
        return self.unfold(features), supplied

    def _extracted(self, observations: Observations, training: bool) -> th.Tensor:
        vectors, images = self.select(observations.vectors[self.block.index]), observations.images[self.block.index]
        if not (self._has_extractors or images):
            return vectors
        images = {name: self.select(image) for name, image in images.items()}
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

    def counted(self, observations: Observations, training: bool) -> th.Tensor | None:
        """The samples that BatchNorm learns its statistics from, if it is to learn any."""
        if not (training and self._batch_norm):
            return None
        return self.fold(self.select(observations.present[self.block.rows, None]))

    def slot_state(self, slot: int) -> dict[str, th.Tensor]:
        """Views of one slot's weights, under names that do not depend on the slot."""
        return dict(self._slot_views(self.state_dict(), slot))

    def clip_gradients(self, max_norm: float, norms: Mapping[th.Tensor, float]) -> None:
        """Clip each slot on its own, so that one agent's large gradient does not shrink another's.

        :param norms: of each parameter's gradient, if it has one.
        """
        used = [p for p in self._all_parameters if p in norms]
        if (norm := math.hypot(*(norms[p] for p in used))) <= max_norm:
            return  # No slot's norm is larger than that of all together.
        if self.n_slots == 1:
            # A plain number would be made into a tensor once for each gradient.
            th._foreach_mul_([p.grad for p in used], th.tensor(max_norm / (norm + 1e-6)))  # type: ignore[misc]
            return
        stacked = [p.grad.view(self.n_slots, -1) for p in self._stacked_parameters if p.grad is not None]
        looped = [[p.grad for p in e.parameters() if p.grad is not None] for e in self.extractors]
        squares = th.cat(stacked, dim=1).square_().sum(1) if stacked else used[0].new_zeros(self.n_slots)
        for slot, grads in enumerate(looped):
            squares[slot] += sum(grad.square().sum() for grad in grads)
        factors = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        if stacked:  # The rest may be frozen while the extractors learn.
            th._foreach_mul_(stacked, [factors[:, None]] * len(stacked))
        for slot, grads in enumerate(looped):
            for grad in grads:
                grad.mul_(factors[slot])

    @cached_property
    def _all_parameters(self) -> list[nn.Parameter]:
        """Walking the modules at every update would cost more than the clipping."""
        return list(self.parameters())

    @cached_property
    def _stacked_parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if not name.startswith("extractors.")]

    @staticmethod
    def _slot_views(tensors: Mapping[str, th.Tensor], slot: int) -> Iterator[tuple[str, th.Tensor]]:
        own = f"extractors.{slot}."
        for name, tensor in tensors.items():
            if name.startswith(own):
                yield "extractor." + name.removeprefix(own), tensor
            elif not name.startswith("extractors."):
                yield name, tensor[slot]


_Network = TypeVar("_Network", bound=StackNetwork)


class AgentNetworks(nn.Module, Generic[_Network]):
    """One kind of network (the actors, say) for a whole team."""

    group_of_agent: th.Tensor

    def __init__(self, roster: Roster, networks: Sequence[_Network]) -> None:
        super().__init__()
        self.roster = roster
        self.stacks = nn.ModuleList(networks)
        #: The same as ``stacks``, typed and quicker to walk.
        self.networks = tuple(networks)
        self.n_groups = sum(network.n_slots for network in networks)
        self.memory_size: int = max(n.encoder.memory_size if n.encoder else 0 for n in networks)
        self._full_weights = th.empty(0)
        index_buffer(self, "group_of_agent", group_numbers([g for network in networks for g in network.stack.groups]))
        self._of_block = [[i for i, n in enumerate(networks) if n.block is block] for block in roster.blocks]
        for block, chosen in zip(roster.blocks, self._of_block, strict=True):
            order = np.argsort([index for i in chosen for index in networks[i].stack.agents])
            index_buffer(self, f"order_{block.index}", order, len(block))

    def by_block(self, by_stack: Sequence[th.Tensor]) -> list[th.Tensor]:
        """Regroup one ``[agents, ...]`` tensor per stack into one per block, in the team's order."""
        return [
            take_rows(join([by_stack[i] for i in chosen]), self._buffers[f"order_{block}"])
            for block, chosen in enumerate(self._of_block)
        ]

    def agent_state(self, index: int) -> dict[str, th.Tensor]:
        """Views of the weights that serve one agent."""
        return next(
            network.slot_state(slot)
            for network in self.networks
            for slot, group in enumerate(network.stack.groups)
            if index in group
        )

    def loss_weights(self, observations: Observations) -> th.Tensor:
        """``[agents, batch]`` weights that make a summed loss a mean within each group."""
        present = observations.present
        if observations.loss_mask is not None or not observations.all_present:
            return group_weights(observations.counted, self.group_of_agent)
        if self._full_weights.shape != present.shape or self._full_weights.device != present.device:
            self._full_weights = group_weights(present, self.group_of_agent)
        return self._full_weights

    def averaged(self, losses: th.Tensor, observations: Observations, importance: th.Tensor | None = None) -> th.Tensor:
        """``[agents, batch]`` losses, weighted so that their sum is each group's mean over the samples that count.

        :param importance: ``[batch]`` weights from prioritized replay.
        """
        return weighted(losses, with_importance(self.loss_weights(observations), importance))

    def take_auxiliary_losses(self) -> list[th.Tensor]:
        """The weighted totals that the last training pass has left."""
        totals = []
        for network in self.networks:
            if network.auxiliary is not None:
                (losses, observations), network.auxiliary = network.auxiliary, None
                totals.append((losses * self.loss_weights(observations)[network.stack.agents]).sum())
        return totals

    def clip_gradients(self, max_norm: float, norms: Mapping[th.Tensor, float]) -> None:
        for network in self.networks:
            network.clip_gradients(max_norm, norms)
