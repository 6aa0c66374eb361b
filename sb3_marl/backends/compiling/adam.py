"""Adam's step as plain tensor arithmetic, on the state of torch's own optimiser."""

from collections.abc import Iterator
from typing import Any

import torch as th

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.backends.compiling import NotCompilableError

_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


def state_tensors(optimizer: th.optim.Optimizer) -> Iterator[th.Tensor]:
    """torch makes a weight's state at its first step. A graph needs it before."""
    is_unusual = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    if is_unusual or type(optimizer) not in (FusedAdam, th.optim.Adam, th.optim.AdamW):
        raise NotCompilableError(f"its optimiser, {type(optimizer).__name__}, is no plain Adam or AdamW")
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if not state:
                state["step"] = th.zeros((), device=parameter.device)
                state["exp_avg"] = th.zeros_like(parameter)
                state["exp_avg_sq"] = th.zeros_like(parameter)
            if state["step"].device != parameter.device:  # Unless it is fused, torch's Adam counts on the CPU.
                state["step"] = state["step"].to(parameter.device)
            for key in _STATE_KEYS:
                yield state[key]


def options_of(optimizer: th.optim.Optimizer) -> list[tuple[Any, ...]]:
    """All that a graph takes as fixed."""
    keys = ("betas", "eps", "weight_decay", "decoupled_weight_decay")
    return [tuple(group[key] for key in keys) for group in optimizer.param_groups]


def rate_of(optimizer: th.optim.Optimizer, group: int) -> float:
    return float(optimizer.param_groups[group]["lr"])


@th.no_grad()
def step_where(allowed: th.Tensor, optimizer: th.optim.Optimizer, group: dict[str, Any], rate: th.Tensor) -> None:
    """Step the group's parameters that have a gradient, or change nothing if ``allowed`` is False."""
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not parameters:
        return
    beta1, beta2 = group["betas"]
    steps = th.stack([optimizer.state[parameter]["step"] for parameter in parameters]) + 1
    # Stacking makes the compiler compute these once, and not again for every weight.
    step_sizes, corrections = th.stack([rate / (1 - beta1**steps), (1 - beta2**steps).rsqrt()])

    for index, parameter in enumerate(parameters):
        state = optimizer.state[parameter]
        weights = parameter.detach()
        gradient = parameter.grad
        if group["weight_decay"] and group["decoupled_weight_decay"]:
            weights = weights * (1 - rate * group["weight_decay"])
        elif group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * weights
        mean = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        weights = weights - step_sizes[index] * mean / (square.sqrt() * corrections[index] + group["eps"])

        parameter.copy_(th.where(allowed, weights, parameter))
        state["exp_avg"].copy_(th.where(allowed, mean, state["exp_avg"]))
        state["exp_avg_sq"].copy_(th.where(allowed, square, state["exp_avg_sq"]))
        state["step"].add_(allowed)
