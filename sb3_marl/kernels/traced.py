"""The two passes as operators of torch's dispatcher, which the graph of ``compile=True`` can hold.

Their arguments end with the fields of a ``Chain``. Their fake versions give only the shapes of the results.
"""

from collections.abc import Sequence
from typing import Any

import torch as th

from sb3_marl.kernels import tensors as on_tensors
from sb3_marl.kernels.chains import Chain
from sb3_marl.kernels.plans import Plan, plan_for


def _forward(tensors: Sequence[th.Tensor], keeps: bool, *chain: Any) -> tuple[th.Tensor, th.Tensor]:
    """The outputs, and what the backward pass needs of this one if it ``keeps`` that."""
    plan = _checked_plan(chain, tensors)
    kept = tensors[0].new_empty(plan.kept_size if keeps else 0)
    return on_tensors.forward(plan, on_tensors.addresses_of(tensors), kept.data_ptr() if keeps else 0), kept


def _backward(
    tensors: Sequence[th.Tensor], kept: th.Tensor, output_gradient: th.Tensor, is_needed: Sequence[bool], *chain: Any
) -> list[th.Tensor]:
    plan = _checked_plan(chain, tensors)
    if (kept.shape, kept.dtype, kept.stride()) != ((plan.kept_size,), th.float32, (1,)):
        raise RuntimeError("An MLP's backward pass has been given the activations of another forward pass.")
    return on_tensors.backward(plan, tensors, kept.data_ptr(), output_gradient, is_needed)


def _checked_plan(chain: Sequence[Any], tensors: Sequence[th.Tensor]) -> Plan:
    plan = plan_for(Chain(tuple(chain[0]), *chain[1:]), tensors)
    if plan is None:
        raise RuntimeError(f"An MLP's tensors do not fit its layers: {[(one.shape, one.dtype) for one in tensors]}.")
    return plan


def _fake_forward(tensors: Sequence[th.Tensor], keeps: bool, *chain: Any) -> tuple[th.Tensor, th.Tensor]:
    plan = Plan(Chain(tuple(chain[0]), *chain[1:]), [(tensor.shape, tensor.stride()) for tensor in tensors])
    return tensors[0].new_empty(plan.output_shape), tensors[0].new_empty(plan.kept_size if keeps else 0)


def _fake_backward(
    tensors: Sequence[th.Tensor], kept: th.Tensor, output_gradient: th.Tensor, is_needed: Sequence[bool], *chain: Any
) -> list[th.Tensor]:
    return [kept.new_empty(tensor.shape) for tensor, flag in zip(tensors, is_needed, strict=True) if flag]


_CHAIN = "int[] kinds, float coefficient, int n_slots, int n_members, int batch_size"
_library = th.library.Library("sb3_marl", "FRAGMENT")
_library.define(f"mlp(Tensor[] tensors, bool keeps, {_CHAIN}) -> (Tensor, Tensor)")
_library.define(f"mlp_backward(Tensor[] tensors, Tensor kept, Tensor gradient, bool[] needed, {_CHAIN}) -> Tensor[]")
_library.impl("mlp", _forward, "CPU")
_library.impl("mlp_backward", _backward, "CPU")
th.library.register_fake("sb3_marl::mlp", _fake_forward, lib=_library)
th.library.register_fake("sb3_marl::mlp_backward", _fake_backward, lib=_library)

forward = th.ops.sb3_marl.mlp.default
backward = th.ops.sb3_marl.mlp_backward.default
