"""From a sweep's YAML file to its runs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from sb3_marl.algorithms import algorithm_key
from sb3_marl.envs.make import check_env_name
from sb3_marl.experiments.methods import method_of
from sb3_marl.experiments.runs import Run
from sb3_marl.experiments.settings_files import checked_run
from sb3_marl.utils.validation import check_count, check_keys
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo.settings import plain_settings, setting_label, with_changes

MAX_RUNS = 10_000
#: The limit for the settings of a block's runs, together. Every run holds its own copy.
_MAX_CHARACTERS = 20_000_000
_KEYS = ("algos", "envs", "seeds", "settings", "grid", "name")


def read_sweep(path: str | Path, on_this_machine: bool) -> list[Run]:
    """Every run of the file, once, checked as far as that needs no env.

    :param on_this_machine: whether the envs that need a package of the user's must be found here.
    """
    content = read_yaml(path)
    blocks = content if isinstance(content, list) and content else [content]
    runs: dict[str, Run] = {}
    variants: dict[str, str] = {}
    for number, block in enumerate(blocks, 1):
        try:
            for run in _runs_of(block, MAX_RUNS - len(runs), on_this_machine):
                # Equal settings in two blocks are one thing, under its first name.
                variant = variants.setdefault(replace(run, seed=0).identity(), run.variant)
                runs.setdefault(run.identity(), replace(run, variant=variant))
        except (ValueError, TypeError) as error:
            place = f"{path}, block {number}" if len(blocks) > 1 else path
            raise ValueError(f"{place}: {error}") from None

    identities: dict[tuple[str, str, str], str] = {}
    for run in runs.values():
        identity = replace(run, seed=0).identity()
        if identities.setdefault((run.algo, run.env, run.variant), identity) != identity:
            raise ValueError(f"{path} gives {run.algo} on {run.env} different settings. Give each block its own name.")
    return list(runs.values())


def _runs_of(block: object, most_runs: int, on_this_machine: bool) -> Iterator[Run]:
    if not isinstance(block, Mapping):
        raise ValueError(f"A sweep is lines such as 'algos: [maddpg]', or a list of such blocks, and not {block!r}.")
    check_keys("A sweep", block, _KEYS)
    algos = [str(algo) for algo in _listed("algos", block.get("algos"))]
    envs = [str(env) for env in _listed("envs", block.get("envs"))]
    seeds = _listed("seeds", block.get("seeds"))
    name = str(block.get("name") or "")
    settings = block.get("settings") or {}
    grid = block.get("grid") or {}
    if not (isinstance(grid, Mapping) and all(isinstance(values, list) and values for values in grid.values())):
        raise ValueError(f"grid must give a list of values for each setting, such as gamma: [0.9, 0.95], not {grid!r}.")

    n_runs = len(algos) * len(envs) * len(seeds) * math.prod(len(values) for values in grid.values())
    if n_runs > most_runs:
        raise ValueError(f"It has more runs than the limit of {MAX_RUNS:,}. Split it, or use sb3-marl tune.")
    longest_point = [max(map(repr, values), key=len) for values in grid.values()]
    if n_runs * len(repr([name, settings, longest_point])) > _MAX_CHARACTERS:
        raise ValueError(f"The settings of its runs add up to more than {_MAX_CHARACTERS:,} characters. Split it.")

    for env, algo in product(envs, algos):
        if on_this_machine or ":" not in env:
            check_env_name(env)
        bases: dict[str, dict[str, Any]] = {}
        for values in product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            # A grid may vary a league's algorithm, and with it the tuned settings that apply.
            choice = str(point.get("algorithm"))
            if choice not in bases:
                tuned = method_of(algo).tuned_settings(env, plain_settings(settings, "settings") | point)
                bases[choice] = with_changes(tuned, settings, "settings")
            labels = [setting_label(key, value) for key, value in point.items()]
            variant = " ".join([name, *labels]).strip()
            run = checked_run(algorithm_key(algo), env, with_changes(bases[choice], point, "grid"), variant)
            for seed in seeds:
                yield replace(run, seed=check_count("A seed", seed, 0))


def _listed(key: str, value: object) -> list[Any]:
    if key == "seeds" and not isinstance(value, list):  # A lone 5 could mean that seed, or five of them.
        raise ValueError(f"seeds must be a list such as [0, 1, 2], not {value!r}.")
    if not value or isinstance(value, Mapping):
        raise ValueError(f"{key} must list at least one, and is {value!r}.")
    return value if isinstance(value, list) else [value]
