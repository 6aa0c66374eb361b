"""What a class gets by deriving from one of the two learner bases."""

import pytest

from sb3_marl.extend import OffPolicyLearner, OnPolicyLearner


@pytest.mark.parametrize("base", [OffPolicyLearner, OnPolicyLearner])
def test_a_new_algorithm_is_named_after_its_class(base):
    assert type("Mine", (base,), {}).algorithm_name == "Mine"
