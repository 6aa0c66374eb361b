"""The base of algorithms that learn from rollouts of their current policy."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_marl.buffers.batches import Minibatch
from sb3_marl.buffers.links import DONES, TERMINATED, TRUNCATED, observation_to_bootstrap
from sb3_marl.buffers.rollouts import RolloutBuffer
from sb3_marl.buffers.sequences import LOSS_MASK
from sb3_marl.buffers.store import Arrays
from sb3_marl.envs.identity import Likeness
from sb3_marl.envs.transition import Transition
from sb3_marl.policies.on_policy import RolloutPolicy
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, all_set
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.columns import checked_columns, column_entries
from sb3_marl.training.rollout import MeanMetrics, Rollout
from sb3_marl.training.trainable import forwarded
from sb3_marl.utils.settings import count, flag, number, optional, setting
from sb3_marl.utils.validation import listing

#: With ``n_steps=None``, a rollout has this many joint steps, unless that leaves an env too few to look ahead.
_STEPS_PER_ROLLOUT = 2048
_FEWEST_STEPS_PER_ENV = 16
_NOT_REPLACED = (-1, 0)


class OnPolicyLearner(MultiAgentAlgorithm, OnPolicyAlgorithm):
    """Collects a rollout, computes its advantages, and calls ``update`` with minibatches of it.

    A subclass names its policies in ``policy_aliases``, and writes ``build_networks`` and ``update``.
    Unlike in SB3, a run may stop, be saved and go on in the middle of a rollout.
    """

    max_grad_norm: Any = 0.5
    n_steps: Any = setting(
        None,
        "Steps of each env copy in a rollout. None shares 2,048 among the copies, with 16 at least.",
        optional(count()),
    )
    n_epochs: int = setting(5, "Passes over a rollout.", count())
    gae_lambda: float = setting(
        0.9,
        "GAE's lambda: from 0 (one-step advantages) to 1 (whole returns). Raise it along with `gamma`.",
        number(high=1.0),
    )
    normalize_advantage: bool = setting(True, "Standardises each actor's advantages in each minibatch.", flag)
    value_stats_decay: float = setting(
        1.0,
        "The factor by which each rollout lowers the weight of earlier returns in `normalize_values`. Below 1, the "
        "critics' scale can shrink once large rewards have become rare, so that they resolve the small ones.",
        number(high=1.0, above=True),
    )
    sequence_length: int = setting(16, "Consecutive steps that an LSTM is trained through.", count())

    extras = ("rollout_buffer",)
    sets_log_pace = True
    log_counter = forwarded("trainer.counters.n_rollouts")
    _sb3_defaults: ClassVar[dict[str, Any]] = {"use_sde": False, "rollout_buffer_class": None}

    policy: RolloutPolicy  # type: ignore[assignment]
    rollout_buffer: RolloutBuffer | None  # type: ignore[assignment]
    _former_actors: tuple[int, int]
    _dropped_at_update: int
    _saved_rollout: dict[str, Any] | None

    @abstractmethod
    def update(self, batch: Minibatch) -> None:
        """Learn from one minibatch, by handing losses to ``self.updater``."""

    def learn_from(self, rollout: Rollout) -> None:
        """One round of updates. Override it for another order than ``n_epochs`` plain passes."""
        for batch in rollout.minibatches(self.n_epochs):
            self.run_update(self.update, batch)
            if self.updater.stopped:
                break

    def run_update(self, update: Callable[[Minibatch], None], batch: Minibatch) -> None:
        """Call ``update(batch)`` as one counted update, and keep its metrics for the logs."""
        self._mean_metrics.add(self.updater.run(update, batch), batch.observations.counted)
        if not self.updater.stopped:
            self.updater.n_updates += 1

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the agents. Steps that do not fill a last rollout wait for the next call.

        :param total_timesteps: joint steps to take, summed over envs.
        :param callback: SB3 callbacks, called after every step of the ``VecEnv``.
        :param log_interval: rollouts between logs.
        :param tb_log_name: the run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: False goes on with ``num_timesteps``, the logs and the schedules of the last call.
        :param progress_bar: show a progress bar.
        """
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def warn_if_untrained(self, agents: Sequence[AgentID] | None = None) -> None:
        if not self.updater.n_updates:
            n_needed = self._buffer().n_steps * self._timesteps_per_step
            names = listing(agents or self.agents)
            warnings.warn(
                f"Nothing has been learned yet for {names}: the first update needs {n_needed:,} steps. "
                "Train for longer, or lower n_steps.",
                stacklevel=5,
            )

    def train(self) -> None:
        """Learn from the full rollout, and empty it."""
        buffer = self.rollout_buffer
        if buffer is None or not buffer.full:
            raise ValueError("There is no full rollout to learn from. Call learn(), which collects one and trains.")
        self._mean_metrics = MeanMetrics()
        normalizer = self.policy.normalizer
        with self.round_of_updates(self.batch_size):
            sequences = buffer.finish(self._values_of, self.gamma, self.gae_lambda)
            backend = self.updater.backend
            if backend.ranks is not None:
                all_acting = all_set(sequences.steps[ACTING])
                n_empty = backend.align_rollout(sequences.shape[0], LOSS_MASK in sequences.steps, all_acting)
                sequences = sequences if n_empty is None else sequences.with_empty(n_empty)
            if self.policy.value_moments is not None:
                self.policy.value_moments.fade(self.value_stats_decay)
            rollout = Rollout(sequences, self.policy, self.batch_size, self.normalize_advantage, self.rng, backend)
            packed = self._packing.narrowest and self._packing.roster_for(sequences)
            if packed is not None:
                rollout.pack(packed)
            if normalizer is not None:
                # The first rollout was collected without statistics, so its observations were zeroed.
                # Its update needs them.
                normalizer.refresh(only_blind=True)
            self.updater.full_batch_size = rollout.full_batch_size
            self.learn_from(rollout)
            # Only now, so that the updates saw the observations as the rollout's actions did.
            if normalizer is not None:
                normalizer.refresh()

        self.logger.record("train/explained_variance", rollout.explained_variance())
        self._mean_metrics.record(self.logger)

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
        return self.policy.predict_with_values(
            observation, state, episode_start, deterministic, action_masks, global_state
        )

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("time/iterations", self.trainer.counters.n_rollouts, exclude="tensorboard")
        self.trainer.dump_logs()

    # Collecting.

    def start_episodes(self, n_envs: int) -> None:
        # Until the env's units are known, the networks ignore what they see, and every value is 0.
        for statistics in (self.policy.normalizer, self.policy.value_moments):
            if statistics is not None:
                statistics.ignore_unseen()
        self._buffer().break_episodes(self._values_of)
        rnn_sizes = self.policy.rnn_sizes
        self.explorer.start_episodes(n_envs, len(self.roster), rnn_sizes if any(rnn_sizes) else ())

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        if all_set(observation[ACTING]) or any(self.policy.rnn_sizes):
            # The next step needs only the actions. Where the policy allows it, the critics run later, on a block.
            may_wait = not (self.explorer.rnn_state or self._buffer().declared)
            chosen = self.policy.sample_without_values(observation, self.generator) if may_wait else None
            self._values_wait = chosen is not None
            chosen = chosen or self.explorer.act(self.policy, observation, self.rng, self.generator)
            self._scaled_actions, self._policy_extras, self._next_rnn_state = chosen
        else:
            self._values_wait = False
            self._act_where_needed(observation)
        actions[:] = self.policy.unscale_action(self._scaled_actions)

    def _act_where_needed(self, observation: JointObservation) -> None:
        """The networks only run for the envs in which one of these agents acts."""
        is_needed = np.asarray(observation[ACTING].any(axis=1))
        self._scaled_actions = np.zeros((len(is_needed), self.roster.action_size), np.float32)
        if is_needed.any():
            selected = {key: array[is_needed] for key, array in observation.items()}
            actions, extras, _ = self.explorer.act(self.policy, selected, self.rng, self.generator)
            self._scaled_actions[is_needed] = actions
        else:  # The extras are all 0, but only the policy knows their names.
            extras = self._policy_extras
            if "values" not in extras:
                extras = self.policy.act(observation, (), sample=False, with_critics=True)[1]
            extras = {name: array[:0] for name, array in extras.items()}
        self._policy_extras = _spread(extras, is_needed)

    def observe(self, transition: Transition) -> None:
        observation = transition.observation
        step = transition.step
        buffer = self._buffer()
        truncated = step.truncated & ~step.terminated
        row = {
            **observation,
            "actions": self._scaled_actions,
            "rewards": step.rewards,
            TERMINATED: step.terminated,
            TRUNCATED: truncated,
            DONES: step.dones,
        }
        if buffer.declared:
            given = {**self.read_columns(transition), **self._policy_extras}
            row |= column_entries(buffer.declared, given, step.rewards.shape)
        final_extras = self._values_at_time_limit(transition, truncated) if np.count_nonzero(truncated) else {}
        values_of = self.policy.values_of if self._values_wait else None
        buffer.add(row, self._policy_extras, final_extras, self.explorer.rnn_state, step.outcome, values_of)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(observation)
        self._timesteps_per_step = transition.n_timesteps
        self.explorer.end_step(step, self._next_rnn_state)
        super().observe(transition)

    def catch_up(self) -> None:
        self._buffer().fill_in_values()

    def _values_at_time_limit(self, transition: Transition, truncated: np.ndarray) -> Arrays:
        """The policy's extras, such as ``"values"``, for the last observations of the ``truncated`` agents."""
        last = observation_to_bootstrap(self.roster, transition.observation, transition.step.outcome, truncated)
        return self._extras_for(truncated, last, self._next_rnn_state)

    def _values_of(self, next_observation: JointObservation) -> Arrays:
        """The same for the observation after the latest step."""
        if all_set(next_observation[ACTING]) or any(self.policy.rnn_sizes):
            return self.policy.values_of(next_observation, self.explorer.rnn_state)
        return self._extras_for(next_observation[ACTING], next_observation, ())

    def _extras_for(
        self, asked: np.ndarray, observation: JointObservation, rnn_state: tuple[np.ndarray, ...]
    ) -> Arrays:
        """:param asked: ``[envs, agents]`` flags. The envs in which none is set get zeros."""
        envs = np.asarray(asked.any(axis=1))
        if not envs.any():
            return {}
        selected = {key: array[envs] for key, array in observation.items()}
        state = tuple(part[envs] for part in rnn_state)
        return _spread(self.policy.values_of(selected, state), envs)

    def callback_locals(self, transition: Transition) -> dict[str, Any]:
        buffer = self._buffer()
        late = {"values": buffer.arrays["values"][buffer.pos - 1].copy()} if self._values_wait else {}
        return {
            **late,
            **self._policy_extras,
            "env": self.env,
            "rollout_buffer": buffer,
            "n_steps": buffer.pos - 1,
            "n_rollout_steps": buffer.n_steps,
            "actions": self._scaled_actions,
            "clipped_actions": transition.env_actions,
        }

    def step_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        extras = self.policy.values_of(transition.observation) if self._values_wait else self._policy_extras
        return extras["values"][: len(asked)]

    def final_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        step = transition.step
        extras = self._values_at_time_limit(transition, step.truncated & ~step.terminated)
        return extras.get("values", np.zeros(asked.shape))[: len(asked)]

    # Updating.

    def update_is_due(self) -> bool:
        return self._buffer().full

    def update_if_due(self) -> None:
        if self.update_is_due():
            self.train()

    # Steps that other actors have taken are not on-policy.

    def review_steps(self, likeness: Likeness) -> bool:
        """Also drop the steps of actors that have been replaced since the last run.

        A script may replace actors before each of many short runs. So that it learns, an update follows each drop.
        """
        timestep, former_actors = self._former_actors
        are_replaced = timestep == self._lifetime_timesteps and former_actors != self._actor_checksum()
        if self.trainer.ranks.any("start training", are_replaced) and self._dropped_at_update != self.updater.n_updates:
            self._dropped_at_update = self.updater.n_updates
            self._drop_steps()
        self._former_actors = _NOT_REPLACED
        return super().review_steps(likeness)

    def _warm_start(self, hold_updates: int = 0) -> None:
        """Drop the steps that the former actors took. No hold is needed, since an on-policy update moves little."""
        super()._warm_start()
        self._drop_steps()

    def _before_new_weights(self) -> None:
        """The next run decides, so that weights which are put back, or set on one rank alone, cost no steps."""
        rollout = self._rollout_state()
        has_steps = rollout is not None and (len(rollout["arrays"][DONES]) or rollout["leftover"])
        if has_steps and self._former_actors[0] != self._lifetime_timesteps:
            self._former_actors = self._lifetime_timesteps, self._actor_checksum()

    def _drop_steps(self) -> None:
        self._saved_rollout = None
        if self.rollout_buffer is not None:
            self.rollout_buffer.clear()

    # Building.

    def _init_sb3(self, policy: Any, device: th.device | str, verbose: int) -> None:
        # The table of settings replaces these placeholders.
        placeholders: dict[str, Any] = dict.fromkeys(
            ("env", "learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
        )
        OnPolicyAlgorithm.__init__(
            self,
            policy,
            use_sde=False,
            sde_sample_freq=-1,
            device=device,
            verbose=verbose,
            _init_setup_model=False,
            **placeholders,
        )

    def _init_parts(self) -> None:
        super()._init_parts()
        self.rollout_buffer = None
        #: The rollout as it was saved, until the model has an env to go on in.
        self._saved_rollout = None
        #: The lifetime timestep at which weights were replaced, and a checksum of the actors from before.
        self._former_actors = _NOT_REPLACED
        self._dropped_at_update = -1
        self._timesteps_per_step = 0
        #: Whether the extras of the latest step lack their values, which the buffer then asks for.
        self._values_wait = False
        self._mean_metrics = MeanMetrics()

    def _setup_training(self) -> None:
        super()._setup_training()
        self._packing.decide(self.policy, self.why_not_packed)
        if self.is_connected:
            self._fit_buffer()

    def _buffer(self) -> RolloutBuffer:
        return self._fit_buffer() if self.rollout_buffer is None else self.rollout_buffer

    def _fit_buffer(self) -> RolloutBuffer:
        """Build the buffer anew if the settings or the number of envs have changed."""
        n_steps = self.n_steps or max(_STEPS_PER_ROLLOUT // self.n_envs, _FEWEST_STEPS_PER_ENV)
        buffer = self.rollout_buffer
        saved = self._rollout_state()
        is_current = buffer is not None and buffer.has_shape(n_steps, self.n_envs, self.sequence_length)
        if buffer is None or not is_current or self._saved_rollout is not None:
            buffer = self._new_buffer(n_steps)
            try:
                if saved is not None:
                    buffer.resume(saved, self._values_of, self.gamma, self.gae_lambda)
            except ValueError as error:
                warnings.warn(f"The rollout starts empty, and not with the checkpoint's: {error}.", stacklevel=2)
                buffer = self._new_buffer(n_steps)
        self.rollout_buffer = buffer
        self._saved_rollout = None
        return buffer

    def _new_buffer(self, n_steps: int) -> RolloutBuffer:
        policy = self.policy
        declared = checked_columns(self.declare_columns())
        return RolloutBuffer(
            n_steps,
            self.n_envs,
            self.sequence_length,
            self.roster,
            policy.sharing.uses_state,
            policy.rnn_sizes,
            declared,
        )

    def _build_statistics(self) -> None:
        self.policy.build_value_moments()

    # What a checkpoint holds.

    def _get_progress(self) -> dict[str, Any]:
        replaced = {"former_actors": self._former_actors, "dropped_at_update": self._dropped_at_update}
        return super()._get_progress() | replaced

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._former_actors = progress["former_actors"]
        self._dropped_at_update = progress["dropped_at_update"]

    def _rollout_state(self) -> dict[str, Any] | None:
        if self._saved_rollout is None and self.rollout_buffer is not None:
            return self.rollout_buffer.get_state()
        return self._saved_rollout

    def _get_buffer_state(self) -> dict[str, Any]:
        return {"buffer": self._rollout_state(), "env": self.collector.snapshot()}

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        self._saved_rollout = state["buffer"]
        self.collector.saved_env = state["env"]


def _spread(extras: Arrays, envs: np.ndarray) -> Arrays:
    """From arrays for the flagged envs to arrays for all, with zeros for the others."""
    result = {name: np.zeros((len(envs), *array.shape[1:]), array.dtype) for name, array in extras.items()}
    for name, array in result.items():
        array[envs] = extras[name]
    return result
