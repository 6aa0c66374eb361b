"""What leagues and mixed teams have in common: one trainer that runs a model for each side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.contests.sides import algorithm_class, critics_see_others, settings_for_sides
from sb3_marl.contests.trainer import ContestTrainer
from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.diagnostics.side_logger import SideLogger
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.policies.inputs import PredictInput
from sb3_marl.policies.probabilities import probabilities_for
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster
from sb3_marl.spaces.views import AgentView, Side
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner
from sb3_marl.training.trainable import Trainable
from sb3_marl.utils.validation import check_count, check_flag, format_bytes, total_memory

#: The settings of the run. They are the contest's own, though its models have some of the same names.
RUN_SETTINGS = ("seed", "verbose", "tensorboard_log", "device", "distributed")


class _AskedSide(NamedTuple):
    """One side's part of a call of ``predict``, as its model takes it."""

    number: int
    learner: SideLearner
    #: The model's id for each of the side's agents.
    model_ids: dict[AgentID, AgentID]
    #: The side's env copies in its learner's view.
    env_indices: np.ndarray
    seen: JointObservation
    starts: Any


class Contest(Trainable, Learner):
    """Each of its ``learners`` holds an ordinary model. All learn from the same steps of one env."""

    _is_self_play: ClassVar[bool] = False

    trainer: ContestTrainer

    def __init__(
        self,
        env: Any,
        seed: int | None,
        verbose: int,
        tensorboard_log: str | None,
        device: th.device | str,
        distributed: bool,
    ) -> None:
        """A contest without models. ``load`` passes a ``Roster`` as ``env``."""
        seed = None if seed is None else check_count("seed", seed, 0)
        check_flag("distributed", distributed)
        self.trainer = ContestTrainer(self, Tracker(self, is_self_play=self._is_self_play))
        super().__init__(
            MultiAgentPolicy, None, 0.0, tensorboard_log=tensorboard_log, verbose=verbose, device=device, seed=seed
        )
        del self.learning_rate, self.policy_kwargs, self.action_noise  # Those of the sides count.
        self.distributed = distributed
        self.env_name = None
        if distributed:
            self.device = self.trainer.join_ranks(self.device)
        self.learners: list[SideLearner] = []
        self._logger = Logger(folder=None, output_formats=[])  # Until a run sets one up.

        driver = None if isinstance(env, Roster) else EnvDriver(self._wrap_env(env))
        self.roster = env if driver is None else driver.roster
        if len(self.roster) < 2:
            raise ValueError(
                f"{type(self).__name__} needs an env with several agents. For one agent, use the algorithm itself."
            )
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space
        if driver is not None:
            self._attach(driver)

    def _add_model(self, algorithm: Any, settings: Mapping[str, Any], sides: Sequence[Side]) -> None:
        """Build the model that plays these sides.

        :param settings: the algorithm's, which may name a ``policy``.
        """
        algorithm = algorithm_class(algorithm)
        settings = {"seed": self._next_seed(), "device": self.device, "distributed": self.distributed, **settings}
        if settings["distributed"] != self.distributed:
            raise ValueError(f"All sides run in the same processes. Pass distributed to {type(self).__name__} itself.")
        view = AgentView.of_sides(self.roster, sides, critics_see_others(algorithm, settings))
        model = algorithm(settings.pop("policy", "MlpPolicy"), view.roster, **settings)
        learner = SideLearner(model, self.roster, sides)
        learner.connect(self.collector.attached_driver())
        model.prepare_run()
        self.learners.append(learner)

    def _next_seed(self) -> int | None:
        """Each model gets a seed of its own, so that like sides do not start from equal weights."""
        return None if self.seed is None else self.seed + len(self.learners)

    def _enlist(self) -> None:
        """Hand the learners, as they are now, to the trainer and its collector."""
        self.trainer.enlist([learner.model for learner in self.learners])
        self.collector.learners = list(self.learners)
        self._share_logger()
        # Each model only checks its own buffer.
        buffers = [getattr(learner.model, name) for learner in self.learners for name in learner.model.extras]
        n_bytes = sum(buffer.n_bytes for buffer in buffers if buffer is not None)
        memory = total_memory()
        if n_bytes > memory:
            raise ValueError(
                f"The buffers of {len(self.learners)} sides need {format_bytes(n_bytes)} together, but this machine "
                f"has {format_bytes(memory)} of memory. Lower buffer_size or n_steps, or shrink the observations."
            )

    def _setup_model(self) -> None:
        """The models build themselves."""

    def _check_env(self, driver: EnvDriver) -> None:
        difference = self.roster.difference(driver.roster)
        if difference is not None:
            raise ValueError(f"The env does not fit this model: {difference}. Build it as it was built for training.")

    def _attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        super()._attach(driver, force_reset)
        for learner in self.learners:
            learner.connect(driver)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self.trainer.drop_interrupted_episodes()
        for learner in self.learners:
            learner.connect(self.collector.attached_driver())
            learner.model.prepare_run()
        self._enlist()
        result = super()._setup_learn(*args, **kwargs)
        self._share_logger()
        return result

    # The sides' settings and models.

    def __getattr__(self, name: str) -> Any:
        """A setting of the sides, if all that have it agree."""
        values = [getattr(learner.model, name) for learner in self._learners_with(name)]
        if not values:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if any(repr(value) != repr(values[0]) for value in values):
            raise AttributeError(f"The sides differ in {name}. Read it from one side's model: model_for(agent)[0].")
        return values[0]

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting of the sides goes to all that have it."""
        learners = self._learners_with(name)
        for learner in learners:
            own = settings_for_sides(self.roster, learner.view.sides, {name: value}, learner.view.model_agents)
            setattr(learner.model, name, own[name])
        if not learners:
            super().__setattr__(name, value)

    def _learners_with(self, setting: str) -> list[SideLearner]:
        learners = () if setting in RUN_SETTINGS else vars(self).get("learners", ())
        return [learner for learner in learners if setting in learner.model.SETTINGS or setting == "lr_schedule"]

    def _sides(self) -> list[tuple[SideLearner, int, Side]]:
        """Each side, with its learner and its index among that one's sides."""
        return [(learner, index, side) for learner in self.learners for index, side in enumerate(learner.view.sides)]

    def model_for(self, agent: AgentID) -> tuple[MultiAgentAlgorithm, AgentID]:
        """The model that plays for ``agent``, and the id under which that model knows it."""
        self.roster.locate(agent)
        learner, _, side = next(entry for entry in self._sides() if agent in entry[2])
        return learner.model, learner.view.model_agents[side.index(agent)]

    def side_of(self, agent: AgentID) -> Side:
        """The agents that play together with ``agent``, and that one itself."""
        self.roster.locate(agent)
        return next(side for _, _, side in self._sides() if agent in side)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As ``MADDPG.predict``, for any of the env's agents. Each is played by its side's latest model."""
        inputs = self._read(observation, action_masks)
        if not inputs.agents:
            return {}, state
        states = self._states_by_side(state)
        actions = np.zeros((inputs.n_envs, self.roster.action_size), np.float32)
        for side in self._asked_sides(inputs, states, episode_start):
            model = side.learner.model
            chosen, states[side.number] = model.predict(side.seen, states[side.number], side.starts, deterministic)
            side.learner.view.write_actions(actions, side.env_indices, chosen)
        return inputs.actions(actions), tuple(states) if self._has_lstms() else state

    def action_probabilities(
        self, observation: Any, state: Any = None, episode_start: Any = None, action_masks: Any = None
    ) -> Any:
        """As ``MADDPG.action_probabilities``, for any of the env's agents."""
        inputs = self._read(observation, action_masks)
        if not inputs.agents:
            return {}
        states = self._states_by_side(state)
        by_agent: dict[AgentID, np.ndarray] = {}
        for side in self._asked_sides(inputs, states, episode_start):
            policy = side.learner.model.policy
            own = probabilities_for(policy, PredictInput(policy.roster, side.seen), states[side.number], side.starts)
            by_agent |= {agent: own[model_agent] for agent, model_agent in side.model_ids.items()}
        return inputs.probabilities(by_agent)

    def _read(self, observation: Any, action_masks: Any) -> PredictInput:
        has_messages = any(learner.model.policy.channel for learner in self.learners)
        return PredictInput(self.roster, observation, action_masks, may_wait=has_messages)

    def _has_lstms(self) -> bool:
        return any(learner.model.policy.rnn_size for learner in self.learners)

    def _states_by_side(self, state: Any) -> list[Any]:
        n_sides = len(self._sides())
        states = list(state) if self._has_lstms() and state is not None else [None] * n_sides
        if len(states) != n_sides:
            raise ValueError("state must be None, or what the last call of this method returned.")
        return states

    def _asked_sides(self, inputs: PredictInput, states: Sequence[Any], episode_start: Any) -> Iterator[_AskedSide]:
        for number, (learner, index, side) in enumerate(self._sides()):
            # A side that is not asked must still hear of the episodes' starts, if it has a state.
            if states[number] is None and set(side).isdisjoint(inputs.agents):
                continue
            ids = dict(zip(side, learner.view.model_agents, strict=True))
            inputs.require_masks([agent for agent in side if ids[agent] in learner.model.policy.masked_agents])
            if learner.model.policy.channel is not None:
                asked = {ids[agent] for agent in inputs.agents if agent in ids}
                learner.model.policy.channel.warn_of_unheard(asked, env_ids={own: agent for agent, own in ids.items()})
            starts = episode_start
            if isinstance(starts, Mapping):
                starts = {ids[agent]: flags for agent, flags in starts.items() if agent in ids}
            env_indices = index * inputs.n_envs + np.arange(inputs.n_envs)
            seen = learner.view.observation_at(inputs.observation, env_indices)
            yield _AskedSide(number, learner, ids, env_indices, seen, starts)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}, after {self.num_timesteps:,} timesteps"]
        for learner in self.learners:
            sides = " or ".join(str(list(side)) for side in learner.view.sides)
            lines.append(f"\nFor {sides}: {learner.model!r}")
        return "\n".join(lines)

    # Seeds.

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the sides, the env and, as SB3 does, the global generators."""
        self._seed_run(seed)
        for number, learner in enumerate(self.learners):
            learner.model.seed_generators(int(np.random.randint(2**31)) if seed is None else seed + number)

    def _seed_run(self, seed: int | None) -> None:
        """Seed all but the models."""
        super().set_random_seed(seed)

    # Counters and logs.

    @property
    def stats_window_size(self) -> int:  # type: ignore[override]
        """The contest logs the episodes for all sides, so it takes the largest of their windows."""
        return max(learner.model.stats_window_size for learner in self.learners)

    @property
    def _lifetime_timesteps(self) -> int:  # type: ignore[override]
        return self.learners[0].model._lifetime_timesteps

    @property
    def _n_updates(self) -> int:
        return sum(learner.model.updater.n_updates for learner in self.learners)

    @_n_updates.setter
    def _n_updates(self, n_updates: int) -> None:
        """SB3's constructor sets this."""

    def warn_if_untrained(self) -> None:
        for learner in self.learners:
            learner.model.warn_if_untrained([agent for side in learner.view.sides for agent in side])

    def set_logger(self, logger: Logger) -> None:
        super().set_logger(logger)
        self._share_logger()

    def dump_logs(self) -> None:
        for learner in self.learners:
            learner.model.dump_logs()
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        super().dump_logs()

    def _share_logger(self) -> None:
        """Not through ``set_logger``, so that a model still sets up its own logs for a run of its own."""
        for learner, label in zip(self.learners, self._log_labels(), strict=True):
            learner.model._logger = SideLogger(self.logger, label)

    def _log_labels(self) -> list[str]:
        """What follows ``train`` in each model's log keys."""
        if len(self.learners) == 1:
            return [""]
        return [f".{label}" for label in log_labels([learner.view.sides[0][0] for learner in self.learners])]
