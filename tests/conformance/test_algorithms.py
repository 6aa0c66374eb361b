"""The conformance suite: every check of ``check_algorithm``, on every algorithm in the registry and on the examples.

``tests/extend/test_checker.py`` shows that each check can fail.
"""

from examples.facmac import FACMAC
from examples.pqn import PQN
from sb3_marl import GASIL
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner, check_algorithm
from tests.families import each_of

#: Each of GASIL's gradient steps is a round of three updates.
SETTINGS = {GASIL: {"gradient_steps": 2}}


@each_of(*ALGORITHMS.values(), FACMAC, PQN)
def test_every_check_passes(algorithm):
    report = check_algorithm(algorithm, SETTINGS.get(algorithm), verbose=False)
    assert not report.errors, report
    assert list(report.skipped) == (["discounts", "priorities"] if issubclass(algorithm, OnPolicyLearner) else [])
