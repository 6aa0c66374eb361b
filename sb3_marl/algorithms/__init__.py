"""The algorithms, and the registry that the command line, ``load`` and the conformance tests read. Internal."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_marl.algorithms.ddpg.counterfactual import CounterfactualMADDPG
from sb3_marl.algorithms.ddpg.gasil import GASIL
from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.algorithms.ddpg.variants import IDDPG, ITD3, MATD3
from sb3_marl.algorithms.dqn.idqn import IDQN, QMIX, VDN
from sb3_marl.algorithms.ppo.mappo import IPPO, MAPPO
from sb3_marl.algorithms.sac.masac import ISAC, MASAC
from sb3_marl.storage.archive import CheckpointError, File, read_archive
from sb3_marl.storage.sb3.reader import is_sb3_file, read_sb3_model
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.checkpoints import find_subclass, missing_class
from sb3_marl.utils.validation import check_keys, suggest

_FAMILIES = (MADDPG, MATD3, IDDPG, ITD3, CounterfactualMADDPG, GASIL), (MASAC, ISAC), (IDQN, VDN, QMIX), (MAPPO, IPPO)
ALGORITHMS: dict[str, type[MultiAgentAlgorithm]] = {
    algorithm.algorithm_name.lower(): algorithm for family in _FAMILIES for algorithm in family
}
ALIASES = {"ddpg": "iddpg"}


def algorithm_key(name: str) -> str:
    """One name for each algorithm, so that its runs share a folder. An unknown name is refused later."""
    return ALIASES.get(name.lower(), name.lower())


def find_algorithm(name: str) -> type[MultiAgentAlgorithm]:
    if (key := algorithm_key(name)) not in ALGORITHMS:
        raise ValueError(f"Unknown algorithm {name!r}. {suggest(name, [*ALGORITHMS, *ALIASES])}")
    return ALGORITHMS[key]


def load(path: File, env: Any = None, device: th.device | str = "auto", **kwargs: Any) -> Any:
    """Open a checkpoint of any algorithm, with the arguments of ``MADDPG.load``; or one of SB3, or a run's folder.

    A file of SB3 gives an ``SB3Model``. It takes ``custom_objects``, and ``vec_normalize``: the path of its statistics
    if they are not in its RL Zoo folder. With an ``env``, one of DDPG or TD3 gives our ``DDPG`` or ``ITD3``.
    """
    if is_sb3_file(path):
        reading = {name: kwargs[name] for name in ("custom_objects", "vec_normalize") if name in kwargs}
        model = read_sb3_model(path, device, **reading)[0]
        if env is not None:
            return (ITD3 if model.algorithm_name == "TD3" else IDDPG).load(path, env, device, **kwargs)
        check_keys("Without an env, load of an SB3 file", kwargs, ("custom_objects", "vec_normalize"))
        return model
    with read_archive(path, "checkpoint") as archive:
        algorithm = _class_of(archive.data)
    return algorithm.load(path, env, device, **kwargs)


def _class_of(data: Mapping[str, Any]) -> type[MultiAgentAlgorithm]:
    if "subclass" in data:
        subclass = find_subclass(MultiAgentAlgorithm, data)  # type: ignore[type-abstract]
        if subclass is None:
            raise CheckpointError(f"{missing_class(data)}. Import that class first")
        return subclass
    name = data["algorithm"]
    if name.lower() not in ALGORITHMS:
        raise CheckpointError(
            f"it holds a {name} model, which this release does not have. Upgrade sb3_marl, or use that class's own load"
        )
    return ALGORITHMS[name.lower()]
