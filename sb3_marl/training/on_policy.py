"""The base of algorithms that learn from rollouts of their current policy."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_marl.backends.distributed.gradients import noting_presence, padded_alike
from sb3_marl.backends.distributed.ranks import updating_with
from sb3_marl.backends.distributed.sync import checksum
from sb3_marl.buffers.advantages import STARTS, NextStep
from sb3_marl.buffers.rollouts import RolloutBuffer
from sb3_marl.buffers.sequences import Sequences
from sb3_marl.envs.transition import Transition
from sb3_marl.policies.on_policy import Decision, StochasticPolicy
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.env_identity import Likeness
from sb3_marl.training.metrics import MeanMetrics
from sb3_marl.training.packing import narrowest_packing
from sb3_marl.training.rollout import Minibatch, Rollout
from sb3_marl.training.settings import count, flag, number, optional, setting
from sb3_marl.utils.flags import all_set, any_set
from sb3_marl.utils.validation import listing

#: With ``n_steps=None``, a rollout has this many joint steps, unless that leaves a copy too few to look ahead.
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
    _sb3_defaults: ClassVar[dict[str, Any]] = {"use_sde": False, "rollout_buffer_class": None}

    policy: StochasticPolicy  # type: ignore[assignment]
    rollout_buffer: RolloutBuffer | None  # type: ignore[assignment]
    _former_actors: tuple[int, int]
    _dropped_at_update: int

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

        :param total_timesteps: joint steps to take, summed over env copies.
        :param callback: SB3 callbacks, called after every step of the ``VecEnv``.
        :param log_interval: rollouts between logs.
        :param tb_log_name: the run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: False goes on with ``num_timesteps``, the logs and the schedules of the last call.
        :param progress_bar: show a progress bar.
        """
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def warn_if_untrained(self) -> None:
        if not self.updater.n_updates:
            n_needed = self._buffer().n_steps * self._timesteps_per_step
            warnings.warn(
                f"Nothing has been learned yet for {listing(self.agents)}: the first update needs {n_needed:,} steps. "
                "Train for longer, or lower n_steps.",
                stacklevel=4,
            )

    def train(self) -> None:
        """Learn from the full rollout, and empty it."""
        buffer = self.rollout_buffer
        if buffer is None or not buffer.full:
            raise ValueError("There is no full rollout to learn from. Call learn(), which collects one and trains.")
        self._start_updates(getattr(self, "actor_learning_rate", None))
        self._mean_metrics = MeanMetrics()
        with self._updating(self.batch_size):
            sequences = buffer.finish(self._next_step(), self.gamma, self.gae_lambda)
            sequences = padded_alike(self.trainer.ranks, sequences)
            if self.policy.value_moments is not None:
                self.policy.value_moments.fade(self.value_stats_decay)
            rollout = Rollout(sequences, self.policy, self.batch_size, self.normalize_advantage, self.rng)
            if self.policy.normalizer is not None:
                # The first rollout was played blind, for lack of statistics, but its update can use what was seen.
                self.policy.normalizer.refresh(only_blind=True)
            self.updater.full_batch_size = rollout.full_batch_size
            roster = self._roster_for(sequences)
            with self._packing.running_on(self, roster), updating_with(noting_presence(self.trainer.ranks, sequences)):
                if isinstance(roster, PackedRoster):
                    rollout.pack(self.policy, roster)
                self.learn_from(rollout)
            # Only now, so that the updates saw the observations as the rollout's actions did.
            if self.policy.normalizer is not None:
                self.policy.normalizer.refresh()

        self.logger.record("train/explained_variance", rollout.explained_variance())
        self._mean_metrics.record(self.logger)
        self._end_updates()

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
        super().dump_logs()

    # Collecting.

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

    def start_episodes(self, n_envs: int) -> None:
        # Until the env's units are known, the networks ignore what they see, and every value is 0.
        for statistics in (self.policy.normalizer, self.policy.value_moments):
            if statistics is not None:
                statistics.ignore_unseen()
        self._buffer().break_episodes(self._values_of)
        self.explorer.start_episodes(n_envs, len(self.roster), self.policy.rnn_sizes)

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        compiler = self.updater.compiler
        decision = None if compiler is None else compiler.decide(observation)
        self._decision = decision or self._decide(observation, sample=True)
        actions[:] = self.policy.unscale_action(self._decision.actions)

    def _decide(self, observation: JointObservation, sample: bool) -> Decision:
        """The networks only run for the env copies in which one of these agents acts."""
        rnn_state = self.explorer.rnn_state
        starts = self.explorer.episode_starts
        acting = observation[ACTING]
        if all_set(acting) or any(self.policy.rnn_sizes):
            return self.policy.decide(observation, rnn_state, starts, sample, self.generator)
        decision = Decision(
            actions=np.zeros((len(acting), self.roster.action_size), np.float32),
            values=np.zeros(acting.shape, np.float32),
            log_probs=np.zeros(acting.shape, np.float32),
            state=rnn_state,
        )
        env_indices = np.flatnonzero(acting.any(axis=1))
        if len(env_indices):
            selected = {key: array[env_indices] for key, array in observation.items()}
            part = self.policy.decide(selected, rnn_state, None, sample, self.generator)
            decision.actions[env_indices] = part.actions
            decision.values[env_indices] = part.values
            decision.log_probs[env_indices] = part.log_probs
        return decision

    def observe(self, transition: Transition) -> None:
        observation = transition.observation
        step = transition.step
        decision = self._decision
        timed_out = step.truncated & ~step.terminated
        final_values = self._final_values(step.outcome, timed_out, decision)
        row = {
            "actions": decision.actions,
            "values": decision.values,
            "log_probs": decision.log_probs,
            "rewards": step.rewards,
            "ends": step.terminated | step.truncated,
            "timed_out": timed_out,
            "final_values": final_values,
            STARTS: self.explorer.episode_starts,
        }
        self._buffer().add(observation | row, self.explorer.rnn_state, step.outcome)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(observation)
        self._timesteps_per_step = transition.n_timesteps
        self.explorer.end_step(step, decision.state)
        super().observe(transition)

    def _final_values(self, outcome: JointObservation, timed_out: np.ndarray, decision: Decision) -> np.ndarray:
        """What follows an agent's last step: 0, or after a time limit the value of its last observation."""
        final_values = np.zeros(timed_out.shape, np.float32)
        if any_set(timed_out):
            env_indices = np.flatnonzero(timed_out.any(axis=1))
            last_observation = {key: array[env_indices] for key, array in outcome.items()}
            last_observation[ACTING] |= timed_out[env_indices]  # They are valued as if they had gone on.
            rnn_state = tuple(part[env_indices] for part in decision.state)
            values = self.policy.decide(last_observation, rnn_state, None, sample=False).values
            final_values[env_indices] = values * timed_out[env_indices]
        return final_values

    def callback_locals(self, transition: Transition) -> dict[str, Any]:
        buffer = self._buffer()
        return {
            "env": self.env,
            "rollout_buffer": buffer,
            "n_steps": buffer.pos - 1,
            "n_rollout_steps": buffer.n_steps,
            "actions": self._decision.actions,
            "clipped_actions": transition.env_actions,
            "values": self._decision.values,
            "log_probs": self._decision.log_probs,
        }

    def step_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        return self._decision.values[: len(asked)]

    def final_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        step = transition.step
        return self._final_values(step.outcome, step.truncated & ~step.terminated, self._decision)[: len(asked)]

    def log_counter(self) -> int:
        return self.trainer.counters.n_rollouts

    # Updating.

    def update_is_due(self) -> bool:
        return self._buffer().full

    def update_if_due(self) -> None:
        if self.update_is_due():
            self.train()

    def _roster_for(self, sequences: Sequences) -> Roster:
        """A packed one, if so few agents take part in each sequence that this pays."""
        packed = narrowest_packing(self)
        if packed is None:
            return self.roster
        widths = packed.widths_for(sequences.takes_part())
        packed = packed.with_widths([max(self.trainer.ranks.meet("update", width)) for width in widths])
        return packed if packed.is_worth_it else self.roster

    def _next_step(self) -> NextStep:
        """What follows the rollout. Where an episode has ended, nothing of it counts."""
        outcome = self._buffer().last_outcome
        if outcome is None:  # The env has been reset since, which has ended all episodes.
            nobody = np.zeros((self.n_envs, len(self.roster)), bool)
            return NextStep(nobody, nobody.astype(np.float32), np.ones(self.n_envs, bool))
        return NextStep(outcome[ACTING], self._values_of(outcome), self.explorer.episode_starts)

    def _values_of(self, next_observation: JointObservation) -> np.ndarray:
        return self._decide(next_observation, sample=False).values

    # Building and saving.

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
        self.rollout_buffer = None
        #: The rollout as it was saved, until the model has an env to go on in.
        self._saved_rollout: dict[str, Any] | None = None
        #: The lifetime timestep at which weights were replaced, and a checksum of the actors from before.
        self._former_actors = _NOT_REPLACED
        self._dropped_at_update = -1
        self._timesteps_per_step = 0
        self._mean_metrics = MeanMetrics()
        #: What ``act`` chose last.
        self._decision = Decision(np.zeros(0), np.zeros(0), np.zeros(0), ())

    def _setup_training(self) -> None:
        super()._setup_training()
        if self.is_connected:
            self._fit_buffer()

    def _build_statistics(self) -> None:
        self.policy.build_value_moments()

    def _buffer(self) -> RolloutBuffer:
        return self._fit_buffer() if self.rollout_buffer is None else self.rollout_buffer

    def _fit_buffer(self) -> RolloutBuffer:
        """Build the buffer anew if the settings or the number of env copies have changed."""
        n_steps = self.n_steps or max(_STEPS_PER_ROLLOUT // self.n_envs, _FEWEST_STEPS_PER_ENV)
        buffer = self.rollout_buffer
        saved = self._saved_rollout
        if buffer is None or not buffer.has_shape(n_steps, self.n_envs, self.sequence_length):
            saved = saved if buffer is None else buffer.get_state()
            buffer = self._new_buffer(n_steps, self.n_envs, self.sequence_length)
        if saved is not None and not buffer.set_state(saved):
            buffer.leftover = self._cut_short(saved)
        self.rollout_buffer = buffer
        self._saved_rollout = None
        return buffer

    def _new_buffer(self, n_steps: int, n_envs: int, sequence_length: int) -> RolloutBuffer:
        with_state = self.policy.sharing.uses_state
        return RolloutBuffer(n_steps, n_envs, self.roster, with_state, self.policy.rnn_sizes, sequence_length)

    def _cut_short(self, saved: dict[str, Any]) -> Sequences | None:
        """The steps of an unfinished rollout of another shape, with their advantages."""
        n_steps, n_envs = saved["arrays"][STARTS].shape
        if not n_steps:
            return Sequences(**saved["leftover"]) if saved.get("leftover") else None
        buffer = self._new_buffer(n_steps, n_envs, saved.get("sequence_length", self.sequence_length))
        if not buffer.set_state(saved):
            raise ValueError("The saved rollout does not fit this model. Load it with the settings that it had.")
        return buffer.finish_early(self._values_of, self.gamma, self.gae_lambda)

    def _warm_start(self, hold_updates: int = 0) -> None:
        """Drop the steps that the former actors took. No hold is needed, since an on-policy update moves little."""
        super()._warm_start()
        self._drop_steps()

    def _before_new_weights(self) -> None:
        """The next run decides, so that weights which are put back, or set on one rank alone, cost no steps."""
        rollout = self._rollout_state()
        has_steps = rollout is not None and (len(rollout["arrays"][STARTS]) or rollout.get("leftover"))
        if has_steps and self._former_actors[0] != self._lifetime_timesteps:
            self._former_actors = self._lifetime_timesteps, self._actor_checksum()

    def _actor_checksum(self) -> int:
        return checksum(list(self.policy.actor.parameters()))

    def _drop_steps(self) -> None:
        self._saved_rollout = None
        if self.rollout_buffer is not None:
            self.rollout_buffer.clear()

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
