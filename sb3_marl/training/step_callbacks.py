"""Our own callbacks, which spare the trainer the ``locals`` that it fills in for a user's."""

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback


class BlindCallback(BaseCallback):
    """One of our own callbacks, which never looks at a step's ``locals`` and leaves the training env alone."""


def reads_locals(callback: BaseCallback) -> bool:
    """Filling in ``locals`` takes a dict for each env copy, which costs as much as a batched task's step."""
    if type(callback) is CallbackList:
        return any(map(reads_locals, callback.callbacks))
    if type(callback) is ConvertCallback:  # SB3's stand-in for no callback.
        return callback.callback is not None
    return not (type(callback) is ProgressBarCallback or isinstance(callback, BlindCallback))


class TimestepsProgressBar(ProgressBarCallback, BlindCallback):
    """SB3's bar counts the steps of this process's env. This one also counts other ranks', and offline updates."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._counted = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._counted)
        self._counted = self.num_timesteps
        return True
