"""Algorithms from outside the package. Only the user may cause one to be imported, and never a run's folder."""

import importlib
import shlex
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points

from sb3_marl.algorithms import ALGORITHMS, ENTRY_POINT_GROUP, algorithm_key, find_algorithm
from sb3_marl.training.algorithm import MultiAgentAlgorithm


def import_path(algo: str) -> str | None:
    """The ``module:Class`` that finding this algorithm imports. None for a built-in, registered or unknown name."""
    if ":" in algo:
        return algo
    key = algorithm_key(algo)
    if key in ALGORITHMS:
        return None
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name.lower() == key:
            return f"{entry.module}:{entry.attr}"
    return None


def check_imported(algos: Iterable[str]) -> None:
    """Refuse the names from a run's folder, if finding their algorithms would import anything."""
    for algo in algos:
        path = import_path(algo)
        if path is None:
            continue
        module_name, _, class_path = path.rpartition(":")
        found: object = sys.modules.get(module_name)
        for name in class_path.split("."):
            # Unlike getattr, this cannot make a package import a part of itself on demand.
            found = getattr(found, "__dict__", {}).get(name)
        if found is None:
            raise ValueError(
                f"This run's algorithm is {algo!r}, which imports code. If you trust it, add "
                f"--import {shlex.quote(module_name)}."
            )


def import_named(algo: str | None) -> None:
    """Import the algorithm that the user has given as ``--algo``, if it is one from outside."""
    if algo is not None and import_path(algo) is not None:
        find_algorithm(algo)


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ValueError(
                f"--import {name} failed ({error}). Name a module as an import does, and install it or put its folder "
                "on PYTHONPATH."
            ) from error


def registered_among(algos: Iterable[str]) -> dict[str, type[MultiAgentAlgorithm]]:
    """Those of these algorithms that only ``register_algorithm`` has made known."""
    names = [algo for algo in algos if algorithm_key(algo) not in ALGORITHMS and import_path(algo) is None]
    return {name: find_algorithm(name) for name in names}


def modules_of(algos: Iterable[str]) -> list[str]:
    """What another command must import to find these algorithms."""
    modules = set()
    for algo in algos:
        path = import_path(algo)
        modules.add(find_algorithm(algo).__module__ if path is None else path.rpartition(":")[0])
    return sorted(module for module in modules if module.partition(".")[0] not in ("sb3_marl", "__main__"))
