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
    #: The algorithm, the env, and what a sweep has called the runs, which may be empty.
    names: tuple[str, str, str]
    settings: dict[str, Any]
    finished: bool

    @classmethod
    def of(cls, runs: list[RunFolder], finished: bool) -> "_Pool":
        arguments = runs[0].arguments()
        variant = next(filter(None, (str(run.arguments().get("variant", "")) for run in runs)), "")
        settings = {key: value for key, value in runs[0].settings().items() if value != {}}
        return cls(runs, (arguments["algo"], arguments["env"], variant), settings, finished)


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
    # By the settings and by whether the runs are finished, and then by seed.
    groups: dict[tuple[str, bool], dict[str, RunFolder]] = {}
    for folder in dict.fromkeys(folders):
        arguments = folder.arguments()
        identity = fingerprint([arguments["algo"], arguments["env"]], folder.settings())
        by_seed = groups.setdefault((identity, folder.is_finished()), {})
        seed = str(arguments["seed"])
        if seed in by_seed:
            print(f"Leaving out {by_seed[seed].path}, because {folder.path} repeats its seed.", file=sys.stderr)
        by_seed[seed] = folder

    pools = [_Pool.of(list(by_seed.values()), finished) for (_, finished), by_seed in groups.items()]
    variants: dict[RunFolder, str] = {}
    for pool in pools:
        namesakes = [other.settings for other in pools if other.names == pool.names]
        words = [pool.names[-1], differences(pool.settings, namesakes), "" if pool.finished else "unfinished"]
        variants |= dict.fromkeys(pool.runs, " ".join(filter(None, words)))
    return {folder: variants[folder] for folder in folders if folder in variants}


def differences(settings: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> str:
    """A label such as ``N=5 gamma=default``, of the settings in which these differ from any of the others."""
    keys = {key for other in others for key in (*other, *settings) if other.get(key) != settings.get(key)}
    return " ".join(setting_label(key, settings.get(key, "default")) for key in sorted(keys))
