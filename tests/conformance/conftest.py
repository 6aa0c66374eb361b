"""Every algorithm in the registry runs this whole suite."""

import pytest

from sb3_marl.algorithms import ALGORITHMS


@pytest.fixture(params=ALGORITHMS.values(), ids=list(ALGORITHMS))
def algorithm(request):
    return request.param


@pytest.fixture
def make_model(algorithm):
    """Builds the algorithm small, so that a few dozen steps include updates."""

    def make(env, policy="MlpPolicy", policy_kwargs=None, **settings):
        small = {"buffer_size": 2000, "learning_starts": 10, "batch_size": 16, "seed": 0, "device": "cpu"}
        return algorithm(policy, env, policy_kwargs={"net_arch": [16, 16], **(policy_kwargs or {})}, **small | settings)

    return make
