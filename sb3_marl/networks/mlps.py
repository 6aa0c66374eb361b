"""Runs the layers of an MLP: all at once in the CPU kernel where it can, and else one by one in torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_marl.kernels import chains
from sb3_marl.kernels.chains import Chain
from sb3_marl.kernels.conditions import plain_parameters, why_not_now
from sb3_marl.kernels.operator import run_chain
from sb3_marl.networks.layers import MemberBias, StackedLayerNorm, StackedLayers, StackedLinear
from sb3_marl.utils.declines import Declines


class AddedProduct(NamedTuple):
    """Stands among layers, and adds ``weight @ inputs``: the second part of a layer whose inputs come in two."""

    weight: th.Tensor
    inputs: th.Tensor
    #: The layers before it get no gradient. Their inputs must need none.
    stops_gradient: bool = False

    def __call__(self, hidden: th.Tensor) -> th.Tensor:
        return th.baddbmm(hidden.detach() if self.stops_gradient else hidden, self.weight, self.inputs)


#: None stands for a layer that this network does without.
Layers = Sequence[nn.Module | AddedProduct | None]

_WITH_WEIGHTS: dict[type, int] = {StackedLinear: chains.LINEAR, StackedLayerNorm: chains.LAYER_NORM}
_ACTIVATIONS: dict[type, int] = {
    nn.ReLU: chains.RELU,
    nn.Tanh: chains.TANH,
    nn.LeakyReLU: chains.LEAKY_RELU,
    nn.ELU: chains.ELU,
    nn.SiLU: chains.SILU,
    nn.GELU: chains.GELU,
}
_declines = Declines()


def run_mlp(
    layers: Layers,
    inputs: th.Tensor,
    batch_size: int | None = None,
    batch_norm_mask: th.Tensor | None = None,
    members: th.Tensor | None = None,
) -> th.Tensor:
    """Call each layer in turn. The other arguments are those of ``MemberBias`` and ``StackedLayers``."""
    steps = _steps_of(layers, inputs, members)
    outputs = None if steps is None else steps.run(inputs, batch_size)
    if outputs is not None:
        return outputs
    hidden = inputs
    for layer in layers:
        if isinstance(layer, MemberBias):
            hidden = layer(hidden, batch_size, members)
        elif isinstance(layer, StackedLayers):
            hidden = layer(hidden, batch_norm_mask)
        elif layer is not None:
            hidden = layer(hidden)
    return hidden


class KernelSteps:
    """Layers as the steps of a ``Chain``, with the weights that they have now."""

    def __init__(self) -> None:
        self.kinds: list[int] = []
        self.tensors: list[th.Tensor] = []
        self.coefficient = 0.0
        #: Those of a ``MemberBias``, if there is one and the batch is not packed.
        self.n_members = 1

    def add(self, layers: Layers, members: th.Tensor | None = None) -> str | None:
        """Append these layers. Returns what keeps the kernel from running them, if anything does."""
        for layer in layers:
            if layer is None:
                continue
            if isinstance(layer, AddedProduct):
                self.kinds.append(chains.ADD_PRODUCT)
                before = [tensor.detach() for tensor in self.tensors] if layer.stops_gradient else self.tensors
                self.tensors = [*before, layer.weight, layer.inputs]
                continue
            layer_class = type(layer)
            parameters = plain_parameters(layer)
            if parameters is None:
                return "a layer has a hook"
            if layer_class in _WITH_WEIGHTS and len(parameters) == 2:
                self.kinds.append(_WITH_WEIGHTS[layer_class])
                self.tensors += parameters["weight"], parameters["bias"]
            elif layer_class in _ACTIVATIONS and vars(layer).get("approximate", "none") == "none":
                self.kinds.append(_ACTIVATIONS[layer_class])
                self.coefficient = float(vars(layer).get("negative_slope", vars(layer).get("alpha", 0)))
            elif type(layer) is StackedLayers:
                obstacle = self.add(layer.in_order())
                if obstacle is not None:
                    return obstacle
            elif type(layer) is MemberBias and parameters:
                self.kinds.append(chains.ADD)
                self.tensors.append(parameters["bias"] if members is None else layer.of_samples(members).unsqueeze(2))
                self.n_members = self.tensors[-1].shape[2]
            else:
                return f"the kernel has no {layer_class.__name__}"
        return None

    def chain(self, batch_size: int, n_members: int = 1) -> Chain:
        return Chain(tuple(self.kinds), self.coefficient, self.tensors[0].shape[0], n_members, batch_size)

    def stages(self, n_columns: int, batch_size: int | None) -> list[tuple[Chain, list[th.Tensor]]]:
        """The chains to run one after another on inputs with so many columns, each with its weights."""
        if self.n_members == 1 or batch_size is None:
            return [(self.chain(n_columns), self.tensors)]
        whole = self.chain(batch_size, self.n_members)
        if n_columns != batch_size:
            return [(whole, self.tensors)]
        # All members have the same inputs, so the first layer runs only once.
        first = whole._replace(kinds=whole.kinds[:1], n_members=1)
        return [(first, self.tensors[:2]), (whole._replace(kinds=whole.kinds[1:]), self.tensors[2:])]

    def run(self, inputs: th.Tensor, batch_size: int | None = None) -> th.Tensor | None:
        """The outputs, or None if torch should compute them."""
        if not self.tensors:
            return None
        hidden = inputs
        for chain, tensors in self.stages(inputs.shape[-1], batch_size):
            outputs = run_chain(chain, [hidden, *tensors])
            if outputs is None:
                return None
            hidden = outputs
        return hidden


def _steps_of(layers: Layers, inputs: th.Tensor, members: th.Tensor | None = None) -> KernelSteps | None:
    if why_not_now(inputs) is not None:
        return None
    steps = KernelSteps()
    obstacle = steps.add(layers, members)
    if obstacle is not None:
        _declines.log(f"An MLP runs in torch, and not in the kernel, because {obstacle}.")
        return None
    return steps
