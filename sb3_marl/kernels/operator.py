"""A chain as one torch operator, with its gradient."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch as th

from sb3_marl.kernels import traced
from sb3_marl.kernels.chains import Chain, run_in_torch
from sb3_marl.kernels.conditions import is_ordinary, is_traced
from sb3_marl.kernels.plans import Plan, plan_for
from sb3_marl.kernels.tensors import addresses_of, backward, forward
from sb3_marl.kernels.workspaces import Workspace, give_back, take_workspace

#: The kernel has one thread. For a pass of this many multiply-adds, torch is quicker if it has more than two.
_WORK_FOR_THREADS = 2e7
#: The ``id`` of each weight whose gradient has been asked for, if that is known.
_wanted: ContextVar[set[int] | None] = ContextVar("wanted", default=None)


def run_chain(chain: Chain, tensors: Sequence[th.Tensor]) -> th.Tensor | None:
    """The chain's outputs, or None if torch should compute them. Ask ``why_not_now`` first."""
    plan = plan_for(chain, tensors)
    if plan is None or (plan.multiply_adds >= _WORK_FOR_THREADS and th.get_num_threads() > 2):
        return None
    if th.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _apply(plan, *tensors)
    if is_traced():
        return traced.forward(tensors, False, *chain)[0]
    return forward(plan, addresses_of(tensors))


def gradients_of(loss: th.Tensor, parameters: Sequence[th.Tensor]) -> Sequence[th.Tensor | None]:
    """``torch.autograd.grad``, in which the kernel skips the gradients of all other weights, as torch's operators do.

    Autograd does not tell an operator that is written in Python which gradients have been asked for.
    """
    token = _wanted.set(set(map(id, parameters)))
    try:
        return th.autograd.grad(loss, parameters, allow_unused=True)
    finally:
        _wanted.reset(token)


class _Mlp(th.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: Plan, *tensors: th.Tensor) -> th.Tensor:
        context.plan = plan
        context.weight_ids = [id(tensor) if type(tensor) is th.nn.Parameter else None for tensor in tensors]
        context.save_for_backward(*tensors)
        if is_traced():
            outputs, context.kept = traced.forward(tensors, True, *plan.chain)
            return outputs
        context.kept = take_workspace(plan.kept_size)
        context.addresses = addresses_of(tensors)
        return forward(plan, context.addresses, context.kept.address)

    @staticmethod
    def backward(context: Any, output_gradient: th.Tensor) -> tuple[th.Tensor | None, ...]:
        tensors = context.saved_tensors
        plan = context.plan
        is_needed = context.needs_input_grad[1:]
        wanted = _wanted.get()
        if wanted is not None:
            is_needed = [
                needed and (weight_id is None or weight_id in wanted)
                for weight_id, needed in zip(context.weight_ids, is_needed, strict=True)
            ]

        gradients: Sequence[th.Tensor]
        if not any(is_needed):
            gradients = []
        elif th.is_grad_enabled() or not is_ordinary(output_gradient):
            gradients = _backward_in_torch(plan.chain, tensors, output_gradient, is_needed)
        elif is_traced():
            gradients = traced.backward(tensors, context.kept, output_gradient, is_needed, *plan.chain)
        elif addresses_of(tensors) == context.addresses:
            gradients = backward(plan, tensors, context.kept.address, output_gradient, is_needed)
        else:  # A weight's data has been replaced since the forward pass, or a hook has moved the saved tensors.
            gradients = _backward_in_torch(plan.chain, tensors, output_gradient, is_needed)
        if isinstance(context.kept, Workspace) and not th._C._autograd._get_current_graph_task_keep_graph():
            kept = context.kept
            context.kept = None
            give_back(kept)
        remaining = iter(gradients)
        return None, *[next(remaining) if needed else None for needed in is_needed]


#: ``_Mlp.apply``, without its Python code for ``torch.func``, under which the kernel never runs.
_apply = super(th.autograd.Function, _Mlp).apply


def _backward_in_torch(
    chain: Chain, tensors: Sequence[th.Tensor], output_gradient: th.Tensor, is_needed: Sequence[bool]
) -> Sequence[th.Tensor]:
    """For gradients that are differentiated again, as in a gradient penalty or a Hessian-vector product."""
    is_differentiated = th.is_grad_enabled()
    with th.enable_grad():
        # With views, a tensor that comes twice or depends on another gets only the gradient of its own place.
        views = [tensor.view_as(tensor) for tensor in tensors]
        outputs = run_in_torch(chain, views)
    needed = [view for view, flag in zip(views, is_needed, strict=True) if flag]
    return th.autograd.grad(outputs, needed, output_gradient, create_graph=is_differentiated)
