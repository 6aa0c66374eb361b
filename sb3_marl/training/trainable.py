"""SB3's methods and attributes for running a training, which models and contests both hand on to a ``Trainer``."""

import copy
from abc import abstractmethod
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, Self

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.make import as_vec_env
from sb3_marl.envs.names import name_of
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.training.scoring.eval_callbacks import init_callback
from sb3_marl.training.step_callbacks import TimestepsProgressBar
from sb3_marl.training.trainer import Trainer
from sb3_marl.utils.validation import check_count


def forwarded(path: str) -> Any:
    """An attribute that lives in a part, at a dotted ``path``. SB3's tools read it, and may set it."""
    part, _, name = path.rpartition(".")

    def write(self: object, value: object) -> None:
        setattr(attrgetter(part)(self), name, value)

    return property(attrgetter(path), write)


class Trainable(BaseAlgorithm):
    """A subclass sets ``trainer`` before it runs SB3's constructor."""

    #: The name in logs and checkpoints. A subclass of a finished algorithm inherits it.
    algorithm_name: ClassVar[str]
    #: What ``save`` can add on request.
    extras: ClassVar[tuple[str, ...]] = ()

    trainer: Trainer
    roster: Roster
    #: The name of its latest env, which checkpoints record. It is None if that is unknown.
    env_name: str | None
    stats_window_size: int
    distributed: bool
    #: All that it has ever taken. ``learn`` may restart ``num_timesteps``, but never this.
    _lifetime_timesteps: int

    collector = forwarded("trainer.collector")
    num_timesteps = forwarded("trainer.counters.num_timesteps")
    ep_info_buffer = forwarded("trainer.episodes")
    ep_success_buffer = forwarded("trainer.successes")
    start_time = forwarded("trainer.start_time")
    _total_timesteps = forwarded("trainer.counters.total_timesteps")
    _episode_num = forwarded("trainer.counters.episode_num")
    _current_progress_remaining = forwarded("trainer.counters.current_progress_remaining")
    _num_timesteps_at_start = forwarded("trainer.timesteps_at_start")
    _last_obs = forwarded("trainer.collector.last_obs")
    #: The number of what ``log_interval`` counts.
    log_counter = forwarded("trainer.counters.episode_num")

    @property
    def agents(self) -> list[AgentID]:
        """The agents' ids, in the order of the per-agent arrays in a ``VecEnv``'s infos."""
        return list(self.roster.agents)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the agents.

        :param total_timesteps: joint steps to take, summed over env copies. In a game of turns, a step is one move.
        :param callback: SB3 callbacks, called after every step of the ``VecEnv``.
        :param log_interval: episodes between logs. A contest also waits until there has been an update since the last.
        :param tb_log_name: the run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: False goes on with ``num_timesteps``, the logs and the schedules of the last call.
        :param progress_bar: show a progress bar.
        """
        self.trainer.log_interval = None if log_interval is None else check_count("log_interval", log_interval)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar
        )
        with self.collector.running():
            self.trainer.run(total_timesteps, callback, locals())
        return self

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another env with the same agents and spaces. The number of copies may differ.

        :param env: anything that the constructor takes.
        :param force_reset: False goes on from the last observation, for an env that is in the middle of that episode.
        """
        driver = EnvDriver(self._wrap_env(env))
        self._check_env(driver)
        if self.env is not None:
            self.trainer.tracker.forget_history()
        self._attach(driver, force_reset or not isinstance(env, VecEnv))  # A new ``VecEnv`` is in no episode.

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the env and, as SB3 does, the global generators."""
        super().set_random_seed(None if seed is None else self.trainer.env_seed(seed))
        self.collector.forget_saved_env()
        if seed is None and self.trainer.ranks.rank and self.env is not None:
            # The script may have given every rank's env the same seed.
            self.env.seed(self.trainer.draw_seed())

    def dump_logs(self) -> None:
        self.trainer.dump_logs()

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("sb3_marl collects within learn(). Call that, with a callback for each step.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the logger and the env, since few envs can be copied."""
        shared: list[object] = [self.env, self.logger]
        driver = self.collector.driver
        if driver is not None:
            driver.note_state()
            shared += [driver, driver.learned_reward]
        memo.update({id(part): part for part in shared})
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin.collector.leave_env()
        twin.collector.is_running = False
        return twin

    # What the trainer asks.

    def callback_locals(self, transition: Transition) -> dict[str, Any]:
        """What callbacks find in ``locals`` after this step, beside the env's own results."""
        return {"env": self.env, "actions": transition.env_actions}

    # Setting up.

    @abstractmethod
    def _check_env(self, driver: EnvDriver) -> None:
        """Refuse an env that the models cannot train in."""

    def _attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        self.trainer.attach(driver, force_reset)
        self.env = driver.venv
        self.env_name = name_of(driver.venv)
        self.n_envs = driver.venv.num_envs

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env)

    def finish_loading(self, env: Any, force_reset: bool) -> None:
        """Internal: the last step of ``load``. Take the env, if any, and seed the episodes that start anew."""
        if self.seed is None:
            self.collector.seed_offset = self._lifetime_timesteps
        if env is None:
            return
        roster = self.roster
        self.set_env(env, force_reset)
        if self.roster is not roster:  # It has been built anew for other agents, and starts a new run.
            self.trainer.restart()
        collector = self.collector
        venv = collector.attached_driver().venv
        if self.seed is not None and collector.last_obs is None:
            # Reproducible, and yet not a replay of the run's first episodes.
            venv.seed(self.trainer.env_seed(self.seed + self._lifetime_timesteps))
        elif collector.ranks.rank and collector.last_obs is None and collector.saved_env is None:
            venv.seed(self.trainer.draw_seed())

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self.trainer.start(total_timesteps, reset_num_timesteps, tb_log_name)
        ranks = self.trainer.ranks
        callback = self._init_callback(callback, progress_bar and ranks.is_alone)
        if progress_bar and not ranks.is_alone and ranks.rank == 0:
            callback = self._init_callback(CallbackList([callback, TimestepsProgressBar()]))
        return self._total_timesteps, callback

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        return init_callback(self, callback, progress_bar)
