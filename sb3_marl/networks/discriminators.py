"""Networks that tell an expert's steps from a learner's, each from one agent's observation and action."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_marl.networks.layers import LayerStyle, StackedLayers, StackedLinear, join
from sb3_marl.networks.mlps import run_mlp
from sb3_marl.networks.stacks import AgentNetworks, EncoderFactory, StackNetwork
from sb3_marl.spaces.groups import Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations

_STYLE = LayerStyle(nn.LeakyReLU, layer_norm=True)


class DiscriminatorStack(StackNetwork):
    """A discriminator is not told which member a step is from, so one member's demonstrations teach its group."""

    def __init__(self, stack: Stack, hidden: Sequence[int], encoder_factory: EncoderFactory) -> None:
        super().__init__(stack, encoder_factory, _STYLE)
        widths = [*hidden, 1]
        n_inputs = self.n_features + self.action_reader.width
        self.first = StackedLinear(self.n_slots, n_inputs, widths[0], hidden=bool(hidden))
        self.rest = StackedLayers(self.n_slots, widths, _STYLE)

    def forward(self, observations: Observations, actions: list[th.Tensor], training: bool) -> th.Tensor:
        encoded = self.encode(observations, training)
        inputs = th.cat([encoded.features, self.read_actions(observations, actions, encoded)], dim=1)
        return self.unfold(run_mlp([self.first, self.rest], self.fold(inputs)), inputs.shape[2])


class Discriminators(AgentNetworks[DiscriminatorStack]):
    """One discriminator for each group."""

    def __init__(
        self, roster: Roster, groups: Sequence[Group], hidden: Sequence[int], encoder_factory: EncoderFactory
    ) -> None:
        stacks = make_stacks(roster, groups)
        super().__init__(roster, [DiscriminatorStack(stack, hidden, encoder_factory) for stack in stacks])

    def forward(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        """The logit of being an expert's step, ``[agents, batch]``."""
        logits = [network(observations, actions, training) for network in self.networks]
        return join(self.by_block(logits, observations)).squeeze(1)
