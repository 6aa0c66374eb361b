"""How far a learner's observation lies outside of what the demonstrations show.

Experts avoid some events altogether, such as a collision. A learner meets those in too few of its steps for a
discriminator to notice, and would unlearn the care that it has cloned. But such an event takes some feature beyond the
experts' range.
"""

from typing import NamedTuple

import numpy as np

from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, Block, JointObservation

#: A feature has no range if a held-out episode of the experts leaves it by more than this on average, as weather does.
_LARGEST_HELD_OUT_EXCESS = 0.02
_SMALLEST_DEVIATION = 1e-6
#: The excess is full at this many deviations outside the range.
_FAR_OUTSIDE = 3.0


class _Range(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    deviation: np.ndarray

    def excess(self, values: np.ndarray) -> np.ndarray:
        """For each feature, from 0 to 1. It rises slowly at first, since a skilled learner passes the edge as well."""
        outside = np.maximum(values - self.high, self.low - values) / self.deviation
        return np.asarray((outside / _FAR_OUTSIDE).clip(0, 1) ** 2)


class FeatureRanges:
    """Agents with equal spaces have one range. It takes two episodes to check one, so with fewer there is none."""

    def __init__(self, experts: ExpertSteps) -> None:
        #: Each block's range, and the excess that its experts have in an episode which that range has not seen.
        self._ranges: list[tuple[Block, _Range, float]] = []
        for block in experts.roster.blocks:
            lengths = experts.episode_lengths[block.rows]
            if VECTOR in block.keys and max(map(len, lengths)) > 1:
                by_agent = experts.store.arrays[block.keys[VECTOR]].swapaxes(0, 1)
                values = by_agent[experts.store.arrays[ACTING].T[block.rows]].astype(np.float32)
                episodes = np.concatenate([np.repeat(np.arange(len(own)), own) for own in lengths])
                self._ranges.append((block, *_checked_range(values, episodes)))

    def excess(self, observation: JointObservation) -> np.ndarray:
        """``[batch, agents]``: that of the feature which lies farthest outside, less the experts' own."""
        excess = np.zeros(observation[ACTING].shape, np.float32)
        for block, own_range, experts_excess in self._ranges:
            excess[:, block.rows] = own_range.excess(observation[block.keys[VECTOR]]).max(axis=2) - experts_excess
        return excess


def _checked_range(values: np.ndarray, episodes: np.ndarray) -> tuple[_Range, float]:
    """From ``[steps, features]`` and each step's episode, by leave-one-out cross-validation."""
    deviation = np.maximum(values.std(axis=0), _SMALLEST_DEVIATION)
    of_others = _Range(-_largest_of_others(-values, episodes), _largest_of_others(values, episodes), deviation)
    held_out_excess = of_others.excess(values)
    has_range = held_out_excess.mean(axis=0) <= _LARGEST_HELD_OUT_EXCESS
    low = np.where(has_range, values.min(axis=0), -np.inf)
    high = np.where(has_range, values.max(axis=0), np.inf)
    return _Range(low, high, deviation), float((held_out_excess * has_range).max(axis=1).mean())


def _largest_of_others(values: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """For each step and feature, the largest value in all other episodes."""
    is_in_top_episode = episodes[:, None] == episodes[values.argmax(axis=0)]
    runner_up = values.max(axis=0, where=~is_in_top_episode, initial=-np.inf)
    return np.where(is_in_top_episode, runner_up, values.max(axis=0))
