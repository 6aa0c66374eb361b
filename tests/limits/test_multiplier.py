"""The controller of a Lagrange multiplier, on paper."""

import math

import numpy as np
import pytest

from sb3_marl.training.limits.multiplier import Multiplier, moments_of


def with_units():
    """The rewards' deviation is 3, and a cost that is not 0 is typically 6."""
    return Multiplier(moments=moments_of(np.array([1.0, 7.0, 1.0, 7.0]), np.array([0.0, 0.0, 4.0, 8.0])))


def test_the_first_value_follows_the_units_and_is_0_until_there_is_a_cost():
    assert with_units().value(10) == pytest.approx(0.3 * 3 / 6)
    assert Multiplier(moments=moments_of(np.ones(2), np.zeros(2))).value(10) == 0
    assert Multiplier(moments=moments_of(np.zeros(2), np.full(2, 4.0))).value(10) == pytest.approx(0.3 / 4)


def test_two_measurements():
    multiplier = with_units()
    # The aim is 8, so the error is 0.5. The step is 50 updates of 500.
    multiplier.update(10, mean_cost=13, n_episodes=4, n_updates=50)
    assert multiplier.value(10) == pytest.approx(0.15 * math.exp(0.1 * 0.5 + 0.3 * 0.5))
    # Four episodes move the average half way, to 7. A step is 0.2 at most.
    multiplier.update(10, mean_cost=1, n_episodes=4, n_updates=16_000)
    assert multiplier.value(10) == pytest.approx(0.15 * math.exp(0.05 - 0.2 * 0.1 - 0.3 * 0.1))


def test_the_steps_shrink_as_the_run_goes_on():
    multiplier = with_units()
    multiplier.measured_at = 15_950
    # At four times 4,000 updates, the step is half of 50 / 500.
    multiplier.update(10, mean_cost=13, n_episodes=4, n_updates=16_000)
    assert multiplier.value(10) == pytest.approx(0.15 * math.exp(0.05 * 0.5 + 0.3 * 0.5))


def test_a_rare_cost_starts_at_a_high_price_which_waits_for_the_first_one():
    multiplier = Multiplier(moments=moments_of(np.ones(200), np.zeros(200)))
    multiplier.update(10, mean_cost=0, n_episodes=4, n_updates=1000)
    assert math.exp(multiplier.integral) == pytest.approx(10)
    # From the first cost on it moves, by the largest step at an error of -0.8.
    multiplier.moments += moments_of(np.ones(1), np.ones(1))
    multiplier.update(10, mean_cost=0, n_episodes=4, n_updates=2000)
    multiplier.update(10, mean_cost=0, n_episodes=4, n_updates=3000)
    assert math.exp(multiplier.integral) == pytest.approx(10 * math.exp(-2 * 0.2 * 0.8))


@pytest.mark.parametrize(("bound", "cost", "weight"), [(1, 99, 1000), (1, 0, 0.01), (0, 1e-9, 1000), (-2, -1, 1000)])
def test_the_integral_does_not_wind_up(bound, cost, weight):
    multiplier = with_units()
    for number in range(1, 500):
        multiplier.update(bound, cost, 100, 100 * number)
    assert math.exp(multiplier.integral) == pytest.approx(weight)
