"""The algorithms, and the registry that the command line, ``load`` and the conformance tests read. Internal."""

from typing import Any

import torch as th

from sb3_marl.algorithms.ddpg.counterfactual import CounterfactualMADDPG
from sb3_marl.algorithms.ddpg.gasil import GASIL
from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.algorithms.ddpg.variants import IDDPG, ITD3, MATD3
from sb3_marl.base.checkpoints import SavableAlgorithm
from sb3_marl.checks import suggest
from sb3_marl.storage.archive import CheckpointError, File, read_archive

ALGORITHMS: dict[str, type[SavableAlgorithm]] = {
    algorithm.algorithm_name.lower(): algorithm
    for algorithm in (MADDPG, MATD3, IDDPG, ITD3, CounterfactualMADDPG, GASIL)
}
_ALIASES = {"ddpg": "iddpg"}


def find_algorithm(name: str) -> type[SavableAlgorithm]:
    key = _ALIASES.get(name.lower(), name.lower())
    if key not in ALGORITHMS:
        raise ValueError(f"Unknown algorithm {name!r}. {suggest(name, [*ALGORITHMS, *_ALIASES])}")
    return ALGORITHMS[key]


def load(path: File, env: Any = None, device: th.device | str = "auto", **kwargs: Any) -> Any:
    """Open a checkpoint of any algorithm. The arguments are those of ``MADDPG.load``."""
    with read_archive(path, "checkpoint") as archive:
        name = archive.data["algorithm"]
        if name.lower() not in ALGORITHMS:
            raise CheckpointError(f"it holds a {name} model, which this release does not have. Upgrade sb3_marl")
    return ALGORITHMS[name.lower()].load(path, env, device, **kwargs)
