"""Actors: each maps its own agent's observation to pre-tanh values and logits."""

from collections.abc import Sequence

import torch as th

from sb3_marl.agents import Team
from sb3_marl.batches import Observations
from sb3_marl.groups import Group, Stack, make_stacks
from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear
from sb3_marl.networks.stacks import ExtractorFactory, StackNetwork, TeamNetwork


class ActorStack(StackNetwork):
    def __init__(
        self, stack: Stack, hidden: Sequence[int], make_extractor: ExtractorFactory, style: LayerStyle, indexed: bool
    ) -> None:
        super().__init__(stack, make_extractor, style)
        widths = [*hidden, self.block.action.width]
        self.first = StackedLinear(self.n_slots, self.n_features, widths[0], hidden=bool(hidden))
        indexed = indexed and self.n_members > 1
        self.member = MemberBias(self.n_slots, self.n_members, widths[0], self.n_features) if indexed else None
        self.rest = StackedLayers(self.n_slots, widths, style)

    def forward(self, observations: Observations, training: bool) -> th.Tensor:
        hidden = self.first.forward(self.fold(self.features(observations, training)))
        if self.member is not None:
            hidden = self.member(hidden, observations.present.shape[1])
        return self.unfold(self.rest.forward(hidden, self.counted(observations, training)))


class Actors(TeamNetwork[ActorStack]):
    """:param indexed: whether a shared actor is told which of its agents it acts for."""

    def __init__(
        self,
        team: Team,
        groups: Sequence[Group],
        hidden: Sequence[int],
        make_extractor: ExtractorFactory,
        style: LayerStyle,
        indexed: bool,
    ) -> None:
        stacks = make_stacks(team, groups)
        super().__init__(team, [ActorStack(stack, hidden, make_extractor, style, indexed) for stack in stacks])

    def forward(self, observations: Observations, training: bool = False) -> list[th.Tensor]:
        """Per block, ``[agents, action width, batch]``."""
        return self.by_block([network.forward(observations, training) for network in self.networks])
