"""The base of algorithms that learn from a replay buffer."""

import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.batches import AgentColumn, Batch
from sb3_marl.buffers.links import DONES, TERMINATED, TRUNCATED
from sb3_marl.buffers.timelines import SequenceOptions, read_sequences
from sb3_marl.buffers.transitions import RNN_STATES, ReturnOptions
from sb3_marl.datasets.joint_steps import NEEDS_REWARDS
from sb3_marl.diagnostics.values import q_values
from sb3_marl.envs.learned_reward import RewardFunction
from sb3_marl.envs.transition import Transition
from sb3_marl.networks.normalizers import RewardRange
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.spaces.tensors import bounded, split_batch
from sb3_marl.training.action_noise import NoiseSetting
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.buffer_size import default_buffer_size
from sb3_marl.training.columns import checked_columns, column_entries
from sb3_marl.training.logged_steps import (
    UPDATES_PER_RNN_REFRESH,
    default_n_updates,
    refresh_rnn_states,
    warn_of_missing_logs,
)
from sb3_marl.training.metrics import record_latest
from sb3_marl.training.replay_files import n_recent_steps
from sb3_marl.training.stored_steps import StoredSteps
from sb3_marl.training.updater import HOLD_UPDATES
from sb3_marl.utils.settings import count, flag, number, one_of, optional, options, setting
from sb3_marl.utils.validation import (
    check_choice,
    check_count,
    check_keys,
    check_subclass,
    format_bytes,
    keyword_defaults,
    without_sb3_defaults,
)

#: With ``gradient_steps=None``, there is one update for this many transitions, whatever the number of envs.
TRANSITIONS_PER_UPDATE = 4


def _check_train_freq(name: str, value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = getattr(unit, "value", unit)
    check_choice(f"The unit of {name}", unit, ("step", "episode"))
    return TrainFreq(check_count(name, frequency), TrainFrequencyUnit(unit))


class OffPolicyLearner(StoredSteps, MultiAgentAlgorithm, OffPolicyAlgorithm):
    """Collects into a replay buffer, and calls ``update`` with batches from it.

    A subclass names its policies in ``policy_aliases``, and writes ``build_networks`` and ``update``.
    """

    learning_rate: float | Schedule = 2e-3
    buffer_size: int = setting(
        1_000_000,
        "Joint steps in the replay buffer. A size beyond the machine's memory is refused. For a Sequence or a Graph, "
        "the default is lowered to what fits in 4 GB.",
        count(),
        fixed_by="replay_buffer",
    )
    learning_starts: int = setting(1000, "Steps with random actions before the first update.", count(0))
    tau: float = setting(0.02, "The weight of the online network in a target update.", number(high=1.0, above=True))
    n_steps: int = setting(
        3,
        "The n of the n-step returns. They have no off-policy correction, so use 1 for unbiased values.",
        count(),
    )
    sequence_length: int = setting(
        16, "Consecutive steps that an LSTM is trained through. A batch holds whole sequences of them.", count()
    )
    burn_in: int = setting(4, "Steps before a sequence that only refresh an LSTM's stored state.", count(0))
    train_freq: Any = setting(
        1, 'Steps of the `VecEnv` between rounds of updates, or `(n, "episode")`.', _check_train_freq
    )
    gradient_steps: Any = setting(
        None,
        "Updates per round. None is one per four transitions, whatever `n_envs` is, and -1 is one per transition.",
        optional(count(-1)),
    )
    action_noise: NoiseSetting = setting(  # type: ignore[assignment]
        None, "Noise for continuous actions: one from `sb3_marl.noise` or from SB3, None, or a dict of those by agent."
    )
    critic_loss: str = setting("mse", 'The loss on TD errors: `"mse"` or `"huber"`.', one_of("mse", "huber"))
    bound_values: bool = setting(True, "Clips bootstrapped values to the range that the rewards so far allow.", flag)
    cloning_weight: float = setting(
        1.0, "The weight of the behaviour cloning term in updates from offline data.", number()
    )
    replay_buffer_class: Any = setting(
        None, "A class from `sb3_marl.buffers`. None is `ReplayBuffer`.", fixed_by="replay_buffer"
    )
    replay_buffer_kwargs: dict[str, Any] = setting(
        None, "The options of `replay_buffer_class`.", options, fixed_by="replay_buffer"
    )

    extras = ("replay_buffer",)
    is_off_policy = True
    _sb3_defaults: ClassVar[dict[str, Any]] = {"optimize_memory_usage": False, "use_sde": False}

    #: The λ of TD(λ). Above 0, batches hold sequences.
    _trace_decay: float = 0.0

    policy: ValuePolicy
    _transitions_owed: int
    _bounds: dict[str, th.Tensor]
    replay_buffer: ReplayBuffer | None  # type: ignore[assignment]

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Learn from one batch, by handing losses to ``self.updater``."""

    @classmethod
    def unsupported_reason(cls, roster: Roster) -> str | None:
        for block in roster.blocks:
            if not bounded(block.action).all():
                return (
                    f"The action space of agent {block.agents[0]!r} is unbounded ({block.action.space}), but a tanh "
                    "actor needs a range to cover. Give the Box finite low and high bounds, or use MAPPO or IPPO."
                )
        return None

    def check_settings(self) -> None:
        super().check_settings()
        if self.replay_buffer_class is not None:
            check_subclass("replay_buffer_class", self.replay_buffer_class, ReplayBuffer)
        self.replay_buffer_kwargs = without_sb3_defaults(self.replay_buffer_kwargs, handle_timeout_termination=True)
        buffer_options = keyword_defaults(self.replay_buffer_class or ReplayBuffer)
        check_keys("replay_buffer_kwargs", self.replay_buffer_kwargs, buffer_options)

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times, each time from one batch that all of them share."""
        buffer = self.replay_buffer
        if buffer is None or not buffer.size():
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() before train().")
        if isinstance(buffer.roster, PackedRoster) and self.why_not_packed():  # A setting has changed.
            self._fit_packing()
        if buffer.rnn_size or self._trace_decay:
            batch_size -= batch_size % min(self.sequence_length, batch_size)
        self.updater.tau = self.tau
        self.updater.full_batch_size = batch_size
        with self.round_of_updates(batch_size):
            self.policy.refresh_statistics()
            bounds = None
            # A loaded buffer may hold steps whose rewards the range has not seen.
            if self.bound_values and self._reward_range.n_steps >= buffer.size():
                bounds = self._reward_range.value_bounds(self.policy.to_critic_units, self.device, self.gamma)
            if self.bound_values and self.distributed:
                bounds = self.updater.backend.pool_bounds(bounds)
            self._bounds = {} if bounds is None else {"value_bounds": bounds}
            for batch in self._batches(gradient_steps, batch_size):
                self.updater.n_updates += 1
                self._learn_from(batch)

    def q_values(
        self,
        observations: Any,
        actions: Any,
        global_state: np.ndarray | None = None,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
    ) -> Any:
        """Each agent's value of a joint action, in the env's reward units.

        :param observations: ``{agent: observation}``, single or batched. Agents that are left out count as absent.
        :param actions: ``{agent: action}`` for the same agents, as the env takes them.
        :param global_state: the env's ``state()`` as a flat array, if ``critic_scope`` uses it.
        :param state: with LSTMs, what the last call returned. None starts an episode.
        :param episode_start: with LSTMs, where to reset that state, as in ``predict``.
        :return: ``{agent: value}``. For a Gymnasium env, pass the bare observation and action, and get the bare value.
            With LSTMs, a pair of that and the next state.
        """
        return self.policy.ask_critics(self.policy.values, observations, actions, global_state, state, episode_start)

    def why_not_packed(self) -> str | None:
        if self.policy.can_train and self.mixed_teams:
            return "the values of a team's members are mixed into one"
        if self.replay_buffer is not None and self.replay_buffer.logs is not None:
            return "logs keep a place for every agent"
        if self.relabel is not None:
            return "a learned reward reads each agent at its own index"
        return super().why_not_packed()

    def update_offline(self) -> None:
        self.train(gradient_steps=1, batch_size=self.batch_size)

    def default_n_updates(self) -> int:
        n_steps = 0 if self.replay_buffer is None and self._saved_steps is None else self._buffer().size()
        if not n_steps:
            raise ValueError(
                "There are no steps with rewards to learn from. Pass Demonstrations to the constructor or to "
                f"load_replay_buffer. {NEEDS_REWARDS}"
            )
        return default_n_updates(n_steps, self.batch_size)

    def prepare_run(self) -> None:
        super().prepare_run()
        buffer = self.replay_buffer
        if buffer is not None and buffer.declared.keys() != self._columns().keys():
            if buffer.size():
                raise ValueError(
                    "The replay buffer was filled under other cost_limits, or none. Only their bounds may change. For "
                    "other limits, save the model, and load it with cost_limits=..., which starts a new buffer."
                )
            self.replay_buffer = None
            buffer = self._buffer()
        if self.limiter is not None and buffer is not None:
            self.set_cost_prices(self.limiter.prices())
        if self.limiter is None and buffer is not None:  # Under limits, logs cannot be loaded again.
            warn_of_missing_logs(buffer, self._n_logged_steps)

    def dump_logs(self) -> None:
        record_latest(self._latest_metrics, self.policy, self.logger, self._labels)
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        super().dump_logs()

    # Collecting.

    def start_episodes(self, n_envs: int) -> None:
        self._buffer().break_episodes()
        self.explorer.use_noise(self.roster, self.action_noise, n_envs)
        self.explorer.start_episodes(n_envs, len(self.roster), self.policy.rnn_sizes)

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        policy = self.policy
        explorer = self.explorer
        explorer.use_noise(self.roster, self.action_noise, len(actions))
        # A model warms up once in its life, and not at all if it has been trained on a loaded buffer.
        steps_since_warm_up = self._lifetime_timesteps - self.learning_starts
        warming_up = steps_since_warm_up < 0 and not self.updater.n_updates
        warm_up_ends = 0 <= steps_since_warm_up < len(actions) * self.trainer.ranks.world_size
        if warm_up_ends and not explorer.skips_warm_up and policy.normalizer is not None:
            policy.normalizer.refresh()  # Updates refresh it, and until the first it would pass the env's units.
        chosen = explorer.act(policy, observation, self.rng, self.generator, warming_up)
        self._scaled_actions, self._policy_extras, self._next_rnn_state = chosen
        actions[:] = policy.unscale_action(self._scaled_actions)

    def observe(self, transition: Transition) -> None:
        observation = transition.observation
        step = transition.step
        buffer = self._buffer()
        # The buffer keeps the env's own rewards. A learned reward is asked anew for each batch.
        row = {
            "actions": self._scaled_actions,
            "rewards": step.env_rewards,
            TERMINATED: step.terminated,
            TRUNCATED: step.truncated,
            DONES: step.dones,
        }
        if buffer.rnn_size:
            row[RNN_STATES] = self.explorer.rnn_state[0]
        if buffer.declared:
            given = {**self.read_columns(transition), **self._policy_extras, **(transition.costs or {})}
            row |= column_entries(buffer.declared, given, step.rewards.shape)
        buffer.add(observation, step.outcome, row)
        if self.mixed_teams:
            self._team_check.add(step.rewards, self.mixed_teams, self.roster, len(transition.ended))
        self._update_statistics(observation, step.rewards)
        super().observe(transition)
        self.explorer.end_step(step, self._next_rnn_state)
        self._count_step(transition)
        self._on_step()

    def _count_step(self, transition: Transition) -> None:
        """Move on the checksum of all steps, and the counters that decide when to drop old steps and when to update."""
        first_env = [array[:1] for array in transition.observation.values()]
        for array in (*first_env, transition.actions, transition.step.env_rewards):
            self._steps_checksum = zlib.crc32(array.tobytes(), self._steps_checksum)
        if self._n_trusted_steps is not None:
            self._n_trusted_steps += len(transition.actions)
            if self._n_trusted_steps >= max(self._n_steps_needed(), self.batch_size):
                self._keep_newest_steps(self._n_trusted_steps)

        ranks = self.trainer.ranks
        self._rollout_steps += 1
        if self.train_freq.unit is TrainFrequencyUnit.STEP:
            self._rollout_episodes += len(transition.ended)
        else:  # Episodes count over all ranks, so that all update at the same step.
            self._rollout_episodes += sum(ranks.meet("go on training", len(transition.ended)))
        self._transitions_owed += transition.n_timesteps // ranks.world_size

    def _update_statistics(self, observation: JointObservation, rewards: np.ndarray) -> None:
        self._reward_range.update(rewards)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(observation)
        if self.policy.reward_moments is not None:
            self.policy.reward_moments.update(rewards[..., None], observation[ACTING] | (rewards != 0))

    def callback_locals(self, transition: Transition) -> dict[str, Any]:
        return {
            "env": self.env,
            "replay_buffer": self.replay_buffer,
            "actions": transition.env_actions,
            "buffer_actions": self._scaled_actions,
            "num_collected_steps": self._rollout_steps,
            "num_collected_episodes": self._rollout_episodes,
            "train_freq": self.train_freq,
            "action_noise": self.action_noise,
            "learning_starts": self.learning_starts,
        }

    def step_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        return q_values(self.policy, transition.observation, self._scaled_actions, self.explorer.rnn_state, asked)

    def final_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        return q_values(self.policy, transition.step.outcome, None, self._next_rnn_state, asked)

    # Updating.

    def update_is_due(self) -> bool:
        counts_steps = self.train_freq.unit is TrainFrequencyUnit.STEP
        return bool((self._rollout_steps if counts_steps else self._rollout_episodes) >= self.train_freq.frequency)

    def update_if_due(self) -> None:
        if not self.update_is_due():
            return
        n_transitions = self._transitions_owed
        self._transitions_owed = self._rollout_steps = self._rollout_episodes = 0
        # A model that was loaded without its buffer refills it first, so as not to overfit a handful of steps.
        buffer = self._buffer()
        is_ready = self._lifetime_timesteps > self.learning_starts and (
            buffer.store.size >= self._n_steps_needed() or buffer.store.size >= n_recent_steps(buffer)
        )
        if not (self.trainer.ranks.all("update", is_ready) if self.distributed else is_ready):
            return
        if self.gradient_steps is None:
            gradient_steps, self._transitions_owed = divmod(n_transitions, TRANSITIONS_PER_UPDATE)
        else:
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else n_transitions
        if gradient_steps:
            self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)

    def _n_steps_needed(self) -> int:
        return max(min(self.learning_starts // self.trainer.ranks.world_size, self.buffer_size), 1)

    def _batches(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        """Half are from the logs, if there are any, as in RLPD (Ball et al. 2023, arXiv 2302.02948)."""
        buffer = self._buffer()
        logs = buffer.logs
        if logs is None:
            yield from self._drawn_together(n_batches, batch_size)
            return
        for _ in range(n_batches):
            n_updates = self.updater.n_updates
            if logs.rnn_size and n_updates % UPDATES_PER_RNN_REFRESH == 0:
                refresh_rnn_states(self.policy, logs)
            # By chance and not in turn, or actors that learn in every other update would only see one of the two.
            if buffer.store.size and self.updater.agreed([int(self.rng.random() < 0.5)])[0]:
                yield self._sample(batch_size)
            else:
                yield self._sample(batch_size, logs)._replace(is_logged=True)

    def _drawn_together(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        buffer = self._buffer()
        per_draw = 1 if buffer.rnn_size or self._trace_decay else buffer.batches_per_draw(batch_size)
        for first in range(0, n_batches, per_draw):
            n_drawn = min(per_draw, n_batches - first)
            drawn = self._sample(n_drawn * batch_size)
            yield from split_batch(drawn, n_drawn) if n_drawn > 1 else [drawn]

    def _source_of(self, batch: Batch) -> ReplayBuffer:
        buffer = self._buffer()
        return buffer.logs if batch.is_logged and buffer.logs is not None else buffer

    def _sample(self, batch_size: int, logs: ReplayBuffer | None = None) -> Batch:
        """A batch as an update gets it, of the collected steps or of these logs."""
        buffer = logs or self._buffer()
        options = ReturnOptions(self.n_steps, self.gamma, self.relabel, self.mixed_teams)
        if not (buffer.rnn_size or self._trace_decay):
            return self._normalized(buffer.sample(batch_size, options, self.rng))
        length = min(self.sequence_length, batch_size)
        shape = SequenceOptions(length, self.burn_in if buffer.rnn_size else None, self._trace_decay)
        drawn = buffer.draw_rows(batch_size // length, self.rng)
        return self._normalized(buffer.weigh_sequences(*read_sequences(buffer.steps, drawn, shape, options, self.rng)))

    def _normalized(self, batch: Batch) -> Batch:
        """The batch with observations and rewards in the units that the networks work in."""
        policy = self.policy
        observations = policy.with_lost_messages(policy.normalized(batch.observations), self.generator)
        next_obs = policy.with_lost_messages(policy.normalized(batch.next_observations), self.generator)
        own, following = observations.sequence, next_obs.sequence
        if own is not None and following is not None and own.observations is not None:
            steps = policy.normalized(own.observations)
            observations = observations._replace(sequence=own._replace(observations=steps))
            next_obs = next_obs._replace(sequence=following._replace(observations=steps))
        rewards = policy.to_critic_units(batch.rewards, observations)
        return batch._replace(observations=observations, next_observations=next_obs, rewards=rewards)

    def _learn_from(self, batch: Batch) -> None:
        """Run one update. It only changes weights, so its metrics reach the logs and the buffer here."""
        is_logged = batch.is_logged or self.trainer.is_offline
        update = self._update_near_logs if is_logged and self.cloning_weight else self.update
        metrics = self.updater.run(update, batch._replace(columns={**batch.columns, **self._bounds}))
        for name, values in metrics.items():
            self._latest_metrics[name] = values, batch
        if batch.importance is not None and "q" in metrics and "td_target" in metrics:
            self._source_of(batch).note_errors(batch, metrics["q"], metrics["td_target"])

    def _update_near_logs(self, batch: Batch) -> None:
        """No env corrects a critic that overrates an action which the logs lack. So the actors' loss gains a term."""
        actor = self.policy.actor

        def cloning_terms() -> th.Tensor:
            losses = self.policy.cloning_term(batch, self.updater.metrics)
            return self.cloning_weight * actor.averaged(losses, batch.observations)

        with self.updater.adding(actor, cloning_terms):
            self.update(batch)

    # Building.

    def _init_sb3(self, policy: Any, device: th.device | str, verbose: int) -> None:
        OffPolicyAlgorithm.__init__(self, policy, None, 0.0, device=device, verbose=verbose, sde_support=False)  # type: ignore[arg-type]

    def _init_parts(self) -> None:
        super()._init_parts()
        #: Each metric as the latest update that had it gave it, with that update's batch.
        self._latest_metrics: dict[str, tuple[th.Tensor, Batch]] = {}
        self._reward_range = RewardRange()
        #: The batches' column with the values that the rewards allow, in the current round of updates.
        self._bounds = {}
        #: The steps and episodes since the last round of updates, and the transitions that have had no update yet.
        self._rollout_steps = self._rollout_episodes = self._transitions_owed = 0

    def connect(self, n_envs: int, relabel: RewardFunction | None = None) -> None:
        super().connect(n_envs, relabel)
        if hasattr(self, "policy") and self.policy.can_train:
            self._buffer()

    def _setup_model(self) -> None:
        if not self._is_loaded and "buffer_size" not in self.additions.received_settings:
            self.buffer_size = default_buffer_size(self.roster, self.buffer_size)
        super()._setup_model()
        self.actor: Any = self.policy.actor

    def _setup_training(self) -> None:
        # The buffer comes first: if it cannot fit in memory, that is better heard before the critics are built.
        if self.is_connected:
            if self.buffer_size < self.n_envs:
                raise ValueError(
                    f"buffer_size={self.buffer_size} cannot hold one step of {self.n_envs} env copies. Raise it."
                )
            self._buffer()
            self.explorer.use_noise(self.roster, self.action_noise, self.n_envs)
        super()._setup_training()
        self._fit_packing()

    def _buffer(self) -> ReplayBuffer:
        """The replay buffer, which is built when it is first needed."""
        if self.replay_buffer is None:
            if self.policy.has_lstms:  # Its rows hold the critics' state too, whose size is known once they are built.
                super()._setup_training()
            packed = self._packing.decide(self.policy, self.why_not_packed)
            self.replay_buffer = (self.replay_buffer_class or ReplayBuffer)(
                self.buffer_size,
                packed or self.roster,
                self.device,
                self.policy.sharing.uses_state,
                sum(self.policy.rnn_sizes),
                self._columns(),
                **self.replay_buffer_kwargs,
            )
            self._fix_settings("replay_buffer")
            self._take_saved_steps()
            if self.verbose and self.trainer.ranks.rank == 0 and packed is None:
                print(f"The replay buffer will grow to {format_bytes(self.replay_buffer.n_bytes)}")
        return self.replay_buffer

    def _columns(self) -> dict[str, AgentColumn]:
        return checked_columns(self.declare_columns()) | ({} if self.limiter is None else self.limiter.columns())

    def set_cost_prices(self, prices: Mapping[str, float]) -> None:
        self._buffer().prices.update(prices)

    def _fit_packing(self) -> None:
        """Unpack the buffer if the model as it is now, with its critics, cannot take packed batches."""
        buffer = self.replay_buffer
        is_packed = buffer is not None and isinstance(buffer.roster, PackedRoster)
        if is_packed and self._packing.decide(self.policy, self.why_not_packed) is None:
            self._buffer().unpack()

    def _build_statistics(self) -> None:
        self.policy.build_reward_moments(self.mixed_teams or self.policy.sharing.critics)

    def _warm_start(self, hold_updates: int = HOLD_UPDATES) -> None:
        self.explorer.skips_warm_up = True
        self.updater.hold_actors(hold_updates)
        super()._warm_start()

    # What a checkpoint holds.

    def _get_progress(self) -> dict[str, Any]:
        counts_steps = self.train_freq.unit is TrainFrequencyUnit.STEP
        own = {
            "rollout_length": self._rollout_steps if counts_steps else self._rollout_episodes,
            "transitions_owed": self._transitions_owed,
        }
        return super()._get_progress() | self._reward_range.state_dict() | own

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._reward_range.load_state_dict(progress)
        self._transitions_owed = progress["transitions_owed"]
        if self.train_freq.unit is TrainFrequencyUnit.STEP:
            self._rollout_steps = progress["rollout_length"]
        else:
            self._rollout_episodes = progress["rollout_length"]


class TdLambdaLearner(OffPolicyLearner):
    """The base of algorithms that offer TD(λ). A subclass hands its targets to ``lambda_returns``."""

    td_lambda: float = setting(
        0.0,
        "Above 0, targets are TD(λ) returns along sequences of `sequence_length` steps, and `n_steps` is 1 by default.",
        number(high=1.0),
    )
    _trace_decay = property(attrgetter("td_lambda"))

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"n_steps": 1 if settings["td_lambda"] else cls.SETTINGS["n_steps"].default}
