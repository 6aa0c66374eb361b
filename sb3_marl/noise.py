"""Exploration noise for continuous actions.

Noise is added while actions are scaled to [-1, 1], as in SB3, and the sum is clipped.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from sb3_marl.utils.validation import check_number

__all__ = ["GaussianNoise", "OrnsteinUhlenbeckNoise"]


@dataclass(frozen=True)
class GaussianNoise:
    """Independent normal noise at every step.

    :param sigma: the standard deviation: one number, or one per action dimension.
    :param decay: when an episode ends, sigma is multiplied by this, in that env copy only.
    :param sigma_min: the floor of that decay.
    """

    sigma: float | Sequence[float] = 0.2
    _: KW_ONLY
    decay: float = 1.0
    sigma_min: float = 0.0

    def __post_init__(self) -> None:
        _check_spread(self)


@dataclass(frozen=True)
class OrnsteinUhlenbeckNoise:
    """Noise that drifts: ``x += theta * (mu - x) * dt + sigma * sqrt(dt) * N(0, 1)``, from 0 in each episode.

    :param sigma: the strength of the random kicks: one number, or one per action dimension.
    :param theta: the strength of the pull towards ``mu``.
    :param dt: the length of a step.
    :param mu: the level that the noise returns to.
    :param decay: when an episode ends, sigma is multiplied by this, in that env copy only.
    :param sigma_min: the floor of that decay.
    """

    sigma: float | Sequence[float] = 0.15
    _: KW_ONLY
    theta: float = 0.15
    dt: float = 1.0
    mu: float = 0.0
    decay: float = 1.0
    sigma_min: float = 0.0

    def __post_init__(self) -> None:
        _check_spread(self)
        check_number("dt", self.dt, above=True)
        check_number("theta", self.theta, high=2 / self.dt)
        check_number("mu", self.mu, -np.inf)


def _check_spread(noise: GaussianNoise | OrnsteinUhlenbeckNoise) -> None:
    sigmas = tuple(check_number("sigma", sigma) for sigma in np.ravel(noise.sigma).tolist())
    # The dataclass is frozen, so the checked value goes in past its guard.
    object.__setattr__(noise, "sigma", sigmas if np.ndim(noise.sigma) else sigmas[0])
    check_number("decay", noise.decay, high=1.0, above=True)
    check_number("sigma_min", noise.sigma_min, high=max(sigmas, default=0.0))
