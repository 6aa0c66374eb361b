"""The SB3 face of every algorithm: ``learn``, ``predict``, ``save`` and ``load``, over the parts that do the work."""

import copy
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger, get_device
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_marl.backends.distributed.gradients import AllRanksProgressBar, average_batch_norms, own_device
from sb3_marl.backends.distributed.ranks import Ranks, updating_with
from sb3_marl.backends.distributed.sync import start_together, stay_together
from sb3_marl.backends.threads import threads_for
from sb3_marl.diagnostics.episodes import episodes_as_columns, episodes_from_columns, log_labels, record_returns
from sb3_marl.diagnostics.tracker import Tracker
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.make import as_vec_env
from sb3_marl.policies import agent_weights
from sb3_marl.policies.actor_module import ActorModule
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import Groups, Scope
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, Roster
from sb3_marl.storage.archive import File
from sb3_marl.training import additions, checkpoints, env_fit
from sb3_marl.training.collector import Collector, Transition
from sb3_marl.training.constructors import install_constructor
from sb3_marl.training.env_identity import Likeness
from sb3_marl.training.eval_callbacks import init_callback
from sb3_marl.training.explorer import Explorer
from sb3_marl.training.packing import Packing
from sb3_marl.training.rebuilding import Blueprint, ConstructorCall, refuse_changed_settings
from sb3_marl.training.sb3_hooks import warn_of_dead_hooks
from sb3_marl.training.settings import Setting, count, flag, number, optional, options, setting, settings_table
from sb3_marl.training.sharing import sharing_of
from sb3_marl.training.summary import describe
from sb3_marl.training.updater import HOLD_UPDATES, Updater
from sb3_marl.utils.schedules import as_sb3_schedule, present_rate, storable_schedule
from sb3_marl.utils.validation import check_choice, check_count, check_keys, without_sb3_defaults

_Network = TypeVar("_Network", bound=nn.Module)
_NOT_GIVEN: Any = object()


class MultiAgentAlgorithm(BaseAlgorithm):
    """What all algorithms have in common.

    A model has a ``policy`` with all its networks, and three parts: the ``collector`` steps the env, the ``explorer``
    keeps what acting in training needs, and the ``updater`` steps the weights.
    All of training's randomness comes from ``rng`` and ``generator``, so other models cannot disturb it.
    """

    learning_rate: float | Schedule = setting(
        1e-3,
        "A number, or a function of the remaining progress (from 1 to 0). A default may decay; a number that you give "
        "never does.",
        storable_schedule,
    )
    batch_size: int = setting(256, "Joint steps per update. All agents learn from the same ones.", count())
    gamma: float = setting(
        0.95, "The discount. Raise it to 0.99 if rewards come long after their cause.", number(high=1.0)
    )
    max_grad_norm: float | None = setting(
        None, "Clips each network's gradient to this norm, on its own.", optional(number(above=True))
    )
    policy_groups: Groups = setting(
        "independent",
        'Who shares an actor: `"independent"`, `"shared"`, `"by_role"`, or a dict such as '
        '`{"hunters": ["adversary_*"]}`, whose unlisted agents are independent.',
        fixed_by="networks",
    )
    critic_groups: Groups | None = setting(
        None, "Who shares a critic. None follows `policy_groups`.", fixed_by="networks"
    )
    critic_scope: Scope | None = setting(
        None,
        'Whom a critic sees: `"all"`, `"role"`, `"self"`, `"state"`, or a dict of those by agent. None is `"all"`, '
        'or `"self"` in the independent algorithms.',
        fixed_by="networks",
    )
    policy_kwargs: dict[str, Any] = setting(
        None, "The networks' options, such as `net_arch`.", options, fixed_by="networks"
    )
    stats_window_size: int = setting(100, "Episodes that logged returns average over.", count())
    tensorboard_log: str | None = setting(None, "A folder for TensorBoard logs.")
    verbose: int = setting(0, "1 prints the logs.")
    seed: int | None = setting(None, "Seeds the model, its env and the global generators.", optional(count(0)))
    device: th.device = setting(
        "auto", 'Where the networks go: `"cpu"`, `"cuda"`, `"mps"` or `"auto"`.', lambda _, device: get_device(device)
    )
    compile: bool = setting(
        False, "Runs each update as one compiled graph, which pays in runs of more than a few minutes.", flag
    )
    distributed: bool = setting(
        False, "Under `torchrun`, the processes train this one model together.", flag, fixed_by="networks"
    )

    #: The name in logs and checkpoints. A subclass of a finished algorithm inherits it.
    algorithm_name: ClassVar[str]
    #: The scope of the agents for which ``critic_scope`` names none.
    default_scope: ClassVar[str] = "all"
    #: Entries of ``policy_kwargs`` whose defaults differ from the policy's own.
    default_policy_kwargs: ClassVar[Mapping[str, Any]] = {}
    #: What ``save`` can add on request.
    extras: ClassVar[tuple[str, ...]] = ()
    #: The table of settings, filled in for each subclass.
    SETTINGS: ClassVar[dict[str, Setting]]
    #: What a class among the saved settings must derive from, by setting.
    _class_bases: ClassVar[dict[str, type]] = {"policy": MultiAgentPolicy}
    #: SB3's arguments that we lack, with the values that ask for what we do anyway.
    _sb3_defaults: ClassVar[dict[str, Any]] = {}
    #: Whether its losses also work on a ``PackedRoster``. A subclass does not inherit this.
    _can_pack: ClassVar[bool] = False

    policy: MultiAgentPolicy
    roster: Roster
    ep_info_buffer: deque
    ep_success_buffer: deque

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        warn_of_dead_hooks(cls)
        if MultiAgentAlgorithm not in cls.__bases__ and not hasattr(cls, "algorithm_name"):
            cls.algorithm_name = cls.__name__
        cls.SETTINGS = settings_table(cls)
        install_constructor(cls, MultiAgentAlgorithm, cls.SETTINGS)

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
        :param env: a PettingZoo or Gymnasium env, an env's name, or a ``make_vec_env`` result.
        """
        settings = without_sb3_defaults(settings, **self._sb3_defaults)
        check_keys(type(self).__name__, settings, self.SETTINGS)
        if learning_rate is not _NOT_GIVEN:
            settings["learning_rate"] = learning_rate
        if isinstance(env, Blueprint):
            policy = env.policy
            settings |= env.settings
        elif env is None and _init_setup_model:
            raise ValueError(
                f"{type(self).__name__} needs an env to build its networks. Only load() works without one."
            )
        subclass_attributes = set(vars(self))

        self.collector = Collector([self])
        self.explorer = Explorer()
        self.updater = Updater()
        self._packing = Packing()
        self._take_settings(policy, settings)
        if self.distributed:
            self.collector.ranks = Ranks.of_this_process(on_gpus=self.device.type == "cuda")
            self.device = own_device(self.device)
        self._built_from: dict[str, Any] = {}
        self._actors_only = isinstance(env, Blueprint) and env.actors_only
        #: Whether the stored steps are a default checkpoint's, whose env no run has compared with its own yet.
        self._has_recent_steps = False
        self._log_interval: int | None = None
        self._logged_at = 0
        self._restart_counters()
        #: All that this model has ever taken. ``learn`` restarts ``num_timesteps``, and never these.
        self._lifetime_timesteps = 0
        self._lifetime_episodes = 0
        self.generator = th.Generator()
        self._seed_generators(int(np.random.SeedSequence(self.seed).generate_state(1)[0]))
        self._init_parts()
        self._constructor_call = ConstructorCall(own_attributes=set(vars(self)) - subclass_attributes)

        if isinstance(env, Blueprint):
            self._adopt(env.roster)
        elif env is not None:
            driver = EnvDriver(self._wrap_env(env))
            self._adopt(driver.roster)
            self._attach(driver)
        if _init_setup_model:
            self._setup_model()
            if self.env is not None:
                start_together(self)

    # What an algorithm fills in.

    @abstractmethod
    def build_networks(self) -> None:
        """Add to ``self.policy`` what only training needs, such as critics and targets, and add the optimisers."""

    @classmethod
    def unsupported_reason(cls, roster: Roster) -> str | None:
        """Why this algorithm cannot take these agents' spaces, or None if it can."""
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
        return self.updater.add_target(network.to(self.device), shared=[self.roster, *self.roster.blocks])

    # SB3's interface.

    @property
    def agents(self) -> list[AgentID]:
        """The agents' ids, in the order of the per-agent arrays in a ``VecEnv``'s infos."""
        return list(self.roster.agents)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        self._log_interval = None if log_interval is None else check_count("log_interval", log_interval)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar
        )
        with self._threads_for(self.batch_size):
            callback.on_training_start(locals(), globals())
            self.collector.train(self, total_timesteps, callback)
            callback.on_training_end()
        self._ranks.meet("finish training")
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Choose actions. Each agent acts from its own observation alone.

        :param observation: ``{agent: observation}`` for any of the agents, single or batched; or what a
            ``make_vec_env`` env returned; or, for a Gymnasium env, its observation.
        :param state: what the last call returned, or None at first. Policies without memory return it as it is.
        :param episode_start: for each env copy, whether all agents forget that state; or ``{agent: flags}``.
        :param deterministic: take the likeliest action and not a sample. No action noise is ever added.
        :param action_masks: ``{agent: mask}``, for envs that put their masks in ``info``.
        :return: the actions, in the form that goes with ``observation``, and the next state.
        """
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write a checkpoint. If that fails, a previous file at ``path`` stays whole.

        In a distributed run only rank 0 writes. With ``include``, it writes every rank's buffer, so all must call this.

        :param path: a path, to which ``.zip`` is added if it is missing, or a file open for writing bytes.
        :param exclude: ``["critic"]`` keeps only what ``predict`` needs. ``["replay_buffer"]`` or
            ``["rollout_buffer"]`` leaves out the latest steps, and a setting's name that setting.
        :param include: ``["replay_buffer"]`` adds the whole buffer, and not only its newest 32 MiB.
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
        """Open a checkpoint. No code from the file is run, and the global random generators are left alone.

        :param path: a path, with or without ``.zip``, or a file open for reading bytes.
        :param env: an env to go on training in. ``predict`` needs none. An entity policy also takes one with other
            numbers of agents and entities; only its actors carry over.
        :param device: where the networks go.
        :param custom_objects: replacements for settings, or for classes within them, by argument name.
        :param print_system_info: print the versions in use, and the one that wrote the file.
        :param force_reset: False goes on from the saved observation, for an env that is still in that episode.
        :param kwargs: settings to change, such as ``learning_rate``. ``policy_kwargs`` are merged into the saved ones.
            With ``distributed=True``, all ranks must call this, and they get the file from rank 0.
        """
        return checkpoints.load(cls, path, env, device, custom_objects, print_system_info, force_reset, kwargs)

    def get_parameters(self) -> dict[str, dict]:
        """A copy of the networks', normalisers' and optimisers' state dicts."""
        return copy.deepcopy(super().get_parameters())

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take over parameters from ``get_parameters`` or from a checkpoint. If they do not fit, nothing changes.

        :param exact_match: False allows parameters to be missing.
        """
        self._before_new_weights()
        checkpoints.set_parameters(self, load_path_or_dict, exact_match)

    def save_agent(self, path: File, agent: AgentID, network: str = "actor") -> None:
        """Write one agent's actor (with its observation statistics) or critic to a file of its own.

        :param network: ``"actor"`` or ``"critic"``.
        """
        agent_weights.save_agent(self.policy, path, agent, network)

    def load_agent(self, path: File, agent: AgentID) -> None:
        """Give ``agent`` the network from ``save_agent``. Agents that share that network get it too."""
        self._before_new_weights()
        agent_weights.load_agent(self.policy, path, agent)

    def actor_module(self, agent: AgentID = None) -> ActorModule:
        """A copy of one agent's actor as an ordinary torch module, which acts as deterministic ``predict`` does.

        Call it as ``module(observation, state=None, action_mask=None)``, with tensors that have the batch first. It
        returns the env's actions, or with an LSTM ``(actions, next_state)``.

        :param agent: its id. A model of one agent needs none.
        """
        return ActorModule(self.policy, agent)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another env with the same agents and spaces. The number of copies may differ.

        :param env: anything that the constructor takes.
        :param force_reset: False goes on from the last observation, for an env that is in the middle of that episode.
        """
        driver = EnvDriver(self._wrap_env(env))
        self.check_roster(driver.roster)
        env_fit.check_state(self.policy, driver.roster)
        if self.env is not None:
            self._tracker.forget_history()
        self._attach(driver, force_reset or not isinstance(env, VecEnv))  # A new ``VecEnv`` is in no episode.

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model, its env and, as SB3 does, the global generators."""
        super().set_random_seed(None if seed is None else self._env_seed(seed))
        self.collector.forget_saved_env()
        # Without a seed, follow the global generator, which the user may have seeded.
        self._seed_generators(int(np.random.randint(2**31)) if seed is None else seed)
        if seed is None and self._ranks.rank and self.env is not None:
            # The script may have given every rank's env the same seed.
            self.env.seed(int(self.rng.integers(2**31)))

    def dump_logs(self) -> None:
        if self._ranks.rank:
            return
        if self.ep_info_buffer:
            record_returns(self.logger, self._labels, self.ep_info_buffer)
        self._tracker.record(self.logger)
        driver = self.collector.driver
        if driver is not None and driver.learned_reward is not None:
            driver.learned_reward._record(self.logger)
        super().dump_logs()

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("sb3_marl collects within learn(). Call that, with a callback for each step.")

    def __repr__(self) -> str:
        if not hasattr(self, "policy"):
            return f"{type(self).__name__}, not built yet"
        title = f"{type(self).__name__} with {type(self.policy).__name__}, after {self.num_timesteps:,} timesteps"
        return f"{title}\n{describe(self.policy)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the logger and the env, since few envs can be copied."""
        return self.collector.copy_of_owner(self, memo)

    # What the collector calls.

    @abstractmethod
    def act(self, observation: Any, actions: np.ndarray) -> None: ...

    @abstractmethod
    def start_episodes(self, n_envs: int) -> None: ...

    def review_steps(self, likeness: Likeness) -> bool:
        is_from_other_env = self._has_recent_steps and likeness is Likeness.OTHER
        self._has_recent_steps = False
        if is_from_other_env:
            self._drop_steps()
        return is_from_other_env

    def observe(self, transition: Transition) -> None:
        """Count a step. Subclasses store it too."""
        self.policy.note_masks(transition.observation)
        self.ep_info_buffer.extend(transition.episodes)
        self.ep_success_buffer.extend(info["is_success"] for info in transition.episodes if "is_success" in info)
        self._tracker.add_results(transition)
        self._tracker.add_actions(transition)
        self.num_timesteps += transition.n_timesteps * self._ranks.world_size
        self._lifetime_timesteps += transition.n_timesteps * self._ranks.world_size
        self._episode_num += len(transition.ended)
        self._lifetime_episodes += len(transition.ended)
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)

    @abstractmethod
    def update_is_due(self) -> bool: ...

    @abstractmethod
    def update_if_due(self) -> None: ...

    @abstractmethod
    def callback_locals(self, transition: Transition) -> dict[str, Any]: ...

    def log_if_due(self) -> None:
        if self._ranks.rank:
            return
        self._tracker.warn_if_due(self.num_timesteps, self._total_timesteps)
        before = self._logged_at
        self._logged_at = self._log_counter()
        if self._log_interval is not None and self._logged_at // self._log_interval > before // self._log_interval:
            self.dump_logs()

    @abstractmethod
    def _log_counter(self) -> int:
        """The number of what ``log_interval`` counts."""

    # SB3's tools read these two, which live in the parts.

    @property
    def _last_obs(self) -> Any:
        return self.collector.last_obs

    @_last_obs.setter
    def _last_obs(self, observation: Any) -> None:
        self.collector.last_obs = observation

    @property
    def _n_updates(self) -> int:
        return self.updater.n_updates

    @_n_updates.setter
    def _n_updates(self, n_updates: int) -> None:
        self.updater.n_updates = n_updates

    @property
    def _ranks(self) -> Ranks:
        return self.collector.ranks

    # Settings.

    def _take_settings(self, policy: str | type[MultiAgentPolicy], given: Mapping[str, Any]) -> None:
        defaults: dict[str, Any] = {name: entry.default for name, entry in self.SETTINGS.items()}
        values = {**defaults, **self._dependent_defaults({**defaults, **given}), **given}
        self._init_sb3(policy, values["device"], values["verbose"])
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, MultiAgentPolicy)):
            raise ValueError(f"policy must be one of {list(self.policy_aliases)}, not {self.policy_class!r}.")
        for name, value in values.items():
            setattr(self, name, value)
        self._scheduled_rate: object = None
        self.check_settings()
        self.policy_kwargs = {**self.default_policy_kwargs, **self.policy_kwargs}
        self._follow_learning_rate()

    @abstractmethod
    def _init_sb3(self, policy: Any, device: th.device | str, verbose: int) -> None:
        """Run SB3's constructor, without an env: it would check that against a single agent's rules."""

    def _init_parts(self) -> None:
        """Set the attributes that need neither an env nor networks."""

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other settings."""
        return {}

    def check_settings(self) -> None:
        """Refuse bad settings, and bring the rest to their plain form. Extend it for rules that span several."""
        for name, entry in self.SETTINGS.items():
            setattr(self, name, entry.checked(name, getattr(self, name)))
        if self.distributed and self.compile:
            raise ValueError("A compiled update cannot wait for other ranks. Leave out compile or distributed.")

    def _fix_settings(self, part: str) -> None:
        """Keep a copy of the settings that ``part`` was built from, to tell when the user changes one in vain."""
        for name, entry in self.SETTINGS.items():
            if entry.fixed_by == part:
                self._built_from[name] = copy.deepcopy(getattr(self, name))

    def scheduled(self, value: float | Schedule) -> Any:
        """The present value of a setting that may be a function of the remaining progress.

        Within a compiled update, a schedule's value is a tensor without axes.
        """
        return self.updater.changing(lambda: value(self._current_progress_remaining)) if callable(value) else value

    def _follow_learning_rate(self) -> None:
        """SB3's users change the rate through either attribute, so only a new ``learning_rate`` resets the schedule."""
        if self.learning_rate is not self._scheduled_rate:
            self.learning_rate = self._scheduled_rate = storable_schedule("learning_rate", self.learning_rate)
            self.lr_schedule = as_sb3_schedule(self.learning_rate)

    # Building.

    def _constructed(self, arguments: dict[str, Any]) -> None:
        """Called when the outermost constructor has returned."""
        self._constructor_call.finish(self, arguments)
        self._constructor_call.first_states = additions.first_states(self)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env)

    def _get_policy_from_name(self, policy_name: str) -> Any:
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def check_roster(self, roster: Roster) -> None:
        """Internal: refuse an env that this model cannot act in."""
        env_fit.check_agents(self.policy, roster)

    def _adopt(self, roster: Roster) -> None:
        reason = self.unsupported_reason(roster)
        if reason is not None:
            raise ValueError(reason)
        self.roster = roster
        self.updater.agents = roster.agents
        self._labels = log_labels(roster.agents)
        self._tracker = Tracker(roster)
        spaces = roster.agent_spaces[SOLO_AGENT] if roster.solo else (roster.observation_space, roster.action_space)
        self.observation_space, self.action_space = spaces

    def _attach(self, driver: EnvDriver, force_reset: bool = True) -> None:
        self.collector.attach(driver, force_reset)
        self.env = driver.venv
        self.n_envs = driver.venv.num_envs

    def _env_seed(self, seed: int) -> int:
        """Env copy ``i`` gets ``seed + i``, counted over all ranks."""
        return seed + self._ranks.rank * self.n_envs if self._ranks.rank else seed

    def _seed_generators(self, seed: int) -> None:
        # Streams apart from those of the envs and the initial weights, which start from the seed itself.
        numpy_seed, torch_seed = np.random.SeedSequence(seed, n_children_spawned=2 * self._ranks.rank).spawn(2)
        self.rng = np.random.default_rng(numpy_seed)
        self.generator.manual_seed(int(torch_seed.generate_state(1)[0]))  # In place: compiled updates draw from it.

    def _setup_model(self) -> None:
        """Build the actors, and then what training needs."""
        if self.env is not None:
            self.set_random_seed(self.seed)
        sharing = sharing_of(self)
        self.policy = self.policy_class(self.roster, sharing, **self.policy_kwargs).to(self.device)  # type: ignore[assignment]
        self._fix_settings("networks")
        if self.env is not None:
            self.policy.warn_of_large_critics()
        if not self._actors_only:
            self._setup_training()

    def _setup_training(self) -> None:
        """Build what training needs, as far as it does not exist. A model of only actors comes here in ``learn``."""
        if not self.policy.can_train:
            self.build_networks()
            self._build_statistics()
            self.policy.to(self.device).start_training()
            additions.restore_states(self)

    @abstractmethod
    def _build_statistics(self) -> None:
        """Add what scales rewards or values."""

    def _warm_start(self, hold_updates: int = HOLD_UPDATES) -> None:
        """Hear that the actors have been trained elsewhere: on demonstrations, or in another run."""
        for target in self.policy.copies_of("actor")[1:]:
            target.load_state_dict(self.policy.actor.state_dict())

    def _before_new_weights(self) -> None:
        """Hear that the user is about to replace weights."""

    @abstractmethod
    def _drop_steps(self) -> None:
        """Forget all stored steps."""

    # Training.

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As in SB3, except that the episodes in progress and their noise go on."""
        self._start_run(total_timesteps, reset_num_timesteps)
        start_together(self)
        self.collector.start_run(self.num_timesteps, reset_num_timesteps)
        if self._ranks.rank and not self._custom_logger:
            self._logger = Logger(folder=None, output_formats=[])
        elif not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        callback = self._init_callback(callback, progress_bar and self._ranks.world_size == 1)
        if progress_bar and self._ranks.world_size > 1 and self._ranks.rank == 0:
            callback = self._init_callback(CallbackList([callback, AllRanksProgressBar()]))
        return self._total_timesteps, callback

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        return init_callback(self, callback, progress_bar)

    def _start_run(self, total_timesteps: int, reset_num_timesteps: bool) -> None:
        """Get ready to learn, without touching the env's episodes."""
        driver = self.collector.attached_driver()
        total_timesteps = check_count("total_timesteps", total_timesteps, 0)
        self.check_settings()
        self._setup_training()
        refuse_changed_settings(self, self._built_from)
        self._follow_compile()
        driver.report_state(self.policy.sharing.uses_state)
        driver.report_waiting(self._reads_other_agents())

        self.start_time = time.time_ns()
        if reset_num_timesteps:
            self._restart_counters()
            self._tracker = Tracker(self.roster)
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + total_timesteps
        self._logged_at = self._log_counter()

    def _reads_other_agents(self) -> bool:
        """Whether a critic or a mixer reads the observations of agents other than its own."""
        return any(scope.reads_others for scope in self.policy.sharing.scopes)

    def _restart_counters(self) -> None:
        self.num_timesteps = 0
        self._episode_num = 0
        self._current_progress_remaining = 1.0
        self.ep_info_buffer = deque(maxlen=self.stats_window_size)
        self.ep_success_buffer = deque(maxlen=self.stats_window_size)

    def _start_updates(self, actor_learning_rate: float | Schedule | None = None) -> None:
        """Hand the updater the settings as they are now, since schedules and callbacks change them."""
        if not hasattr(self, "_logger"):  # ``train`` was called without ``learn``.
            self._logger = Logger(folder=None, output_formats=[])
        self._follow_learning_rate()
        learning_rate = present_rate(self.lr_schedule, self._current_progress_remaining, self.updater.n_updates)
        actor_rate = None if actor_learning_rate is None else self.scheduled(actor_learning_rate)
        self.updater.max_grad_norm = self.max_grad_norm
        self._follow_compile()
        self.updater.start_round(self._lifetime_timesteps, learning_rate, actor_rate)
        self.logger.record("train/learning_rate", learning_rate)

    def _follow_compile(self) -> None:
        if not self.compile:
            self.updater.compiler = None
        elif self.updater.compiler is None:
            from sb3_marl.backends.compiling.compiler import Compiler  # Importing torch's compiler takes seconds.

            self.updater.compiler = Compiler(self)

    def _end_updates(self) -> None:
        self.updater.end_round()
        for name, loss in self.updater.losses.items():
            self.logger.record("train/loss" if name == "policy" else f"train/{name}_loss", loss)
        self.logger.record("train/n_updates", self.updater.n_updates, exclude="tensorboard")

    @contextmanager
    def _updating(self, batch_size: int) -> Iterator[None]:
        """Around a round of updates, and the refreshing of statistics that goes with it."""
        stay_together(self)
        with self._threads_for(batch_size), updating_with(self.collector.ranks):
            yield
        average_batch_norms(self.collector.ranks, self.policy)

    def _threads_for(self, batch_size: int) -> AbstractContextManager[None]:
        return threads_for(self.policy.training_cost * batch_size)

    # What a checkpoint holds beside the settings and the weights.

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"{name}.optimizer" for name in self.updater.optimizers)], []

    def _get_progress(self) -> dict[str, Any]:
        return {
            "num_timesteps": self.num_timesteps,
            "total_timesteps": self._total_timesteps,
            "episode_num": self._episode_num,
            "lifetime_timesteps": self._lifetime_timesteps,
            "lifetime_episodes": self._lifetime_episodes,
            "current_progress_remaining": self._current_progress_remaining,
            "rng": self.rng.bit_generator.state,
            "generator": self.generator.get_state().numpy(),
            "episodes": episodes_as_columns(self.ep_info_buffer),
            **self.collector.state_dict(),
            **self.explorer.state_dict(),
            **self.updater.state_dict(),
            **self._tracker.state_dict(),
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self.num_timesteps = progress["num_timesteps"]
        self._total_timesteps = progress["total_timesteps"]
        self._episode_num = progress["episode_num"]
        self._lifetime_timesteps = progress.get("lifetime_timesteps", self.num_timesteps)
        self._lifetime_episodes = progress.get("lifetime_episodes", self._episode_num)
        self._current_progress_remaining = progress["current_progress_remaining"]
        self.rng.bit_generator.state = progress["rng"]
        self.generator.set_state(th.from_numpy(progress["generator"]))
        self.ep_info_buffer.extend(episodes_from_columns(progress["episodes"]))
        self.n_envs = progress["n_envs"]
        for part in (self.collector, self.explorer, self.updater, self._tracker):
            part.load_state_dict(progress)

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
