"""The trainer of a league or of mixed teams, which runs a model for each side."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_marl.training.model import Model
from sb3_marl.training.trainer import Trainer


class ContestTrainer(Trainer):
    """Each model keeps a trainer of its own, for its tracker, and for runs in an env of its own."""

    models: Sequence[Model]
    _episodes_at_last_log = 0
    _updates_at_last_log = 0

    def enlist(self, models: Sequence[Model]) -> None:
        """Run these models. They count their steps, and follow their schedules, by this run."""
        self.models = models
        for model in models:
            model.trainer.counters = self.counters
            model.trainer.is_enlisted = True

    def drop_interrupted_episodes(self) -> None:
        """The episodes in progress cannot go on if a model has had a run of its own since."""
        if any(model.trainer.counters is not self.counters for model in self.models):
            self.collector.forget_episodes()
            self.collector.forget_saved_env()

    def restart(self) -> None:
        super().restart()
        self._episodes_at_last_log = 0
        for model in self.models:
            model.trainer.restart()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._episodes_at_last_log = self.counters.episode_num

    def _log_if_due(self) -> None:
        """A log also waits for an update, since many env copies of a short game end episodes at every step."""
        n_episodes = self.counters.episode_num
        if self.log_interval is None or self.ranks.rank or n_episodes < self._episodes_at_last_log + self.log_interval:
            return
        pacers = [model for model in self.models if model.sets_log_pace] or self.models
        n_updates = sum(model.updater.n_updates for model in pacers)
        if n_updates != self._updates_at_last_log:
            self._episodes_at_last_log = n_episodes
            self._updates_at_last_log = n_updates
            self.owner.dump_logs()
