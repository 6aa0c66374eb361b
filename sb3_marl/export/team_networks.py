"""The networks of an exported team: each goes from raw observations to an actor's outputs, before its head.

The runtime applies the head, so that it can sample, and so that it sees a NaN before that becomes a choice.
"""

import numpy as np
import torch as th
from torch import nn

from sb3_marl.export.onnx_files import EXAMPLE_BATCH, name_of
from sb3_marl.networks.entities.layers import flags_set
from sb3_marl.networks.layers import MemberBias, StackedBatchNorm, StackedLayerNorm, StackedLinear, join
from sb3_marl.policies.actor_module import ActorModule
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.layouts import Leaf, is_image, nest
from sb3_marl.spaces.roster import AgentID


def input_dtype(leaf: Leaf) -> str:
    """The type in which a network takes this part of an observation."""
    if is_image(leaf.space):
        return "uint8"
    return "int64" if leaf.is_one_hot else "float32"


class TeamNetwork(nn.Module):
    """A copy of the actor that serves ``agent``, and any agents that share it, with the tensors of its ONNX file."""

    def __init__(self, policy: MultiAgentPolicy, agent: AgentID) -> None:
        super().__init__()
        self.actor = ActorModule(policy, agent)
        # Unlike an agent's own module, this one keeps the standard deviations, and the index as an input.
        self.actor.network = policy.acting_actor.copy_for(policy.roster.index[agent], keep_index=True)
        network = self.actor.network
        self.is_indexed = network.member is not None or getattr(network.custom, "member_codes", None) is not None

        #: An example of each input, by name.
        self.examples = {
            name_of("observation", leaf): th.from_numpy(np.zeros((EXAMPLE_BATCH, *leaf.shape), input_dtype(leaf)))
            for leaf in network.block.observation.leaves
        }
        self.output_names = ["outputs"]
        if self.is_indexed:
            self.examples["agent_index"] = th.zeros(EXAMPLE_BATCH, dtype=th.int64)
        if self.actor.choice_flags is not None:
            self.output_names.append("visible")
        if self.actor.state_size:
            self.examples["state"] = th.zeros(EXAMPLE_BATCH, self.actor.state_size)
            self.output_names.append("next_state")
        self.cpu().eval()
        self.mlp = BatchFirstMlp(self.actor).eval() if BatchFirstMlp.can_run(self.actor) else None

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        named = dict(zip(self.examples, inputs, strict=True))
        if self.mlp is not None:
            parts = [to_vector(tensor) for to_vector, tensor in zip(self.actor.to_vectors, inputs, strict=False)]
            return (self.mlp(join(parts, dim=1), named.get("agent_index")),)

        vectors, images, _ = self.actor.read(nest(self.actor.observation_space, iter(inputs)))
        features, supplied, next_state = self.actor.encode(vectors, images, named.get("state"))
        outputs, *more_outputs = self.decode(vectors, features, supplied, named)
        visible = None if self.actor.choice_flags is None else flags_set(vectors, self.actor.choice_flags)
        return tuple(tensor[0].T for tensor in (outputs, visible, next_state, *more_outputs) if tensor is not None)

    def decode(
        self, vectors: th.Tensor, features: th.Tensor, supplied: th.Tensor | None, inputs: dict[str, th.Tensor]
    ) -> list[th.Tensor]:
        """The outputs before the head, and any that a subclass adds, with the batch last."""
        network = self.actor.network
        outputs = network.decode(features, supplied, features.shape[2], members=self.members(inputs))
        if network.log_std is None:
            return [outputs]
        return [th.cat([outputs, network.log_std.expand(-1, -1, outputs.shape[2])], dim=1)]

    @staticmethod
    def members(inputs: dict[str, th.Tensor]) -> th.Tensor | None:
        return inputs["agent_index"][None, None] if "agent_index" in inputs else None


class BatchFirstMlp(nn.Module):
    """A plain MLP actor on ``[batch, features]``, in which each layer becomes a single operator of onnxruntime.

    For so small a network, the number of operators decides the speed. The batch-last layout needs three times as many.
    """

    shift: th.Tensor
    scale: th.Tensor

    @staticmethod
    def can_run(actor: ActorModule) -> bool:
        network = actor.network
        others = network.encoder, network.custom, actor.blank_hidden, *network.extractors
        return all(module is None for module in others) and not network.block.observation.image_shapes

    def __init__(self, actor: ActorModule) -> None:
        super().__init__()
        network = actor.network
        moments = actor.standardize
        self._limit = None if moments is None else moments.limit
        if moments is not None:
            columns = slice(None) if moments.feature_of_column is None else moments.feature_of_column
            self.register_buffer("shift", moments.shift[0, columns, 0])
            self.register_buffer("scale", moments.scale[0, columns, 0])

        layers = [network.first, network.member, *network.rest.in_order()]
        self.layers = nn.ModuleList(_batch_first(layer) for layer in layers if layer is not None)
        if network.log_std is not None:
            # The log standard deviations become outputs with no weights, and with themselves as the bias.
            last = next(layer for layer in reversed(self.layers) if isinstance(layer, _Linear))
            log_std = network.log_std.detach()[0, :, 0]
            last.weight = th.cat([last.weight, last.weight.new_zeros(len(log_std), last.weight.shape[1])])
            last.bias = th.cat([last.bias, log_std])
            if isinstance(self.layers[-1], _IndexBias):
                self.layers[-1].bias = nn.functional.pad(self.layers[-1].bias, (0, len(log_std)))

    def forward(self, hidden: th.Tensor, indices: th.Tensor | None) -> th.Tensor:
        if self._limit is not None:
            hidden = ((hidden - self.shift) * self.scale).clamp(-self._limit, self._limit)
        for layer in self.layers:
            if isinstance(layer, _IndexBias):
                hidden = layer(hidden, indices)
            elif isinstance(layer, StackedBatchNorm):
                hidden = layer(hidden[..., None], None)[..., 0]
            elif isinstance(layer, StackedLayerNorm):
                hidden = layer(hidden[..., None])[..., 0]
            else:
                hidden = layer(hidden)
        return hidden


def _batch_first(layer: nn.Module) -> nn.Module:
    """Norms and activations stay: a norm can take the batch along its axis of slots."""
    if isinstance(layer, StackedLinear):
        return _Linear(layer)
    return _IndexBias(layer) if isinstance(layer, MemberBias) else layer


class _Linear(nn.Module):
    weight: th.Tensor
    bias: th.Tensor

    def __init__(self, layer: StackedLinear) -> None:
        super().__init__()
        self.register_buffer("weight", layer.weight.detach()[0])
        self.register_buffer("bias", layer.bias.detach()[0, :, 0])

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


class _IndexBias(nn.Module):
    #: ``[members, width]``
    bias: th.Tensor

    def __init__(self, layer: MemberBias) -> None:
        super().__init__()
        self.register_buffer("bias", layer.bias.detach()[0, :, :, 0].T.contiguous())

    def forward(self, inputs: th.Tensor, indices: th.Tensor) -> th.Tensor:
        return inputs + self.bias.index_select(0, indices)
