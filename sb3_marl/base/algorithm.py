"""What every algorithm here adds to SB3's ``BaseAlgorithm``: a team, its env, and generators of its own."""

import copy
import time
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.agents import SOLO_AGENT, AgentID, Team
from sb3_marl.base.episodes import RunningEpisodes, log_labels, record_returns
from sb3_marl.base.policy import Sharing, TeamPolicy
from sb3_marl.checks import check_choice, check_count
from sb3_marl.envs.worlds import Worlds
from sb3_marl.groups import Groups, Scope, resolve_groups, resolve_views
from sb3_marl.registry import as_vec_env
from sb3_marl.storage.values import Encoder
from sb3_marl.threads import multiply_adds_per_sample, threads_for

#: Critic updates that trained actors wait for, before they climb those critics.
HOLD_UPDATES = 1000


class TeamAlgorithm(BaseAlgorithm):
    """All randomness of training comes from ``_rng`` and ``_generator``, so other models cannot disturb it."""

    #: The name in checkpoints and on the command line. A user's subclass inherits it.
    algorithm_name: ClassVar[str]
    #: The scope of agents that a ``critic_scope`` dict leaves out.
    default_scope: ClassVar[str] = "all"

    policy: TeamPolicy
    team: Team
    policy_groups: Groups
    critic_groups: Groups | None
    critic_scope: Scope | None
    _worlds: Worlds | None = None

    @property
    def agents(self) -> list[AgentID]:
        """The agents' ids, in the order of the per-agent arrays in a ``VecEnv``'s infos."""
        return list(self.team.agents)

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

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another env with the same agents and spaces. The number of copies may differ.

        :param env: anything that the constructor takes.
        :param force_reset: False goes on from the last observation, for an env that is in the middle of that episode.
        """
        worlds = Worlds(self._wrap_env(env))
        self.check_team(worlds.team)
        if self.policy.sharing.uses_state and worlds.team.state_size != self.team.state_size:
            raise ValueError(
                f"The critics read a state of {self.team.state_size} numbers, but this env's state() has "
                f"{worlds.team.state_size}. Use an env with the same state."
            )
        if force_reset or worlds.venv.num_envs != getattr(self, "n_envs", None):
            self._last_obs = None
        self._attach(worlds)

    @classmethod
    def refusal(cls, team: Team) -> str | None:
        """Internal: why this algorithm cannot take the team's spaces, or None if it can."""
        return None

    def check_team(self, team: Team) -> None:
        """Internal: refuse an env that this model cannot act in."""
        if (difference := self.team.difference(team)) is not None:
            raise ValueError(
                f"The env does not fit this model: {difference}. Build the env with the arguments and wrappers that "
                "the model was trained with."
                + " For other numbers of agents or entities, use load(path, env)."
                * self.policy.reads_entities
            )

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model, its env and, as SB3 does, the global generators."""
        super().set_random_seed(seed)
        # Without a seed, follow the global generator, which the user may have seeded.
        self._seed_generators(int(np.random.randint(2**31)) if seed is None else seed)

    def dump_logs(self) -> None:
        if self.ep_info_buffer:
            record_returns(self.logger, self._labels, self.ep_info_buffer)
        if self._worlds is not None and self._worlds.learned_reward is not None:
            self._worlds.learned_reward._record(self.logger)
        super().dump_logs()

    def _threads_for(self, batch_size: int) -> AbstractContextManager[None]:
        return threads_for(multiply_adds_per_sample(self.policy) * batch_size)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env)

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if policy_name in ("MlpLstmPolicy", "EntityLstmPolicy") and policy_name not in self.policy_aliases:
            raise ValueError(f"Only MAPPO and IPPO can train {policy_name}. Use one of those, or VecFrameStack.")
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def _start(self, env: Any, seed_globally: bool = True) -> None:
        """The end of a constructor: adopt the env's team, and build everything."""
        if env is None:
            raise ValueError(
                f"{type(self).__name__} needs an env to build its networks. Only load() works without one."
            )
        self._check_settings()
        worlds = Worlds(self._wrap_env(env))
        if reason := self.refusal(worlds.team):
            raise ValueError(reason)
        self._adopt(worlds.team)
        self._attach(worlds)
        if seed_globally:
            self.set_random_seed(self.seed)
        self._setup_model()
        self.policy.warn_of_large_critics()
        self._setup_training()

    def _check_settings(self) -> None:
        """Refuse bad settings, and bring the rest to their plain form. Subclasses extend this."""
        if self.seed is not None:
            self.seed = check_count("seed", self.seed, 0)
        self._stats_window_size = check_count("stats_window_size", self._stats_window_size)
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, TeamPolicy)):
            raise ValueError(f"policy must be one of {list(self.policy_aliases)}, not {self.policy_class!r}.")
        if not isinstance(self.policy_kwargs, Mapping):
            raise ValueError(f"policy_kwargs must be a dict, not {self.policy_kwargs!r}.")
        self.policy_kwargs = dict(self.policy_kwargs)

    def _adopt(self, team: Team) -> None:
        self.team = team
        self._labels = log_labels(team.agents)
        self.observation_space, self.action_space = (
            team.agent_spaces[SOLO_AGENT] if team.solo else (team.observation_space, team.action_space)
        )

    def _attach(self, worlds: Worlds) -> None:
        self._worlds, self.env, self.n_envs = worlds, worlds.venv, worlds.venv.num_envs
        if self._last_obs is None or not hasattr(self, "_episodes"):
            self._episodes = RunningEpisodes(self.n_envs, len(self.team))

    def _seed_generators(self, seed: int) -> None:
        # Streams apart from those of the envs and the initial weights, which start from the seed itself.
        numpy_seed, torch_seed = np.random.SeedSequence(seed).spawn(2)
        self._rng = np.random.default_rng(numpy_seed)
        self._generator = th.Generator().manual_seed(int(torch_seed.generate_state(1)[0]))

    def _setup_model(self) -> None:
        """Build what ``predict`` needs."""
        team = self.team
        critic_groups = self.policy_groups if self.critic_groups is None else self.critic_groups
        scope = self.default_scope if self.critic_scope is None else self.critic_scope
        sharing = Sharing(
            actors=resolve_groups(team, self.policy_groups, "policy_groups"),
            critics=resolve_groups(team, critic_groups, "critic_groups"),
            views=resolve_views(team, scope, self.default_scope),
        )
        self.policy = self.policy_class(team, sharing, **self.policy_kwargs).to(self.device)  # type: ignore[assignment]
        self._built_from: dict[str, Any] = {}
        self._fix_settings("policy_groups", "critic_groups", "critic_scope", "policy_kwargs")

    def _fix_settings(self, *names: str) -> None:
        """Keep a copy of settings that something was built from, and that a later change would not reach."""
        self._built_from |= {name: copy.deepcopy(getattr(self, name)) for name in names}

    def _refuse_changed_settings(self) -> None:
        for name, value in self._built_from.items():
            if Encoder().encode(getattr(self, name)) != Encoder().encode(value):
                raise ValueError(
                    f"{name} has changed since the model was built from it, which has no effect. "
                    f"Set it back to {value!r}, or build a new model."
                )

    def _setup_training(self) -> None:
        """Build the rest, as far as it does not exist yet. A model that only holds actors comes here in ``learn``."""
        raise NotImplementedError

    def _after_cloning(self, hold_updates: int = HOLD_UPDATES) -> None:
        """Hear that the actors have been trained elsewhere: on demonstrations, or in another run."""

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As in SB3, except that noise is left running when a run goes on."""
        if self._worlds is None:
            raise ValueError("This model has no env to learn from. Pass env to load(), or call set_env(env).")
        total_timesteps = check_count("total_timesteps", total_timesteps, 0)
        self._check_settings()
        self._setup_training()
        self._refuse_changed_settings()
        self._worlds.report_state(self.policy.sharing.uses_state)
        self.start_time = time.time_ns()
        if reset_num_timesteps:
            self._restart_counters()
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + total_timesteps
        if reset_num_timesteps or not self._continue_episodes():
            self._restart_episodes(self._worlds)
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    def _restart_counters(self) -> None:
        self.num_timesteps = self._episode_num = 0
        self._current_progress_remaining = 1.0

    def _continue_episodes(self) -> bool:
        """Whether the env is where training left it."""
        return self._last_obs is not None

    def _restart_episodes(self, worlds: Worlds) -> None:
        self._last_obs = worlds.reset(self.num_timesteps)
        self._episodes = RunningEpisodes(self.n_envs, len(self.team))
