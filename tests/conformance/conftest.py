"""Every algorithm in the registry runs this whole suite, except for tests whose ``only`` mark leaves it out.

The variants that only change some defaults, and the two extensions of MADDPG, run all of it under ``--all-variants``,
and otherwise the tests that are marked ``every_variant``.
"""

import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import GASIL, IDQN, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.extend import OnPolicyLearner
from tests import games

KINDS = {
    "off-policy": lambda algorithm: not issubclass(algorithm, OnPolicyLearner),
    "on-policy": lambda algorithm: issubclass(algorithm, OnPolicyLearner),
    "continuous": lambda algorithm: not issubclass(algorithm, IDQN),
    "with critics": lambda algorithm: not issubclass(algorithm, IDQN),
    "Q-learning": lambda algorithm: issubclass(algorithm, IDQN),
    "without GASIL": lambda algorithm: algorithm is not GASIL,
}
VARIANTS = ("matd3", "iddpg", "itd3", "isac", "vdn", "ippo", "happo")
#: They share MADDPG's loop, are slow, and have tests of their own.
EXTENSIONS = ("counterfactualmaddpg", "gasil")


def pytest_generate_tests(metafunc):
    if "algorithm" in metafunc.fixturenames:
        kinds = [kind for mark in metafunc.definition.iter_markers("only") for kind in mark.args]
        names = [name for name, algorithm in ALGORITHMS.items() if all(KINDS[kind](algorithm) for kind in kinds)]
        if not (metafunc.config.getoption("all_variants") or metafunc.definition.get_closest_marker("every_variant")):
            names = [name for name in names if name not in VARIANTS + EXTENSIONS]
        metafunc.parametrize("algorithm", names, indirect=True)


@pytest.fixture
def algorithm(request, monkeypatch):
    if issubclass(ALGORITHMS[request.param], IDQN):
        monkeypatch.setattr(games, "DEFAULT_ACTION", games.THREE_LEVELS)
    return ALGORITHMS[request.param]


@pytest.fixture
def make_model(algorithm):
    """Builds the algorithm small, so that a few dozen steps include updates.

    ``replay`` and ``rollout`` hold settings for off-policy and for on-policy algorithms alone.
    """

    def make(env, policy="MlpPolicy", policy_kwargs=None, replay=None, rollout=None, **settings):
        if issubclass(algorithm, OnPolicyLearner):
            own = {"n_steps": 6, "n_epochs": 1, **(rollout or {})}
        else:
            own = {"buffer_size": 5000, "learning_starts": 10, **(replay or {})}
        settings = {"batch_size": 16, "seed": 0, "device": "cpu"} | own | settings
        return algorithm(policy, env, policy_kwargs={"net_arch": [16, 16], **(policy_kwargs or {})}, **settings)

    return make


@pytest.fixture
def solve(make_model, algorithm):
    """Trains on a tiny game, with settings that need few updates."""

    def train(env, updates=150, replay=None, rollout=None, **settings):
        venv = make_vec_env(env, 8) if callable(env) else env
        # A round of GASIL holds three updates.
        rounds = {"gradient_steps": 1 if algorithm is GASIL else 3, "learning_starts": 160, "tau": 0.5}
        model = make_model(
            venv,
            replay=rounds | (replay or {}),
            rollout={"n_steps": 4, "n_epochs": 10, **(rollout or {})},
            **{"learning_rate": LinearSchedule(0.012, 0, 1), "batch_size": 128, "policy_kwargs": {"net_arch": [32]}}
            | settings,
        )
        return model.learn(160 + updates * venv.num_envs // 3, log_interval=None)

    return train
