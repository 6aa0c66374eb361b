"""The conformance suite: every check of ``check_algorithm``, on every algorithm in the registry and on the examples.

``tests/extend/test_checker.py`` shows that each check can fail.
"""

import pytest

from examples.facmac import FACMAC
from examples.pqn import PQN
from sb3_marl import GASIL, MADDPG, MAPPO, MASAC, QMIX
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.evaluation.algorithm_checker import CHECKS
from sb3_marl.extend import OnPolicyLearner, check_algorithm
from tests.families import each_of

EVERY_ALGORITHM = (*ALGORITHMS.values(), FACMAC, PQN)
#: Each of GASIL's gradient steps is a round of three updates.
SETTINGS = {GASIL: {"gradient_steps": 2}}
#: It takes longer than all other checks together, so CI makes it for one algorithm of each family.
LONG_CHECK = "stays solved"
ONE_OF_EACH_FAMILY = (MADDPG, MASAC, QMIX, MAPPO)


@each_of(*EVERY_ALGORITHM)
def test_every_short_check_passes(algorithm):
    checks = [name for name in CHECKS if name != LONG_CHECK]
    report = check_algorithm(algorithm, SETTINGS.get(algorithm), checks=checks, verbose=False)
    assert not report.errors, report
    assert list(report.skipped) == (["discounts", "priorities"] if issubclass(algorithm, OnPolicyLearner) else [])


@each_of(
    *(pytest.param(each, marks=() if each in ONE_OF_EACH_FAMILY else pytest.mark.slow) for each in EVERY_ALGORITHM)
)
def test_a_solved_game_stays_solved(algorithm):
    report = check_algorithm(algorithm, SETTINGS.get(algorithm), checks=[LONG_CHECK], verbose=False)
    assert report.passed == [LONG_CHECK], report
