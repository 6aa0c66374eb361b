"""A model: the settings, networks and stored steps of one algorithm. It learns, and a ``Trainer`` runs it."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from torch import nn

from sb3_marl.backends.choice import choose_backend
from sb3_marl.backends.distributed.sync import checksum
from sb3_marl.buffers.batches import AgentColumn
from sb3_marl.buffers.store import Arrays
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.trajectories import refuse_table
from sb3_marl.diagnostics.episodes import log_labels
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.identity import Likeness
from sb3_marl.envs.learned_reward import RewardFunction
from sb3_marl.envs.transition import Transition
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import Group, Sharing, grouped_agents, resolve_groups, resolve_scopes
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, Roster
from sb3_marl.training import env_fit
from sb3_marl.training.collector import Learner
from sb3_marl.training.explorer import Explorer
from sb3_marl.training.limits.learner import CostLimiter
from sb3_marl.training.model_settings import ModelSettings
from sb3_marl.training.packing import Packing
from sb3_marl.training.subclasses.additions import Additions
from sb3_marl.training.talk_check import TalkCheck
from sb3_marl.training.trainable import forwarded
from sb3_marl.training.trainer import Trainer
from sb3_marl.training.updater import HOLD_UPDATES, Updater
from sb3_marl.utils.schedules import DecayingRate, current_rate
from sb3_marl.utils.seeds import sampling_from
from sb3_marl.utils.validation import check_keys, without_sb3_defaults

_Network = TypeVar("_Network", bound=nn.Module)
_NOT_GIVEN: Any = object()


@dataclass(frozen=True)
class Blueprint:
    """Stands in for the env when a saved model is built again.

    It carries the settings past a subclass's constructor, which may not take all of them.
    """

    roster: Roster
    policy: Any
    settings: Mapping[str, Any]
    actors_only: bool = False


class Model(ModelSettings, Learner):
    """A model needs only a ``Roster``. Steps come from whichever trainer runs it: its own, or a contest's.

    Its ``policy`` has all networks, its ``explorer`` keeps what acting in training needs, and its ``updater`` steps the
    weights. All of training's randomness comes from ``rng`` and ``generator``, so other models cannot disturb it.
    """

    #: The scope of the agents for which ``critic_scope`` names none.
    default_scope: ClassVar[str] = "all"
    #: Whether a scope of ``"all"`` says what a critic reads. In a contest, that critic also reads the other sides.
    scope_is_critic_input: ClassVar[bool] = True
    #: Whether it updates so rarely that a contest should write its logs only after this model's updates.
    sets_log_pace: ClassVar[bool] = False

    #: Whether it can learn from actions that it has not sampled itself.
    is_off_policy: ClassVar[bool] = False

    policy: MultiAgentPolicy
    _n_updates = forwarded("updater.n_updates")

    def __init__(
        self,
        policy: str | type[MultiAgentPolicy],
        env: Any,
        learning_rate: float | Schedule = _NOT_GIVEN,
        *,
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        """Build a model for the agents of ``env``.

        :param policy: a name such as ``"MlpPolicy"``, or a policy class.
        :param env: a PettingZoo or Gymnasium env, an env's name, or a ``make_vec_env`` result. ``Demonstrations`` may
            stand in for it.
        """
        settings = without_sb3_defaults(settings, **self._sb3_defaults)
        check_keys(type(self).__name__, settings, self.SETTINGS)
        if learning_rate is not _NOT_GIVEN:
            settings["learning_rate"] = learning_rate
        received = set(settings)
        if isinstance(env, Blueprint):
            policy = env.policy
            settings |= env.settings
        elif env is None and _init_setup_model:
            raise ValueError(
                f"{type(self).__name__} needs an env to build its networks. Only load() works without one."
            )
        elif type(env).__name__ == "DataFrame" or (isinstance(env, str | os.PathLike) and os.path.isfile(env)):
            refuse_table(env)
        subclass_attributes = set(vars(self))

        self.trainer = Trainer(self, Tracker(self, model=self))
        self.trainer.models = [self]
        self.explorer = Explorer()
        self.updater = Updater()
        self.limiter: CostLimiter | None = None
        self._take_settings(policy, settings)
        if self.distributed:
            self.device = self.trainer.join_ranks(self.device)
        self.updater.backend = choose_backend(self, self.trainer.ranks)
        #: The number of env copies that its steps come from, and whether a trainer has said so, or only a checkpoint.
        self.n_envs = 0
        self.is_connected = False
        self.env_name = None
        #: What gives the rewards to learn from, if not the env itself.
        self.relabel: RewardFunction | None = None
        self._is_loaded = isinstance(env, Blueprint)
        self._actors_only = isinstance(env, Blueprint) and env.actors_only
        #: Whether the stored steps are a default checkpoint's, whose env no run has compared with its own yet.
        self._has_recent_steps = False
        #: A checksum of the actors' random first weights. A loaded model has none.
        self._new_actors: int | None = None
        self._lifetime_timesteps = 0
        self._lifetime_episodes = 0
        self.generator = th.Generator()
        self.seed_generators(int(np.random.SeedSequence(self.seed).generate_state(1)[0]))
        self._logger = Logger(folder=None, output_formats=[])  # Until a run sets one up.
        self._init_parts()
        self.additions = Additions(
            self, library_attributes=set(vars(self)) - subclass_attributes, received_settings=received
        )

        if isinstance(env, Blueprint | Roster | Demonstrations):
            self._adopt(env if isinstance(env, Roster) else env.roster)
        elif env is not None:
            driver = EnvDriver(self._wrap_env(env))
            self._adopt(driver.roster)
            self._attach(driver)
        if _init_setup_model:
            self._setup_model()
            if not self._is_loaded:
                self.updater.backend.synchronize({"numbers of env copies": self.n_envs})
                self._new_actors = self._actor_checksum()
            if isinstance(env, Demonstrations):
                self._take_logs(env)

    def learn_offline(
        self,
        n_updates: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        progress_bar: bool = False,
    ) -> Self:
        """Train from logs, or from the replay buffer, without a step in any env. Each update counts as a timestep.

        :param n_updates: by default, enough for 100 passes over the steps, and from 3,000 to 15,000. A default learning
            rate falls to 0 over them. If ``learn`` follows, the actors' rate rises again over twice as many.
        :param callback: SB3 callbacks, called after every update.
        :param log_interval: updates between logs.
        :param progress_bar: show a progress bar.
        """
        default = self.default_n_updates()
        if self.limiter is not None:
            self.limiter.require_measurements()
        updates_before = self.updater.n_updates
        self.trainer.run_offline(default if n_updates is None else n_updates, callback, log_interval, progress_bar)
        # At their full rate, actors that have settled would first lose much of their gain in an env.
        self.updater.warm_up_actors(2 * (self.updater.n_updates - updates_before))
        return self

    # What an algorithm fills in.

    @abstractmethod
    def build_networks(self) -> None:
        """Add to ``self.policy`` what only training needs, such as critics and targets, and add the optimisers."""

    @classmethod
    def unsupported_reason(cls, roster: Roster) -> str | None:
        """Why this algorithm cannot take these agents' spaces, or None if it can."""
        return None

    def declare_columns(self) -> Mapping[str, AgentColumn]:
        """Further columns to store at each step, by name. Updates find them in ``batch.columns``.

        Their entries come from ``read_columns``, unless ``policy.act`` gives an extra of that name. It is not asked
        during an off-policy warm-up.
        """
        return {}

    def read_columns(self, transition: Transition) -> Mapping[str, np.ndarray]:
        """The ``[envs, agents, ...]`` entries of declared columns for one step, such as costs from its infos."""
        return {}

    def why_not_packed(self) -> str | None:
        """A reason why each agent must keep its own row in a batch, or None if updates may take packed batches."""
        return None

    def add_optimizer(
        self,
        name: str,
        *networks: nn.Module,
        is_actor: bool = False,
        optimizer: th.optim.Optimizer | None = None,
    ) -> None:
        """Let ``self.updater.step(name, loss)`` train these networks, each of which must be part of ``self.policy``.

        :param is_actor: follow ``actor_learning_rate``, if the algorithm has that setting.
        :param optimizer: one to use in place of the kind that ``policy_kwargs`` names.
        """
        self.policy.to(self.device)
        saved = {id(parameter) for parameter in self.policy.parameters()}
        if not all(id(parameter) in saved for network in networks for parameter in network.parameters()):
            raise ValueError(
                f"The networks of the optimiser {name!r} are no part of the policy, so they would not be saved. "
                f"Assign them to it first, as in self.policy.{name} = network."
            )
        trained = networks[0] if len(networks) == 1 else nn.ModuleList(networks)
        optimizer = optimizer or self.policy.make_optimizer(trained)
        clipped_apart = [part for n in networks for part in (n if isinstance(n, nn.ModuleList) else [n])]
        actor = self.policy.actor
        part_of = actor if any(network in actor.networks for network in networks) else None
        self.updater.add_optimizer(name, optimizer, clipped_apart, is_actor, part_of)
        # SB3's tools find an optimiser as ``model.<name>.optimizer``.
        if name != "policy":
            setattr(self, name, trained)
        getattr(self, name).optimizer = optimizer

    def add_target(self, network: _Network) -> _Network:
        """A frozen copy of ``network``, which ``self.updater.update_targets()`` moves towards it."""
        rosters = self.roster, self.policy.network_roster
        return self.updater.add_target(
            network.to(self.device), shared=[part for own in rosters for part in (own, *own.blocks)]
        )

    def scheduled(self, value: float | Schedule) -> Any:
        """The current value of a setting that may be a function of the remaining progress.

        Within a compiled update, a schedule's value is a tensor without axes.
        """
        if not callable(value):
            return value
        return self.updater.backend.changing(lambda: value(self._current_progress_remaining))

    # What a trainer calls, beside the methods of a ``Learner``.

    def connect(self, n_envs: int, relabel: RewardFunction | None = None) -> None:
        """Hear where the steps will come from."""
        self.n_envs = n_envs
        self.relabel = relabel
        self.is_connected = True

    def prepare_run(self) -> None:
        """Check the settings as they are now, and build what training needs."""
        self.check_settings()
        self._setup_training()
        self._refuse_changed_settings()
        self._follow_cost_limits()
        if self.compile != self.updater.backend.compiles:
            self.updater.backend = choose_backend(self, self.trainer.ranks)

    @property
    def learner(self) -> Learner:
        """What a collector drives: the model itself, or the part that keeps its ``cost_limits``."""
        return self.limiter or self

    def take_actions(self, copies: np.ndarray, scaled_actions: np.ndarray) -> None:
        """Hear that these env copies take other actions than ``act`` has chosen."""
        self._scaled_actions[copies] = scaled_actions

    def set_cost_prices(self, prices: Mapping[str, float]) -> None:
        """Hear what a unit of each of ``Transition.costs`` is worth now. A model that replays old steps needs that."""

    @property
    def mixed_teams(self) -> Sequence[Group]:
        """The teams whose members' values are mixed into one. A team's rewards are scaled alike, and its return runs
        until its last member ends.
        """
        return ()

    def reads_env_state(self) -> bool:
        return self.policy.sharing.uses_state and not self.roster.state_is_others

    def reads_other_agents(self) -> bool:
        """Whether a critic, a mixer or a message carries the observations of agents other than its own."""
        policy = self.policy
        critics_read_others = any(scope.reads_others for scope in policy.sharing.scopes)
        return critics_read_others or bool(self.mixed_teams) or not policy.actor.decentralized

    def update_cost(self) -> float:
        """The multiply-adds of one update, by which the number of threads is chosen."""
        return self.policy.training_cost * self.batch_size

    def update_offline(self) -> None:
        """Make one update from the stored steps."""
        raise self._cannot_learn_offline()

    def default_n_updates(self) -> int:
        """The length of ``learn_offline``, for the steps that are stored."""
        raise self._cannot_learn_offline()

    def _cannot_learn_offline(self) -> ValueError:
        return ValueError(
            f"{self.algorithm_name} only learns from its own fresh steps. Use an off-policy algorithm, such as "
            "ImplicitQLearning, or behavior_cloning."
        )

    def warn_if_untrained(self, agents: Sequence[AgentID] | None = None) -> None:
        """Hear that a run has reached its end. A contest passes the ids that the model's agents have in its env."""

    def review_steps(self, likeness: Likeness) -> bool:
        is_from_other_env = self._has_recent_steps and likeness is Likeness.OTHER
        self._has_recent_steps = False
        if is_from_other_env:
            self._drop_steps()
        return is_from_other_env

    def observe(self, transition: Transition) -> None:
        """Count a step. Subclasses store it too."""
        self.policy.note_masks(transition.observation)
        channel = self.policy.channel
        if channel is not None and self.policy.message_groups is None:
            self._talk_check.add(transition.step.rewards, channel.sides, self.roster, len(transition.ended))
        self._lifetime_timesteps += transition.n_timesteps
        self._lifetime_episodes += len(transition.ended)

    @abstractmethod
    def step_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        """For diagnostics, before ``observe``: the values of this step's decisions, in the env's reward units.

        :param asked: ``[envs, agents]`` flags for the first env copies. The result has their shape.
        """

    @abstractmethod
    def final_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray:
        """The same for the last observations of the ``asked`` agents, whose time is up."""

    # Rounds of updates.

    @contextmanager
    def round_of_updates(self, batch_size: int) -> Iterator[None]:
        """Around some updates, and the refreshing of statistics that goes with them.

        The updater gets the settings as they are now, since schedules and callbacks change them.
        """
        updater = self.updater
        if self.learning_rate is not self._scheduled_rate:
            self._follow_learning_rate()
        if self.compile != updater.backend.compiles:
            updater.backend = choose_backend(self, self.trainer.ranks)
        learning_rate = current_rate(self.lr_schedule, self._current_progress_remaining, updater.n_updates)
        actor_schedule = getattr(self, "actor_learning_rate", None)
        actor_rate = actor_schedule and self.scheduled(actor_schedule)
        if isinstance(self.learning_rate, DecayingRate):
            if self.trainer.is_offline:
                learning_rate *= self._current_progress_remaining  # No new steps will come, so the fit may settle.
            elif actor_rate is None:
                actor_rate = learning_rate * updater.warm_up_factor()
        updater.max_grad_norm = self.max_grad_norm
        # Intervals in timesteps must also pass in a run that takes no steps.
        timestep = updater.n_updates if self.trainer.is_offline else self._lifetime_timesteps
        updater.start_round(timestep, learning_rate, actor_rate)
        with updater.backend.round(self.policy.training_cost * batch_size):
            yield
        self.logger.record("train/learning_rate", learning_rate)
        for name, loss in updater.losses.items():
            self.logger.record("train/loss" if name == "policy" else f"train/{name}_loss", loss)
        self.logger.record("train/n_updates", updater.n_updates, exclude="tensorboard")

    # Seeds.

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model, its env and, as SB3 does, the global generators."""
        # Without a seed, follow the global generator, which the user may have seeded.
        self.seed_generators(int(np.random.randint(2**31)) if seed is None else seed)
        super().set_random_seed(seed)

    def seed_generators(self, seed: int) -> None:
        """Internal: seed ``rng`` and ``generator`` alone."""
        # Streams apart from those of the envs and the initial weights, which start from the seed itself.
        numpy_seed, torch_seed = np.random.SeedSequence(seed, n_children_spawned=2 * self.trainer.ranks.rank).spawn(2)
        self.rng = np.random.default_rng(numpy_seed)
        self.generator.manual_seed(int(torch_seed.generate_state(1)[0]))  # In place: compiled updates draw from it.

    # Building.

    def _init_parts(self) -> None:
        """Set the attributes that need neither an env nor networks."""
        #: What ``act`` chose last, with continuous values in [-1, 1], the policy's extras, and the LSTMs' next state.
        self._scaled_actions = np.zeros(0, np.float32)
        self._policy_extras: Arrays = {}
        self._next_rnn_state: tuple[np.ndarray, ...] = ()
        self._packing = Packing(self.algorithm_name)
        self._talk_check = TalkCheck()

    def _check_env(self, driver: EnvDriver) -> None:
        env_fit.check_agents(self.policy, driver.roster)
        env_fit.check_state(self.policy, driver.roster)

    def _adopt(self, roster: Roster) -> None:
        reason = self.unsupported_reason(roster)
        if reason is not None:
            raise ValueError(reason)
        self.roster = roster
        self.updater.agents = roster.agents
        self._labels = log_labels(roster.agents)
        self.trainer.restart()
        self._follow_cost_limits()
        spaces = roster.agent_spaces[SOLO_AGENT] if roster.solo else (roster.observation_space, roster.action_space)
        self.observation_space, self.action_space = spaces

    def _follow_cost_limits(self) -> None:
        if not self.cost_limits:
            self.limiter = None
        elif self.limiter is None:
            self.limiter = CostLimiter(self)
        else:
            self.limiter.follow_settings()
        self.collector.learners = [self.learner]

    def _attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        is_first_env = self.env is None and not self._is_loaded
        super()._attach(driver, force_reset)
        if is_first_env and self.seed is not None and "policy" in vars(self):  # It was built from a roster.
            driver.venv.seed(self.trainer.env_seed(self.seed))
        self.connect(self.n_envs, None if driver.learned_reward is None else driver.learned_reward.relabel)

    def _setup_model(self) -> None:
        """Build the actors, and then what training needs."""
        if not self._is_loaded:
            self.set_random_seed(self.seed)
        critic_groups = self.policy_groups if self.critic_groups is None else self.critic_groups
        scope = self.default_scope if self.critic_scope is None else self.critic_scope
        sharing = Sharing(
            actors=resolve_groups(self.roster, self.policy_groups, "policy_groups"),
            critics=resolve_groups(self.roster, critic_groups, "critic_groups"),
            scopes=resolve_scopes(self.roster, scope, self.default_scope),
            declared_shared=grouped_agents(self.roster, self.policy_groups, "policy_groups"),
        )
        self.policy = self.policy_class(self.roster, sharing, **self.policy_kwargs).to(self.device)  # type: ignore[assignment]
        self._fix_settings("networks")
        if not self._is_loaded:
            self.policy.warn_of_large_critics()
        if not self._actors_only:
            self._setup_training()

    def _setup_training(self) -> None:
        """Build what training needs, as far as it does not exist. A model of only actors comes here in ``learn``."""
        if self.policy.can_train:
            return
        # New networks draw their weights from the global generator, which ``load`` has not seeded.
        with sampling_from(self.seed if self._actors_only else None):
            self.build_networks()
        self._build_statistics()
        self.policy.to(self.device).start_training()
        self.additions.restore_built()

    @abstractmethod
    def _build_statistics(self) -> None:
        """Add what scales rewards or values."""

    def has_new_actors(self) -> bool:
        """Internal: whether the actors still have their random first weights, and have never acted in training."""
        return not self._lifetime_timesteps and self._new_actors == self._actor_checksum()

    def _actor_checksum(self) -> int:
        return checksum(list(self.policy.actor.parameters()))

    def _warm_start(self, hold_updates: int = HOLD_UPDATES) -> None:
        """Hear that the actors have been trained elsewhere: on demonstrations, or in another run."""
        self.policy.copy_actors_to_targets()

    def _take_logs(self, logs: Demonstrations) -> None:
        """Hear of logs that stand in for the env."""

    def _before_new_weights(self) -> None:
        """Hear that the user is about to replace weights."""

    @abstractmethod
    def _drop_steps(self) -> None:
        """Forget all stored steps."""

    # What a checkpoint holds beside the settings and the weights.

    def run_state(self, buffers: Sequence[str], actors_only: bool, with_recent_steps: bool) -> dict[str, Any]:
        """Internal: the parts' progress, and the stored steps: those of the named buffers, or the newest ones."""
        return {
            "progress": None if actors_only else self._get_progress(),
            "extras": {name: self._get_buffer_state() for name in buffers},
            "recent": self._get_recent_state() if with_recent_steps else None,
        }

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        """Internal: take in ``run_state``. Without progress, only trained actors have been loaded."""
        if state["progress"] is None:
            self._warm_start()
        else:
            self._set_progress(state["progress"])
        for buffer in state["extras"].values():
            self._set_buffer_state(buffer)
        if state["recent"] is not None:
            self._set_recent_state(state["recent"])
            self._has_recent_steps = True

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"{name}.optimizer" for name in self.updater.optimizers)], []

    def _get_progress(self) -> dict[str, Any]:
        return {
            **self.trainer.state_dict(),
            **self.explorer.state_dict(),
            **self.updater.state_dict(),
            "limits": self.limiter and self.limiter.state_dict(),
            "n_envs": self.n_envs,
            "lifetime_timesteps": self._lifetime_timesteps,
            "lifetime_episodes": self._lifetime_episodes,
            "rng": self.rng.bit_generator.state,
            "generator": self.generator.get_state().numpy(),
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        for part in (self.trainer, self.explorer, self.updater):
            part.load_state_dict(progress)
        if self.limiter is not None and progress["limits"] is not None:
            self.limiter.load_state_dict(progress["limits"])
        self.n_envs = progress["n_envs"]
        self._lifetime_timesteps = progress["lifetime_timesteps"]
        self._lifetime_episodes = progress["lifetime_episodes"]
        self.rng.bit_generator.state = progress["rng"]
        self.generator.set_state(th.from_numpy(progress["generator"]))

    @abstractmethod
    def _get_buffer_state(self) -> dict[str, Any]:
        """The buffer, with the env's episodes in progress."""

    @abstractmethod
    def _set_buffer_state(self, state: Mapping[str, Any]) -> None: ...

    def _get_recent_state(self) -> dict[str, Any] | None:
        """The part of that which a default checkpoint holds, so that short runs add up to a long one."""
        return self._get_buffer_state()

    def _set_recent_state(self, state: dict[str, Any]) -> None:
        self._set_buffer_state(state)
