"""One guarded optimiser step."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th

from sb3_marl.networks.stacks import TeamNetwork


def descend(
    name: str,
    networks: Sequence[Any],
    optimizer: th.optim.Optimizer,
    losses: th.Tensor,
    max_grad_norm: float | None,
    timestep: int,
) -> float:
    """Step down the sum of ``[agents, batch]`` losses, unless that would spoil the weights.

    :param networks: a ``TeamNetwork``, and any more networks that have ``clip_gradients``.
    :param name: what the networks are, and ``timestep`` when this is, for the error message.
    :return: the loss, averaged over groups.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    auxiliary = (part for n in networks if isinstance(n, TeamNetwork) for part in n.take_auxiliary_losses())
    loss = sum(auxiliary, losses.sum())
    total = loss.item()
    # Asking for these gradients alone spares the critics' weight gradients in the actors' step.
    gradients = th.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.contiguous()
    if used := {p: gradient for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None}:
        norms = dict(zip(used, th.stack(th._foreach_norm(list(used.values()))).tolist(), strict=True))
        if not math.isfinite(total + sum(norms.values())):
            agent = networks[0].team.agents[int(losses.detach().abs().sum(1).nan_to_num(math.inf).argmax())]
            raise FloatingPointError(
                f"The {name} loss of agent {agent!r} or its gradient is NaN or infinite at step {timestep}. "
                "The update was not applied, so the model can still be saved. Lower learning_rate, set "
                "max_grad_norm, or check the scale of the env's rewards."
            )
        if max_grad_norm is not None:
            for network in networks:
                network.clip_gradients(max_grad_norm, norms)
        optimizer.step()
    return total / networks[0].n_groups
