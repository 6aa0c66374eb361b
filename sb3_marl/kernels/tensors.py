"""Runs a plan on torch's tensors, which must be the ones that it was made for."""

from collections.abc import Sequence

import torch as th

from sb3_marl.kernels.plans import Plan

_LIKE_OUTPUTS = th.empty(0, dtype=th.float32, device="cpu")


def addresses_of(tensors: Sequence[th.Tensor]) -> list[int]:
    return list(map(th.Tensor.data_ptr, tensors))


def forward(plan: Plan, addresses: Sequence[int], kept: int = 0) -> th.Tensor:
    outputs = _LIKE_OUTPUTS.new_empty(plan.output_shape)
    plan.forward(addresses, outputs.data_ptr(), kept)
    return outputs


def backward(
    plan: Plan, tensors: Sequence[th.Tensor], kept: int, output_gradient: th.Tensor, is_needed: Sequence[bool]
) -> list[th.Tensor]:
    """The gradients that are needed."""
    if (output_gradient.shape, output_gradient.dtype, output_gradient.is_cpu) != (plan.output_shape, th.float32, True):
        raise RuntimeError(f"The gradient of an MLP's outputs must be float32 {plan.output_shape}, on the CPU.")
    output_gradient = output_gradient.contiguous()
    gradients = [_LIKE_OUTPUTS.new_empty(shape) for shape, flag in zip(plan.shapes, is_needed, strict=True) if flag]
    remaining = iter(addresses_of(gradients))
    addresses = [next(remaining) if flag else 0 for flag in is_needed]
    plan.backward(addresses_of(tensors), kept, [*addresses, output_gradient.data_ptr()])
    return gradients
