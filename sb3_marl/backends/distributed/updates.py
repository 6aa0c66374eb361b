"""Data-parallel updates: each rank computes gradients on its own batch, and all of them step down the mean."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional

from sb3_marl.backends.distributed.ranks import RankError, Ranks
from sb3_marl.backends.distributed.sync import step_options, synchronize
from sb3_marl.backends.protocols import Learner, Trained
from sb3_marl.backends.updates import Batch, UpdateBackend
from sb3_marl.networks.normalizers import Moments


@dataclass(frozen=True)
class GroupTotals:
    """The ``RankTotals`` of one model."""

    all_reduce: Callable[[th.Tensor], th.Tensor]
    world_size: int
    #: Packed batches give the ranks different numbers of rows. A message has one for each agent, and so for each group.
    n_agents: int
    all_acting: bool = False

    def sum(self, totals: th.Tensor) -> th.Tensor:
        return _with_rows(self.all_reduce(_with_rows(totals.detach(), self.n_agents)), len(totals))

    def mean(self, totals: th.Tensor) -> th.Tensor:
        return self.sum(totals) / self.world_size


def _with_rows(tensor: th.Tensor, n_rows: int) -> th.Tensor:
    """Cut off, or padded with zeros."""
    if len(tensor) == n_rows:
        return tensor
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, n_rows - len(tensor)])


def with_ranks(batch: Any, ranks: GroupTotals) -> Any:
    """The batch, with ``ranks`` set in all the ``Observations`` within it."""
    if not isinstance(batch, tuple):
        return batch
    parts = [with_ranks(part, ranks) for part in batch]
    if not hasattr(batch, "_fields"):
        return tuple(parts)
    batch = type(batch)(*parts)
    return batch._replace(ranks=ranks) if "ranks" in batch._fields else batch


class DistributedBackend(UpdateBackend):
    ranks: GroupTotals

    def __init__(self, model: Learner, processes: Ranks) -> None:
        super().__init__(model.updater)
        self._model = model
        self._processes = processes

    @contextmanager
    def round(self, multiply_adds: float) -> Iterator[None]:
        model = self._model
        synchronize(model, self._processes, "update", step_options(model))
        self.pool_statistics(model.policy)
        self.ranks = GroupTotals(self._processes.sum, self._processes.world_size, len(model.roster))
        with super().round(multiply_adds):
            yield
        buffers = model.policy.named_buffers()
        of_batch_norms = [buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]
        self._processes.average_in_place(of_batch_norms)

    def synchronize(self, must_be_equal: Mapping[str, object]) -> None:
        synchronize(self._model, self._processes, "start training", must_be_equal)

    def pool_statistics(self, statistics: nn.Module) -> None:
        # Only the ratios of the sums matter, so their mean over the ranks stands for their total.
        sums = [layer.state_dict()["sums"] for layer in statistics.modules() if isinstance(layer, Moments)]
        self._processes.average_in_place(sums)

    def pool_bounds(self, bounds: th.Tensor | None) -> th.Tensor | None:
        by_rank = th.zeros(self._processes.world_size, 2)
        by_rank[self._processes.rank] = th.nan if bounds is None else bounds.cpu()
        by_rank = self._processes.sum(by_rank)
        if bounds is None or by_rank.isnan().any():
            return None
        return th.stack(by_rank.aminmax()).to(bounds.device)

    def align_rollout(self, n_sequences: int, has_loss_mask: bool, all_acting: bool) -> int | None:
        if self._processes.all("update", all_acting and not has_loss_mask):
            self.ranks = replace(self.ranks, all_acting=True)  # This spares each minibatch the messages with counts.
            return None
        n_missing = max(self._processes.meet("update", n_sequences)) - n_sequences
        return n_missing if self._processes.any("update", has_loss_mask) else None

    def run(self, update: Callable[[Batch], None], batch: Batch) -> None:
        update(with_ranks(batch, self.ranks))

    def backward(self, trained: Trained, loss: th.Tensor) -> th.Tensor:
        """Losses divide by the mean number of samples on a rank. So the plain mean counts every sample alike."""
        super().backward(trained, loss)
        parameters = trained.parameters
        gradients = [th.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        has_gradient = loss.new_tensor([p.grad is not None for p in parameters])
        is_stepped = loss.new_tensor([name == trained.name for name in self.updater.optimizers])
        mean_loss = loss.detach().clone()
        self._processes.average_in_place([*gradients, has_gradient, mean_loss, is_stepped])
        if is_stepped.count_nonzero() > 1:
            raise RankError(
                "The ranks are stepping different optimisers. An update must take the same steps on every rank: "
                "pass a random order through self.updater.agreed, and branch on no rank's own data."
            )
        for parameter, gradient, share in zip(parameters, gradients, has_gradient.tolist(), strict=True):
            parameter.grad = gradient if share else None
        return mean_loss

    def stop_if(self, condition: th.Tensor, is_allowed: Callable[[], bool]) -> None:
        if is_allowed() and self._processes.any("update", bool(condition)):
            self.updater.stopped = True

    def agreed(self, numbers: Sequence[int]) -> list[int]:
        message = th.tensor(numbers)
        self._processes.copy_from_first([message])
        return message.tolist()
