"""Collecting a team's rollouts."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_marl.agents import PRESENT
from sb3_marl.algorithms.ppo.policies import Decision, MlpPolicy
from sb3_marl.base.queries import Query
from sb3_marl.base.training import TrainingAlgorithm
from sb3_marl.buffers.rollouts import STARTS, RolloutBuffer
from sb3_marl.checks import check_count, check_number
from sb3_marl.envs.worlds import Step, Worlds
from sb3_marl.losses import generalized_advantages

#: With ``n_steps=None``, a rollout has this many joint steps, unless that leaves a copy too few to look ahead.
_STEPS_PER_ROLLOUT, _FEWEST_STEPS_PER_COPY = 2048, 16


class OnPolicyTeamAlgorithm(TrainingAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    """SB3's on-policy loop, except that it may stop, be saved and go on in the middle of a rollout."""

    extras = ("rollout_buffer",)

    policy: MlpPolicy  # type: ignore[assignment]
    rollout_buffer: Any = None
    n_steps: Any
    sequence_length: int
    #: The rollout as it was saved, until the model has an env to go on in.
    _saved_rollout: dict[str, Any] | None = None
    #: The LSTMs' state in each env copy, and where an episode starts next.
    _state: tuple[np.ndarray, ...] = ()
    _starts = np.ones(0, bool)
    _n_rollouts = 0

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the team. Steps that do not fill a last rollout wait for the next call.

        :param total_timesteps: joint steps to take, summed over env copies.
        :param callback: SB3 callbacks, called after every step of the ``VecEnv``.
        :param log_interval: rollouts between logs.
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
            while self._collect(callback):
                self.train()
                self._n_rollouts += 1
                if log_interval and self._n_rollouts % log_interval == 0:
                    self.logger.record("time/iterations", self._n_rollouts, exclude="tensorboard")
                    self.dump_logs()
        callback.on_training_end()
        if not self._n_updates and 0 < total_timesteps <= self.num_timesteps:
            warnings.warn(
                f"Nothing has been learned yet: the first update needs {self.rollout_buffer.n_steps * self.n_envs:,} "
                "steps. Train for longer, or lower n_steps.",
                stacklevel=2,
            )
        return self

    def predict_with_values(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        global_state: np.ndarray | None = None,
    ) -> tuple[Any, Any, Any, Any]:
        """``predict``, with the critics asked too. To them, agents that are left out are absent.

        :param global_state: the env's ``state()`` as a flat array, if ``critic_scope`` uses it.
        :return: the actions; ``{agent: value}`` in the env's reward units; ``{agent: log-probability}``, with
            continuous values scaled to [-1, 1] and not yet clipped; and the next state.
        """
        if not self.policy.can_train:
            raise ValueError("This model was saved with exclude=['critic'], so it has no critics to ask.")
        if not (query := Query(self.team, observation, action_masks)).agents:
            return {}, {}, {}, state
        self.policy.warn_of_missing_masks(query.agents, observation, action_masks)
        if self.policy.sharing.uses_state:
            query.add_state(global_state)
        with self._threads_for(len(query.observation[PRESENT])):
            decision = self.policy.decide(query.observation, state, episode_start, sample=not deterministic)
        actions = query.actions(self.policy.unscale_action(decision.actions))
        return actions, query.numbers(decision.values.T), query.numbers(decision.log_probs.T), decision.state

    def _collect(self, callback: BaseCallback) -> bool:
        """Step until the rollout is full. Returns False if the time is up first, or a callback ends training."""
        assert self._worlds is not None
        if not self.rollout_buffer.full:
            if self.num_timesteps >= self._total_timesteps:
                return False
            callback.on_rollout_start()
        while not self.rollout_buffer.full:
            if self.num_timesteps >= self._total_timesteps:
                return False
            # The names are SB3's, because callbacks read them from ``locals``.
            clipped_actions, (actions, values, log_probs, _), step = self._take_step(self._worlds)
            new_obs, rewards, dones, infos = step[:4]
            callback.update_locals(locals())
            if not callback.on_step():
                return False
        callback.on_rollout_end()
        return True

    def _take_step(self, worlds: Worlds) -> tuple[np.ndarray, Decision, Step]:
        policy, observation = self.policy, self._current_observation(worlds)
        decision = policy.decide(observation, self._state, self._starts, True, self._generator)
        actions, step = self._step_env(worlds, decision.actions)
        final_values = np.zeros_like(decision.values)
        if len(cut := np.flatnonzero((timed_out := step.truncated & ~step.terminated).any(axis=1))):
            last = {key: array[cut] for key, array in step.outcome.items()}
            last[PRESENT] |= timed_out[cut]  # They are valued as if they had gone on.
            values = policy.decide(last, tuple(part[cut] for part in decision.state), None, sample=False).values
            final_values[cut] = values * timed_out[cut]
        ends = step.terminated | step.truncated | ~observation[PRESENT]
        outcome = {"rewards": step.rewards, "ends": ends, "final_values": final_values, STARTS: self._starts}
        self.rollout_buffer.add(observation | decision._asdict() | outcome, self._state)
        if policy.normalizer is not None:
            policy.normalizer.update(observation)
        self._state, self._starts = decision.state, step.dones.copy()
        self._count_step(observation, step)
        return actions, decision, step

    def _advantages(self) -> np.ndarray:
        """``[steps, copies, agents]``, for the full rollout."""
        assert self._worlds is not None
        observation, arrays = self._current_observation(self._worlds), self.rollout_buffer.arrays
        last = self.policy.decide(observation, self._state, self._starts, sample=False).values
        following = np.where(arrays["ends"], arrays["final_values"], np.concatenate([arrays["values"][1:], last[None]]))
        advantages = generalized_advantages(
            arrays["rewards"], arrays["values"], following, arrays["ends"], self.gamma, self.gae_lambda
        )
        return advantages * arrays[PRESENT]

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_steps is not None:
            self.n_steps = check_count("n_steps", self.n_steps)
        self.sequence_length = check_count("sequence_length", self.sequence_length)
        self.gae_lambda = check_number("gae_lambda", self.gae_lambda, high=1.0)

    def _setup_training(self) -> None:
        policy = self.policy
        if not policy.can_train:
            policy.build_for_training()
        if self._worlds is None:
            return
        n_steps = self.n_steps or max(_STEPS_PER_ROLLOUT // self.n_envs, _FEWEST_STEPS_PER_COPY)
        parts = self.team, policy.sharing.uses_state, policy.memory_sizes, self.sequence_length
        if self.rollout_buffer is None or not self.rollout_buffer.has_shape(n_steps, self.n_envs, self.sequence_length):
            self.rollout_buffer = RolloutBuffer(n_steps, self.n_envs, *parts)
        saved, self._saved_rollout = self._saved_rollout, None
        if saved is not None and not self.rollout_buffer.set_state(saved) and len(saved["arrays"][STARTS]):
            warnings.warn(
                "The saved steps of an unfinished rollout are dropped, because n_steps, sequence_length or the number "
                "of env copies has changed.",
                stacklevel=4,
            )

    def _restart_counters(self) -> None:
        super()._restart_counters()
        self._n_rollouts = 0

    def _continue_episodes(self) -> bool:
        return super()._continue_episodes() and len(self._starts) == self.n_envs

    def _restart_episodes(self, worlds: Worlds) -> None:
        # Until the env's units are known, the networks ignore what they see, and every value is 0.
        for statistics in (self.policy.normalizer, self.policy.value_moments):
            if statistics is not None:
                statistics.ignore_unseen()
        self.rollout_buffer.break_episodes()
        self._starts = np.ones(self.n_envs, bool)
        self._state = tuple(
            np.zeros((self.n_envs, len(self.team), size), np.float32) for size in self.policy.memory_sizes
        )
        super()._restart_episodes(worlds)

    def _after_cloning(self, hold_updates: int = 0) -> None:
        """The steps so far came from other actors. Those that follow move too little in an update to need holding."""
        self._saved_rollout = None
        if self.rollout_buffer is not None:
            self.rollout_buffer.pos = 0

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"] if self.policy.can_train else ["policy"], []

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {"n_rollouts": self._n_rollouts, "state": self._state, "starts": self._starts}

    def _set_progress(self, progress: dict[str, Any]) -> None:
        super()._set_progress(progress)
        self._n_rollouts, self._state, self._starts = progress["n_rollouts"], progress["state"], progress["starts"]

    def _get_extra(self, name: str) -> dict[str, Any]:
        rollout = self._saved_rollout or (self.rollout_buffer and self.rollout_buffer.get_state())
        return {"buffer": rollout, "env": self._env_snapshot()}

    def _set_extra(self, name: str, value: Mapping[str, Any]) -> None:
        self._saved_rollout, self._saved_env = value["buffer"], value["env"]
