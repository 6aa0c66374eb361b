"""Collecting and replaying a team's experience."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule, TrainFreq, TrainFrequencyUnit

from sb3_marl.agents import TeamObservation
from sb3_marl.base.algorithm import HOLD_UPDATES
from sb3_marl.base.training import TrainingAlgorithm
from sb3_marl.buffers import ReplayBuffer
from sb3_marl.checks import (
    check_choice,
    check_count,
    check_keys,
    check_number,
    check_subclass,
    format_bytes,
    keyword_defaults,
    without_sb3_defaults,
)
from sb3_marl.envs.worlds import Step, Worlds
from sb3_marl.exploration import Exploration, TeamNoise, random_actions
from sb3_marl.groups import Groups, Scope
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder, find_unsaved

#: With ``gradient_steps=None``, there is one update for this many transitions, whatever the number of env copies.
TRANSITIONS_PER_UPDATE = 4


class OffPolicyTeamAlgorithm(TrainingAlgorithm, OffPolicyAlgorithm):
    """SB3's off-policy loop, which may also stop within a rollout. ``MADDPG`` describes the arguments."""

    class_bases: ClassVar[dict[str, type]] = {**TrainingAlgorithm.class_bases, "replay_buffer_class": ReplayBuffer}
    extras = ("replay_buffer",)

    replay_buffer: ReplayBuffer | None  # type: ignore[assignment]
    replay_buffer_class: Any
    action_noise: Any
    gradient_steps: Any
    train_freq: Any
    _exploration: Exploration | None = None
    #: The noise as it was saved, until ``learn`` takes it over.
    _saved_noise: dict[str, Any] | None = None
    #: Steps or episodes of the current rollout, and transitions that no update has been made for.
    _rollout_length = 0
    _transitions_owed = 0
    #: Cloned actors take the first steps themselves, and wait for the critics until this update.
    _cloned, _actors_held_until = False, 0

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: float | Schedule = 2e-3,
        *,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 256,
        tau: float = 0.02,
        gamma: float = 0.95,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int | None = None,
        n_steps: int = 3,
        action_noise: TeamNoise = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        policy_groups: Groups = "independent",
        critic_groups: Groups | None = None,
        critic_scope: Scope | None = None,
        critic_loss: str = "mse",
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        unknown = without_sb3_defaults(unknown, optimize_memory_usage=False, use_sde=False)
        check_keys(type(self).__name__, unknown, keyword_defaults(type(self)))
        # The env is attached in ``_start``: SB3's constructor would check it against a single agent's rules.
        super().__init__(
            policy,
            None,  # type: ignore[arg-type]
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            replay_buffer_kwargs=replay_buffer_kwargs,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
        )
        self.gradient_steps, self.action_noise = gradient_steps, action_noise
        self.replay_buffer_class = replay_buffer_class
        self.policy_groups, self.critic_groups, self.critic_scope = policy_groups, critic_groups, critic_scope
        self.critic_loss, self.max_grad_norm = critic_loss, max_grad_norm
        if _init_setup_model:
            self._start(env)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the team.

        :param total_timesteps: joint steps to take, summed over env copies.
        :param callback: SB3 callbacks, called after every step of the ``VecEnv``.
        :param log_interval: episodes between logs.
        :param tb_log_name: the run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: False goes on with the counters, schedules and episodes of the last call.
        :param progress_bar: show a progress bar.
        """
        if log_interval is not None:
            log_interval = check_count("log_interval", log_interval)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        with self._threads_for(self.batch_size):
            self._train_if_due()
            while self.num_timesteps < total_timesteps and self._collect(callback, log_interval):
                self._train_if_due()
        callback.on_training_end()
        return self

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffer as plain arrays, with the state of a batched task. ``.npz`` is added to a bare name."""
        encoder = Encoder()
        data = encoder.encode({"team": self.team, "replay_buffer": self._get_extra("replay_buffer")})
        write_archive(path, "replay buffer", data, encoder.arrays, {})

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace the buffer's contents with saved ones. If they do not fit, nothing changes.

        :param truncate_last_traj: has no effect, as in SB3 without HER: returns never run across an env reset.
        """
        with read_archive(path, "replay buffer") as archive:
            decoder = Decoder(archive.array)
            if (difference := self.team.difference(decoder.decode(archive.data["team"]))) is not None:
                raise CheckpointError(f"it is from another env: {difference}")
            try:
                self._set_extra("replay_buffer", decoder.decode(archive.data["replay_buffer"]))
            except ValueError as error:
                raise CheckpointError(str(error).rstrip(".")) from None

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if self.policy.can_train:
            self._setup_replay_buffer()

    set_env.__doc__ = TrainingAlgorithm.set_env.__doc__

    def _collect(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Step until an update is due or the time is up. Returns False if a callback ends training."""
        assert self._worlds is not None
        callback.on_rollout_start()
        self._setup_exploration()
        while self._rollout_length < self.train_freq.frequency and self.num_timesteps < self._total_timesteps:
            episodes_before = self._episode_num
            # The names are SB3's, because callbacks read them from ``locals``.
            actions, buffer_actions, step = self._take_step(self._worlds)
            new_obs, rewards, dones, infos = step[:4]
            callback.update_locals(locals())
            if not callback.on_step():
                return False
            self._on_step()
            if log_interval and self._episode_num // log_interval > episodes_before // log_interval:
                self.dump_logs()
        callback.on_rollout_end()
        return True

    def _take_step(self, worlds: Worlds) -> tuple[np.ndarray, np.ndarray, Step]:
        assert self.replay_buffer is not None
        assert self._exploration is not None
        observation = self._current_observation(worlds)
        buffer_actions = self._explore(observation)
        actions, step = self._step_env(worlds, buffer_actions)
        self.replay_buffer.add(
            observation, buffer_actions, step.env_rewards, step.outcome, step.terminated, step.truncated, step.dones
        )
        self._update_statistics(observation, step.rewards)
        if len(ended := self._count_step(observation, step)):
            self._exploration.end_episodes(ended)
            self._close_episodes(ended)
        self._transitions_owed += self.n_envs
        self._rollout_length += 1 if self.train_freq.unit is TrainFrequencyUnit.STEP else len(ended)
        return actions, buffer_actions, step

    def _explore(self, observation: TeamObservation) -> np.ndarray:
        """Joint actions with their continuous values in [-1, 1]."""
        if self.num_timesteps < self.learning_starts and not self._cloned:
            return random_actions(self.team, self.policy.with_own_masks(observation), self.n_envs, self._rng)
        warm_up_ends = not self._cloned and self.num_timesteps < self.learning_starts + self.n_envs
        if warm_up_ends and self.policy.normalizer is not None:
            self.policy.normalizer.refresh()  # Updates refresh it, and until the first it would pass the env's units.
        actions = self.policy.scaled_actions(self.policy.tensors(observation), sample=True, generator=self._generator)
        return self._exploration.perturb(actions, self._rng)  # type: ignore[union-attr]

    def _update_statistics(self, observation: TeamObservation, rewards: np.ndarray) -> None:
        raise NotImplementedError

    def _uses_returns(self) -> bool:
        """Whether batches must tell what the rest of each episode paid."""
        return False

    def _close_episodes(self, copies: np.ndarray) -> None:
        if self.replay_buffer is not None and self._uses_returns():
            self.replay_buffer.close_episodes(copies, self.gamma)

    def _after_cloning(self, hold_updates: int = HOLD_UPDATES) -> None:
        self._cloned, self._actors_held_until = True, self._n_updates + hold_updates
        for target in self.policy.copies_of("actor")[1:]:
            target.load_state_dict(self.policy.actor.state_dict())

    def _train_if_due(self) -> None:
        assert self.replay_buffer is not None
        if self._rollout_length < self.train_freq.frequency:
            return
        owed, self._transitions_owed, self._rollout_length = self._transitions_owed, 0, 0
        # A model that was loaded without its buffer refills it first, so as not to overfit a handful of steps.
        enough = min(self.learning_starts, self.replay_buffer.buffer_size)
        if self.num_timesteps <= self.learning_starts or self.replay_buffer.size() < max(enough, 1):
            return
        if self.gradient_steps is None:
            gradient_steps, self._transitions_owed = divmod(owed, TRANSITIONS_PER_UPDATE)
        else:
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else owed
        if gradient_steps:
            self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)

    def _check_settings(self) -> None:
        super()._check_settings()
        for name, minimum in (("buffer_size", 1), ("learning_starts", 0), ("n_steps", 1)):
            setattr(self, name, check_count(name, getattr(self, name), minimum))
        if self.gradient_steps is not None:
            self.gradient_steps = check_count("gradient_steps", self.gradient_steps, -1)
        check_choice("critic_loss", self.critic_loss, ("mse", "huber"))
        self.tau = check_number("tau", self.tau, high=1.0, above=True)
        self.train_freq = _train_freq(self.train_freq)
        if self.replay_buffer_class is not None:
            check_subclass("replay_buffer_class", self.replay_buffer_class, ReplayBuffer)
        self.replay_buffer_kwargs = without_sb3_defaults(self.replay_buffer_kwargs, handle_timeout_termination=True)
        buffer_options = keyword_defaults(self.replay_buffer_class or ReplayBuffer)
        check_keys("replay_buffer_kwargs", self.replay_buffer_kwargs, buffer_options)

    def _setup_training(self) -> None:
        if self._worlds is None:
            return
        if self.buffer_size < self.n_envs:
            raise ValueError(
                f"buffer_size={self.buffer_size} cannot hold one step of {self.n_envs} env copies. Raise it."
            )
        if self._uses_returns() and self._worlds.learned_reward is not None:
            raise ValueError(
                "GASIL and return_bound learn from the env's own returns, which GAILRewardWrapper hides. "
                "Remove the wrapper, or use another algorithm with return_bound=0."
            )
        buffer = self._setup_replay_buffer()
        if self._uses_returns():
            buffer.keep_returns()
        self._setup_exploration()

    def _setup_replay_buffer(self) -> ReplayBuffer:
        if self.replay_buffer is None:
            self.replay_buffer = (self.replay_buffer_class or ReplayBuffer)(
                self.buffer_size,
                self.team,
                self.device,
                self.policy.sharing.uses_state,
                **self.replay_buffer_kwargs,
            )
            self._fix_settings("buffer_size", "replay_buffer_class", "replay_buffer_kwargs")
            if self.verbose:
                print(f"The replay buffer will grow to {format_bytes(self.replay_buffer.n_bytes)}")
        return self.replay_buffer

    def _setup_exploration(self) -> None:
        running = self._exploration
        if running is not None and running.n_envs == self.n_envs and running.follows(self.action_noise):
            return
        if unsaved := find_unsaved(self.action_noise):
            raise ValueError(
                f"action_noise was {unsaved[1].description}, which a checkpoint cannot hold. To go on training, "
                "pass action_noise to load(), or set model.action_noise."
            )
        saved = self._noise_state()
        self._exploration = Exploration(self.team, self.action_noise, self.n_envs)
        if saved is not None:
            self._exploration.set_state(saved)
        self._saved_noise = None

    def _noise_state(self) -> dict[str, Any] | None:
        return self._saved_noise if self._exploration is None else self._exploration.get_state()

    def _restart_counters(self) -> None:
        super()._restart_counters()
        self._rollout_length = self._transitions_owed = 0

    def _restart_episodes(self, worlds: Worlds) -> None:
        assert self.replay_buffer is not None
        assert self._exploration is not None
        self.replay_buffer.break_episodes()
        self._exploration.restart(np.arange(self.n_envs))
        super()._restart_episodes(worlds)

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {
            "rollout_length": self._rollout_length,
            "transitions_owed": self._transitions_owed,
            "noise": self._noise_state(),
            "cloned": self._cloned,
            "actors_held_until": self._actors_held_until,
        }

    def _set_progress(self, progress: dict[str, Any]) -> None:
        super()._set_progress(progress)
        self._rollout_length, self._transitions_owed = progress["rollout_length"], progress["transitions_owed"]
        self._saved_noise = progress["noise"]
        self._cloned, self._actors_held_until = progress.get("cloned", False), progress.get("actors_held_until", 0)

    def _get_extra(self, name: str) -> dict[str, Any]:
        if self.replay_buffer is None:
            raise ValueError("This model has no replay buffer to save: it was loaded without one, and without an env.")
        return {
            "buffer": self.replay_buffer.get_state(),
            "num_timesteps": self.num_timesteps,
            "env": self._env_snapshot(),
        }

    def _set_extra(self, name: str, value: Mapping[str, Any]) -> None:
        buffer = self._setup_replay_buffer()
        buffer.set_state(value["buffer"])
        if value["num_timesteps"] == self.num_timesteps:
            self._saved_env = value["env"]
        else:
            buffer.break_episodes()


def _train_freq(value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = getattr(unit, "value", unit)
    check_choice("The unit of train_freq", unit, ("step", "episode"))
    return TrainFreq(check_count("train_freq", frequency), TrainFrequencyUnit(unit))
