"""The only loop that steps an env, for training, evaluation and recording alike."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from sb3_marl.backends.distributed.ranks import ALONE, Ranks
from sb3_marl.diagnostics.episodes import RunningEpisodes
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.roster import ACTING, JointObservation
from sb3_marl.training.env_identity import EnvIdentity, Likeness
from sb3_marl.training.env_watch import EnvWatch
from sb3_marl.training.snapshots import restore_env, snapshot_env

_Model = TypeVar("_Model")
#: Training is warned of when it has started new episodes this often, and none has reached its end.
_MOST_FRUITLESS_STARTS = 5


class Learner(Protocol):
    """What a ``Collector`` drives. The defaults are those of a fixed policy, which only acts."""

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        """Write this learner's part of the ``[envs, joint action]`` array, in the env's units."""

    def review_steps(self, likeness: Likeness) -> bool:
        """Before a run, drop the stored steps that it must not learn from.

        :param likeness: how the env compares with that of the last run.
        :return: whether the steps were those of a default checkpoint, from another env.
        """
        return False

    def start_episodes(self, n_envs: int) -> None:
        """Hear that all env copies are about to be reset, so the next steps do not continue the last ones."""
        return

    def observe(self, transition: Transition) -> None:
        """Hear what the actions led to."""
        return

    def update_is_due(self) -> bool:
        return False

    def update_if_due(self) -> None:
        return


class Collector:
    """Steps an env for any number of learners, each of which acts for some of its agents.

    A loaded model's collector has no env at first. It keeps what was saved about the env until it gets one.

    :param listeners: they hear of each step and reset before the learners do, and do not act.
    """

    def __init__(
        self, learners: Sequence[Learner], driver: EnvDriver | None = None, listeners: Sequence[Learner] = ()
    ) -> None:
        self.learners = list(learners)
        self.listeners = list(listeners)
        self.driver: EnvDriver | None = None
        self.n_envs: int | None = None
        #: In a distributed run, each rank has a collector with as many env copies, and all take as many steps.
        self.ranks: Ranks = ALONE
        #: What the ``VecEnv`` last returned. None if the env must be reset before the next step.
        self.last_obs: Any = None
        #: Joint steps so far, for error messages.
        self.timestep = 0
        self.episodes = RunningEpisodes(0, 0)
        #: A batched task in the middle of its episodes, as it was saved.
        self.saved_env: dict[str, Any] | None = None
        #: For a loaded model without a seed: what is added to its env's seed, so that earlier episodes do not repeat.
        self.seed_offset = 0
        #: What a ``GAILRewardWrapper`` had learned, for as long as the env has none.
        self._saved_learned_reward: dict[str, Any] | None = None
        #: The files that the running ``EvalCallback``s save their best models to. Those need no steps.
        self.best_model_paths: list[str] = []
        self._identity = EnvIdentity()
        self._is_newly_loaded = False
        self._is_training = False
        self._watch: EnvWatch | None = None
        self._starts_since_an_end = 0
        if driver is not None:
            self.attach(driver)

    def attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        """:param force_reset: False goes on from the last observation, if the number of env copies allows."""
        n_envs = driver.venv.num_envs
        if force_reset or n_envs != self.n_envs:
            self.last_obs = None
        if self.last_obs is None or self.driver is None:
            self.episodes = RunningEpisodes(n_envs, len(driver.roster))
        if driver.learned_reward is None:
            self._saved_learned_reward = self._learned_reward_progress()
        elif self._saved_learned_reward is not None:
            driver.learned_reward._resume(self._saved_learned_reward)
            self._saved_learned_reward = None
        self.driver = driver
        self.n_envs = n_envs
        self._watch = None
        self._take_env()
        if self.last_obs is not None:
            self.watch.claim()
            self.watch.remember()

    @property
    def step_size(self) -> int:
        """The timesteps that one step adds: the env copies of all ranks."""
        return self.attached_driver().venv.num_envs * self.ranks.world_size

    def attached_driver(self) -> EnvDriver:
        if self.driver is None:
            raise ValueError("This model has no env to learn from. Pass env to load(), or call set_env(env).")
        return self.driver

    def start_run(self, timestep: int, is_new_run: bool) -> None:
        """Go on with the episodes in progress, or with saved ones. If there are neither, start new ones.

        :param is_new_run: the caller does not expect to resume a saved run exactly.
        """
        self.timestep = timestep
        venv = self._take_env().venv
        self._drop_stale_observation()
        likeness = self._compare_env()
        is_from_other_env = [learner.review_steps(likeness) for learner in self.learners]
        seed = venv.unwrapped._seeds[0]
        if self.seed_offset and seed is not None:
            seed = venv.seed(seed + self.seed_offset)[0]
        if (
            self.saved_env is not None
            and not any(is_from_other_env)
            and restore_env(venv, self.episodes, self.saved_env)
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
        self.watch.claim()
        if self.last_obs is None:
            self._start_training_episodes()
        self.watch.remember(only_bookkeeping=True)

    def _compare_env(self) -> Likeness:
        may_reset = self._is_newly_loaded and self.last_obs is None
        self._is_newly_loaded = False
        likeness = self._identity.start_run(self.attached_driver().venv, self._trial_reset if may_reset else None)
        # A default checkpoint is rank 0's, and the ranks must keep or drop their steps together.
        return Likeness(self.ranks.meet("start training", likeness)[0])

    def _trial_reset(self) -> None:
        """The seeds and options stay for the reset that starts the run."""
        driver = self.attached_driver()
        root = driver.venv.unwrapped
        seeds, options = root._seeds, root._options
        driver.reset(self.timestep)
        root._seeds, root._options = seeds, options

    def forget_saved_env(self) -> None:
        self.saved_env = None
        self.seed_offset = 0

    @property
    def watch(self) -> EnvWatch:
        if self._watch is None:
            self._watch = EnvWatch(self.attached_driver().venv)
        return self._watch

    def reset(self) -> None:
        """Start new episodes in all env copies."""
        driver = self._take_env()
        for learner in (*self.listeners, *self.learners):
            learner.start_episodes(driver.venv.num_envs)
        self.saved_env = None
        self.watch.claim()
        self.last_obs = driver.reset(self.timestep)
        self.episodes = RunningEpisodes(driver.venv.num_envs, len(driver.roster))

    def observation(self) -> JointObservation:
        """What the agents see now."""
        driver = self.attached_driver()
        if self.last_obs is None:
            self.reset()
        # A wrapper may write the next observation into the same arrays.
        return {key: array.copy() for key, array in driver.read(self.last_obs).items()}

    def step(self) -> Transition:
        """Ask the learners for actions, step every env copy once, and tell the learners what came of it."""
        driver = self.attached_driver()
        observation = self.observation()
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
        self._note_env_state()
        self._is_training = False
        self.best_model_paths = []
        self._drop_stale_observation()
        self.watch.remember()

    def training_step(self, may_be_played_on: bool) -> Transition:
        """``step``, after new episodes have been started if the last ones cannot go on.

        :param may_be_played_on: a user's callback gets the env before the next step.
        """
        self._drop_stale_observation()
        self.watch.forget()
        if self.last_obs is None:
            self._start_training_episodes()
        try:
            transition = self.watch.study("step", self.step)
        except BaseException:
            self.last_obs = None  # The learners may have missed this step, so its episodes cannot go on.
            raise
        if len(transition.ended):
            self._starts_since_an_end = 0
        if not self._is_training:
            self._is_training = True
            self._note_env_state()  # A counter of steps may be back at 0 when the run ends.
        if may_be_played_on:
            self.watch.remember(only_bookkeeping=True)
        return transition

    def _start_training_episodes(self) -> None:
        self.watch.study("reset", self.reset)
        self._starts_since_an_end += 1
        if self._starts_since_an_end == _MOST_FRUITLESS_STARTS:
            warnings.warn(
                f"Training has started new episodes {_MOST_FRUITLESS_STARTS} times, and none has reached its end, so "
                "only their first steps are learned from. A file cannot hold this env's state, and playing on the env "
                "loses it. Evaluate on another env, keep one VecEnv and pass it to load() with force_reset=False, or "
                "train for longer in each call.",
                stacklevel=1,
            )

    def _note_env_state(self) -> None:
        """An env that is within a step, or has failed in one, may not answer."""
        if self._is_training and self.last_obs is not None:
            self._identity.note_state(self.attached_driver().venv)

    def _is_stale(self) -> bool:
        """Whether something else has played on the env since it gave ``last_obs``."""
        return self._watch is not None and self._watch.was_played_on()

    def _drop_stale_observation(self) -> None:
        if self._is_stale():
            self.last_obs = None

    def snapshot(self) -> dict[str, Any] | None:
        """The state of the episodes in progress, if the env is a batched task."""
        if self.saved_env is None and self.driver is not None and self.last_obs is not None and not self._is_stale():
            return snapshot_env(self.driver.venv, self.episodes, self.last_obs)
        return self.saved_env

    def copy_of_owner(self, model: _Model, memo: dict[int, Any]) -> _Model:
        """A deep copy of the model that this collector belongs to, with the same env and logger."""
        shared = (self.driver, self._watch, vars(model)["env"], vars(model).get("_logger"))
        memo.update({id(part): part for part in shared})
        twin = memo[id(model)] = object.__new__(type(model))
        vars(twin).update(copy.deepcopy(vars(model), memo))
        memo[id(self)]._is_training = False
        memo[id(self)].leave_env()
        return twin

    def leave_env(self) -> None:
        """Let another collector use the env. A batched task's episodes go on later, and others start anew."""
        self.saved_env = copy.deepcopy(self.snapshot())
        self.last_obs = None
        self._watch = None

    def state_dict(self) -> dict[str, Any]:
        self._note_env_state()
        return {
            "env_identity": self._identity.state_dict(),
            "last_observation": None if self._is_stale() else self.last_obs,
            "n_envs": self.n_envs,
            "learned_reward": self._learned_reward_progress(),
            "starts_since_an_end": self._starts_since_an_end,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_obs = state["last_observation"]
        self.n_envs = state["n_envs"]
        if state["env_identity"] is not None:
            self._identity.load_state_dict(state["env_identity"])
            self._is_newly_loaded = True
        self._saved_learned_reward = state["learned_reward"]
        self._starts_since_an_end = state["starts_since_an_end"]

    def _learned_reward_progress(self) -> dict[str, Any] | None:
        learned_reward = None if self.driver is None else self.driver.learned_reward
        return self._saved_learned_reward if learned_reward is None else learned_reward._get_progress()

    def _take_env(self) -> EnvDriver:
        """A model and its deep copy share an env, and use it in turns."""
        driver = self.attached_driver()
        if isinstance(driver.stepped_by, Collector) and driver.stepped_by is not self:
            driver.stepped_by.leave_env()
        driver.stepped_by = self
        return driver
