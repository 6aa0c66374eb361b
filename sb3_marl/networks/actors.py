"""Actors: each maps its own agent's observation to pre-tanh values and logits."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.custom import CustomModules, ModuleSpec
from sb3_marl.networks.heads import GaussianHead, Head
from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear, index_buffer
from sb3_marl.networks.mlps import run_mlp
from sb3_marl.networks.stacks import AgentNetworks, Encoded, EncoderFactory, StackNetwork, is_stacked
from sb3_marl.spaces.groups import Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


class ActorStack(StackNetwork):
    """The actors of one stack: features, then an MLP or a user's modules.

    The outputs are the continuous values, then the logits, then any log standard deviations.

    :param n_added_features: how many features a subclass of ``Actors`` appends to the encoder's.
    """

    #: Sorts the MLP's outputs and those that the encoder supplies into that order.
    order: th.Tensor | None
    #: What is added to the outputs of a user's modules.
    output_offset: th.Tensor | None

    def __init__(
        self,
        stack: Stack,
        hidden: Sequence[int] | ModuleSpec,
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        indexed: bool,
        head: Head,
        n_added_features: int = 0,
    ) -> None:
        super().__init__(stack, encoder_factory, style)
        self.n_features += n_added_features
        layout = self.block.action
        log_std_init = head.log_std_init if isinstance(head, GaussianHead) else None
        outputs_log_stds = isinstance(head, GaussianHead) and head.state_dependent_std
        n_outputs = layout.width + layout.n_continuous if outputs_log_stds else layout.width
        # An encoder may supply some of the outputs itself, entity by entity.
        supplied = np.zeros(0, int) if self.encoder is None else self.encoder.action_places
        own = np.setdiff1d(np.arange(n_outputs), supplied)
        index_buffer(self, "order", np.argsort(np.concatenate([own, supplied])), n_outputs)

        # The first value of each of the MLP's outputs that is a log standard deviation, and NaN for the others.
        first_log_stds = th.tensor(np.where(own >= layout.width, log_std_init or 0.0, np.nan), dtype=th.float32)
        indexed = indexed and self.n_members > 1
        self.member: MemberBias | None = None
        if isinstance(hidden, ModuleSpec):
            self._build_custom(hidden, first_log_stds, indexed)
        else:
            self._build_mlp(hidden, style, first_log_stds, indexed, head.small)
        self.log_std = None
        if log_std_init is not None and not outputs_log_stds and layout.n_continuous:
            self.log_std = nn.Parameter(th.full((self.n_slots, layout.n_continuous, 1), log_std_init))

    def forward(self, observations: Observations, encoded: Encoded, training: bool = False) -> th.Tensor:
        """The ``[agents, outputs, batch]`` outputs of this stack's agents."""
        batch_size = encoded.features.shape[2]
        labels = self.sample_labels(observations, training)
        outputs = self.decode(self.fold(encoded.features), encoded.supplied, batch_size, training, *labels)
        if self.log_std is not None:
            outputs = th.cat([outputs, self.log_std.expand(-1, -1, outputs.shape[2])], dim=1)
        return self.unfold(outputs, batch_size)

    def decode(
        self,
        features: th.Tensor,
        supplied: th.Tensor | None,
        batch_size: int,
        training: bool = False,
        batch_norm_mask: th.Tensor | None = None,
        members: th.Tensor | None = None,
    ) -> th.Tensor:
        """The outputs that depend on the observation, from the results of ``encode``. All of these are folded."""
        if self.custom is None:
            outputs = run_mlp([self.first, self.member, self.rest], features, batch_size, batch_norm_mask, members)
        else:
            outputs = self.custom(features, training, members)
            if self.output_offset is not None:
                outputs = outputs + self.output_offset
        if supplied is None:
            return outputs
        outputs = th.cat([outputs, supplied], dim=1)
        return outputs if self.order is None else outputs.index_select(1, self.order)

    def _build_mlp(
        self, hidden: Sequence[int], style: LayerStyle, first_log_stds: th.Tensor, indexed: bool, small: bool
    ) -> None:
        widths = [*hidden, len(first_log_stds)]
        self.first = StackedLinear(self.n_slots, self.n_features, widths[0], hidden=bool(hidden))
        if indexed:
            self.member = MemberBias(self.n_slots, self.n_members, widths[0], self.n_features)
        self.rest = StackedLayers(self.n_slots, widths, style)
        last = self.rest.linears[-1] if hidden else self.first
        assert isinstance(last, StackedLinear)
        if small:
            last.start_small()
        is_log_std = ~first_log_stds.isnan()
        last.bias.data[:, is_log_std, 0] = first_log_stds[is_log_std]

    def _build_custom(self, spec: ModuleSpec, first_log_stds: th.Tensor, indexed: bool) -> None:
        n_members = self.n_members if indexed else None
        self.custom = CustomModules(spec, self.n_slots, self.n_features, len(first_log_stds), n_members)
        # The module's weights are the user's to initialise, so ``log_std_init`` is added to what it returns.
        offset = None if first_log_stds.isnan().all() else first_log_stds.nan_to_num()[:, None]
        self.register_buffer("output_offset", offset, persistent=False)


class Actors(AgentNetworks[ActorStack]):
    """Every agent's actor.

    :param hidden: the MLP's hidden widths, or a user's module to run in its place.
    :param indexed: whether a shared actor is told which of its agents it acts for.
    :param separate: give every group a stack of its own, in the order of the groups' first agents.
    """

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        hidden: Sequence[int] | ModuleSpec,
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        indexed: bool,
        head: Head,
        separate: bool = False,
        *,
        make_stack: Callable[..., ActorStack] = ActorStack,
    ) -> None:
        stacks = make_stacks(roster, groups, shape_of=tuple if separate else len)
        super().__init__(roster, [make_stack(stack, hidden, encoder_factory, style, indexed, head) for stack in stacks])

    def forward(
        self, observations: Observations, training: bool = False, encoded: Sequence[Encoded] | None = None
    ) -> list[th.Tensor]:
        """The outputs: per block, ``[agents, outputs, batch]``.

        :param encoded: internal: the result of ``encode``, for a caller that needs the features or the RNN state too.
        """
        by_stack = zip(self.networks, encoded or self.encode(observations, training), strict=True)
        return self.by_block([network(observations, part, training) for network, part in by_stack], observations)

    def feature_widths(self) -> dict[int, int]:
        """The width of an actor's features, by the index of its block."""
        return {network.block.index: network.n_features for network in self.networks}

    def copy_for(self, index: int, keep_index: bool = False) -> ActorStack:
        """One agent's actor as a stack of one slot with one member, which shares no tensor with the policy.

        :param keep_index: an actor that is told its agent's index still needs that, as ``members``.
        """
        network, slot, member = self.locate(index)
        # ``deepcopy`` takes what its memo holds for the copy of an object, so the other slots are never copied.
        memo: dict[int, object] = {}
        for name, tensor in network.state_dict(keep_vars=True).items():
            if is_stacked(name):
                part = tensor.detach()[slot : slot + 1].clone()
                memo[id(tensor)] = nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part
        for modules in network.module_lists:
            memo[id(modules)] = copy.deepcopy(modules[slot : slot + 1])

        # What training has left on the stack stays behind.
        template = copy.copy(network)
        for name in ("optimizer", "_stacked_parameters", "module_lists"):
            vars(template).pop(name, None)
        template.auxiliary = None
        template.stack = Stack(network.block, ((index,),))
        template.n_slots = 1
        template.n_members = 1
        single = copy.deepcopy(template, memo)
        single.rows_in_block = None
        if keep_index:
            return single

        if single.member is not None:
            # For a single member, the member's bias is just more of the first layer's.
            single.first.bias = nn.Parameter((single.first.bias + single.member.bias[:, :, member]).detach())
            single.member = None
        if single.custom is not None and single.custom.member_codes is not None:
            single.custom.member_codes = single.custom.member_codes[member : member + 1].clone()
        return single
