"""The network of an exported agent that exchanges messages.

It takes what the agent has heard in each round, and gives each round's message and query beside its outputs. A round's
message depends only on the rounds before it. So the runtime runs it once to speak in each round, and once more to act.
"""

import torch as th

from sb3_marl.export.onnx_files import EXAMPLE_BATCH
from sb3_marl.export.team_networks import TeamNetwork
from sb3_marl.messages.actors import TalkingStack
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import AgentID


class TalkingNetwork(TeamNetwork):
    def __init__(self, policy: MultiAgentPolicy, agent: AgentID) -> None:
        super().__init__(policy, agent)
        assert policy.channel is not None
        self.mlp = None
        self.examples["heard"] = th.zeros(EXAMPLE_BATCH, policy.channel.n_rounds * policy.channel.size)
        self.output_names += ["messages", "queries"]

    def decode(
        self, vectors: th.Tensor, features: th.Tensor, supplied: th.Tensor | None, inputs: dict[str, th.Tensor]
    ) -> list[th.Tensor]:
        network = self.actor.network
        assert isinstance(network, TalkingStack)
        known = features
        spoken = []
        for speaker, heard in zip(
            network.speakers, inputs["heard"].T[None].split(network.message_size, 1), strict=True
        ):
            spoken.append(speaker(known, known.shape[2], self.members(inputs)).chunk(2, dim=1))
            known = th.cat([known, heard], dim=1)
        if supplied is not None and network.heard_outputs is not None:
            supplied = supplied + network.heard_outputs(vectors, known)
        messages, queries = zip(*spoken, strict=True)
        return [*super().decode(vectors, known, supplied, inputs), th.cat(messages, dim=1), th.cat(queries, dim=1)]
