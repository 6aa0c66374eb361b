"""What leagues and mixed teams have in common: one collector that drives a model for each side."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import get_system_info

from sb3_marl import algorithms
from sb3_marl.contests import checkpoints
from sb3_marl.contests.predictions import predict_by_seat
from sb3_marl.contests.side_learner import SideLearner, SideOutput
from sb3_marl.contests.sides import settings_for_seats
from sb3_marl.diagnostics.episodes import (
    log_labels,
)
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.make import as_vec_env
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.storage.archive import File
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner
from sb3_marl.training.on_policy import OnPolicyLearner
from sb3_marl.training.trainable import Trainable
from sb3_marl.training.trainer import Trainer
from sb3_marl.utils.validation import check_count, format_bytes, total_memory

#: The settings that a contest has apart from its sides.
_OWN_SETTINGS = ("seed", "verbose", "tensorboard_log", "device")


class Contest(Trainable, Learner):
    """Each of its ``sides`` is an ordinary model. All learn from the same steps of one env."""

    extras = ("buffers",)
    _is_self_play: ClassVar[bool] = False
    #: The values of its own settings that released files lack.
    _former_settings: ClassVar[dict[str, Any]] = {}

    stats_window_size = 100
    sides: list[SideLearner]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        algorithms.CONTESTS.setdefault(cls.algorithm_name, cls)

    def _start(self, seed: int | None, verbose: int, tensorboard_log: str | None, device: th.device | str) -> None:
        """The first step of a constructor or of ``load``. ``_built`` is the last."""
        seed = None if seed is None else check_count("seed", seed, 0)
        #: The attributes that a subclass has set before it called this.
        self._early_attributes = set(vars(self))
        self.trainer = Trainer(self, Tracker(self, is_self_play=self._is_self_play))
        super().__init__(
            MultiAgentPolicy, None, 0.0, tensorboard_log=tensorboard_log, verbose=verbose, device=device, seed=seed
        )
        del self.learning_rate, self.policy_kwargs, self.action_noise  # Those of the sides count.
        self.collector.learners = [self]
        self.sides = []
        self._episodes_at_last_update = 0
        self._n_updates_seen = 0

    def _built(self) -> None:
        self._check_memory()
        late_attributes = {"_library_attributes", "_logger", "n_envs"}
        self._library_attributes = (set(vars(self)) - self._early_attributes) | late_attributes

    def _subclass_attributes(self) -> dict[str, Any]:
        left_out = {*self._library_attributes, *self._excluded_save_params()}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __getattr__(self, name: str) -> Any:
        """A setting of the sides, if all that have it agree."""
        values = [getattr(side.model, name) for side in self._sides_with(name)]
        if not values:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if any(repr(value) != repr(values[0]) for value in values):
            raise AttributeError(f"The sides differ in {name}. Read it from one side's model: model_for(agent)[0].")
        return values[0]

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting of the sides goes to all that have it."""
        sides = self._sides_with(name)
        for side in sides:
            own = settings_for_seats(self.roster, side.view.seats, {name: value}, side.view.roster.agents)
            setattr(side.model, name, own[name])
        if not sides:
            super().__setattr__(name, value)

    def _sides_with(self, setting: str) -> list[SideLearner]:
        sides = () if setting in _OWN_SETTINGS else vars(self).get("sides", ())
        return [side for side in sides if setting in side.model.SETTINGS or setting == "lr_schedule"]

    def _check_memory(self) -> None:
        """Each side only checks its own buffer."""
        n_bytes = sum(side.buffer_bytes for side in self.sides)
        memory = total_memory()
        if n_bytes > memory:
            raise ValueError(
                f"The buffers of {len(self.sides)} sides need {format_bytes(n_bytes)} together, but this machine has "
                f"{format_bytes(memory)} of memory. Lower buffer_size or n_steps, or shrink the observations."
            )

    def _first_env(self, env: Any) -> None:
        driver = EnvDriver(as_vec_env(env))
        self._check_kind_of_env(driver)
        self._adopt(driver.roster)
        self._attach(driver)

    def _adopt(self, roster: Roster) -> None:
        self.roster = roster
        self.observation_space = roster.observation_space
        self.action_space = roster.action_space
        self.trainer.restart(self.stats_window_size)

    def _add_side(self, side: SideLearner) -> None:
        self.sides.append(side)
        self.collector.learners.append(side)
        self._enlist_models()

    def _enlist_models(self) -> None:
        """The sides' models count their steps, and run their schedules, by this contest's trainer."""
        self.trainer.models = [side.model for side in self.sides]
        for side in self.sides:
            side.model.trainer.counters = self.trainer.counters

    def _side_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Each side gets a seed of its own, so that like sides do not start from equal weights."""
        seed = None if self.seed is None else self.seed + len(self.sides)
        return {"seed": seed, "device": self.device, **settings}

    def model_for(self, agent: AgentID) -> tuple[MultiAgentAlgorithm, AgentID]:
        """The model that plays for ``agent``, and the id under which that model knows its seat."""
        self.roster.locate(agent)
        side, seat = next((side, seat) for side in self.sides for seat in side.view.seats if agent in seat)
        return side.model, side.model.agents[seat.index(agent)]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        self._share_logger()
        self._check_memory()
        return result

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As ``MADDPG.predict``, for any of the env's agents. Each is played by its side's latest model."""
        seats = [(side.model, side.view, seat) for side in self.sides for seat in side.view.seats]
        return predict_by_seat(self.roster, seats, observation, state, episode_start, deterministic, action_masks)

    def _check_env(self, driver: EnvDriver) -> None:
        self._check_kind_of_env(driver)
        difference = self.roster.difference(driver.roster)
        if difference is not None:
            raise ValueError(f"The env does not fit this model: {difference}. Build it as it was built for training.")

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write one checkpoint with all sides. If that fails, a previous file at ``path`` stays whole.

        :param exclude: ``["critic"]`` keeps only what ``predict`` needs. ``["buffers"]`` leaves out the latest steps.
        :param include: ``["buffers"]`` adds the sides' whole replay buffers, and not only their newest steps.
        """
        checkpoints.save(self, path, exclude, include)

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As ``MADDPG.load``. Settings in ``kwargs`` that are not this class's own change those of every side."""
        contest = checkpoints.load(cls, path, device, custom_objects or {}, kwargs)
        if print_system_info:
            get_system_info()
        # Each load then goes on with other episodes, and not with the run's first ones again.
        if contest.seed is None:
            contest.collector.seed_offset = contest._lifetime_timesteps
        if env is not None:
            contest.set_env(env, force_reset)
            if contest.seed is not None and contest.collector.last_obs is None:
                contest.collector.attached_driver().venv.seed(contest.seed + contest._lifetime_timesteps)
        return contest

    def get_parameters(self) -> dict[str, dict]:
        """Each side's ``get_parameters``, under the id of its first agent."""
        return {side.name: side.model.get_parameters() for side in self.sides}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take over parameters from ``get_parameters`` or from a checkpoint. If they do not fit, nothing changes."""
        checkpoints.set_parameters(self, load_path_or_dict, exact_match)

    @property
    def replay_buffer(self) -> dict[str, Any] | None:
        """Each off-policy side's buffer, under the id of its first agent. None if no side has one."""
        buffers = {side.name: getattr(side.model, "replay_buffer", None) for side in self.sides}
        return {name: buffer for name, buffer in buffers.items() if buffer is not None} or None

    def save_replay_buffer(self, path: File) -> None:
        """Write the buffers of all off-policy sides to one file."""
        checkpoints.save_replay_buffers(self, path)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Give each off-policy side its buffer from ``save_replay_buffer``."""
        checkpoints.load_replay_buffers(self, path)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the sides, the env and, as SB3 does, the global generators."""
        super().set_random_seed(seed)
        self.collector.forget_saved_env()
        for number, side in enumerate(self.sides):
            side.model._seed_generators(int(np.random.randint(2**31)) if seed is None else seed + number)

    def dump_logs(self) -> None:
        for side in self.sides:
            side.model.dump_logs()
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        super().dump_logs()

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}, after {self.num_timesteps:,} timesteps"]
        for side in self.sides:
            seats = " or ".join(str(list(seat)) for seat in side.view.seats)
            lines.append(f"\nFor {seats}: {side.model!r}")
        return "\n".join(lines)

    def log_counter(self) -> int:
        """The episodes up to the latest update."""
        # Many env copies of a short game end episodes at every step, so an on-policy side sets the pace.
        on_policy = [side for side in self.sides if isinstance(side.model, OnPolicyLearner)]
        n_updates = sum(side.model.updater.n_updates for side in on_policy or self.sides)
        if n_updates != self._n_updates_seen or self._episode_num < self._episodes_at_last_update:
            self._n_updates_seen = n_updates
            self._episodes_at_last_update = self._episode_num
        return self._episodes_at_last_update

    @property
    def _lifetime_timesteps(self) -> int:
        """All that were ever taken, whereas ``learn`` may restart ``num_timesteps``."""
        return self.sides[0].model._lifetime_timesteps

    @property
    def _n_updates(self) -> int:
        return sum(side.model.updater.n_updates for side in self.sides)

    @_n_updates.setter
    def _n_updates(self, n_updates: int) -> None:
        """SB3's constructor sets this."""

    def _share_logger(self) -> None:
        for side, label in zip(self.sides, self._side_labels(), strict=True):
            side.model.set_logger(Logger(None, [SideOutput(self.logger, label)]))

    def _side_labels(self) -> list[str]:
        """What follows ``train`` in each side's log keys."""
        if len(self.sides) == 1:
            return [""]
        return [f".{label}" for label in log_labels([side.view.seats[0][0] for side in self.sides])]

    def _check_kind_of_env(self, driver: EnvDriver) -> None:
        name = type(self).__name__
        if len(driver.roster) < 2:
            raise ValueError(f"{name} needs an env with several agents. For one agent, use the algorithm itself.")
        if driver.roster.n_frames > 1:
            raise ValueError(f"{name} cannot take a VecFrameStack. Stack the frames in the PettingZoo env instead.")
        if driver.learned_reward is not None:
            raise ValueError(f"{name} cannot take a GAILRewardWrapper. Imitate first, with one algorithm.")

    def _attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        super()._attach(driver, force_reset)
        for side in self.sides:
            side.attach(self.n_envs)

    def _setup_model(self) -> None:
        """The sides build themselves."""

    @abstractmethod
    def _own_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def _take_own_settings(self, **settings: Any) -> None:
        """Check and keep what ``_own_settings`` gave. The sides exist by then."""

    def _get_progress(self) -> dict[str, Any]:
        return self.trainer.state_dict()

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self.trainer.load_state_dict(progress)
