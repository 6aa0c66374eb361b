"""The evaluations of ``--eval-freq``, which a resumed run continues as if it had never stopped."""

import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import load
from sb3_marl.diagnostics.episodes import log_labels, record_per_agent
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.evaluation.in_training import NO_BEST_MODEL, record_infos
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.logs import say, warn_once, warning_if_unwritable
from sb3_marl.experiments.methods import Model
from sb3_marl.experiments.scores import score_model
from sb3_marl.experiments.signals import StopSignals
from sb3_marl.storage.archive import CheckpointError
from sb3_marl.training.scoring.opposed_sides import OpposedSides, Sides
from sb3_marl.training.step_callbacks import BlindCallback
from sb3_marl.utils.files import backup_path, replacing


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    """A row of SB3's ``evaluations.npz`` for each evaluation.

    It has ``timesteps``, and each episode's ``results``, ``ep_lengths`` and, if the env reports them, ``successes``.
    """
    if not path.is_file():
        return []
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in ("ep_lengths", "successes") if name in file}
            arrays["timesteps"] = file["timesteps"].astype(int).ravel()
            arrays["results"] = file["results"].astype(float).reshape(len(arrays["timesteps"]), -1)
        rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is not as sb3-marl train wrote it. Restore it, or remove it.") from None
    return rows if arrays["results"].size else []


class EvaluationAbandoned(Exception):
    """A signal has arrived during an evaluation."""


class Evaluations(BlindCallback):
    """Writes what SB3's ``EvalCallback`` does. Each evaluation starts from one seed, so it depends on no earlier one.

    :param every: timesteps between evaluations, rounded down to whole steps of the training ``VecEnv``.
    """

    model: Model

    def __init__(
        self, env: VecEnv, seed: int, folder: RunFolder, every: int, n_episodes: int, signals: StopSignals, verbose: int
    ) -> None:
        super().__init__(verbose)
        self._env = env
        self._seed = seed
        self._folder = folder
        self._every = every
        self._n_episodes = n_episodes
        self._signals = signals
        self._opposed = OpposedSides(env, self._go_on_unless_signalled)
        #: The opposed sides in the last evaluation.
        self._sides: Sides = ()
        self._rows: list[dict[str, Any]] = []
        self._best_mean = -np.inf
        self._is_over_limits = False

    def _on_training_start(self) -> None:
        self._rows = self._earlier_rows()
        # If this is abandoned, ``learn`` ends before it takes a step, and the next resume tries again.
        self._best_mean = self._score_of_best_model()
        # The run may have stopped during an evaluation.
        if self._is_due() and self.num_timesteps not in [row["timesteps"] for row in self._rows]:
            self._evaluate()

    def _on_step(self) -> bool:
        if self._is_due():
            with suppress(EvaluationAbandoned):
                self._evaluate()
        return True

    def _on_training_end(self) -> None:
        if self._is_over_limits and not self._folder.best_model.is_file():
            warn_once(NO_BEST_MODEL)

    def _is_due(self) -> bool:
        step_size = self.model.collector.step_size
        n_steps = self.num_timesteps // step_size
        return n_steps > 0 and n_steps % max(self._every // step_size, 1) == 0

    def _evaluate(self) -> None:
        result = self._play(self.model)
        returns = np.mean(list(result.returns.values()), axis=0)
        self._report(result, returns)
        # The model is saved before the log, because an evaluation that is in the log is not repeated.
        # Many models win every game against random agents, and the latest of them has trained the longest.
        is_best = result.mean > self._best_mean or (self._sides and result.mean == self._best_mean)
        self._is_over_limits = not result.keeps_limits
        if is_best and result.keeps_limits:
            if self.verbose:
                say("New best mean reward!")
            with warning_if_unwritable(self._folder.best_model):
                self.model.save(self._folder.best_model, exclude=self.model.extras)
                self._best_mean = result.mean
        row = {"timesteps": self.num_timesteps, "results": returns, "ep_lengths": result.lengths}
        if len(result.successes) == self._n_episodes:
            row["successes"] = result.successes
        self._rows.append(row)
        names = [name for name in row if all(name in other for other in self._rows)]
        columns: dict[str, Any] = {name: [other[name] for other in self._rows] for name in names}
        with warning_if_unwritable(self._folder.evaluations), replacing(self._folder.evaluations) as file:
            np.savez(file, **columns)

    def _play(self, model: object) -> Evaluation:
        self._env.seed(self._seed)
        sides = self._opposed.for_model(model)
        if sides != self._sides:  # Any earlier scores were those of self-play.
            self._sides = sides
            self._best_mean = -np.inf
        return score_model(model, self._env, self._n_episodes, self._seed, True, sides, self._go_on_unless_signalled)

    def _go_on_unless_signalled(self) -> bool:
        if self._signals.received is not None:
            raise EvaluationAbandoned
        return True

    def _report(self, result: Evaluation, returns: np.ndarray) -> None:
        """:param returns: each episode's mean over agents."""
        if self.verbose:
            say(f"Eval num_timesteps={self.num_timesteps}, episode_reward={result.mean:.2f} +/- {returns.std():.2f}")
            say(f"Episode length: {result.lengths.mean():.2f} +/- {result.lengths.std():.2f}")
        self.logger.record("eval/mean_reward", result.mean)
        self.logger.record("eval/mean_ep_length", float(result.lengths.mean()))
        by_agent = np.mean(list(result.returns.values()), axis=1)
        record_per_agent(self.logger, "eval/ep_rew", log_labels(list(result.returns)), by_agent)
        if result.success_rate is not None:
            self.logger.record("eval/success_rate", result.success_rate)
            if self.verbose:
                say(f"Success rate: {result.success_rate:.2%}")
        record_infos(self.logger, result)
        for verdict in result.verdicts() if self.verbose else ():
            say(verdict)
        self.logger.dump(self.num_timesteps)

    def _score_of_best_model(self) -> float:
        """The best model plays again, because the log may lack its score, or have it for other episodes."""
        if not self._folder.best_model.is_file():
            return -np.inf
        try:
            best_model = load(self._folder.best_model, device=self.model.device)
        except CheckpointError:
            _set_aside(self._folder.best_model, "cannot be opened")
            return -np.inf
        result = self._play(best_model)
        return result.mean if result.keeps_limits else -np.inf

    def _earlier_rows(self) -> list[dict[str, Any]]:
        path = self._folder.evaluations
        try:
            rows = read_evaluations(path)
        except ValueError:
            _set_aside(path, "cannot be read")
            return []
        if any(len(row["results"]) != self._n_episodes for row in rows):
            _set_aside(path, "holds evaluations of another number of episodes")
            return []
        # A killed run may have evaluated more than it had saved.
        return [row for row in rows if row["timesteps"] <= self.num_timesteps]


def _set_aside(path: Path, cause: str) -> None:
    """Rename a file that would otherwise be written over."""
    backup = path.rename(backup_path(path))
    warn_once(f"{path} {cause}. It is kept as {backup.name}, and a new one is started.")
