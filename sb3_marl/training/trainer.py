"""Runs the training of one model or of several, with an env or from stored steps alone."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_marl.backends.distributed.ranks import Ranks, own_device
from sb3_marl.backends.threads import threads_for
from sb3_marl.diagnostics.episodes import episodes_as_columns, episodes_from_columns, record_episodes
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.envs.contract import REWARDS
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import LearnedReward
from sb3_marl.envs.transition import EpisodeInfo, Transition
from sb3_marl.messages.channel import warn_of_lone_agents
from sb3_marl.training.collector import Collector, Learner
from sb3_marl.training.limits.learner import CostLimiter
from sb3_marl.training.step_callbacks import TimestepsProgressBar, reads_locals
from sb3_marl.training.updater import Updater
from sb3_marl.utils.validation import check_count

#: Ranks ask each other this often whether one of our own callbacks has stopped the run.
_STEPS_BETWEEN_MEETINGS = 32


@dataclass
class Counters:
    """How far a run is. ``learn`` restarts these, unless it is told to go on. All models of a run share one."""

    num_timesteps: int = 0
    total_timesteps: int = 0
    episode_num: int = 0
    #: Stretches of collecting that have ended in a round of updates.
    n_rollouts: int = 0
    #: From 1 to 0, as schedules take it.
    current_progress_remaining: float = 1.0

    def advance(self, n_timesteps: int) -> None:
        self.num_timesteps += n_timesteps
        self.current_progress_remaining = 1.0 - min(self.num_timesteps, self.total_timesteps) / self.total_timesteps


class TrainedModel(Protocol):
    """What a trainer asks of each of its models, beside what the collector asks of a ``Learner``."""

    trainer: "Trainer"
    policy: Any
    updater: Updater
    limiter: CostLimiter | None
    n_envs: int
    rng: np.random.Generator

    def prepare_run(self) -> None: ...

    def reads_env_state(self) -> bool: ...

    def reads_other_agents(self) -> bool: ...

    def update_cost(self) -> float: ...

    def update_offline(self) -> None: ...


class Trainer(Learner):
    """Owns the collector, the counters, the logs and the callbacks of a run.

    :param owner: the model or contest whose ``learn`` this runs. Callbacks know it as their ``model``.
    """

    #: In a distributed run, each rank has a trainer with as many env copies, and all take as many steps.
    ranks = property(attrgetter("collector.ranks"))

    def __init__(self, owner: Any, tracker: Tracker) -> None:
        self.owner = owner
        self.models: Sequence[TrainedModel] = []
        self.collector = Collector([], listeners=[self])
        self.counters = Counters()
        #: Gathers the metrics of the steps for the logs, and warns of runs that go wrong.
        self.tracker = tracker
        #: The latest episodes, and the successes among them.
        self.episodes: deque[EpisodeInfo] = deque()
        self.successes: deque[Any] = deque()
        #: Whether a contest's trainer runs this one's model.
        self.is_enlisted = False
        #: Whether a run from stored steps alone is under way.
        self.is_offline = False
        #: The files that the running ``EvalCallback``s save their best models to. Those need no steps.
        self.best_model_paths: list[str] = []
        self.log_interval: int | None = None
        self.start_time = 0
        self.timesteps_at_start = 0
        self._logged_at = 0
        #: What a ``GAILRewardWrapper`` had learned, for as long as the env has none.
        self._saved_learned_reward: dict[str, Any] | None = None

    def join_ranks(self, device: th.device) -> th.device:
        """Train together with the other processes under ``torchrun``. Returns this rank's device of that kind."""
        self.collector.ranks = Ranks.of_this_process(on_gpus=device.type == "cuda")
        return own_device(device)

    def restart(self) -> None:
        """Forget the last run's counts and metrics."""
        vars(self.counters).update(vars(Counters()))
        self.episodes = deque(maxlen=self.owner.stats_window_size)
        self.successes = deque(maxlen=self.owner.stats_window_size)
        self.tracker.restart()

    # With an env.

    def attach(self, driver: EnvDriver, force_reset: bool) -> None:
        """Take an env. What a learned reward has learned moves on to the next env that has one."""
        if driver.learned_reward is None:
            self._saved_learned_reward = self._learned_reward_state()
        elif self._saved_learned_reward is not None:
            driver.learned_reward.load_state_dict(self._saved_learned_reward)
            self._saved_learned_reward = None
        self.collector.attach(driver, force_reset)

    def env_seed(self, seed: int) -> int:
        """The seed of this rank's first env. Env ``i`` gets ``seed + i``, counted over all ranks."""
        return seed + self.ranks.rank * (self.collector.n_envs or 0)

    def draw_seed(self) -> int:
        """A new seed, from the first model's generator."""
        return int(self.models[0].rng.integers(2**31))

    def start(self, n_timesteps: int, is_new_run: bool, log_name: str) -> None:
        """Get ready for ``run``. Unlike in SB3, the episodes in progress and their noise go on."""
        if self.is_enlisted and self.collector.driver is None:
            raise ValueError("This model is one side of a League or of MixedTeams. Call learn() on that.")
        driver = self.collector.attached_driver()
        self._start_models(check_count("total_timesteps", n_timesteps, 0), is_new_run, log_name, driver.learned_reward)
        driver.report_state(any(model.reads_env_state() for model in self.models))
        driver.report_waiting(any(model.reads_other_agents() for model in self.models))
        self.collector.start_run(self.counters.num_timesteps, is_new_run)

    def run(self, total_timesteps: int, callback: BaseCallback, callback_locals: dict[str, Any]) -> None:
        """Collect and update, until ``total_timesteps`` is reached or a callback stops the run."""
        with threads_for(max(model.update_cost() for model in self.models)):
            callback.on_training_start(callback_locals, globals())
            try:
                self._collect_and_update(total_timesteps, callback)
            finally:
                self.best_model_paths = []
                self.collector.end_run()
            callback.on_training_end()
        if not self.ranks.is_alone:
            self.ranks.meet("finish training")
        if self.timesteps_at_start < total_timesteps <= self.counters.num_timesteps:
            self.owner.warn_if_untrained()
            for limiter in filter(None, (model.limiter for model in self.models)):
                limiter.warn_if_exceeded()

    def observe(self, transition: Transition) -> None:
        """Count a step. The collector tells the trainer of it before it tells the learners."""
        self.counters.advance(transition.n_timesteps)
        if transition.episodes:
            self.counters.episode_num += len(transition.episodes)
            self.episodes.extend(transition.episodes)
            self.successes.extend(info["is_success"] for info in transition.episodes if "is_success" in info)
        if self.ranks.rank == 0:
            self.tracker.observe(transition)

    def start_episodes(self, n_envs: int) -> None:
        self.tracker.break_episodes()

    def _collect_and_update(self, total_timesteps: int, callback: BaseCallback) -> None:
        """A step is stored and counted before callbacks see it, so a run can stop after any step and go on exactly."""
        collector = self.collector
        ranks = self.ranks
        if any(learner.update_is_due() for learner in collector.learners):  # The last run stopped before an update.
            self._update(callback)
            self._log_if_due()
        is_users = reads_locals(callback)
        # Waiting for the other ranks at every step is slow, and our own callbacks' stops can wait a little.
        stops_at_once = ranks.is_alone or ranks.any("start training", is_users)
        n_steps = 0
        rollout_has_ended = True
        wants_to_stop = False
        while self.counters.num_timesteps < total_timesteps:
            if rollout_has_ended:
                callback.on_rollout_start()
            transition = collector.training_step(may_be_played_on=is_users)
            wants_to_stop |= not (self._call_with_locals(callback, transition) if is_users else callback.on_step())
            n_steps += 1
            rollout_has_ended = any(learner.update_is_due() for learner in collector.learners)
            may_stop = stops_at_once or rollout_has_ended or n_steps % _STEPS_BETWEEN_MEETINGS == 0
            if may_stop and (wants_to_stop if ranks.is_alone else ranks.any("go on training", wants_to_stop)):
                return
            if rollout_has_ended:
                self._update(callback)
            self._log_if_due()

    def _update(self, callback: BaseCallback) -> None:
        callback.on_rollout_end()
        for learner in self.collector.learners:
            learner.update_if_due()
        self.counters.n_rollouts += 1

    def _call_with_locals(self, callback: BaseCallback, transition: Transition) -> bool:
        """Call a user's callback with the ``locals`` that SB3 gives it. Returns False if it ends the run."""
        step = transition.step
        infos = step.infos if isinstance(step.infos, list) else step.infos[:]
        results = {"new_obs": step.new_obs, "rewards": step.mean_rewards, "dones": step.dones, "infos": infos}
        rewards_before = _reward_bytes(step.mean_rewards, infos)
        callback.update_locals(self.owner.callback_locals(transition) | results | {"callback": callback})
        goes_on = callback.on_step()
        if _reward_bytes(callback.locals.get("rewards", step.mean_rewards), infos) != rewards_before:
            raise ValueError(
                "A callback has changed the rewards in its locals, but the step is stored already, so the agents would "
                "not learn from them. Change info['agent_rewards'] in a VecEnv wrapper instead."
            )
        return goes_on

    # Without an env.

    def run_offline(
        self,
        n_updates: int,
        callback: MaybeCallback = None,
        log_interval: int | None = None,
        progress_bar: bool = False,
    ) -> None:
        """Update each model ``n_updates`` times from its stored steps, as a new run that counts an update as a step.

        :param callback: is called after each update. SB3's ``EvalCallback`` needs a model that has an env, though
            that is never stepped.
        :param log_interval: updates between logs.
        """
        log_interval = None if log_interval is None else check_count("log_interval", log_interval)
        self._start_models(check_count("n_updates", n_updates, 0), True, self.owner.algorithm_name)
        ready: BaseCallback = self.owner._init_callback(callback)
        if progress_bar and self.ranks.rank == 0:
            ready = self.owner._init_callback([ready, TimestepsProgressBar()])
        with threads_for(max(model.update_cost() for model in self.models)):
            ready.on_training_start({"self": self.owner, "total_timesteps": n_updates}, globals())
            try:
                self._mark_offline(True)
                self._update_offline(n_updates, ready, log_interval)
            finally:
                self._mark_offline(False)
                self.best_model_paths = []
            ready.on_training_end()

    def _mark_offline(self, is_offline: bool) -> None:
        for model in self.models:
            model.trainer.is_offline = is_offline

    def _update_offline(self, n_updates: int, callback: BaseCallback, log_interval: int | None) -> None:
        counters = self.counters
        while counters.num_timesteps < n_updates:
            for model in self.models:
                model.update_offline()
            counters.advance(1)
            if self.ranks.any("go on training", not callback.on_step()):
                return
            if log_interval and counters.num_timesteps % log_interval == 0:
                self.owner.dump_logs()

    # Both.

    def _start_models(
        self, n_timesteps: int, is_new_run: bool, log_name: str, learned_reward: LearnedReward | None = None
    ) -> None:
        owner = self.owner
        if self.is_enlisted:
            self.counters = replace(self.counters)  # A side's run of its own must leave the contest's counts alone.
        for model in self.models:
            model.prepare_run()
            model.updater.regularizer = None
        warn_of_lone_agents([model.policy.channel for model in self.models])
        if learned_reward is not None:
            learned_reward.guide(owner)
        if is_new_run:
            self.restart()
        self.start_time = time.time_ns()
        self.timesteps_at_start = self.counters.num_timesteps
        self.counters.total_timesteps = self.counters.num_timesteps + n_timesteps
        self._logged_at = owner.log_counter
        for model in self.models:
            timesteps = [self.counters.num_timesteps, self.counters.total_timesteps]
            must_be_equal = {"numbers of env copies": model.n_envs, "timesteps, so far or to take": timesteps}
            model.updater.backend.synchronize(must_be_equal)
        if self.ranks.rank and not owner._custom_logger:
            owner._logger = Logger(folder=None, output_formats=[])
        elif not owner._custom_logger:
            owner._logger = configure_logger(owner.verbose, owner.tensorboard_log, log_name, is_new_run)

    def _log_if_due(self) -> None:
        if self.log_interval is None or self.ranks.rank:
            return
        before = self._logged_at
        self._logged_at = self.owner.log_counter
        if self._logged_at // self.log_interval > before // self.log_interval:
            self.owner.dump_logs()

    def dump_logs(self) -> None:
        """Write SB3's usual keys and the tracker's, with whatever the models have recorded."""
        if self.ranks.rank:
            return
        logger = self.owner.logger
        num_timesteps = self.counters.num_timesteps
        if self.tracker.is_logged:
            record_episodes(logger, self.owner.roster.agents, self.episodes, self.successes)
            self.tracker.record(logger)
            driver = self.collector.driver
            if driver is not None and driver.learned_reward is not None:
                driver.learned_reward.record_metrics(logger)
            seconds = max(time.time_ns() - self.start_time, 1) / 1e9
            logger.record("time/fps", int((num_timesteps - self.timesteps_at_start) / seconds))
            logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
            logger.record("time/total_timesteps", num_timesteps, exclude="tensorboard")
        logger.dump(num_timesteps)

    def state_dict(self) -> dict[str, Any]:
        own = {"episodes": episodes_as_columns(self.episodes), "learned_reward": self._learned_reward_state()}
        return vars(self.counters) | own | self.collector.state_dict() | self.tracker.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.counters).update({name: state[name] for name in vars(self.counters)})
        self.episodes.extend(episodes_from_columns(state["episodes"]))
        self._saved_learned_reward = state["learned_reward"]
        self.collector.load_state_dict(state)
        self.tracker.load_state_dict(state)

    def _learned_reward_state(self) -> dict[str, Any] | None:
        driver = self.collector.driver
        if driver is None or driver.learned_reward is None:
            return self._saved_learned_reward
        return driver.learned_reward.state_dict()


def _reward_bytes(mean_rewards: np.ndarray, infos: Sequence[dict[str, Any]]) -> list[bytes]:
    """The rewards that a callback can reach, in a form that is quick to compare."""
    by_agent = [info[REWARDS] for info in infos if REWARDS in info]
    return [np.asarray(mean_rewards).tobytes(), np.array(by_agent).tobytes()]
