"""Which runs are seeds of the same thing, and what that is called."""

import sys
from collections.abc import Sequence

from sb3_marl.algorithms import algorithm_key
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.zoo.settings import fingerprint, setting_label
from sb3_marl.zoo.teams import task_name


def runs_within(path: str, algo: str | None, env: str | None) -> list[RunFolder]:
    """The run in this folder, or those of this algorithm and env below it. An mpe2 id also means its batched task."""
    if folder := RunFolder.at(path):
        return [folder]
    if not (folders := RunFolder.within(path)):
        raise ValueError(f"{path} holds no runs. Their folders look like logs/maddpg/ENV_1.")
    chosen = []
    for folder in folders:
        arguments = folder.arguments()
        same_algo = not algo or algorithm_key(algo) == algorithm_key(str(arguments["algo"]))
        if same_algo and (not env or task_name(env) == task_name(arguments["env"])):
            chosen.append(folder)
    if not chosen:
        raise ValueError(f"None of the runs in {path} has that --algo and --env.")
    return chosen


def variants_of(folders: Sequence[RunFolder]) -> dict[RunFolder, str]:
    """A name for each run, which those of one algorithm and env share only if their settings are equal.

    A seed that was run again is no new sample, so only its last run is kept.
    """
    kinds: dict[tuple[str, bool], dict[str, RunFolder]] = {}
    for folder in dict.fromkeys(folders):
        arguments = folder.arguments()
        kind = fingerprint([arguments["algo"], arguments["env"]], folder.settings()), folder.is_finished()
        if earlier := (by_seed := kinds.setdefault(kind, {})).get(seed := str(arguments["seed"])):
            print(f"Leaving out {earlier.path}, because {folder.path} repeats its seed.", file=sys.stderr)
        by_seed[seed] = folder

    described = []
    for by_seed in kinds.values():
        arguments, settings = (runs := list(by_seed.values()))[0].arguments(), runs[0].settings()
        given = next(filter(None, (str(run.arguments().get("variant", "")) for run in runs)), "")
        described.append(((arguments["algo"], arguments["env"], given), {k: v for k, v in settings.items() if v != {}}))
    variants: dict[RunFolder, str] = {}
    for ((_, finished), by_seed), (name, own) in zip(kinds.items(), described, strict=True):
        peers = [settings for other, settings in described if other == name]
        keys = sorted({key for peer in peers for key in {*peer, *own} if peer.get(key) != own.get(key)})
        words = [name[2], *(setting_label(key, own.get(key, "default")) for key in keys), "unfinished" * (not finished)]
        variants |= dict.fromkeys(by_seed.values(), " ".join(filter(None, words)))
    return {folder: variants[folder] for folder in folders if folder in variants}
