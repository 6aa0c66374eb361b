"""Discriminators with a fixed answer."""

import math

from tests.helpers.imitation import gail_trainer
from tests.helpers.networks import last_layer, make_constant

#: With the labels 0.9 and 0, the best answer for a step that both sides take equally often is D = 0.45.
NEUTRAL = math.log(0.45 / 0.55)


def fix_verdict(wrapper, probability):
    """Make the reward count every step as an expert's with this probability."""
    logit = math.log(probability / (1 - probability))
    make_constant(last_layer(gail_trainer(wrapper).discriminators), logit + NEUTRAL)
