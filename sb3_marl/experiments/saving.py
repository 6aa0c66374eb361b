"""When a run saves itself, and what it resumes from. On a full disk, the model is saved before the buffer."""

import errno
import shutil
import tempfile
import threading
import time
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import load
from sb3_marl.experiments.folders import RunFolder, timesteps_in
from sb3_marl.experiments.logs import warn_once, warning_if_unwritable
from sb3_marl.experiments.methods import Model
from sb3_marl.storage.archive import CheckpointError
from sb3_marl.training.step_callbacks import BlindCallback

_SECONDS_BETWEEN_SAVES = 60.0
#: A large buffer is saved less often, so that saving takes no more than this share of the time.
_MOST_TIME_SAVING = 0.05


class CheckpointTimer(BlindCallback):
    """Calls ``checkpoint`` every ``every`` timesteps, or else by the clock, at the same step on all ranks."""

    model: Model

    def __init__(self, model: Model, every: int | None) -> None:
        super().__init__()
        self.model = model
        self._every = every
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._starts_rollout = False

    @abstractmethod
    def checkpoint(self) -> None: ...

    def _on_rollout_start(self) -> None:
        self._starts_rollout = True

    def _on_step(self) -> bool:
        if self._is_due():
            started = time.monotonic()
            self.checkpoint()
            took = time.monotonic() - started
            self._due_at = started + max(_SECONDS_BETWEEN_SAVES, took / _MOST_TIME_SAVING)
        self._starts_rollout = False
        return True

    def _is_due(self) -> bool:
        collector = self.model.collector
        if self._every:
            return self.num_timesteps // self._every > (self.num_timesteps - collector.step_size) // self._every
        # Ranks compare their clocks once in a rollout, since they would otherwise wait for each other at every step.
        may_ask = collector.ranks.is_alone or self._starts_rollout
        return may_ask and collector.ranks.any("go on training", time.monotonic() >= self._due_at)


class Saver(CheckpointTimer):
    """Writes a run's checkpoints. ``save`` is for the end of training."""

    def __init__(self, model: Model, folder: RunFolder, total_timesteps: int, every: int | None) -> None:
        super().__init__(model, every)
        self._folder = folder
        self._total = total_timesteps
        # The watchdog for stuck envs saves from its own thread.
        self._lock = threading.Lock()

    def save(self, with_checkpoint: bool) -> None:
        with self._lock:
            self._save_model()
            if not with_checkpoint:
                with suppress(OSError):
                    self._folder.checkpoint.unlink()
                return
            try:
                self.model.save(self._folder.checkpoint, include=self.model.extras)
            except OSError as error:
                raise OSError(
                    f"Cannot write {self._folder.checkpoint}: {error.strerror}. The model is saved as "
                    f"{self._folder.model}, but its buffer is not. Make room for it, or lower buffer_size."
                ) from error

    def checkpoint(self) -> None:
        with self._lock:
            with warning_if_unwritable(self._folder.checkpoint):
                self.model.save(self._folder.checkpoint, include=self.model.extras)
                return
            # The model alone may fit. At the last step it would pass for finished, though an update is still to come.
            if self.num_timesteps < self._total:
                with warning_if_unwritable(self._folder.model):
                    self._save_without_steps(self._folder.model)

    def _save_without_steps(self, path: Path) -> None:
        """Save the model without its buffer, which is the smallest file that training can go on from."""
        self.model.save(path, exclude=self.model.extras)

    def _save_model(self) -> None:
        with suppress(OSError):
            self.model.save(self._folder.model)
            return
        try:
            self._save_without_steps(self._folder.model)
        except OSError as error:
            # The spare copy comes first, in case another program takes the room that is about to be made.
            spare = self._save_spare_copy()
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._save_in_place_of_earlier_files():
                if spare is None:
                    outcome = "The folder for temporary files did not take the model either."
                else:
                    outcome = f"The model is saved as {spare} instead. Move it to the run's folder when you can."
                raise OSError(f"Cannot write {self._folder.model}: {error.strerror}. {outcome}") from error
            if spare is not None:
                shutil.rmtree(spare.parent, ignore_errors=True)

    def _save_spare_copy(self) -> Path | None:
        with suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="sb3-marl-"), self._folder.model.name)
            self._save_without_steps(path)
            return path
        return None

    def _save_in_place_of_earlier_files(self) -> bool:
        """Replacing a file takes room for two, which a full disk lacks. Returns whether the model is saved."""
        for earlier in (self._folder.model, self._folder.checkpoint):
            with suppress(OSError):
                earlier.unlink()
                warn_once(f"The disk is full, so the earlier {earlier} gives way to the latest model.")
                self._save_without_steps(self._folder.model)
                return True
        return False


def load_latest(model_class: type[Model], folder: RunFolder, env: VecEnv, **flags: Any) -> Model | None:
    """The model to go on with, or None if the run was killed before its first save.

    :param flags: for ``load``.
    """
    saved = [path for path in (folder.checkpoint, folder.model) if path.is_file()]
    if not saved:
        return None
    path = saved[0]
    if len(saved) == 2 and _is_behind(folder.checkpoint, folder.model):
        path = folder.model
        warn_once(f"{folder.checkpoint} is older than the model, so the run goes on from {path}, without that buffer.")
    try:
        return model_class.load(path, env, **flags)
    except CheckpointError as error:
        advice = _whole_file_in(folder, damaged=path)
        if advice is None:
            raise
        raise CheckpointError(f"{str(error).removesuffix(' Use another copy.')} {advice}") from error


def _is_behind(checkpoint: Path, model: Path) -> bool:
    checkpoint_steps = timesteps_in(checkpoint)
    return checkpoint_steps is not None and checkpoint_steps < (timesteps_in(model) or 0)


def _whole_file_in(folder: RunFolder, damaged: Path) -> str | None:
    """Advice that names a file which still loads, and says how to go on from it. None if there is no such file."""
    for path in (folder.model, folder.checkpoint, folder.best_model):
        if path == damaged:
            continue
        try:
            steps = load(path, device="cpu").num_timesteps
        except (CheckpointError, OSError):
            continue
        fix = f"delete {damaged.name}"
        if path == folder.best_model:
            fix += f" and copy {path.name} to {folder.model.name}"
        return f"{path} is whole, and has taken {steps:,} steps. To go on from it, {fix}, and resume again."
    return None
