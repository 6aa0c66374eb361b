"""Actors: each maps its own agent's observation to pre-tanh values and logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear
from sb3_marl.networks.stacks import AgentNetworks, EncoderFactory, StackNetwork, index_buffer
from sb3_marl.spaces.groups import Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


@dataclass(frozen=True)
class Head:
    """How an actor ends.

    :param log_std_init: with a number, a log standard deviation for each continuous value follows the logits.
    :param state_dependent_std: those are outputs, and not parameters. Either way they start at that number.
    :param small: the last layer starts near zero.
    """

    log_std_init: float | None = None
    state_dependent_std: bool = False
    small: bool = False


class ActorStack(StackNetwork):
    order: th.Tensor | None

    def __init__(
        self,
        stack: Stack,
        hidden: Sequence[int],
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        indexed: bool,
        head: Head,
    ) -> None:
        super().__init__(stack, encoder_factory, style)
        layout = self.block.action
        n_outputs = layout.width + layout.n_continuous * head.state_dependent_std
        # An encoder may supply some of the outputs itself, entity by entity.
        supplied = np.zeros(0, int) if self.encoder is None else self.encoder.action_places
        own = np.setdiff1d(np.arange(n_outputs), supplied)
        index_buffer(self, "order", np.argsort(np.concatenate([own, supplied])), n_outputs)

        widths = [*hidden, len(own)]
        self.first = StackedLinear(self.n_slots, self.n_features, widths[0], hidden=bool(hidden))
        indexed = indexed and self.n_members > 1
        self.member = MemberBias(self.n_slots, self.n_members, widths[0], self.n_features) if indexed else None
        self.rest = StackedLayers(self.n_slots, widths, style)
        last: Any = self.rest.linears[-1] if hidden else self.first
        if head.small:
            last.start_small()
        self.log_std = None
        if head.log_std_init is not None and head.state_dependent_std:
            last.bias.data[:, own >= layout.width] = head.log_std_init
        elif head.log_std_init is not None and layout.n_continuous:
            self.log_std = nn.Parameter(th.full((self.n_slots, layout.n_continuous, 1), head.log_std_init))

    def run(self, observations: Observations, training: bool) -> tuple[th.Tensor, th.Tensor]:
        """The outputs, and the features that they come from."""
        features, supplied = self.encode(observations, training)
        hidden = self.first.forward(self.fold(features))
        if self.member is not None:
            hidden = self.member(hidden, observations.present.shape[1])
        outputs = self.rest.forward(hidden, self.counted(observations, training))
        if supplied is not None:
            outputs = th.cat([outputs, supplied], dim=1)
            outputs = outputs if self.order is None else outputs.index_select(1, self.order)
        if self.log_std is not None:
            outputs = th.cat([outputs, self.log_std.expand(-1, -1, outputs.shape[2])], dim=1)
        return self.unfold(outputs), features


class Actors(AgentNetworks[ActorStack]):
    """Every agent's actor.

    :param indexed: whether a shared actor is told which of its agents it acts for.
    :param separate: give every group a stack of its own, in the order of the groups' first agents.
    """

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        hidden: Sequence[int],
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        indexed: bool,
        head: Head,
        separate: bool = False,
    ) -> None:
        stacks = make_stacks(roster, groups, shape_of=tuple if separate else len)
        super().__init__(roster, [ActorStack(stack, hidden, encoder_factory, style, indexed, head) for stack in stacks])

    def forward(self, observations: Observations, training: bool = False) -> list[th.Tensor]:
        """Per block, ``[agents, outputs, batch]``."""
        return self.by_block([network.run(observations, training)[0] for network in self.networks])

    def run(self, observations: Observations, training: bool = False) -> tuple[list[th.Tensor], list[th.Tensor]]:
        """The same, with the features too."""
        outputs, features = zip(*(network.run(observations, training) for network in self.networks), strict=True)
        return self.by_block(outputs), self.by_block(features)

    def feature_widths(self) -> dict[int, int]:
        return {network.block.index: network.n_features for network in self.networks}
