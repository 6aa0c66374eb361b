"""Every algorithm in the registry runs this whole suite."""

import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import make_vec_env
from sb3_marl.algorithms import ALGORITHMS

SMALL = {
    "buffer_size": 5000,
    "learning_starts": 10,
    "batch_size": 16,
    "seed": 0,
    "device": "cpu",
}


@pytest.fixture(params=ALGORITHMS.values(), ids=list(ALGORITHMS))
def algorithm(request):
    return request.param


@pytest.fixture
def make_model(algorithm):
    """Builds the algorithm small, so that a few dozen steps include updates."""

    def make(env, policy="MlpPolicy", policy_kwargs=None, **settings):
        return algorithm(policy, env, policy_kwargs={"net_arch": [16, 16], **(policy_kwargs or {})}, **SMALL | settings)

    return make


@pytest.fixture
def solve(make_model):
    """Trains on a tiny game, with settings that need few updates."""

    def train(env, updates=150, **settings):
        quick = {
            "learning_rate": LinearSchedule(0.012, 0.0, 1.0),
            "tau": 0.5,
            "batch_size": 128,
            "learning_starts": 160,
            "policy_kwargs": {"net_arch": [32]},
            "gradient_steps": 3,
        }
        venv = make_vec_env(env, 8) if callable(env) else env
        model = make_model(venv, **quick | settings).learn(160)
        return model.learn(updates * venv.num_envs // 3, log_interval=None, reset_num_timesteps=False)

    return train
