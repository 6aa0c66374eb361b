"""The insides of ``cost_limits`` that tests reach."""

import math


def prices(model):
    return list(model.limiter.prices().values())


def measured_costs(model):
    return [constraint.multiplier.cost for constraint in model.limiter._constraints]


def fix_price(model, price):
    """Make the first limit's multiplier this one, for as long as no step is taken."""
    multiplier = model.limiter._constraints[0].multiplier
    multiplier.integral += math.log(price / prices(model)[0])
    model.set_cost_prices(model.limiter.prices())
