"""An update as a graph. It is traced with a backend that does the updater's work without looking at any value."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch as th

from sb3_marl.backends.compiling import adam, kernels
from sb3_marl.backends.compiling.batches import own_copy
from sb3_marl.backends.compiling.graph import Graph
from sb3_marl.backends.protocols import Learner, Trained
from sb3_marl.backends.updates import Answer, UpdateBackend


class TracingBackend(UpdateBackend):
    """Where the eager backend would skip or refuse a step, the graph computes it and keeps the old weights."""

    def __init__(self, model: Learner, graph: Graph) -> None:
        super().__init__(model.updater)
        self._graph = graph
        #: For each step: its optimiser, ``[loss, whether all was finite so far]``, and each agent's share of the loss.
        self.steps: list[Trained] = []
        self.results: list[th.Tensor] = []
        self.loss_sizes: list[th.Tensor] = []
        self.moves_targets = False
        self.can_stop = False
        self.is_stopped = th.zeros((), dtype=th.bool, device=model.device)
        self._is_finite = th.ones((), dtype=th.bool, device=model.device)

    def ask(self, question: Callable[[], Answer]) -> Answer:
        self._graph.questions.append(question)
        return question()

    def changing(self, value: Callable[[], float]) -> th.Tensor:
        return self._graph.number_input(value)

    def check_finite(self, trained: Trained, loss: th.Tensor, loss_sizes: Callable[[], th.Tensor]) -> float:
        gradients = [p.grad for p in trained.parameters if p.grad is not None]
        # The sum is finite only if all its parts are.
        is_finite = sum((gradient.square().sum() for gradient in gradients), loss.detach()).isfinite()
        self._is_finite = self._is_finite & (is_finite | self.is_stopped)
        self.steps.append(trained)
        self.results.append(th.stack([loss.detach(), self._is_finite]))
        self.loss_sizes.append(loss_sizes())
        return math.inf

    def step_optimizer(self, optimizer: th.optim.Optimizer) -> None:
        self.ask(partial(adam.options_of, optimizer))
        for index, group in enumerate(optimizer.param_groups):
            rate = self.changing(partial(adam.rate_of, optimizer, index))
            adam.step_where(self._is_finite & ~self.is_stopped, optimizer, group, rate)
        optimizer.zero_grad()

    @th.no_grad()
    def lerp(self, targets: list[th.Tensor], sources: list[th.Tensor], weight: Callable[[], float]) -> None:
        self.moves_targets = True
        share = weight() if isinstance(weight(), th.Tensor) else self.changing(weight)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(th.where(self._is_finite, target.lerp(source, share), target))

    def stop_if(self, condition: th.Tensor, is_allowed: Callable[[], bool]) -> None:
        self.can_stop = True
        self.is_stopped = self.is_stopped | (condition & (self.changing(is_allowed) > 0))


class UpdateGraph(Graph):
    """Its outputs are the steps' results and whether it stopped, each step's loss sizes, and the metrics."""

    def __init__(self, model: Learner, update: Callable[[Any], None], batch: Any, state: Sequence[th.Tensor]) -> None:
        super().__init__(model)
        # The graph reads its own copy of each batch, so the layout and the addresses of its inputs never change.
        batch, self.inputs = own_copy(batch)
        self.traced = traced = self._new_backend()
        updater = model.updater

        def run() -> list[th.Tensor]:
            traced.run(update, batch)
            self.metric_names = list(updater.metrics)
            results = th.cat([*traced.results, traced.is_stopped[None]]).float()
            return [results, *traced.loss_sizes, *(values.clone() for values in updater.metrics.values())]

        backend = updater.backend
        updater.backend = traced
        try:
            self.trace(update, run, state)
        finally:
            updater.backend = backend
            updater.metrics = {}

    def build_kernels(self, state: Sequence[th.Tensor]) -> None:
        super().build_kernels(state)
        # A CUDA graph cannot hold messages between ranks.
        if self._model.device.type == "cuda" and self._function is not self.module and self.traced.ranks is None:
            self._function = kernels.CudaGraph(self._function, self._model.device)

    def _new_backend(self) -> TracingBackend:
        return TracingBackend(self._model, self)
