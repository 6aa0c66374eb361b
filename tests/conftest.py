"""Settings of the test process, and the fixtures that build and train small models."""

import gc
import os

import pytest
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import MADDPG, make_vec_env
from sb3_marl.extend import OnPolicyLearner

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# Tiny networks only lose time to threads, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)
# No test reaches a real service, and their clients send no telemetry. They read these when they are imported.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_AGENT_HINT="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    # W&B's monitor of the machine would otherwise be free to ask a cloud's metadata server.
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
)

#: The files with the longest single tests, longest first.
SLOW_FILES = (
    "tests/test_install.py",
    "tests/distributed/",
    "tests/test_process.py",
    "tests/conformance/",
    "tests/test_docs.py",
    "tests/envs/test_jaxmarl.py",  # In the same process, it reuses what JAX has compiled for the docs.
    "tests/tasks/test_smax_twin.py",  # These two import JAX too.
    "tests/tasks/test_overcooked_twin.py",
    "tests/runs/test_resume.py",
    "tests/learner/test_compile.py",
    "tests/learner/test_memory.py",
    "tests/learner/test_known_answers.py",
)


def pytest_collection_modifyitems(items):
    """Run slow tests first. An idle process takes over the end of the other's queue, so both then finish together."""

    def rank(item):
        return next((index for index, path in enumerate(SLOW_FILES) if item.nodeid.startswith(path)), len(SLOW_FILES))

    items.sort(key=rank)


def pytest_collection_finish():
    """The garbage collector need not walk the imported modules and the tests again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def quick_compiling():
    """These runs are too short to win back the time that JAX spends on optimising."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def algorithm():
    """The class that ``make_model`` and ``solve`` build. The marks of ``tests/families.py`` choose others."""
    return MADDPG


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
def solve(make_model):
    """Trains on a tiny game, with settings that need few updates."""

    def train(env, updates=150, replay=None, rollout=None, **settings):
        venv = make_vec_env(env, 8) if callable(env) else env
        rounds = {"gradient_steps": 3, "learning_starts": 160, "tau": 0.5}
        model = make_model(
            venv,
            replay=rounds | (replay or {}),
            rollout={"n_steps": 4, "n_epochs": 10, **(rollout or {})},
            **{"learning_rate": LinearSchedule(0.012, 0, 1), "batch_size": 128, "policy_kwargs": {"net_arch": [32]}}
            | settings,
        )
        return model.learn(160 + updates * venv.num_envs // 3, log_interval=None)

    return train
