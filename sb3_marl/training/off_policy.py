"""The base of algorithms that learn from a replay buffer."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_marl.buffers import ReplayBuffer
from sb3_marl.buffers.timelines import SequenceShape, sample_sequences
from sb3_marl.diagnostics.values import q_values
from sb3_marl.envs.learned_reward import LearnedReward
from sb3_marl.envs.transition import Transition
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.action_scale import bounded
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.spaces.tensors import Batch, ObservationSequence, split_batch
from sb3_marl.storage.archive import File
from sb3_marl.training import replay_files
from sb3_marl.training.action_noise import NoiseSetting
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.env_identity import Likeness
from sb3_marl.training.metrics import LatestMetrics
from sb3_marl.training.opponent_check import OpponentCheck
from sb3_marl.training.packing import narrowest_packing
from sb3_marl.training.settings import count, flag, number, one_of, optional, options, setting
from sb3_marl.training.updater import HOLD_UPDATES
from sb3_marl.training.value_bounds import RewardRange
from sb3_marl.utils.validation import (
    check_choice,
    check_count,
    check_keys,
    check_subclass,
    format_bytes,
    keyword_defaults,
    without_sb3_defaults,
)

#: With ``gradient_steps=None``, there is one update for this many transitions, whatever the number of env copies.
TRANSITIONS_PER_UPDATE = 4


def _check_train_freq(name: str, value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = getattr(unit, "value", unit)
    check_choice(f"The unit of {name}", unit, ("step", "episode"))
    return TrainFreq(check_count(name, frequency), TrainFrequencyUnit(unit))


class OffPolicyLearner(MultiAgentAlgorithm, OffPolicyAlgorithm):
    """Collects into a replay buffer, and calls ``update`` with batches from it.

    A subclass names its policies in ``policy_aliases``, and writes ``build_networks`` and ``update``.
    """

    learning_rate: float | Schedule = 2e-3
    buffer_size: int = setting(
        1_000_000,
        "Joint steps in the replay buffer. A size beyond the machine's memory is refused.",
        count(),
        fixed_by="replay_buffer",
    )
    learning_starts: int = setting(1000, "Steps with random actions before the first update.", count(0))
    tau: float = setting(0.02, "The weight of the online network in a target update.", number(high=1.0, above=True))
    n_steps: int = setting(
        3,
        "Steps of reward that a target sums before it bootstraps. They include the exploration of their time, so use "
        "1 for exact values.",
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
    bound_values: bool = setting(True, "Targets bootstrap only from values that the rewards so far allow.", flag)
    replay_buffer_class: Any = setting(
        None, "A class from `sb3_marl.buffers`. None is `ReplayBuffer`.", fixed_by="replay_buffer"
    )
    replay_buffer_kwargs: dict[str, Any] = setting(
        None, "The options of `replay_buffer_class`.", options, fixed_by="replay_buffer"
    )

    extras = ("replay_buffer",)
    _class_bases: ClassVar[dict[str, type]] = {**MultiAgentAlgorithm._class_bases, "replay_buffer_class": ReplayBuffer}
    _sb3_defaults: ClassVar[dict[str, Any]] = {"optimize_memory_usage": False, "use_sde": False}

    policy: ValuePolicy
    _transitions_owed: int
    _n_trusted_steps: int | None
    _value_bounds: th.Tensor | None
    _next_rnn_state: tuple[np.ndarray, ...]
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

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times, each time from one batch that all of them share."""
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call learn() or load_replay_buffer() before train().")
        self.updater.tau = self.tau
        if self._replays_sequences():
            batch_size -= batch_size % min(self.sequence_length, batch_size)
        self.updater.full_batch_size = batch_size
        self._start_updates(getattr(self, "actor_learning_rate", None))
        with self._updating(batch_size):
            self.policy.refresh_statistics()
            # A released file's buffer holds steps whose rewards the range has not seen.
            is_bounded = self.bound_values and self._reward_range.n_steps >= self.replay_buffer.size()
            self._value_bounds = self._reward_range.value_bounds(self.policy, self.gamma) if is_bounded else None
            if not self._may_pack():
                self.replay_buffer.unpack()
            with self._packing.running_on(self, self.replay_buffer.roster):
                for batch in self._batches(gradient_steps, batch_size):
                    self.updater.n_updates += 1
                    self._learn_from(batch)
        self._end_updates()

    def q_values(self, observations: Any, actions: Any, global_state: np.ndarray | None = None) -> Any:
        """Each agent's value of a joint action, in the env's reward units.

        :param observations: ``{agent: observation}``, single or batched. Agents that are left out count as absent.
        :param actions: ``{agent: action}`` for the same agents, as the env takes them.
        :param global_state: the env's ``state()`` as a flat array, if ``critic_scope`` uses it.
        :return: ``{agent: value}``. For a Gymnasium env, pass the bare observation and action, and get the bare value.
        """
        return self.policy.ask_critics(self.policy.values, observations, actions, global_state)

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffer as plain arrays, with the state of a batched task. ``.npz`` is added to a bare name."""
        replay_files.save_buffer(self, path)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace the buffer's contents with saved ones. If they do not fit, nothing changes.

        The statistics of observations and rewards take in the steps, unless they were saved along with this model.

        :param truncate_last_traj: has no effect, as in SB3 without HER: returns never run across an env reset.
        """
        replay_files.load_buffer(self, path)

    def connect(self, n_envs: int, learned_reward: LearnedReward | None = None) -> None:
        super().connect(n_envs, learned_reward)
        if hasattr(self, "policy") and self.policy.can_train:
            self._buffer()

    def update_offline(self) -> None:
        self.train(gradient_steps=1, batch_size=self.batch_size)

    def dump_logs(self) -> None:
        self._latest_metrics.record(self.logger, self._labels)
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        super().dump_logs()

    def check_settings(self) -> None:
        super().check_settings()
        if self.replay_buffer_class is not None:
            check_subclass("replay_buffer_class", self.replay_buffer_class, ReplayBuffer)
        self.replay_buffer_kwargs = without_sb3_defaults(self.replay_buffer_kwargs, handle_timeout_termination=True)
        buffer_options = keyword_defaults(self.replay_buffer_class or ReplayBuffer)
        check_keys("replay_buffer_kwargs", self.replay_buffer_kwargs, buffer_options)

    # Collecting.

    @property
    def _is_warming_up(self) -> bool:
        """A model warms up once in its life, and not at all if it has been trained on a loaded buffer."""
        return self._lifetime_timesteps < self.learning_starts and not self.updater.n_updates

    def review_steps(self, likeness: Likeness) -> bool:
        if self._has_recent_steps and likeness is Likeness.UNKNOWN and self._n_trusted_steps is None:
            self._n_trusted_steps = 0
        return super().review_steps(likeness)

    def start_episodes(self, n_envs: int) -> None:
        self._buffer().break_episodes()
        self.explorer.use_noise(self.roster, self.action_noise, n_envs)
        rnn_size = self.policy.training_rnn_size
        self.explorer.start_episodes(n_envs, len(self.roster), rnn_sizes=[rnn_size] if rnn_size else [])

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        self.explorer.use_noise(self.roster, self.action_noise, len(actions))
        warming_up = self._is_warming_up
        steps_since_warm_up = self._lifetime_timesteps - self.learning_starts
        warm_up_ends = 0 <= steps_since_warm_up < len(actions) * self.trainer.ranks.world_size
        if warm_up_ends and not self.explorer.skips_warm_up and self.policy.normalizer is not None:
            self.policy.normalizer.refresh()  # Updates refresh it, and until the first it would pass the env's units.
        policy = self.policy
        explorer = self.explorer
        # The LSTMs rest while the actions are random, since observations cannot be normalised yet.
        memory = None
        if explorer.rnn_state and (explorer.skips_warm_up or not warming_up):
            memory = policy.recall(explorer.rnn_state, None, len(actions), policy.training_rnn_size)
            policy.advance_other_lstms(observation, memory)
        self._scaled_actions = explorer.actions(policy, observation, warming_up, self.rng, self.generator, memory)
        self._next_rnn_state = explorer.rnn_state if memory is None else (memory.next_state(),)
        actions[:] = policy.unscale_action(self._scaled_actions)

    def observe(self, transition: Transition) -> None:
        observation = transition.observation
        step = transition.step
        self._follow_gamma()
        # The buffer keeps the env's own rewards. A learned reward is asked anew for each batch.
        self._buffer().add(
            observation,
            self._scaled_actions,
            step.env_rewards,
            step.outcome,
            step.terminated,
            step.truncated,
            step.dones,
            self.gamma,
            self.mixed_teams,
            *self.explorer.rnn_state,
        )
        if self.mixed_teams:
            self._team_check.add(step.rewards, self.mixed_teams, self.roster, len(transition.ended))
        self._update_statistics(observation, step.rewards)
        super().observe(transition)
        self.explorer.end_step(step, self._next_rnn_state)
        if len(transition.ended) and self._uses_returns():
            self._close_episodes(transition.ended)
        replay_files.note_step(self, transition)
        self._rollout_steps += 1
        self._rollout_episodes += self._episodes_ended(transition)
        self._transitions_owed += transition.n_timesteps // self.trainer.ranks.world_size
        self._on_step()

    def _follow_gamma(self) -> None:
        """``load``, a callback or an assignment may have changed it since steps were stored."""
        self._buffer().use_gamma(self.gamma, self.mixed_teams)

    def _update_statistics(self, observation: JointObservation, rewards: np.ndarray) -> None:
        self._reward_range.update(rewards)
        if self.policy.normalizer is not None:
            self.policy.normalizer.update(observation)
        if self.policy.reward_moments is not None:
            self.policy.reward_moments.update(rewards[..., None], observation[ACTING] | (rewards != 0))

    def _episodes_ended(self, transition: Transition) -> int:
        """If episodes decide when to update, they count over all ranks, so that all update at the same step."""
        if self.train_freq.unit is TrainFrequencyUnit.STEP:
            return len(transition.ended)
        return sum(self.trainer.ranks.meet("go on training", len(transition.ended)))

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

    def _uses_returns(self) -> bool:
        """Whether batches must tell the return that followed each step."""
        return False

    def _trace_decay(self) -> float:
        """The λ of the batches' traces. At 0 they have none."""
        return 0.0

    def _may_pack(self) -> bool:
        """Whole episodes, sequences and learned rewards all need to know who is who."""
        has_learned_reward = self.learned_reward is not None
        return not (self._uses_returns() or self.policy.has_lstms or self._replays_sequences() or has_learned_reward)

    def _replays_sequences(self) -> bool:
        return bool(self.policy.training_rnn_size or self._trace_decay())

    def _close_episodes(self, env_indices: np.ndarray) -> None:
        self._buffer().close_episodes(env_indices, self.gamma)

    # Updating.

    def update_is_due(self) -> bool:
        return bool(self._rollout_length() >= self.train_freq.frequency)

    def update_if_due(self) -> None:
        if not self.update_is_due():
            return
        n_transitions = self._transitions_owed
        self._transitions_owed = self._rollout_steps = self._rollout_episodes = 0
        is_ready = self._lifetime_timesteps > self.learning_starts and self._has_enough_steps()
        if not self.trainer.ranks.all("update", is_ready):
            return
        if self.gradient_steps is None:
            gradient_steps, self._transitions_owed = divmod(n_transitions, TRANSITIONS_PER_UPDATE)
        else:
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else n_transitions
        if gradient_steps:
            self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)

    def _has_enough_steps(self) -> bool:
        """A model that was loaded without its buffer refills it first, so as not to overfit a handful of steps."""
        size = self._buffer().size()
        return size >= self._n_steps_needed() or size >= replay_files.n_recent_steps(self._buffer())

    def _n_steps_needed(self) -> int:
        return max(min(self.learning_starts // self.trainer.ranks.world_size, self.buffer_size), 1)

    def _rollout_length(self) -> int:
        return self._rollout_steps if self.train_freq.unit is TrainFrequencyUnit.STEP else self._rollout_episodes

    def _learn_from(self, batch: Batch) -> None:
        self._run_update(self.update, batch)

    def _run_update(self, update: Callable[[Batch], None], batch: Batch) -> None:
        """Updates have no side effects beyond the weights, so their metrics reach the logs and the buffer here."""
        metrics = self.updater.run(update, batch._replace(value_bounds=self._value_bounds))
        self._latest_metrics.add(metrics, batch, self.policy)
        if "q" in metrics and "td_target" in metrics:
            self._buffer().note_errors(batch, metrics["q"], metrics["td_target"])

    def _batches(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        """Small batches are drawn several at a time, which spares most of the calls."""
        per_draw = 1 if self._replays_sequences() else self._buffer().batches_per_draw(batch_size)
        for first in range(0, n_batches, per_draw):
            n_drawn = min(per_draw, n_batches - first)
            drawn = self._sample(n_drawn * batch_size)
            yield from split_batch(drawn, n_drawn) if n_drawn > 1 else [drawn]

    def _sample(self, batch_size: int) -> Batch:
        relabel = None if self.learned_reward is None else self.learned_reward._rewards
        self._follow_gamma()
        buffer = self._buffer()
        teams = self.mixed_teams
        if not self._replays_sequences():
            return self._normalized(buffer.sample(batch_size, self.rng, self.n_steps, self.gamma, relabel, teams))
        length = min(self.sequence_length, batch_size)
        shape = SequenceShape(batch_size // length, length, self.burn_in if buffer.rnn_size else 0)
        batch = sample_sequences(
            buffer, shape, self.rng, self.n_envs or 1, self.n_steps, self.gamma, self._trace_decay(), relabel, teams
        )
        return self._normalized(batch)

    def _normalized(self, batch: Batch) -> Batch:
        """The batch with observations and rewards in the units that the networks work in."""
        policy = self.policy
        observations = policy.normalized(batch.observations)
        next_obs = policy.normalized(batch.next_observations)
        if isinstance(observations.memory, ObservationSequence) and isinstance(next_obs.memory, ObservationSequence):
            sequences = policy.normalized(observations.memory.observations)
            observations = observations._replace(memory=observations.memory._replace(observations=sequences))
            next_obs = next_obs._replace(memory=next_obs.memory._replace(observations=sequences))
        rewards = policy.to_critic_units(batch.rewards)
        return batch._replace(observations=observations, next_observations=next_obs, rewards=rewards)

    # Building and saving.

    def _init_sb3(self, policy: Any, device: th.device | str, verbose: int) -> None:
        OffPolicyAlgorithm.__init__(self, policy, None, 0.0, device=device, verbose=verbose, sde_support=False)  # type: ignore[arg-type]

    def _init_parts(self) -> None:
        self._latest_metrics = LatestMetrics()
        self._reward_range = RewardRange()
        #: What that range allows the critics' values to be, in this round of updates.
        self._value_bounds = None
        #: A checkpoint's newest steps, until the buffer is built.
        self._saved_steps: dict[str, Any] | None = None
        #: If the buffer's older steps may be from another env: how many have been added since.
        self._n_trusted_steps = None
        #: Runs over all steps that the model has collected, to tell its own saved buffer from another run's.
        self._steps_checksum = 0
        self._team_check = OpponentCheck()
        #: What ``act`` chose last, with continuous values in [-1, 1].
        self._scaled_actions = np.zeros(0, np.float32)
        #: The LSTMs' state after that choice.
        self._next_rnn_state = ()
        #: The steps and episodes since the last round of updates, and the transitions that have had no update yet.
        self._rollout_steps = self._rollout_episodes = self._transitions_owed = 0

    def _setup_model(self) -> None:
        super()._setup_model()
        self.actor: Any = self.policy.actor

    def _setup_training(self) -> None:
        # The buffer comes first: if it cannot fit in memory, that is better heard before the critics are built.
        if self.is_connected:
            self._setup_collecting()
        super()._setup_training()

    def _setup_collecting(self) -> None:
        if self.buffer_size < self.n_envs:
            raise ValueError(
                f"buffer_size={self.buffer_size} cannot hold one step of {self.n_envs} env copies. Raise it."
            )
        if self._uses_returns() and self.learned_reward is not None:
            raise ValueError(
                "GASIL and return_bound learn from the env's own returns, which GAILRewardWrapper hides. "
                "Remove the wrapper, or use another algorithm with return_bound=0."
            )
        buffer = self._buffer()
        if not self._may_pack():
            buffer.unpack()
        if self._uses_returns():
            buffer.keep_returns()
        self.explorer.use_noise(self.roster, self.action_noise, self.n_envs)

    def _build_statistics(self) -> None:
        self.policy.build_reward_moments(self.mixed_teams or self.policy.sharing.critics)

    def _buffer(self) -> ReplayBuffer:
        """The replay buffer, which is built when it is first needed."""
        if self.replay_buffer is None:
            if self.policy.has_lstms:  # Its rows hold the critics' state too, whose size is known once they are built.
                super()._setup_training()
            buffer_class = self.replay_buffer_class or ReplayBuffer
            with_state = self.policy.sharing.uses_state
            rnn_size = self.policy.training_rnn_size
            packed = narrowest_packing(self) if self._may_pack() else None
            roster = packed or self.roster
            self.replay_buffer = buffer_class(
                self.buffer_size, roster, self.device, with_state, rnn_size, **self.replay_buffer_kwargs
            )
            self._fix_settings("replay_buffer")
            replay_files.take_saved_steps(self)
            if self.verbose and self.trainer.ranks.rank == 0 and packed is None:
                print(f"The replay buffer will grow to {format_bytes(self.replay_buffer.n_bytes)}")
        return self.replay_buffer

    def _warm_start(self, hold_updates: int = HOLD_UPDATES) -> None:
        self.explorer.skips_warm_up = True
        self.updater.hold_actors(hold_updates)
        super()._warm_start()

    def _drop_steps(self) -> None:
        self._keep_newest_steps(0)

    def _keep_newest_steps(self, n_steps: int) -> None:
        """Forget the older steps, which may be from another env."""
        replay_files.keep_newest(self._buffer(), n_steps)
        self._n_trusted_steps = None

    def _get_progress(self) -> dict[str, Any]:
        own = {
            "rollout_length": self._rollout_length(),
            "transitions_owed": self._transitions_owed,
            "n_trusted_steps": self._n_trusted_steps,
            "steps_checksum": self._steps_checksum,
        }
        return super()._get_progress() | self._reward_range.state_dict() | own

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._reward_range.load_state_dict(progress)
        self._transitions_owed = progress["transitions_owed"]
        self._n_trusted_steps = progress["n_trusted_steps"]
        self._steps_checksum = progress["steps_checksum"]
        if self.train_freq.unit is TrainFrequencyUnit.STEP:
            self._rollout_steps = progress["rollout_length"]
        else:
            self._rollout_episodes = progress["rollout_length"]

    def _get_buffer_state(self) -> dict[str, Any]:
        return replay_files.buffer_state(self)

    def _set_buffer_state(self, state: Mapping[str, Any]) -> None:
        replay_files.set_buffer_state(self, state)

    def _get_recent_state(self) -> dict[str, Any] | None:
        return replay_files.recent_state(self)

    def _set_recent_state(self, state: dict[str, Any]) -> None:
        self._saved_steps = state
        self.collector.saved_env = state["env"]
