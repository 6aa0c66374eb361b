"""The algorithms, and the registry that the command line, ``load`` and the conformance tests read. Internal."""

import importlib
import inspect
import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch as th

from sb3_marl.algorithms.ddpg.counterfactual import CounterfactualMADDPG
from sb3_marl.algorithms.ddpg.gasil import GASIL
from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.algorithms.ddpg.variants import IDDPG, ITD3, MATD3
from sb3_marl.algorithms.dqn.idqn import IDQN, QMIX, VDN
from sb3_marl.algorithms.iql.iql import ImplicitQLearning
from sb3_marl.algorithms.ppo.happo import HAPPO
from sb3_marl.algorithms.ppo.mappo import IPPO, MAPPO
from sb3_marl.algorithms.sac.masac import ISAC, MASAC
from sb3_marl.backends.distributed.files import checkpoint_for
from sb3_marl.sb3_files.reader import is_sb3_file, read_sb3_model
from sb3_marl.storage.archive import CheckpointError, File, read_archive
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.subclasses.classes import find_subclass, missing_class
from sb3_marl.utils.public_names import import_public_names
from sb3_marl.utils.validation import check_keys, suggest

_FAMILIES = (
    (MADDPG, MATD3, IDDPG, ITD3, CounterfactualMADDPG, GASIL),
    (MASAC, ISAC),
    (IDQN, VDN, QMIX),
    (ImplicitQLearning,),
    (MAPPO, IPPO, HAPPO),
)
ALGORITHMS: dict[str, type[MultiAgentAlgorithm]] = {
    algorithm.algorithm_name.lower(): algorithm for family in _FAMILIES for algorithm in family
}
ALIASES = {"ddpg": "iddpg"}
#: What ``sb3-marl train`` takes in place of a name, to let ``recommend`` choose.
AUTO = "auto"
#: The classes that hold several algorithms, by their names in checkpoints. They add themselves, from a layer above.
CONTESTS: dict[str, Any] = {}
#: The entry-point group in which an installed package lists its algorithms.
ENTRY_POINT_GROUP = "sb3_marl.algorithms"

_Algorithm = TypeVar("_Algorithm", bound=type[MultiAgentAlgorithm])
#: Users' algorithms, by name. ``ALGORITHMS`` holds only the package's own.
_registered: dict[str, type[MultiAgentAlgorithm]] = {}


def register_algorithm(cls: _Algorithm, name: str | None = None) -> _Algorithm:
    """Give an algorithm a name that ``--algo`` and sweep files take, in this process. It also serves as a decorator.

    Other processes, such as a sweep's workers, find it as ``module:Class``, or through an entry point in the group
    ``sb3_marl.algorithms``.

    :param cls: a subclass of ``OffPolicyLearner``, of ``OnPolicyLearner`` or of one of the package's algorithms.
    :param name: letters, digits, ``_`` and ``-``, in any case. By default it is the name of the class.
    :return: ``cls``.
    """
    check_algorithm_class(cls, "register_algorithm's cls")
    name = cls.__name__ if name is None else name
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name, re.ASCII)):
        raise ValueError(f"An algorithm's name is also a folder's, so use letters, digits, _ and -, and not {name!r}.")
    key = algorithm_key(name)
    holder = ALGORITHMS.get(key) or _registered.get(key)
    # A notebook cell that runs again makes a new class with the same path.
    if holder is not None and _path_of(holder) != _path_of(cls):
        raise ValueError(f"The name {key!r} is taken by {_path_of(holder)}. Pass another as name.")
    _registered[key] = cls
    return cls


def algorithm_key(name: str) -> str:
    """One name for each algorithm, so that its runs share a folder. An unknown name is refused later."""
    if ":" in name:  # The case of ``module:Class`` matters.
        return name
    return ALIASES.get(name.lower(), name.lower())


def find_algorithm(name: str) -> type[MultiAgentAlgorithm]:
    """The package's or a registered algorithm, or one that ``module:Class`` or an entry point names.

    The last two import code, so never pass a name that was read from a checkpoint.
    """
    if ":" in name:
        return _imported(name, f"The algorithm {name!r}")
    key = algorithm_key(name)
    known = {**_registered, **ALGORITHMS}
    if key in known:
        return known[key]
    installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if key in installed:
        entry = installed[key]
        return _imported(f"{entry.module}:{entry.attr}", f"The entry point {name!r} ({entry.value})")
    if key == AUTO:
        raise ValueError("Only sb3-marl train takes 'auto'. Here, name the algorithm that it chose, or any other.")
    raise ValueError(
        f"Unknown algorithm {name!r}. {suggest(name, [*known, *ALIASES, *installed])} "
        "For one of your own, write 'module:Class'."
    )


def check_algorithm_class(cls: object, subject: str) -> None:
    """:param subject: what an error calls ``cls``."""
    if isinstance(cls, MultiAgentAlgorithm):
        raise ValueError(f"{subject} must be a class, such as {type(cls).__name__}, and not a model of that class.")
    if not (isinstance(cls, type) and issubclass(cls, MultiAgentAlgorithm)):
        raise ValueError(
            f"{subject} must be a subclass of OffPolicyLearner or OnPolicyLearner from sb3_marl.extend, or of one of "
            f"the package's algorithms, not {cls!r}."
        )
    if inspect.isabstract(cls):
        raise ValueError(f"{subject} is not complete. Write its {' and '.join(sorted(cls.__abstractmethods__))}.")


def _imported(path: str, subject: str) -> type[MultiAgentAlgorithm]:
    module_name, _, class_name = path.rpartition(":")
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise ValueError(
            f"{subject} must name a module as an import does, and not a file. "
            "For the class Mine in folder/file.py, write 'folder.file:Mine'."
        )
    try:
        found: Any = importlib.import_module(module_name)
    except ImportError as error:
        raise ValueError(
            f"{subject} needs the module {module_name!r}, which failed to import ({error}). "
            "Install it, or put its folder on PYTHONPATH."
        ) from error
    for part in class_name.split("."):
        if not hasattr(found, part):
            classes = [name for name, value in vars(found).items() if inspect.isclass(value)]
            raise ValueError(f"{subject} does not exist: {module_name} has no {part!r}. {suggest(part, classes)}")
        found = getattr(found, part)
    check_algorithm_class(found, subject)
    return found


def _path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def load(path: File, env: Any = None, device: th.device | str = "auto", **kwargs: Any) -> Any:
    """Open a checkpoint of any algorithm, with the arguments of ``MADDPG.load``; or one of SB3, or a run's folder.

    A file of SB3 gives an ``SB3Model``. It takes ``custom_objects``, and ``vec_normalize``: the path of its statistics
    if they are not in its RL Zoo folder. With an ``env``, one of DDPG or TD3 gives our ``DDPG`` or ``ITD3``.
    """
    path = checkpoint_for(path, device, kwargs)
    if is_sb3_file(path):
        reading = {name: kwargs[name] for name in ("custom_objects", "vec_normalize") if name in kwargs}
        model = read_sb3_model(path, device, **reading)[0]
        if env is not None:
            return (ITD3 if model.algorithm_name == "TD3" else IDDPG).load(path, env, device, **kwargs)
        check_keys("Without an env, load of an SB3 file", kwargs, ("custom_objects", "vec_normalize"))
        return model
    import_public_names()  # The contests are among them.
    with read_archive(path, "checkpoint") as archive:
        algorithm = CONTESTS.get(archive.data["algorithm"]) or _class_of(archive.data)
    return algorithm.load(path, env, device, **kwargs)


def _class_of(data: Mapping[str, Any]) -> type[MultiAgentAlgorithm]:
    if "subclass" in data:
        subclass = find_subclass(MultiAgentAlgorithm, data)
        if subclass is None:
            raise CheckpointError(f"{missing_class(data)}. Import that class first")
        return subclass
    name = data["algorithm"]
    if name.lower() not in ALGORITHMS:
        raise CheckpointError(
            f"it holds a {name} model, which this release does not have. Upgrade sb3_marl, or use that class's own load"
        )
    return ALGORITHMS[name.lower()]
