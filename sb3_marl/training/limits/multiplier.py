"""The Lagrange multiplier of one limit, which a PI controller moves (Stooke et al. 2020, arXiv 2007.03964).

    multiplier = (the rewards' deviation / a typical cost) * exp(integral + P * error)
    error = (cost per episode - aim) / bound

So the controller knows neither the rewards' units nor the cost's.
"""

import math
from dataclasses import dataclass, field

import numpy as np

#: The controller aims this share of the bound below it. At the bound itself, every other run would end above.
_MARGIN = 0.2
#: The limits of ``exp(integral)``, and its first value. Without limits, it would wind up and take long to come back.
_WEAKEST = 0.01
_STRONGEST = 1000.0
_FIRST = 0.3
#: A cost that the untrained team has in less than this share of its steps starts with a far higher price. The team then
#: nears its limit from below. Far above it, where every step costs the same, no gradient would lead back.
_RARE = 0.01
_FIRST_IF_RARE = 10.0
_PROPORTIONAL_GAIN = 0.3
_LARGEST_ERROR = 2.0
#: At an error of 1, the integral gains 1 in this many updates of the networks, which must keep up with it.
_UPDATES_PER_E_FOLD = 500
#: That time grows with the root of a run's length, from this many updates on, so that the multiplier comes to rest.
_UPDATES_BEFORE_SLOWING = 4000
#: The most that one measurement adds to the integral at an error of 1. Long episodes give few measurements.
_LARGEST_STEP = 0.2
#: The measured cost is a moving average over at least this many updates, and this many episodes.
_SMOOTHING_UPDATES = 200
_SMOOTHING_EPISODES = 4


@dataclass
class Multiplier:
    """Its fields are its saved state."""

    integral: float = math.log(_FIRST)
    #: The deterministic team's recent cost per agent and episode, the largest such, and the update that it is from.
    cost: float = math.nan
    largest_cost: float = 0.0
    measured_at: int = 0
    #: Over all steps: the number, sum and sum of squares of the rewards; the number and size of costs that are not 0.
    moments: np.ndarray = field(default_factory=lambda: np.zeros(5))

    def value(self, bound: float) -> float:
        """The reward that one unit of cost is worth."""
        n_rewards, reward_sum, reward_squares, n_costs, cost_sizes = self.moments.tolist()
        if not n_costs:
            return 0.0
        variance = max(reward_squares / n_rewards - (reward_sum / n_rewards) ** 2, 0.0)
        # A constant reward has no deviation, and without any reward only the costs matter.
        reward_unit = max(math.sqrt(variance), 0.1 * math.sqrt(reward_squares / n_rewards)) or 1.0
        unit = reward_unit / (cost_sizes / n_costs)
        return float(unit * math.exp(self.integral + _PROPORTIONAL_GAIN * self._error(bound)))

    def update(self, bound: float, mean_cost: float, n_episodes: int, n_updates: int) -> None:
        """Take in the deterministic episodes that have ended since the last call.

        :param n_updates: the updates of the networks so far.
        """
        n_steps, n_costs = self.moments[[0, 3]]
        if math.isnan(self.cost) and n_costs < _RARE * n_steps:
            self.integral = math.log(_FIRST_IF_RARE)
        elapsed = n_updates - self.measured_at
        self.measured_at = n_updates
        share = min(1 - math.exp(-elapsed / _SMOOTHING_UPDATES), n_episodes / (n_episodes + _SMOOTHING_EPISODES))
        self.cost = mean_cost if math.isnan(self.cost) else self.cost + share * (mean_cost - self.cost)
        self.largest_cost = max(self.largest_cost, abs(self.cost))
        if not n_costs:
            return  # No step has had a cost yet. Lowered now, the multiplier would be too weak for the first ones.
        slowing = math.sqrt(max(n_updates / _UPDATES_BEFORE_SLOWING, 1))
        step = min(elapsed / _UPDATES_PER_E_FOLD / slowing, _LARGEST_STEP)
        self.integral = min(max(self.integral + step * self._error(bound), math.log(_WEAKEST)), math.log(_STRONGEST))

    def _error(self, bound: float) -> float:
        scale = abs(bound) or 0.01 * self.largest_cost  # A bound of 0 has no scale of its own.
        if math.isnan(self.cost) or not scale:
            return 0.0
        return min(max((self.cost - bound + _MARGIN * abs(bound)) / scale, -1.0), _LARGEST_ERROR)


def moments_of(rewards: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """What some agents' steps add to ``Multiplier.moments``."""
    rewards = rewards.astype(np.float64)
    return np.array([rewards.size, rewards.sum(), rewards @ rewards, np.count_nonzero(costs), np.abs(costs).sum()])
