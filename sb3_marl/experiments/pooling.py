"""Groups the runs that differ only in their seeds, and names each group by its settings."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sb3_marl.algorithms import algorithm_key
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.zoo.settings import fingerprint, setting_label
from sb3_marl.zoo.teams import task_name


class _Pool(NamedTuple):
    """Runs that differ only in their seeds."""

    runs: list[RunFolder]
    algo: str
    env: str
    #: What a sweep has called them, if anything.
    name: str
    settings: dict[str, Any]
    finished: bool


def runs_within(path: str, algo: str | None, env: str | None) -> list[RunFolder]:
    """The run in this folder, or those of this algorithm and env below it. An mpe2 id also means its batched task."""
    run = RunFolder.at(path)
    if run is not None:
        return [run]
    folders = RunFolder.within(path)
    if not folders:
        raise ValueError(f"{path} holds no runs. Their folders look like logs/maddpg/ENV_1.")
    chosen = []
    for folder in folders:
        arguments = folder.arguments()
        same_algo = not algo or algorithm_key(algo) == algorithm_key(str(arguments["algo"]))
        same_env = not env or task_name(env) == task_name(arguments["env"])
        if same_algo and same_env:
            chosen.append(folder)
    if not chosen:
        raise ValueError(f"None of the runs in {path} has that --algo and --env.")
    return chosen


def variants_of(folders: Sequence[RunFolder]) -> dict[RunFolder, str]:
    """A name for each run, which those of one algorithm and env share only if their settings are equal.

    A seed that was run again is no new sample, so only its last run is kept.
    """
    pools = _pools(folders)
    variants = {run: _label(pool, pools) for pool in pools for run in pool.runs}
    return {folder: variants[folder] for folder in folders if folder in variants}


def env_variant(env_kwargs: Mapping[str, Any], all_kwargs: Sequence[Mapping[str, Any]]) -> str:
    """A label of the arguments in which these ``env_kwargs`` differ from others of that env."""
    keys = {key for other in all_kwargs for key in (*other, *env_kwargs) if other.get(key) != env_kwargs.get(key)}
    return " ".join(setting_label(key, env_kwargs.get(key, "default")) for key in sorted(keys))


def _pools(folders: Sequence[RunFolder]) -> list[_Pool]:
    groups: dict[tuple[str, bool], dict[str, RunFolder]] = {}
    for folder in dict.fromkeys(folders):
        arguments = folder.arguments()
        identity = fingerprint([arguments["algo"], arguments["env"]], folder.settings())
        by_seed = groups.setdefault((identity, folder.is_finished()), {})
        seed = str(arguments["seed"])
        if seed in by_seed:
            print(f"Leaving out {by_seed[seed].path}, because {folder.path} repeats its seed.", file=sys.stderr)
        by_seed[seed] = folder

    pools = []
    for (_, finished), by_seed in groups.items():
        runs = list(by_seed.values())
        arguments = runs[0].arguments()
        names = [str(run.arguments().get("variant", "")) for run in runs]
        name = next((name for name in names if name), "")
        settings = {key: value for key, value in runs[0].settings().items() if value != {}}
        pools.append(_Pool(runs, arguments["algo"], arguments["env"], name, settings, finished))
    return pools


def _label(pool: _Pool, pools: Sequence[_Pool]) -> str:
    """The pool's name, with the settings that tell it from others of that algorithm, env and name."""
    differing = set()
    for other in pools:
        if (other.algo, other.env, other.name) == (pool.algo, pool.env, pool.name):
            keys = {*pool.settings, *other.settings}
            differing |= {key for key in keys if other.settings.get(key) != pool.settings.get(key)}
    words = [pool.name] if pool.name else []
    words += [setting_label(key, pool.settings.get(key, "default")) for key in sorted(differing)]
    if not pool.finished:
        words.append("unfinished")
    return " ".join(words)
