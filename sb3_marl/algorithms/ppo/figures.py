"""What a round of PPO's updates reports."""

from collections import defaultdict
from typing import NamedTuple

import torch as th

_MINIBATCHES_AT_ONCE = 16


class Terms(NamedTuple):
    """Of one minibatch, ``[agents, batch]`` each. Detached, so that keeping them keeps no graph."""

    surrogate: th.Tensor
    entropy: th.Tensor
    log_ratios: th.Tensor
    #: The samples' weights in the actors' losses
    weights: th.Tensor
    #: Weighted already
    value_losses: th.Tensor

    def divergences(self) -> th.Tensor:
        """Estimates of how far the actors have moved, as SB3 makes them."""
        return self.log_ratios.expm1() - self.log_ratios


class Figures:
    """Means over minibatches. Several are measured at once, since a call costs more than its arithmetic."""

    def __init__(self, clip_range: float, n_actors: int, n_critics: int) -> None:
        self._clip_range, self._n_actors, self._n_critics = clip_range, n_actors, n_critics
        self._waiting: list[Terms] = []
        self._sums, self._count = defaultdict[str, float](float), 0

    def add(self, terms: Terms) -> None:
        if len(self._waiting) == _MINIBATCHES_AT_ONCE:
            self._measure()
        self._waiting.append(terms)

    def means(self) -> dict[str, float]:
        self._measure()
        return {name: total / self._count for name, total in self._sums.items()}

    def _measure(self) -> None:
        terms = Terms(*(th.cat(parts, dim=1) for parts in zip(*self._waiting, strict=True)))
        of_actors = {
            "policy_gradient_loss": terms.surrogate,
            "entropy_loss": -terms.entropy,
            "approx_kl": terms.divergences(),
            "clip_fraction": terms.log_ratios.expm1().abs() > self._clip_range,
        }
        for name, values in of_actors.items():
            self._sums[name] += (values * terms.weights).sum().item() / self._n_actors
        self._sums["value_loss"] += terms.value_losses.sum().item() / self._n_critics
        self._count += len(self._waiting)
        self._waiting.clear()
