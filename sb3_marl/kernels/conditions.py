"""When the kernel may stand in for torch's operators: only where nobody could tell the difference."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch as th
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules

#: The environment variable that turns the kernel off, if it is 0.
SWITCH = "SB3_MARL_KERNEL"
HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_modules, f"_global_{kind}") for kind in HOOK_KINDS]
#: Numba's ``DISABLE_JIT``, until Numba is imported. Without its compiler, there are no vector instructions.
_JIT_IS_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_is_traced = ContextVar("is_traced", default=False)
is_traced = _is_traced.get


def why_never() -> str | None:
    """What keeps the kernel from running anywhere in this process, on tensors and on arrays alike."""
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"The environment variable {SWITCH} is {value!r}. Set it to 0 or 1, or leave it unset.")
    if value == "0" or getattr(sys.modules.get("numba.core.config"), "DISABLE_JIT", _JIT_IS_DISABLED):
        return f"{SWITCH} or NUMBA_DISABLE_JIT turns the kernel off"
    return "a hook is set for all modules" if any(GLOBAL_HOOKS) else None


def why_not_now(inputs: th.Tensor) -> str | None:
    """What keeps the kernel from running on these inputs at this moment, whatever the layers are."""
    # This comes first, since torch's own compiler and exporter read the source from here on.
    if th.compiler.is_dynamo_compiling() or (th.compiler.is_compiling() and not is_traced()):
        return "torch is compiling or exporting it"
    if not (type(inputs) is th.Tensor and inputs.is_cpu):
        return "its inputs are no ordinary tensors on the CPU"
    is_watched = th._C._len_torch_dispatch_stack() or th._C._is_tracing()
    is_transformed = th._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if (is_watched and not is_traced()) or is_transformed or th.is_autocast_enabled("cpu"):
        return "torch traces or transforms its operators"
    return why_never()


def runs_eagerly_on_cpu(inputs: th.Tensor) -> bool:
    """Whether shapes may depend on these inputs' values: no tracer would fix them, and no device must be waited for."""
    if th.compiler.is_compiling() or type(inputs) is not th.Tensor or not inputs.is_cpu:
        return False
    return not (th._C._len_torch_dispatch_stack() or th._C._is_tracing() or th._C._are_functorch_transforms_active())


def is_ordinary(gradient: th.Tensor) -> bool:
    """Whether it has memory of its own. The batched gradients of a vectorised Jacobian, for one, have none."""
    return type(gradient) is th.Tensor and th._C._has_storage(gradient) and not gradient._is_zerotensor()


def plain_parameters(layer: nn.Module) -> dict[str, Any] | None:
    """A layer's own parameters by name, or None if a hook or a replaced ``forward`` needs the layer to be called."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return None if has_hooks or "forward" in layer.__dict__ else layer._parameters


@contextmanager
def tracing_kernels() -> Iterator[None]:
    """Within this, the kernel is called through torch's dispatcher, so that a tracer records it."""
    token = _is_traced.set(True)
    try:
        yield
    finally:
        _is_traced.reset(token)
