"""Training that lasts for a given time, and not for a number of steps."""

import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from tqdm.auto import tqdm

from sb3_marl.training.step_callbacks import BlindCallback

#: The winner gets this share of the budget, even if a slow start has used up all of it.
LEAST_SHARE_LEFT = 0.25
#: More steps than any run takes. The clock ends the run.
_ENDLESS = 2**62


def now() -> float:
    """The clock by which budgets run, in seconds."""
    return time.monotonic()


class TimedRun(BlindCallback):
    """Trains a model for so many seconds, and lets its schedules follow the time.

    :param progress: the share of the model's whole training that is done at the start of this run, and at its end.
    """

    def __init__(self, seconds: float, progress: tuple[float, float]) -> None:
        super().__init__()
        self.seconds_left = self._seconds = seconds
        self._first_progress, self._last_progress = progress
        self._last_step_at: float | None = None

    @property
    def progress(self) -> float:
        return self._last_progress - (self._last_progress - self._first_progress) * self.seconds_left / self._seconds

    def train(self, model: Any, callback: MaybeCallback = None, progress_bar: bool = False) -> None:
        """If this is interrupted, another call goes on for the seconds that are left."""
        if isinstance(callback, list):
            callback = CallbackList(callback)
        elif not isinstance(callback, BaseCallback):
            callback = ConvertCallback(callback)
        self._bar = tqdm(
            total=round(self._seconds), initial=self._whole_seconds_done, unit="s", disable=not progress_bar
        )
        # A new model's clock starts after its first step, which may compile the env for all candidates.
        self._last_step_at = now() if model.num_timesteps else None
        with self._bar:
            model.learn(_ENDLESS, [self, callback], reset_num_timesteps=False)

    @property
    def _whole_seconds_done(self) -> int:
        return round(self._seconds - self.seconds_left)

    def _on_training_start(self) -> None:
        self._move_schedules()

    def _on_step(self) -> bool:
        this_step_at = now()
        if self._last_step_at is not None:
            self.seconds_left = max(self.seconds_left - (this_step_at - self._last_step_at), 0.0)
        self._last_step_at = this_step_at
        self._move_schedules()
        self._bar.update(self._whole_seconds_done - self._bar.n)
        return self.seconds_left > 0

    def _move_schedules(self) -> None:
        counters = self.model.trainer.counters  # type: ignore[attr-defined]
        counters.current_progress_remaining = 1 - self.progress
        if self.progress > 0 and counters.num_timesteps:
            # The steps that the whole training takes at this pace.
            counters.total_timesteps = round(counters.num_timesteps / self.progress)
