"""The interface behind which updates run. Its base class is the reference: plain torch, in one process.

``Updater.step`` and ``Updater.update_targets`` are written once, on these methods. ``choose_backend`` picks among the
subclasses in ``compiling/`` and ``distributed/``.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch as th
from torch import nn

from sb3_marl.backends.protocols import Trained, UpdaterState
from sb3_marl.backends.threads import threads_for
from sb3_marl.kernels.operator import gradients_of
from sb3_marl.utils.rank_totals import RankTotals

Batch = TypeVar("Batch")
Answer = TypeVar("Answer")


class UpdateBackend:
    #: Whether it serves ``compile=True``. The model chooses a new backend when that setting changes.
    compiles = False
    #: For losses and statistics that count samples. Within ``run``, a batch's ``Observations`` carry it too.
    ranks: RankTotals | None = None

    def __init__(self, updater: UpdaterState) -> None:
        self.updater = updater

    # What a model calls.

    @contextmanager
    def round(self, multiply_adds: float) -> Iterator[None]:
        """Around a round of updates, after ``Updater.start_round``. Their losses are known once it has ended.

        Within it, the policy's running statistics are those of all ranks, so refresh them there.

        :param multiply_adds: the cost of one update's pass, which decides the number of threads.
        """
        with threads_for(multiply_adds):
            yield

    def synchronize(self, must_be_equal: Mapping[str, object]) -> None:
        """Before training: give all ranks rank 0's weights, and refuse them if their settings or these values differ.

        :param must_be_equal: values, each under the plural noun that an error calls it by.
        """

    def pool_statistics(self, statistics: nn.Module) -> None:
        """Combine running statistics over the ranks, if samples were added to them within a round."""

    def pool_bounds(self, bounds: th.Tensor | None) -> th.Tensor | None:
        """The ``[low, high]`` that holds those of all ranks. None is unbounded."""
        return bounds

    def align_rollout(self, n_sequences: int, has_loss_mask: bool, all_acting: bool) -> int | None:
        """Make all ranks cut as many minibatches from their rollouts, whose sizes differ where agents wait or die.

        :return: how many empty sequences to append, after giving the rollout a loss mask. None leaves it as it is.
        """
        return None

    # What the updater calls.

    def run(self, update: Callable[[Batch], None], batch: Batch) -> None:
        update(batch)

    def ask(self, question: Callable[[], Answer]) -> Answer:
        """The answer to a question that an update branches on. Each answer gets a compiled graph of its own."""
        return question()

    def changing(self, value: Callable[[], float]) -> float | th.Tensor:
        """A number that differs from update to update. To a compiled graph it is an input, and so a tensor."""
        return value()

    def backward(self, trained: Trained, loss: th.Tensor) -> th.Tensor:
        """Set ``.grad`` of the optimiser's parameters, and return the loss, which ranks average along with them.

        Unlike ``Tensor.backward``, this computes no other gradients, so an actor's step spares those of the critic's
        weights. ``.grad`` is None where the loss does not depend on a parameter.
        """
        parameters = [p for group in trained.optimizer.param_groups for p in group["params"] if p.requires_grad]
        gradients = gradients_of(loss, parameters) if parameters else ()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.contiguous()
        return loss

    def check_finite(self, trained: Trained, loss: th.Tensor, loss_sizes: Callable[[], th.Tensor]) -> float:
        """Report the loss, and refuse the step if it or a gradient is NaN or infinite.

        :param loss_sizes: gives each agent's share of the loss, for the error message.
        :return: an upper bound for the norm of the gradients.
        """
        groups = trained.optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.requires_grad and p.grad is not None]
        value = loss.item()
        norm = math.hypot(*th.stack(th._foreach_norm(gradients)).tolist()) if gradients else 0.0
        if gradients and not math.isfinite(value + norm):
            raise self.updater.not_finite(trained.name, loss_sizes())
        self.updater.losses[trained.name] = value / trained.n_groups
        return norm

    def step_optimizer(self, optimizer: th.optim.Optimizer) -> None:
        optimizer.step()

    @th.no_grad()
    def lerp(self, targets: list[th.Tensor], sources: list[th.Tensor], weight: Callable[[], float]) -> None:
        """``target += weight() * (source - target)``, in place."""
        th._foreach_lerp_(targets, sources, weight())

    def stop_if(self, condition: th.Tensor, is_allowed: Callable[[], bool]) -> None:
        """Skip the remaining steps of this round, if that is allowed and ``condition`` holds on any rank."""
        if is_allowed() and condition:
            self.updater.stopped = True

    def agreed(self, numbers: Sequence[int]) -> list[int]:
        """Rank 0's numbers."""
        return list(numbers)
