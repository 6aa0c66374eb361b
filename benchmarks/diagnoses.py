"""Trains runs that are broken on purpose and healthy twins of them, and prints the diagnoses that fire on each.

With ``--runs FOLDER`` it trains nothing, and prints what fires on each run below that folder. It builds those runs'
envs, so it imports the modules that they name.
"""

import argparse
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_marl import load
from sb3_marl.diagnostics.diagnoses import GRAVEST, Diagnosis, diagnose
from sb3_marl.diagnostics.history import History
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.histories import BASELINE_EPISODES, play_as_in, read_history, with_random_team, with_stand_ins
from sb3_marl.experiments.runs import Options, Run, start
from sb3_marl.tasks import BatchedTask, Role

SEEDS = (0, 1, 2)
N_TIMESTEPS = 24_000
N_LEVELS = 5


class Aim(BatchedTask):
    """Each of two agents sees a target of its own, and the team pays for their distances from them.

    :param discrete: the agents choose among five levels.
    :param reach: targets lie within this of 0. Beyond 1, the best actions are mostly at a bound.
    :param hit_or_miss: a miss costs 1, however far it is. No constant choice then beats a random one.
    :param useless: how many agents' aims do not count. Those cost the team for their effort alone.
    """

    def __init__(
        self, n_envs: int, discrete: bool = False, reach: float = 0.7, hit_or_miss: bool = False, useless: int = 0
    ) -> None:
        action = spaces.Discrete(N_LEVELS) if discrete else spaces.Box(-1, 1, (1,))
        super().__init__(n_envs, {"agent": Role(2, spaces.Box(-np.inf, np.inf, (1,)), action)}, max_cycles=10)
        self.discrete = discrete
        self.reach = reach
        self.hit_or_miss = hit_or_miss
        self.counts = np.arange(2) >= useless
        self.targets = np.zeros((n_envs, 2))

    def restart(self, copies: np.ndarray) -> None:
        self.targets[copies] = self.rng.uniform(-self.reach, self.reach, (len(copies), 2))

    def observe(self) -> dict[str, Any]:
        return {"agent": self.targets[..., None]}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        aims = np.linspace(-1, 1, N_LEVELS)[actions["agent"]] if self.discrete else actions["agent"][..., 0]
        misses = np.abs(aims - self.targets)
        if self.hit_or_miss:
            misses = misses > 1 / (N_LEVELS - 1)
        costs = np.where(self.counts, misses, 0.01 * np.abs(aims))
        self.restart(np.arange(self.num_envs))
        return {"agent": -costs.mean(axis=1, keepdims=True)}


class Case(NamedTuple):
    #: The diagnosis that must fire, or None if none may.
    expected: str | None
    algo: str
    settings: dict[str, Any]


SMALL = {"n_envs": 16, "gamma": 0.9, "batch_size": 64, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [16, 16]}}
REPLAY = SMALL | {"learning_starts": 1000, "gradient_steps": 1, "train_freq": 2, "tau": 0.02, "n_steps": 1}
DDPG = REPLAY | {"actor_learning_rate": 3e-3}
DQN = REPLAY | {"exploration_fraction": 0.2, "exploration_final_eps": 0.05}
PPO = SMALL | {"n_steps": 20, "n_epochs": 3, "batch_size": 160, "ent_coef": 0.0}
DISCRETE = {"env_kwargs": {"discrete": True}}
BANG_BANG = {"env_kwargs": {"reach": 5.0}}
ONE_RIGHT_CHOICE = {"env_kwargs": {"discrete": True, "reach": 0.1}}
HIT_OR_MISS = {"env_kwargs": {"discrete": True, "hit_or_miss": True, "reach": 1.25}}
ONE_IS_USELESS = {"env_kwargs": {"discrete": True, "useless": 1}}
UNCHECKED_ACTORS = {"actor_learning_rate": 0.3, "preactivation_penalty": 0.0}
RISING_RATE = {"learning_rate": {"start": 3e-3, "end": 0.5}}

CASES = {
    "MADDPG": Case(None, "maddpg", DDPG),
    "MAPPO, bang-bang control": Case(None, "mappo", PPO | BANG_BANG),
    "MAPPO, one right choice": Case(None, "mappo", PPO | ONE_RIGHT_CHOICE),
    "QMIX": Case(None, "qmix", DQN | DISCRETE),
    "MAPPO, a rate that rises to 0.5": Case("Collapse", "mappo", PPO | RISING_RATE),
    "IDQN, gamma and tau of 1": Case("Runaway values", "idqn", DQN | DISCRETE | {"gamma": 1.0, "tau": 1.0}),
    "MADDPG, fast actors and no penalty": Case("Saturated actions", "maddpg", DDPG | UNCHECKED_ACTORS),
    "MAPPO, a rate of 1": Case("Entropy gone", "mappo", PPO | HIT_OR_MISS | {"learning_rate": 1.0}),
    "MAPPO, a useless agent": Case("Idle agent", "mappo", PPO | ONE_IS_USELESS),
    "MAPPO, a rate of 1e-7": Case("No better than random", "mappo", PPO | {"learning_rate": 1e-7}),
}


def diagnoses_of(folder: RunFolder, n_episodes: int) -> list[Diagnosis]:
    """What ``sb3-marl report`` puts at the top of its page."""
    history = read_history(folder)
    saved = folder.latest_save()
    with closing(Run.read(folder).make_scoring_env(n_episodes)) as env:
        history = with_random_team(history, play_as_in(history, "random", env, n_episodes))
        if saved is not None:
            history = with_stand_ins(history, load(saved, device="cpu"), env, n_episodes)
    return diagnose(history)


def fired_on_the_way(history: History) -> list[Diagnosis]:
    """The gravest diagnoses at each row of ``progress.csv``, which is about what ``learn`` has warned of."""
    first: dict[str, Diagnosis] = {}
    for n_rows in range(len(history.columns["timesteps"])):
        columns = {name: column[: n_rows + 1] for name, column in history.columns.items()}
        for look in GRAVEST:
            diagnosis = look(History(columns, history.is_self_play))
            if diagnosis is not None:
                first.setdefault(diagnosis.name, diagnosis)
    return list(first.values())


def train_cases(names: list[str], log_folder: str) -> None:
    for name in names:
        case = CASES[name]
        print(f"{name}: expects {case.expected or 'nothing'}")
        for seed in SEEDS:
            run = Run(case.algo, "benchmarks.diagnoses:Aim", seed, case.settings | {"n_timesteps": N_TIMESTEPS})
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                folder, _ = start(run, log_folder, Options("cpu", eval_freq=N_TIMESTEPS // 10, verbose=0))
            warned = [str(warning.message).partition(":")[0] for warning in caught]
            fired = [diagnosis.name for diagnosis in diagnoses_of(folder, BASELINE_EPISODES)]
            is_right = case.expected in fired + warned if case.expected else not fired + warned
            print(f"  seed {seed}: {'right' if is_right else 'WRONG'}; report: {fired}; learn: {warned}", flush=True)


def look_at_runs(log_folder: str, n_episodes: int) -> None:
    folders = [RunFolder(file.parents[1], file.parent.name) for file in sorted(Path(log_folder).rglob("args.yml"))]
    n_quiet = 0
    for folder in folders:
        lines = [f"at the end, {found.name}: {found.finding}" for found in diagnoses_of(folder, n_episodes)]
        lines += [f"on the way, {found.name}: {found.finding}" for found in fired_on_the_way(read_history(folder))]
        n_quiet += not lines
        print(folder.path, *(lines or ["nothing"]), sep="\n  ", flush=True)
    print(f"Nothing fires on {n_quiet} of {len(folders)} runs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", metavar="FOLDER", help="look at the runs below this folder")
    parser.add_argument("--episodes", type=int, default=BASELINE_EPISODES, help="of a random team, for each such run")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the trained runs here")
    args = parser.parse_args()
    if args.runs:
        look_at_runs(args.runs, args.episodes)
        return
    with tempfile.TemporaryDirectory() as temporary:
        train_cases(args.cases, args.keep or temporary)


if __name__ == "__main__":
    main()
