"""What a round of PPO's updates reports."""

from typing import NamedTuple

import torch as th

_NAMES = "policy_gradient_loss", "entropy_loss", "approx_kl", "clip_fraction", "value_loss"
_MINIBATCHES_AT_ONCE = 16


class Terms(NamedTuple):
    """Of one minibatch, ``[agents, batch]`` each."""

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
        self._clip_range, self._n_groups = clip_range, th.tensor([n_actors] * 4 + [n_critics])
        self._waiting: list[Terms] = []
        self._sums, self._count = th.zeros(len(_NAMES)), 0

    def add(self, terms: Terms) -> None:
        if len(self._waiting) == _MINIBATCHES_AT_ONCE:
            self._measure()
        self._waiting.append(terms)

    def means(self) -> dict[str, float]:
        self._measure()
        return dict(zip(_NAMES, (self._sums / self._n_groups / self._count).tolist(), strict=True))

    @th.no_grad()
    def _measure(self) -> None:
        terms = Terms(*(th.cat(parts, dim=1) for parts in zip(*self._waiting, strict=True)))
        clipped = terms.log_ratios.expm1().abs() > self._clip_range
        of_actors = th.stack([terms.surrogate, -terms.entropy, terms.divergences(), clipped]) * terms.weights
        self._sums += th.cat([of_actors, terms.value_losses[None]]).sum((1, 2)).cpu()
        self._count += len(self._waiting)
        self._waiting.clear()
