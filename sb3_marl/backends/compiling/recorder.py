"""Stands in for the ``Updater`` while an update is traced, and does its work without looking at any value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from sb3_marl.backends.compiling import adam
from sb3_marl.backends.compiling.conditions import Conditions
from sb3_marl.backends.updates import UpdateBackend


class Recorder(UpdateBackend):
    """Where the ``Updater`` would skip a step, the graph computes it and keeps the old weights."""

    def __init__(self, updater: Any, conditions: Conditions, device: th.device) -> None:
        super().__init__(updater)
        self._conditions = conditions
        self._device = device
        #: Inputs of the graph, each with the function that gives its value for an update.
        self.numbers: list[tuple[th.Tensor, Callable[[], float]]] = []
        self.moves_targets = False
        self.can_stop = False

        self.metric_names: list[str] = []
        #: For each step: the optimiser's name, ``[loss, whether it was finite]``, and each agent's share of the loss.
        self.step_names: list[str] = []
        self.step_results: list[th.Tensor] = []
        self.loss_sizes: list[th.Tensor] = []
        self.is_stopped = th.zeros((), dtype=th.bool, device=device)
        self._is_finite = th.ones((), dtype=th.bool, device=device)

    def ask(self, question: Any) -> Any:
        return self._conditions.ask(question)

    def changing(self, present_value: Callable[[], float]) -> th.Tensor:
        with self._conditions.paused(), disable_proxy_modes_tracing():
            number = th.full((), present_value(), dtype=th.float32, device=self._device)
        self.numbers.append((number, present_value))
        return number

    def stop_if(self, condition: th.Tensor, is_allowed: Any) -> None:
        self.can_stop = True
        self.is_stopped = self.is_stopped | (condition & (self.changing(is_allowed) > 0))

    def check_finite(self, trained: Any, loss: th.Tensor, loss_sizes: Any) -> float:
        groups = trained.optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.requires_grad and p.grad is not None]
        is_finite = sum((gradient.square().sum() for gradient in gradients), loss.detach()).isfinite()
        self._is_finite = self._is_finite & (is_finite | self.is_stopped)
        self.step_names.append(trained)
        self.step_results.append(th.stack([loss.detach(), self._is_finite]))
        self.loss_sizes.append(loss_sizes())
        return float("inf")

    def step_optimizer(self, optimizer: Any) -> None:
        self._conditions.ask(partial(adam.options_of, optimizer))
        for index, group in enumerate(optimizer.param_groups):
            rate = self.changing(partial(_rate_of, optimizer, index))
            adam.step_where(self._is_finite & ~self.is_stopped, optimizer, group, rate)
        optimizer.zero_grad()

    @th.no_grad()
    def lerp(self, targets: Any, sources: Any, weight: Any) -> None:
        self.moves_targets = True
        share = weight() if isinstance(weight(), th.Tensor) else self.changing(weight)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(th.where(self._is_finite, target.lerp(source, share), target))


def _rate_of(optimizer: th.optim.Optimizer, group: int) -> float:
    return float(optimizer.param_groups[group]["lr"])
