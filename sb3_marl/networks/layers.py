"""Layers that hold one network per slot, and map ``[slots, features, batch]`` to the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch as th
from torch import nn

from sb3_marl.kernels.chains import EPSILON
from sb3_marl.networks.sizes import check_weights_fit
from sb3_marl.utils.validation import check_flag

#: Stands for minus infinity in a masked logit or score. It is finite, so that masking everything gives no NaN.
MASKED = -1e30
_BATCH_NORM_MOMENTUM = 0.1


def index_buffer(module: nn.Module, name: str, indices: Sequence | np.ndarray, total: int | None = None) -> None:
    """Register indices that follow the module's device, or None if they would select all of ``total`` in order."""
    if total is not None and np.array_equal(indices, np.arange(total)):
        setattr(module, name, None)  # A plain attribute is quicker to read than a buffer.
    else:
        module.register_buffer(name, th.as_tensor(np.asarray(indices, np.int64)), persistent=False)


def join(tensors: Sequence[th.Tensor], dim: int = 0) -> th.Tensor:
    """``th.cat`` without the copy when there is only one."""
    return tensors[0] if len(tensors) == 1 else th.cat(list(tensors), dim)


@dataclass(frozen=True)
class LayerStyle:
    """What follows each hidden layer."""

    activation_fn: Callable[[], nn.Module] = nn.ReLU
    layer_norm: bool = False
    batch_norm: bool = False

    def __post_init__(self) -> None:
        check_flag("layer_norm", self.layer_norm)
        check_flag("batch_norm", self.batch_norm)
        if self.layer_norm and self.batch_norm:
            raise ValueError("layer_norm and batch_norm are both True. Choose one.")
        if isinstance(self.activation_fn, nn.Module) or not callable(self.activation_fn):
            raise ValueError(f"activation_fn must be a class such as torch.nn.ReLU, not {self.activation_fn!r}.")
        if list(self.activation_fn().parameters()):
            raise ValueError(
                f"activation_fn {self.activation_fn!r} has weights, which independent agents would end up sharing. "
                "Use one without, such as torch.nn.LeakyReLU."
            )


def uniform_parameter(*shape: int, fan_in: int, hidden: bool = False) -> nn.Parameter:
    """New weights, drawn as ``nn.Linear`` draws them, or after He et al. (2015) for a ``hidden`` layer.

    With ``nn.Linear``'s smaller weights, a new actor all but ignores its input, and signalling rarely gets started.
    """
    check_weights_fit(
        math.prod(shape),
        f"A layer of the shape {list(shape)} (networks, outputs, inputs)",
        "Lower net_arch or the other width that you have set, or share networks with policy_groups.",
    )
    bound = ((6 if hidden else 1) / fan_in) ** 0.5
    return nn.Parameter(th.empty(shape).uniform_(-bound, bound))


class StackedLinear(nn.Module):
    """One linear layer per slot.

    :param hidden: whether an activation follows.
    :param fan_in: the width of the whole input, when this layer is one part of a split one.
    """

    def __init__(self, n_slots: int, n_in: int, n_out: int, hidden: bool, fan_in: int | None = None) -> None:
        super().__init__()
        self.weight = uniform_parameter(n_slots, n_out, n_in, fan_in=fan_in or n_in, hidden=hidden)
        self.bias = uniform_parameter(n_slots, n_out, 1, fan_in=fan_in or n_in)

    @th.no_grad()
    def start_small(self) -> None:
        """Give each output a weight vector of norm 0.01 and no bias, so that a new policy favours no action."""
        self.weight.mul_(0.01 / self.weight.norm(dim=2, keepdim=True))
        self.bias.zero_()

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        """Inputs without a slot axis go to every slot."""
        weight = self.weight
        if inputs.dim() == 3:
            return th.baddbmm(self.bias, weight, inputs)
        n_slots, n_out, _ = weight.shape
        return th.addmm(self.bias.flatten(0, 1), weight.flatten(0, 1), inputs).view(n_slots, n_out, -1)


class MemberBias(nn.Module):
    """Tells a shared network which member it runs for, as a one-hot input would, without the matmul."""

    def __init__(self, n_slots: int, n_members: int, width: int, fan_in: int) -> None:
        super().__init__()
        self.bias = uniform_parameter(n_slots, width, n_members, 1, fan_in=fan_in, hidden=True)

    def forward(self, inputs: th.Tensor, batch_size: int, members: th.Tensor | None = None) -> th.Tensor:
        """``inputs`` has a batch for each member, or one for all.

        :param members: in a packed batch, ``[slots, 1, rows * batch]``: the member that each sample is from.
        """
        if members is not None:
            return inputs + self.of_samples(members)
        return (inputs.unflatten(2, (-1, batch_size)) + self.bias).flatten(2)

    def of_samples(self, members: th.Tensor) -> th.Tensor:
        """``[slots, width, rows * batch]``: each sample's bias in a packed batch."""
        bias = self.bias.squeeze(3)
        return bias.gather(2, members.expand(-1, bias.shape[1], -1))


class StackedLayerNorm(nn.Module):
    """One LayerNorm per slot."""

    def __init__(self, n_slots: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(th.ones(n_slots, width, 1))
        self.bias = nn.Parameter(th.zeros(n_slots, width, 1))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        centred = inputs - inputs.mean(1, keepdim=True)
        scale = ((centred * centred).mean(1, keepdim=True) + EPSILON).rsqrt()
        return th.addcmul(self.bias, centred * scale, self.weight)


class StackedBatchNorm(nn.Module):
    """One BatchNorm per slot.

    Given a mask, it uses and records the statistics of the samples that the mask marks. Otherwise it uses the running
    statistics.
    """

    running_mean: th.Tensor
    running_var: th.Tensor

    def __init__(self, n_slots: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(th.ones(n_slots, width, 1))
        self.bias = nn.Parameter(th.zeros(n_slots, width, 1))
        self.register_buffer("running_mean", th.zeros(n_slots, width, 1))
        self.register_buffer("running_var", th.ones(n_slots, width, 1))

    def forward(self, inputs: th.Tensor, batch_norm_mask: th.Tensor | None) -> th.Tensor:
        mean = self.running_mean
        var = self.running_var
        if batch_norm_mask is not None:
            count = batch_norm_mask.sum(2, keepdim=True)
            weights = batch_norm_mask / count.clamp(min=1)
            mean = (inputs * weights).sum(2, keepdim=True)
            var = ((inputs - mean).square() * weights).sum(2, keepdim=True)
            with th.no_grad():
                usable = (count > 1) & var.isfinite()
                unbiased = var * count / (count - 1).clamp(min=1)
                for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
                    running.copy_(th.where(usable, running.lerp(value, _BATCH_NORM_MOMENTUM), running))
        return th.addcmul(self.bias, inputs - mean, self.weight * (var + EPSILON).rsqrt())


class StackedLayers(nn.Module):
    """What follows a first linear layer: for each further width, a norm, the activation and a linear layer.

    :param ends_hidden: the last width is followed by a norm and the activation too.
    """

    def __init__(self, n_slots: int, widths: Sequence[int], style: LayerStyle, ends_hidden: bool = False) -> None:
        super().__init__()
        hidden = widths if ends_hidden else widths[:-1]
        norms: list[nn.Module] = []
        if style.layer_norm:
            norms = [StackedLayerNorm(n_slots, width) for width in hidden]
        elif style.batch_norm:
            norms = [StackedBatchNorm(n_slots, width) for width in hidden]
        linears = [
            StackedLinear(n_slots, n_in, n_out, hidden=depth < len(hidden))
            for depth, (n_in, n_out) in enumerate(pairwise(widths), 1)
        ]
        self.norms = nn.ModuleList(norms)
        self.linears = nn.ModuleList(linears)
        self.activation = style.activation_fn() if hidden else None
        #: For each hidden width, its norm and the linear layer after it. A list is quicker to walk than modules are.
        self._steps = [
            (norms[depth] if norms else None, linears[depth] if depth < len(linears) else None)
            for depth in range(len(hidden))
        ]

    def in_order(self) -> list[nn.Module]:
        """The layers, in the order in which they run."""
        activation = self.activation
        return [layer for norm, linear in self._steps for layer in (norm, activation, linear) if layer is not None]

    def forward(self, hidden: th.Tensor, batch_norm_mask: th.Tensor | None = None) -> th.Tensor:
        """Pass the ``[slots, 1, batch]`` mask only while this network is trained."""
        for layer in self.in_order():
            hidden = layer(hidden, batch_norm_mask) if isinstance(layer, StackedBatchNorm) else layer(hidden)
        return hidden
