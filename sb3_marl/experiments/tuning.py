"""A search for settings, as an Optuna study in a folder."""

import json
import os
import sys
import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.contract import roster_of
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.infos import in_words, plain_infos
from sb3_marl.experiments.logs import say, warning_if_unwritable
from sb3_marl.experiments.runs import Options, Run, new_model
from sb3_marl.experiments.scores import EVAL_SEED_OFFSET, score_model
from sb3_marl.experiments.search_spaces import Space, corners, suggested
from sb3_marl.spaces.groups import select
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.files import write_file
from sb3_marl.utils.validation import import_extra
from sb3_marl.utils.yaml_writer import to_yaml
from sb3_marl.zoo.settings import with_changes

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.storages import JournalStorage
    from optuna.trial import FrozenTrial

#: A write holds the study's lock for milliseconds, so one that is this old was left by a killed process.
_SECONDS_UNTIL_LOCK_IS_STALE = 10
#: A trial's attribute: the share by which it has exceeded its ``cost_limits``.
_EXCESS = "excess"


@dataclass(frozen=True)
class Search:
    """The base run, the search space and the way of scoring. Only trials of one search compare with each other."""

    run: Run
    space: Space
    n_evaluations: int
    n_episodes: int
    score_by: str | None

    def identity(self) -> str:
        run = replace(self.run, seed=0).identity()
        return json.dumps([run, self.space, self.n_evaluations, self.n_episodes, self.score_by], sort_keys=True)

    def run_at(self, point: dict[str, Any], number: int = 0) -> Run:
        """The run of trial ``number``. A learning rate that is annealed stays so, from the point's value."""
        is_annealed = str(self.run.settings.get("learning_rate")).startswith("lin_")
        rate = point.get("learning_rate")
        if is_annealed and isinstance(rate, float):
            point = point | {"learning_rate": f"lin_{rate}"}
        settings = with_changes({"n_timesteps": self.run.n_timesteps} | self.run.settings, point, "The search space")
        return replace(self.run, seed=self.run.seed + number, settings=settings)

    def check(self, device: str) -> None:
        """Refuse now what would end the study at some later trial."""
        if not self.space:
            raise ValueError("--hyperparams fixes every setting of the search space. Leave some to be searched.")
        for run in map(self.run_at, corners(self.space)):
            with closing(run.make_scoring_env(1)) as env:
                new_model(run, env, Options(device))
                select(roster_of(env).agents, self.score_by or "*", "--score-by")


class Study:
    """The trials of a search, kept in a folder, so that it can go on and be shared by processes."""

    def __init__(self, search: Search, folder: Path, n_startup_trials: int, device: str) -> None:
        optuna = import_extra("optuna", "tune", "sb3-marl tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optuna = optuna
        self._search = search
        self._device = device
        self.best_file = folder / "best.yml"
        search.check(device)
        folder.mkdir(parents=True, exist_ok=True)
        study = optuna.create_study(
            storage=_open_journal(optuna, folder.resolve() / "trials.log"),
            study_name="sb3-marl",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials),
            load_if_exists=True,
        )
        if study.user_attrs.get("search", search.identity()) != search.identity():
            raise ValueError(
                f"The study in {folder} has other settings, another search space or another way of scoring, so its "
                "trials do not compare with these. Repeat its flags, or choose another --study-name."
            )
        study.set_user_attr("search", search.identity())
        self._study = study
        self._n_startup_trials = n_startup_trials

    def go_on(self, n_trials: int) -> None:
        """Run trials until that many have ended. One that was interrupted does not count."""
        study = self._study
        n_ended = self._n_ended()
        while n_ended < n_trials:
            trial = study.ask()
            # Seeded by the trial, so that a resumed study does not draw its first settings again.
            seed = int(np.random.SeedSequence([self._search.run.seed, trial.number]).generate_state(1)[0])
            study.sampler = self._sampler(seed)
            point = suggested(trial, self._search.space)
            say(f"[{n_ended + 1}/{n_trials}] {self._try(trial, point)} with {json.dumps(point)}")
            with warning_if_unwritable(self.best_file):
                self._write_best()
            n_ended = self._n_ended()
        if not self._completed():
            raise ValueError("Every trial diverged. Search lower learning rates, or check the scale of the rewards.")
        best = self._write_best()
        if best is None:
            raise ValueError("No trial has kept the cost_limits. Give each more timesteps, or run more trials.")
        say(f"The best of {n_ended} trials scored {best.value:.2f}.")

    def _sampler(self, seed: int) -> Any:
        with warnings.catch_warnings(action="ignore", category=self._optuna.exceptions.ExperimentalWarning):
            return self._optuna.samplers.TPESampler(
                n_startup_trials=self._n_startup_trials,
                seed=seed,
                multivariate=False,
                constraints_func=_constraints if self._search.run.settings.get("cost_limits") else None,
            )

    def _completed(self) -> list["FrozenTrial"]:
        return list(self._study.get_trials(deepcopy=False, states=[self._optuna.trial.TrialState.COMPLETE]))

    def _n_ended(self) -> int:
        states = self._optuna.trial.TrialState
        return len(self._study.get_trials(deepcopy=False, states=(states.COMPLETE, states.PRUNED)))

    def _try(self, trial: "Trial", point: dict[str, Any]) -> str:
        """Train with these settings, tell the study the result, and return it in words."""
        run = self._search.run_at(point, trial.number)
        states = self._optuna.trial.TrialState
        trial.set_user_attr("settings", to_yaml(run.settings))
        try:
            with closing(run.make_env()) as env, closing(run.make_scoring_env(self._search.n_episodes)) as scoring_env:
                pruning = _PruningCallback(trial, self._search, run.n_timesteps, scoring_env)
                new_model(run, env, Options(self._device)).learn(run.n_timesteps, pruning, log_interval=None)
                score, result = (None, None) if pruning.pruned else pruning.score()
        except FloatingPointError:
            self._study.tell(trial, state=states.PRUNED)
            return "diverged"
        except BaseException:
            self._study.tell(trial, state=states.FAIL)
            raise
        self._study.tell(trial, score, states.PRUNED if pruning.pruned else states.COMPLETE)
        if result is None:
            return f"pruned after {pruning.num_timesteps:,} steps"
        return f"scored {score:.2f}{in_words(plain_infos(result))}"

    def _write_best(self) -> "FrozenTrial | None":
        """The best trial is the best one within its limits."""
        feasible = [trial for trial in self._completed() if not any(_constraints(trial))]
        best = max(feasible, key=attrgetter("value"), default=None)
        if best is not None:
            write_file(self.best_file, best.user_attrs["settings"])
        return best


def _constraints(trial: "FrozenTrial") -> list[float]:
    """As Optuna's samplers take them: a trial is feasible if none is above 0."""
    return [trial.user_attrs.get(_EXCESS, 0.0)]


def _open_journal(optuna: ModuleType, path: Path) -> "JournalStorage":
    """Optuna's storage, cleared of what a killed process or a full disk has left behind."""
    # Optuna's default lock, which earlier studies used, is a symbolic link. It needs privileges on Windows, and
    # one that points nowhere is waited on for ever.
    lock_path = path.with_name(f"{path.name}.lock")
    if lock_path.is_symlink():
        lock_path.unlink(missing_ok=True)
    lock = optuna.storages.journal.JournalFileOpenLock(str(path), grace_period=_SECONDS_UNTIL_LOCK_IS_STALE)

    class Journal(optuna.storages.journal.JournalFileBackend):  # type: ignore[name-defined]
        def append_logs(self, logs: list[dict[str, Any]]) -> None:
            try:
                super().append_logs(logs)
            except OSError as error:
                raise OSError(f"Cannot write {path}: {error.strerror}. The trials so far are kept.") from error

    backend = Journal(str(path), lock)
    lock.acquire()
    try:
        # The next entry would be joined to an unfinished last line, and the journal could never be read again.
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    finally:
        lock.release()
    return optuna.storages.JournalStorage(backend)


class _PruningCallback(BlindCallback):
    """Scores a trial along the way, always on the same episodes, and stops it if Optuna says so."""

    def __init__(self, trial: "Trial", search: Search, n_timesteps: int, env: VecEnv) -> None:
        super().__init__()
        self._trial = trial
        self._search = search
        self._n_timesteps = n_timesteps
        self._env = env
        self._n_reports = 0
        self.pruned = False

    def score(self) -> tuple[float, Evaluation]:
        result = score_model(self.model, self._env, self._search.n_episodes, seed=EVAL_SEED_OFFSET)
        agents = select(list(result.returns), self._search.score_by or "*", "--score-by")
        self._trial.set_user_attr(_EXCESS, min(result.excess(), sys.float_info.max))
        return float(np.mean([result.returns[agent] for agent in agents])), result

    def _on_step(self) -> bool:
        due = self.num_timesteps * self._search.n_evaluations // self._n_timesteps
        if self._n_reports < due < self._search.n_evaluations:
            self._n_reports = due
            score, result = self.score()
            if result.keeps_limits:  # Or its return would set the bar for the trials that keep them.
                self._trial.report(score, due)
                self.pruned = self._trial.should_prune()
        return not self.pruned
