"""Stands in for the ``Updater`` while an update is traced, and does its work without looking at any value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from sb3_marl.backends.compiling import adam
from sb3_marl.backends.compiling.conditions import Conditions
from sb3_marl.training.updater import Loss, Metrics, Updater, clip_gradients, set_gradients


class Recorder:
    """Where the ``Updater`` would skip a step, the graph computes it and keeps the old weights."""

    def __init__(self, updater: Updater, conditions: Conditions, device: th.device) -> None:
        self._updater = updater
        self._conditions = conditions
        self._device = device
        #: Inputs of the graph, each with the function that gives its value for an update.
        self.numbers: list[tuple[th.Tensor, Callable[[], float]]] = []
        self.moves_targets = False
        self.can_stop = False

        self.metrics: Metrics = {}
        #: For each step: the optimiser's name, ``[loss, whether it was finite]``, and each agent's share of the loss.
        self.step_names: list[str] = []
        self.step_results: list[th.Tensor] = []
        self.loss_sizes: list[th.Tensor] = []
        self.is_stopped = th.zeros((), dtype=th.bool, device=device)
        self._is_finite = th.ones((), dtype=th.bool, device=device)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._updater, name)
        self._conditions.expect_constant(name, partial(getattr, self._updater, name))
        return value

    def every(self, n_updates: int) -> bool:
        return self._conditions.ask(partial(self._updater.every, n_updates))

    def every_timesteps(self, n_timesteps: int) -> bool:
        return self._conditions.ask(partial(self._updater.every_timesteps, n_timesteps))

    def actors_may_learn(self) -> bool:
        return self._conditions.ask(self._updater.actors_may_learn)

    def changing(self, present_value: Callable[[], float]) -> th.Tensor:
        with self._conditions.paused(), disable_proxy_modes_tracing():
            number = th.full((), present_value(), dtype=th.float32, device=self._device)
        self.numbers.append((number, present_value))
        return number

    def stop_if(self, condition: th.Tensor) -> None:
        self.can_stop = True
        self.is_stopped = self.is_stopped | (condition & (self.changing(self._updater.may_stop) > 0))

    def step(self, name: str, loss: Loss) -> None:
        trained = self._updater.trained(name)
        optimizer = trained.optimizer
        self.metrics |= {key: value.detach() for key, value in loss.metrics.items()}
        total = trained.total_of(loss)
        gradients = [p.grad for p in set_gradients(optimizer, total) if p.grad is not None]
        # The sum is finite only if all its parts are.
        is_finite = sum((gradient.square().sum() for gradient in gradients), total.detach()).isfinite()
        self._is_finite = self._is_finite & (is_finite | self.is_stopped)
        self.step_names.append(name)
        self.step_results.append(th.stack([total.detach(), self._is_finite]))
        self.loss_sizes.append(loss.sizes())

        if self.max_grad_norm is not None:
            clip_gradients(trained.networks, self.max_grad_norm)
        self._conditions.ask(partial(adam.options_of, optimizer))
        for index, group in enumerate(optimizer.param_groups):
            rate = self.changing(partial(_rate_of, optimizer, index))
            adam.step_where(self._is_finite & ~self.is_stopped, optimizer, group, rate)
        optimizer.zero_grad()

    @th.no_grad()
    def update_targets(self, tau: float | None = None) -> None:
        self.moves_targets = True
        share = self.changing(lambda: self._updater.tau) if tau is None else tau
        for target, online in self._updater.weight_pairs():
            target.copy_(th.where(self._is_finite, target.lerp(online, share), target))
        for target, online in self._updater.statistic_pairs():
            target.copy_(th.where(self._is_finite, online, target))


def _rate_of(optimizer: th.optim.Optimizer, group: int) -> float:
    return float(optimizer.param_groups[group]["lr"])
