"""The only loop that steps an env, for training, evaluation and recording alike."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sb3_marl.backends.distributed.ranks import ALONE, Ranks
from sb3_marl.diagnostics.infos import Successes
from sb3_marl.envs.batched import LazyInfos
from sb3_marl.envs.contract import SUCCESS, Step
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.identity import EnvIdentity, Likeness
from sb3_marl.envs.snapshots import restore_env, snapshot_env
from sb3_marl.envs.transition import EpisodeInfo, Transition
from sb3_marl.spaces.roster import ACTING, JointObservation

#: The user is warned after this many resets in a row with no episode finished in between.
_MOST_FRUITLESS_STARTS = 5


class Learner:
    """What a ``Collector`` drives. The defaults are those of a fixed policy, which only acts."""

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        """Write this learner's part of the ``[envs, joint action]`` array, in the env's units."""
        return

    def review_steps(self, likeness: Likeness) -> bool:
        """Before a run, drop the stored steps that it must not learn from.

        :param likeness: how the env compares with that of the last run.
        :return: whether the steps were those of a default checkpoint, from another env.
        """
        return False

    def start_episodes(self, n_envs: int) -> None:
        """Called before all envs are reset, so the next steps do not continue the last ones."""
        return

    def observe(self, transition: Transition) -> None:
        """Called after each step, with its results."""
        return

    def update_is_due(self) -> bool:
        return False

    def update_if_due(self) -> None:
        return

    def catch_up(self) -> None:
        """Do the work that waits for a block of steps. A user's code runs next, and may change the networks."""
        return


class RunningEpisodes:
    """The returns and lengths of the episodes in progress, one for each env."""

    def __init__(self, n_envs: int, n_agents: int) -> None:
        self.returns = np.zeros((n_envs, n_agents))
        self.took_part = np.zeros((n_envs, n_agents), bool)
        self.lengths = np.zeros(n_envs, np.int64)
        #: What an exact resume restores, in place.
        self.arrays: list[np.ndarray] = [self.returns, self.took_part, self.lengths]
        self._successes = Successes()

    def add(self, acting: np.ndarray, step: Step, ended: np.ndarray) -> list[EpisodeInfo]:
        """Count a step, and return the episodes that it has ended, in the envs whose indices are ``ended``."""
        self.returns += step.env_rewards
        self.took_part |= acting
        self.lengths += 1
        if not isinstance(step.infos, LazyInfos):
            for env_index, info in enumerate(step.infos):
                self._successes.add(env_index, info)
        if not len(ended):
            return []
        means = self.returns[ended].mean(axis=1).tolist()
        lengths = self.lengths[ended].tolist()
        by_agent = np.where(self.took_part[ended], self.returns[ended], np.nan)
        reports = self._reports(step, ended)
        episodes = [
            {"r": mean, "l": length, **report, "agents": returns}
            for mean, length, report, returns in zip(means, lengths, reports, by_agent, strict=True)
        ]
        for array in self.arrays:
            array[ended] = 0
        return episodes

    def _reports(self, step: Step, ended: np.ndarray) -> list[EpisodeInfo]:
        """What the infos say of the episodes. A monitor's return replaces ours, since wrappers may change rewards."""
        if isinstance(step.infos, LazyInfos) and step.infos.successes is None and step.infos.episodes is not None:
            # Only the time is new here, and an info for each short game would cost more than playing it.
            return [{"t": step.infos.episodes.seconds}] * len(ended)
        reports = []
        for env_index in ended.tolist():
            info = step.infos[env_index]
            success = self._successes.end_episode(env_index, info)
            reports.append(info.get("episode", {}) | ({} if success is None else {SUCCESS: success}))
        return reports


class Collector:
    """Steps an env for any number of learners, each of which acts for some of its agents.

    A loaded model's collector has no env at first. It keeps what was saved about the env until it gets one.

    :param listeners: they are told of each step and reset before the learners are, and do not act.
    """

    def __init__(
        self, learners: Sequence[Learner], driver: EnvDriver | None = None, listeners: Sequence[Learner] = ()
    ) -> None:
        self.learners = list(learners)
        self.listeners = list(listeners)
        self.driver: EnvDriver | None = None
        self.n_envs: int | None = None
        #: In a distributed run, each rank has a collector with as many envs, and all take as many steps.
        self.ranks: Ranks = ALONE
        #: What the ``VecEnv`` last returned. None if the env must be reset before the next step.
        self.last_obs: Any = None
        #: Timesteps so far, for error messages.
        self.timestep = 0
        self.episodes = RunningEpisodes(0, 0)
        #: A batched task in the middle of its episodes, as it was saved.
        self.saved_env: dict[str, Any] | None = None
        #: For a loaded model without a seed: what is added to its env's seed, so that earlier episodes do not repeat.
        self.seed_offset = 0
        #: Whether ``learn`` is under way, as it is for a callback.
        self.is_running = False
        self._identity = EnvIdentity()
        self._starts_since_an_end = 0
        if driver is not None:
            self.attach(driver)

    def attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        """:param force_reset: False goes on from the last observation, if the number of envs allows."""
        n_envs = driver.venv.num_envs
        if force_reset or n_envs != self.n_envs:
            self.last_obs = None
        if self.last_obs is None or self.driver is None:
            self.episodes = RunningEpisodes(n_envs, len(driver.roster))
        self.driver = driver
        self.n_envs = n_envs
        self._take_env()
        if self.last_obs is not None:
            driver.pause()

    @property
    def step_size(self) -> int:
        """The timesteps that one step adds: the envs of all ranks."""
        return self.attached_driver().venv.num_envs * self.ranks.world_size

    def attached_driver(self) -> EnvDriver:
        if self.driver is None:
            raise ValueError(
                "This model has no env to learn from. Pass env to load(), or call set_env(env). "
                "For logs, call learn_offline()."
            )
        return self.driver

    def start_run(self, timestep: int, is_new_run: bool) -> None:
        """Go on with the episodes in progress, or with saved ones. If there are neither, start new ones.

        :param is_new_run: the caller does not expect to resume a saved run exactly.
        """
        self.timestep = timestep
        driver = self._take_env()
        venv = driver.venv
        if driver.was_played_on():
            self.last_obs = None
        likeness = driver.start_run(self._identity, may_reset=self.last_obs is None)
        # A default checkpoint is rank 0's, and the ranks must keep or drop their steps together.
        likeness = Likeness(self.ranks.meet("start training", likeness)[0])
        is_from_other_env = [learner.review_steps(likeness) for learner in self.learners]
        seed = venv.unwrapped._seeds[0]
        if self.seed_offset and seed is not None:
            seed = venv.seed(seed + self.seed_offset)[0]
        if (
            self.saved_env is not None
            and not any(is_from_other_env)
            and restore_env(venv, self.episodes.arrays, self.saved_env)
        ):
            self.last_obs = self.saved_env["observation"]
            if self.seed_offset and is_new_run:
                # The episodes after these follow the env that the user has handed over.
                venv.unwrapped.rng = np.random.default_rng(seed)  # type: ignore[attr-defined]
        elif self.saved_env is not None and not is_new_run:
            warnings.warn(
                "Training goes on with new episodes, because the env's task, arguments, copies or wrappers are not the "
                "saved ones. For an exact resume, build the env as it was built before.",
                stacklevel=4,
            )
        self.forget_saved_env()
        if self.last_obs is None:
            self._start_training_episodes()
        driver.pause(for_callback=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def forget_saved_env(self) -> None:
        self.saved_env = None
        self.seed_offset = 0

    def forget_episodes(self) -> None:
        """The next run starts new episodes, and neither those in progress nor saved ones."""
        self.saved_env = None
        self.last_obs = None

    def reset(self) -> None:
        """Start new episodes in all envs."""
        driver = self._take_env()
        self.last_obs = None
        for learner in (*self.listeners, *self.learners):
            learner.start_episodes(driver.venv.num_envs)
        self.saved_env = None
        self.last_obs = driver.reset(self.timestep)
        self.episodes = RunningEpisodes(driver.venv.num_envs, len(driver.roster))

    def observation(self) -> JointObservation:
        """What the agents see now."""
        driver = self.driver or self.attached_driver()
        if self.last_obs is None:
            self.reset()
        observation = driver.read(self.last_obs) if driver.converts_observations else self.last_obs
        # A wrapper may write the next observation into the same arrays.
        return {key: array.copy() for key, array in observation.items()}

    def step(self) -> Transition:
        """Ask the learners for actions, step all envs once, and give the learners the results."""
        observation = self.observation()
        driver = self.driver
        assert driver is not None
        actions = np.zeros((driver.venv.num_envs, driver.roster.action_size), np.float32)
        for learner in self.learners:
            learner.act(observation, actions)

        env_actions = driver.to_env(actions)
        # If the env fails or is interrupted, its state is unknown, and it must be reset.
        self.last_obs = None
        n_timesteps = len(actions) * self.ranks.world_size
        step = driver.step(env_actions, self.timestep + n_timesteps)
        self.last_obs = step.new_obs
        self.timestep += n_timesteps

        ended = step.dones.nonzero()[0]
        episodes = self.episodes.add(observation[ACTING], step, ended)
        transition = Transition(observation, actions, env_actions, step, ended, episodes, n_timesteps)
        for learner in (*self.listeners, *self.learners):
            learner.observe(transition)
        return transition

    def end_run(self) -> None:
        assert self.driver is not None
        if self.driver.was_played_on():
            self.last_obs = None
        self.driver.pause()
        for learner in self.learners:
            learner.catch_up()

    def training_step(self, may_be_played_on: bool) -> Transition:
        """``step``, after new episodes have been started if the last ones cannot go on.

        :param may_be_played_on: a user's callback gets the env before the next step.
        """
        assert self.driver is not None
        if self.last_obs is None or self.driver.was_played_on():
            self._start_training_episodes()
        try:
            transition = self.step()
        except BaseException:
            self.last_obs = None  # The learners may have missed this step, so its episodes cannot go on.
            raise
        if len(transition.ended):
            self._starts_since_an_end = 0
        if may_be_played_on:
            self.driver.pause(for_callback=True)
            for learner in self.learners:
                learner.catch_up()
        return transition

    def _start_training_episodes(self) -> None:
        self.reset()
        self._starts_since_an_end += 1
        if self._starts_since_an_end == _MOST_FRUITLESS_STARTS:
            warnings.warn(
                f"Training has started new episodes {_MOST_FRUITLESS_STARTS} times, and none has reached its end, so "
                "only their first steps are learned from. A file cannot hold this env's state, and playing on the env "
                "loses it. Evaluate on another env, keep one VecEnv and pass it to load() with force_reset=False, or "
                "train for longer in each call.",
                stacklevel=1,
            )

    def _current_obs(self) -> Any:
        """``last_obs``, or None if someone else has played on the env since."""
        return None if self.driver is not None and self.driver.was_played_on() else self.last_obs

    def snapshot(self) -> dict[str, Any] | None:
        """The state of the episodes in progress, if the env is a batched task."""
        if self.saved_env is None and self.driver is not None and self._current_obs() is not None:
            return snapshot_env(self.driver.venv, self.episodes.arrays, self.last_obs)
        return self.saved_env

    def leave_env(self) -> None:
        """Let another collector use the env. A batched task's episodes go on later, and others start anew."""
        self.saved_env = copy.deepcopy(self.snapshot())
        self.last_obs = None

    def state_dict(self) -> dict[str, Any]:
        if self.driver is not None:
            self.driver.note_state()
        return {
            "env_identity": self._identity.state_dict(),
            "last_observation": self._current_obs(),
            "n_envs": self.n_envs,
            "starts_since_an_end": self._starts_since_an_end,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_obs = state["last_observation"]
        self.n_envs = state["n_envs"]
        if state["env_identity"] is not None:
            self._identity.load_state_dict(state["env_identity"])
        self._starts_since_an_end = state["starts_since_an_end"]

    def _take_env(self) -> EnvDriver:
        """A model and its deep copy share an env, and use it in turns."""
        driver = self.attached_driver()
        if isinstance(driver.stepped_by, Collector) and driver.stepped_by is not self:
            driver.stepped_by.leave_env()
        driver.stepped_by = self
        return driver
