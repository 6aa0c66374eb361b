"""Lets an ordinary model learn as one side of an env that a contest's collector steps."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_marl.algorithms import GASIL, IDQN, check_algorithm_class, find_algorithm
from sb3_marl.buffers.episodes import EpisodeBuffer
from sb3_marl.contests.sides import Side, SideView
from sb3_marl.envs.contract import ROSTER
from sb3_marl.envs.driver import Step
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, JointObservation, Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner, Transition
from sb3_marl.training.env_identity import Likeness
from sb3_marl.training.off_policy import OffPolicyLearner
from sb3_marl.training.on_policy import OnPolicyLearner


class SideLearner(Learner):
    """The model sees only its side's agents, and only in the seats that it controls."""

    def __init__(self, model: MultiAgentAlgorithm, view: SideView) -> None:
        self.model = model
        self.view = view
        #: For each env copy of the view, whether the model plays there. A league's snapshots play in the others.
        self.controls = np.ones(0, bool)
        #: The view of the step in progress, and the seats that the model controlled in it.
        self._observation: JointObservation = {}
        self._controlled = self.controls
        self._actions = np.zeros(0, np.float32)

    @classmethod
    def build(
        cls, algorithm: Any, settings: Mapping[str, Any], roster: Roster, seats: Sequence[Side], n_envs: int
    ) -> "SideLearner":
        """:param settings: the algorithm's, which may name a ``policy``."""
        algorithm = algorithm_class(algorithm)
        settings = dict(settings)
        if settings.get("distributed"):
            raise ValueError("Leagues and mixed teams train in one process. Leave distributed out, and use n_workers.")
        policy = settings.pop("policy", "MlpPolicy")
        view = SideView(roster, seats, sees_others=_critics_see_others(algorithm, settings))
        learner = cls(algorithm(policy, _SideEnv(view.roster, n_envs * len(seats)), **settings), view)
        learner.controls = np.ones(n_envs * len(seats), bool)
        return learner

    @classmethod
    def for_model(cls, model: MultiAgentAlgorithm, roster: Roster, seats: Sequence[Side]) -> "SideLearner":
        """Seat a model that exists already."""
        return cls(model, SideView(roster, seats, model.roster.state_is_others, model.roster.agents))

    @property
    def name(self) -> str:
        """The id of its first agent."""
        return str(self.view.seats[0][0])

    @property
    def buffer_bytes(self) -> int:
        """The size that the model's buffer grows to, if that has been built."""
        rollout_buffer = getattr(self.model, "rollout_buffer", None)
        if rollout_buffer is not None:
            return sum(array.nbytes for array in rollout_buffer.arrays.values())
        replay_buffer = getattr(self.model, "replay_buffer", None)
        return 0 if replay_buffer is None else int(replay_buffer.n_bytes)

    def one_for_each_seat(self, roster: Roster) -> list["SideLearner"]:
        """The first seat keeps the model, and each other gets a copy with its own seed. All buffers start empty."""
        model = self.model
        # The stored steps mix the seats.
        if isinstance(model, OnPolicyLearner):
            model._buffer().clear()
        elif isinstance(model, OffPolicyLearner):
            model.replay_buffer = None
        if isinstance(model, GASIL):
            model._episode_buffer = EpisodeBuffer(len(model.roster), model.n_best_episodes, model.n_recent_episodes)
        learners = [self.for_model(model, roster, self.view.seats[:1])]
        for seat in self.view.seats[1:]:
            twin = copy.deepcopy(model)
            twin._seed_generators(int(model.rng.integers(2**31)))
            learners.append(self.for_model(twin, roster, [seat]))
        return learners

    def attach(self, n_envs: int, force_reset: bool) -> None:
        n_copies = n_envs * len(self.view.seats)
        self.model.set_env(_SideEnv(self.view.roster, n_copies), force_reset)
        if len(self.controls) != n_copies:
            self.controls = np.ones(n_copies, bool)

    def show(self, whole: JointObservation) -> JointObservation:
        """Tell the model what its agents see now. An on-policy model values that when its rollout is full."""
        self.model.collector.last_obs = self._seen(whole, self.controls)
        return self.model.collector.last_obs

    def review_steps(self, likeness: Likeness) -> bool:
        return self.model.review_steps(likeness)

    def start_episodes(self, n_envs: int) -> None:
        self.model.collector.last_obs = None
        self.model.start_episodes(n_envs * len(self.view.seats))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        self._observation = self.model.collector.last_obs or self.show(observation)
        self._controlled = self.controls.copy()
        self._actions = np.zeros((len(self.controls), self.view.roster.action_size), np.float32)
        self.model.act(self._observation, self._actions)
        copies = np.flatnonzero(self.controls)
        self.view.write_actions(actions, copies, self._actions[copies])

    def observe(self, transition: Transition) -> None:
        view = self.view
        step = transition.step
        controlled = self._controlled[:, None]
        rewards = view.by_agent(step.rewards) * controlled
        dones = view.for_each_seat(step.dones)
        new_obs = self.show(step.new_obs)
        own_step = Step(
            new_obs=new_obs,
            mean_rewards=rewards.mean(axis=1),
            dones=dones,
            infos=(),
            outcome=self._seen(step.outcome, self._controlled) if len(transition.ended) else new_obs,
            rewards=rewards,
            terminated=view.by_agent(step.terminated) & controlled,
            truncated=view.by_agent(step.truncated) & controlled,
            env_rewards=rewards,
        )
        # The contest logs the episodes, so the model gets none.
        own = transition._replace(
            observation=self._observation,
            actions=self._actions,
            step=own_step,
            ended=np.flatnonzero(dones),
            episodes=[],
        )
        self.model.observe(own)

    def update_is_due(self) -> bool:
        return self.model.update_is_due()

    def update_if_due(self) -> None:
        self.model.update_if_due()

    def _seen(self, whole: JointObservation, controlled: np.ndarray) -> JointObservation:
        reads_state = self.model.policy.sharing.uses_state
        seen = self.view.observation(whole, with_state=reads_state)
        if not reads_state and self.view.roster.state_size:
            seen[STATE] = np.zeros((len(controlled), self.view.roster.state_size), np.float32)
        for key in (ACTING, WAITING):
            if key in seen:
                seen[key] &= controlled[:, None]
        return seen


class SideLogger(Logger):
    """Hands a side's figures of training on to the contest's logger, which writes them."""

    def __init__(self, logger: Logger, label: str) -> None:
        super().__init__(folder=None, output_formats=[])
        self._logger = logger
        self._label = label

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        section, _, name = key.partition("/")
        if section != "time":
            self._logger.record(f"{section}{self._label}/{name}", value, exclude)

    def dump(self, step: int = 0) -> None:
        return


def algorithm_class(algorithm: Any) -> type[MultiAgentAlgorithm]:
    """:param algorithm: a class, or a name as ``--algo`` takes it."""
    if isinstance(algorithm, str):
        return find_algorithm(algorithm)
    check_algorithm_class(algorithm, "A side's algorithm")
    return algorithm


def _critics_see_others(algorithm: type[MultiAgentAlgorithm], settings: Mapping[str, Any]) -> bool:
    """A critic whose scope is ``"all"`` reads the other sides' observations too, unless it has no input for them."""
    scope = settings.get("critic_scope") or algorithm.default_scope
    scopes = {algorithm.default_scope, *scope.values()} if isinstance(scope, Mapping) else {scope}
    is_pooled = (settings.get("policy_kwargs") or {}).get("pooled_critic")
    return "all" in scopes and "state" not in scopes and not is_pooled and not issubclass(algorithm, IDQN)


class _SideEnv(VecEnv):
    """Gives a side's model its agents and its number of env copies. Only the contest steps the real env."""

    def __init__(self, roster: Roster, n_envs: int) -> None:
        self._attributes = {ROSTER: roster, "render_mode": None}
        super().__init__(n_envs, roster.observation_space, roster.action_space)

    def reset(self) -> NoReturn:
        raise ValueError("This model is one side of a League or of MixedTeams. Call learn() on that instead.")

    def step_async(self, actions: np.ndarray) -> NoReturn:
        self.reset()

    def step_wait(self) -> NoReturn:
        self.reset()

    def close(self) -> None:
        return

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in self._attributes:
            raise AttributeError(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> NoReturn:
        self.reset()

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return []

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
