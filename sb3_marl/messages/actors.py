"""Actors that exchange messages between their encoders and their MLPs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_marl.messages.attention import attend, from_senders, link_draws
from sb3_marl.messages.entity_outputs import HeardOutputs
from sb3_marl.networks.actors import Actors, ActorStack
from sb3_marl.networks.custom import ModuleSpec
from sb3_marl.networks.heads import Head
from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear, index_buffer, join
from sb3_marl.networks.mlps import run_mlp
from sb3_marl.networks.stacks import Encoded, EncoderFactory
from sb3_marl.spaces.groups import Group, Stack, group_numbers
from sb3_marl.spaces.tensors import MessageLinks, Observations

_SPEAKER_WIDTH = 64


class Speaker(nn.Module):
    """One round's MLP, from all that an agent knows so far to its message and its query."""

    def __init__(self, stack: Stack, n_inputs: int, message_size: int, style: LayerStyle, indexed: bool) -> None:
        super().__init__()
        self.first = StackedLinear(stack.n_slots, n_inputs, _SPEAKER_WIDTH, hidden=True)
        self.member = MemberBias(stack.n_slots, stack.n_members, _SPEAKER_WIDTH, n_inputs) if indexed else None
        self.rest = StackedLayers(stack.n_slots, [_SPEAKER_WIDTH, 2 * message_size], style)

    def forward(self, known: th.Tensor, batch_size: int, members: th.Tensor | None = None) -> th.Tensor:
        """``[slots, 2 * message size, members * batch]``: the message, which lies in [-1, 1], and then the query."""
        message, query = run_mlp([self.first, self.member, self.rest], known, batch_size, None, members).chunk(2, dim=1)
        return th.cat([message.tanh(), query], dim=1)


class TalkingStack(ActorStack):
    """Actors whose features end in what they have heard in each round."""

    def __init__(
        self,
        stack: Stack,
        hidden: Sequence[int] | ModuleSpec,
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        indexed: bool,
        head: Head,
        message_size: int,
        n_rounds: int,
    ) -> None:
        super().__init__(stack, hidden, encoder_factory, style, indexed, head, n_added_features=n_rounds * message_size)
        self.message_size = message_size
        # No BatchNorm, whose statistics would carry one agent's observation to another.
        style = LayerStyle(style.activation_fn, style.layer_norm)
        widths = range(self.n_features - n_rounds * message_size, self.n_features, message_size)
        indexed = indexed and self.n_members > 1
        self.speakers = nn.ModuleList(Speaker(stack, width, message_size, style, indexed) for width in widths)
        self.heard_outputs = None
        if self.encoder is not None and self.encoder.supplied:
            self.heard_outputs = HeardOutputs(self.n_slots, self.encoder.supplied_nodes, self.n_features, style)


class Exchange(NamedTuple):
    """The result of all rounds."""

    encoded: list[Encoded]
    #: ``[batch, agents, links]``: the agent at the far end of each link, or None for a link to every agent.
    senders: th.Tensor | None
    #: For each round, the attention on each link.
    weights: list[th.Tensor]


class TalkingActors(Actors):
    """Each agent hears the living agents of its side, or those of them that are its neighbours.

    :param sides: the agents that can hear each other.
    """

    decentralized = False
    networks: tuple[TalkingStack, ...]
    side_of_agent: th.Tensor

    def __init__(self, *arguments: Any, message_size: int, n_rounds: int, sides: Sequence[Group]) -> None:
        super().__init__(*arguments, make_stack=partial(TalkingStack, message_size=message_size, n_rounds=n_rounds))
        self.n_rounds = n_rounds
        index_buffer(self, "side_of_agent", group_numbers(sides))

    def encode(self, observations: Observations, training: bool = False) -> list[Encoded]:
        return self.exchange(observations, training).encoded

    def exchange(self, observations: Observations, training: bool = False) -> Exchange:
        """Run the encoders, and then each round of messages."""
        encoded = super().encode(observations, training)
        batch_size = observations.acting.shape[1]
        links = observations.links or MessageLinks()
        senders = None if links.neighbors is None else links.neighbors.permute(2, 0, 1)
        in_reach = self._in_reach(observations.alive.T > 0, senders)
        # For each stack, its agents' features and all that they have heard, folded.
        known = [network.fold(part.features) for network, part in zip(self.networks, encoded, strict=True)]
        weights = []
        for round_number in range(self.n_rounds):
            spoken = [
                network.unfold(network.speakers[round_number](own, batch_size), batch_size)
                for network, own in zip(self.networks, known, strict=True)
            ]
            messages, queries = join(self.by_block(spoken, observations)).permute(2, 0, 1).contiguous().chunk(2, dim=2)
            arrives = in_reach
            if links.draws is not None:
                arrives = in_reach & (link_draws(links.draws.T, senders, round_number) >= links.loss_rate)
            heard, round_weights = attend(queries, messages, senders, arrives)
            weights.append(round_weights)
            heard = heard.permute(1, 2, 0)
            known = [
                th.cat([own, network.fold(network.select_from_all(heard, observations))], dim=1)
                for network, own in zip(self.networks, known, strict=True)
            ]

        informed = []
        for network, part, own in zip(self.networks, encoded, known, strict=True):
            supplied = part.supplied
            if supplied is not None and network.heard_outputs is not None:
                observed = network.fold(network.select(observations.vectors[network.block.index], observations))
                supplied = supplied + network.heard_outputs(observed, own)
            informed.append(Encoded(network.unfold(own, batch_size), supplied, part.next_state))
        return Exchange(informed, senders, weights)

    def _in_reach(self, alive: th.Tensor, senders: th.Tensor | None) -> th.Tensor:
        """``[batch, agents, links]``: whether the link leads to another agent of the same side, which is alive."""
        agents = th.arange(len(self.side_of_agent), device=alive.device)
        far_ends = agents if senders is None else senders
        is_teammate = (self.side_of_agent[far_ends] == self.side_of_agent[:, None]) & (far_ends != agents[:, None])
        return is_teammate & from_senders(alive, senders)
