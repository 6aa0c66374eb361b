"""What a library could change about its process, and the calls that must leave all of it as they found it.

``python -m tests.process_state`` makes those calls. After other tests, a leak would be there already.
"""

import gc
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from contextlib import contextmanager

import numpy as np
import psutil
import setuptools  # noqa: F401  (Inductor imports it, and it adds to the import path.)
import torch as th
from gymnasium.spaces import Discrete
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config

#: torch sets this for its own use, when it loads a kernel.
TORCHS_OWN_VARIABLES = {"_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"}


def work_as_dask_does(job):
    from sb3_marl.experiments import cluster  # Only now, since importing the package must change nothing either.

    cluster._work(job, "topic", 0)


def settings():
    return {
        "environment": {name: value for name, value in os.environ.items() if name not in TORCHS_OWN_VARIABLES},
        "working folder": os.getcwd(),
        "import path": list(sys.path),
        "main module": sys.modules["__main__"],
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "Python's hooks": (sys.excepthook, sys.gettrace(), sys.getprofile(), warnings.showwarning),
        "recursion limit": sys.getrecursionlimit(),
        "garbage collector": (gc.isenabled(), gc.get_threshold()),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "warning filters": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "is a daemon": multiprocessing.current_process().daemon,
        "NumPy": (np.geterr(), np.get_printoptions()),
        "torch's threads": (th.get_num_threads(), th.get_num_interop_threads()),
        "torch's defaults": (th.get_default_dtype(), th.get_default_device(), th.get_float32_matmul_precision()),
        "torch's modes": (th.is_grad_enabled(), th.is_anomaly_enabled(), th.autograd.is_multithreading_enabled()),
        "torch's kernels": (th.are_deterministic_algorithms_enabled(), th.backends.mkldnn.enabled),
        "denormal numbers": bool(th.tensor([1e-40]) * 1.0),
        "checks of distributions": th.distributions.Distribution._validate_args,
        "nn.Module": dict(vars(th.nn.Module)),
        "Dynamo": dynamo_config.get_config_copy(),
        "Inductor": inductor_config.get_config_copy(),
    }


def generators():
    return {
        "Python's generator": random.getstate(),
        "NumPy's generator": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch's generator": th.get_rng_state().tolist(),
    }


def helpers():
    return {"threads": set(threading.enumerate()), "processes": multiprocessing.active_children()}


@contextmanager
def unchanged(call, *readers):
    before = {subject: value for read in readers for subject, value in read().items()}
    yield
    after = {subject: value for read in readers for subject, value in read().items()}
    changes = [
        f"{subject}: {old!r:.2000} to {after[subject]!r:.2000}"
        for subject, old in before.items()
        if old != after[subject]
    ]
    assert not changes, "\n".join([f"{call} has changed the process.", *changes])


def megabytes_kept():
    """Of 256 MB that the program frees, in blocks of an ordinary size."""
    start = psutil.Process().memory_info().rss
    arrays = [np.ones(10**6) for _ in range(32)]
    del arrays
    return (psutil.Process().memory_info().rss - start) // 10**6


def make_calls(folder):
    # What their own imports do is no concern of ours.
    import pettingzoo  # noqa: F401
    import stable_baselines3  # noqa: F401

    with unchanged("The import", settings, generators, helpers):
        import sb3_marl
        from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations

        # Names are imported on their first use, and this file must open although League is still unused.
        sb3_marl.zoo.load("league", "connect_four")
        for name in sb3_marl.__all__:
            getattr(sb3_marl, name)
    from tests.games import Game, team
    from tests.helpers.backends import without_kernels

    def spread():
        return sb3_marl.make_vec_env("batched/simple_spread", 2, seed=0, env_kwargs={"max_cycles": 4})

    tiny = {"policy_kwargs": {"net_arch": [2]}, "seed": 0}
    rollout = tiny | {"n_steps": 4, "n_epochs": 1}
    replay = tiny | {"learning_starts": 8, "buffer_size": 20, "gradient_steps": 1}
    crowd = Game(team(*range(256), action=Discrete(2)))
    # As in SB3, a seed goes to the global generators, and new networks draw from them.
    with unchanged("Building", settings, helpers):
        demonstrations = record_demonstrations("random", spread(), 2, seed=0)
        models = [
            sb3_marl.MAPPO("MlpPolicy", spread(), **rollout),
            sb3_marl.MADDPG(
                "MlpPolicy", GAILRewardWrapper(spread(), demonstrations, batch_size=4, cloning_steps=1), **replay
            ),
            sb3_marl.IDQN("MlpPolicy", crowd, policy_groups="shared", **replay),
            sb3_marl.League(sb3_marl.IPPO, "batched/tictactoe", **rollout),
        ]
        compiled = sb3_marl.IPPO("MlpPolicy", Game(team("a")), compile=True, **rollout)
    for model in models:
        with unchanged(f"{type(model).__name__}'s learn, save or load", settings, generators, helpers):
            model.learn(10).save(f"{folder}/model")
            sb3_marl.load(f"{folder}/model")
    with (
        unchanged("Tracing", settings, generators, helpers),
        without_kernels(),
    ):
        compiled.learn(4)
    with unchanged("Cloning or evaluating", settings, generators, helpers):
        behavior_cloning(models[0], demonstrations, gradient_steps=1)
        sb3_marl.evaluate_agents(models[0], spread(), 2, deterministic=False, seed=0)
    assert megabytes_kept() < 100


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_calls(scratch)
