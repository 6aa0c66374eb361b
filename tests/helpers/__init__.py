"""What many tests use. They reach the package's insides only through the modules beside this one."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.logger import KVWriter, Logger

ROOT = Path(__file__).parents[2]
ONE = np.ones(1, np.float32)


def weights(model):
    return {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}


def same_weights(first, second):
    first, second = (w if isinstance(w, dict) else weights(w) for w in (first, second))
    return first.keys() == second.keys() and all(th.equal(first[name], second[name]) for name in first)


def finite(model):
    return all(tensor.isfinite().all() for tensor in weights(model).values())


def act(model, observations, **options):
    return model.predict(observations, deterministic=True, **options)[0]


def values_of(model, observations, actions=None):
    """Action values, by default of the model's own choice; or an on-policy model's state values."""
    if hasattr(model, "q_values"):
        return model.q_values(observations, actions or act(model, observations))
    return model.predict_with_values(observations)[1]


def capture_logs(model):
    """A dict that holds the latest logged value of each key."""
    latest = {}

    class Writer(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            latest.update(key_values)

    model.set_logger(Logger(None, [Writer()]))
    return latest


def rewrite(source, target, data=None, members=None, claimed_sizes=None):
    """Copy a checkpoint, with entries of its JSON, whole members, or the sizes in its directory changed."""
    with zipfile.ZipFile(source) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    contents["data"] = json.dumps(json.loads(contents["data"]) | (data or {}))
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in (contents | (members or {})).items():
            archive.writestr(name, content)
        for name, size in (claimed_sizes or {}).items():
            archive.getinfo(name).file_size = size
    return target


def run_python(*arguments, cwd=ROOT, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
