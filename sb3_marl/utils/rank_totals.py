"""What a loss needs from the other ranks of a distributed run."""

from typing import Protocol

import torch as th


class RankTotals(Protocol):
    """Combines each group's totals, such as its number of samples, over the ranks. In one process, there is none.

    Row ``g`` of ``totals`` belongs to group ``g``. Spare rows may follow, and their number may differ between ranks.
    Every rank must make the same calls in the same order. No gradient flows through them.
    """

    @property
    def all_acting(self) -> bool:
        """Whether every agent acts in every sample on every rank, so that all ranks have the same counts."""

    def sum(self, totals: th.Tensor) -> th.Tensor: ...

    def mean(self, totals: th.Tensor) -> th.Tensor: ...
