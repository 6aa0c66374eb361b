"""The algorithms, and the registry that the command line, ``load`` and the conformance tests read. Internal."""

from typing import Any

import torch as th

from sb3_marl.algorithms.ddpg.counterfactual import CounterfactualMADDPG
from sb3_marl.algorithms.ddpg.gasil import GASIL
from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.algorithms.ddpg.variants import IDDPG, ITD3, MATD3
from sb3_marl.algorithms.dqn.idqn import IDQN, QMIX, VDN
from sb3_marl.algorithms.ppo.mappo import IPPO, MAPPO
from sb3_marl.algorithms.sac.masac import ISAC, MASAC
from sb3_marl.base.checkpoints import SavableAlgorithm
from sb3_marl.checks import suggest
from sb3_marl.storage.archive import CheckpointError, File, read_archive

_FAMILIES = (MADDPG, MATD3, IDDPG, ITD3, CounterfactualMADDPG, GASIL), (MASAC, ISAC), (IDQN, VDN, QMIX), (MAPPO, IPPO)
ALGORITHMS: dict[str, type[SavableAlgorithm]] = {
    algorithm.algorithm_name.lower(): algorithm for family in _FAMILIES for algorithm in family
}
ALIASES = {"ddpg": "iddpg"}


def find_algorithm(name: str) -> type[SavableAlgorithm]:
    key = ALIASES.get(name.lower(), name.lower())
    if key not in ALGORITHMS:
        raise ValueError(f"Unknown algorithm {name!r}. {suggest(name, [*ALGORITHMS, *ALIASES])}")
    return ALGORITHMS[key]


def load(path: File, env: Any = None, device: th.device | str = "auto", **kwargs: Any) -> Any:
    """Open a checkpoint of any algorithm. The arguments are those of ``MADDPG.load``."""
    with read_archive(path, "checkpoint") as archive:
        name = archive.data["algorithm"]
        if name.lower() not in ALGORITHMS:
            raise CheckpointError(f"it holds a {name} model, which this release does not have. Upgrade sb3_marl")
    return ALGORITHMS[name.lower()].load(path, env, device, **kwargs)
