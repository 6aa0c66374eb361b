"""What on-policy and off-policy training share: stepping the env, counting, and the learning rate."""

from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import FloatSchedule

from sb3_marl.agents import PRESENT, TeamObservation
from sb3_marl.base.checkpoints import SavableAlgorithm
from sb3_marl.base.snapshots import restore_env, snapshot_env
from sb3_marl.checks import check_count, check_number
from sb3_marl.envs.worlds import Step, Worlds
from sb3_marl.schedules import storable_schedule


class TrainingAlgorithm(SavableAlgorithm):
    """A step is stored and counted before callbacks see it, so a run can stop after any step and go on exactly."""

    batch_size: int
    gamma: float
    max_grad_norm: Any
    _scheduled_rate: Any = None

    def _current_observation(self, worlds: Worlds) -> TeamObservation:
        if self._last_obs is None:  # A callback has evaluated on this env.
            self._restart_episodes(worlds)
        # A wrapper may write the next observation into the same arrays.
        return {key: array.copy() for key, array in worlds.read(self._last_obs).items()}

    def _step_env(self, worlds: Worlds, scaled_actions: np.ndarray) -> tuple[np.ndarray, Step]:
        actions = worlds.to_env(self.policy.unscale_action(scaled_actions))
        # If the env fails or is interrupted, its state is unknown, and the next ``learn`` must reset it.
        self._last_obs = None
        return actions, worlds.step(actions, self.num_timesteps + self.n_envs)

    def _count_step(self, observation: TeamObservation, step: Step) -> np.ndarray:
        """Returns the copies whose episodes have ended."""
        assert self.ep_info_buffer is not None
        assert self.ep_success_buffer is not None
        self.policy.note_masks(observation)
        self._last_obs, ended = step.new_obs, np.flatnonzero(step.dones)
        self.ep_info_buffer.extend(self._episodes.add(observation[PRESENT], step, ended))
        successes = (step.infos[copy].get("is_success") for copy in ended)
        self.ep_success_buffer.extend(success for success in successes if success is not None)
        self.num_timesteps += self.n_envs
        self._episode_num += len(ended)
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)
        return ended

    def _scheduled(self, value: Any) -> Any:
        return value(self._current_progress_remaining) if callable(value) else value

    def _current_rate(self) -> float:
        if not hasattr(self, "_logger"):  # ``train`` was called without ``learn``.
            self._logger = Logger(folder=None, output_formats=[])
        self._follow_learning_rate()
        self.logger.record("train/learning_rate", rate := self._scheduled(self.lr_schedule))
        return rate

    def _follow_learning_rate(self) -> None:
        """SB3's users change the rate through either attribute, so only a new ``learning_rate`` resets the schedule."""
        if self._scheduled_rate is None or self.learning_rate is not self._scheduled_rate:
            self.learning_rate = self._scheduled_rate = storable_schedule("learning_rate", self.learning_rate)
            self.lr_schedule = FloatSchedule(self.learning_rate)

    def _check_settings(self) -> None:
        super()._check_settings()
        self.batch_size = check_count("batch_size", self.batch_size)
        self.gamma = check_number("gamma", self.gamma, high=1.0)
        if self.max_grad_norm is not None:
            self.max_grad_norm = check_number("max_grad_norm", self.max_grad_norm, above=True)
        self._follow_learning_rate()

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"learning_rate": storable_schedule("lr_schedule", self.lr_schedule)}

    def _env_snapshot(self) -> dict[str, Any] | None:
        if self._saved_env is None and self.env is not None and self._last_obs is not None:
            return snapshot_env(self.env, self._episodes, self._last_obs)
        return self._saved_env

    def _continue_episodes(self) -> bool:
        if self._saved_env is not None and restore_env(self.env, self._episodes, self._saved_env):
            self._last_obs = self._saved_env["observation"]
        self._saved_env = None
        return super()._continue_episodes()

    def _restart_episodes(self, worlds: Worlds) -> None:
        self._saved_env = None
        super()._restart_episodes(worlds)
