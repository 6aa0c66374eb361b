"""Lets an ordinary model learn as one side of an env that a contest's collector steps."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_marl.algorithms import GASIL, IDQN, check_algorithm_class, find_algorithm
from sb3_marl.buffers.episodes import EpisodeBuffer
from sb3_marl.contests.sides import Side, SideView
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
        learner = cls(algorithm(policy, view.roster, **settings), view)
        learner.attach(n_envs)
        learner.model.prepare_run()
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

    def attach(self, n_envs: int) -> None:
        n_copies = n_envs * len(self.view.seats)
        self.model.connect(n_copies)
        if len(self.controls) != n_copies:
            self.controls = np.ones(n_copies, bool)

    def review_steps(self, likeness: Likeness) -> bool:
        return self.model.review_steps(likeness)

    def start_episodes(self, n_envs: int) -> None:
        self.model.trainer.tracker.break_episodes()
        self.model.start_episodes(n_envs * len(self.view.seats))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        self._observation = self._seen(observation, self.controls)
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
        outcome = self._seen(step.outcome, self._controlled)
        own_step = Step(
            new_obs=outcome,
            mean_rewards=rewards.mean(axis=1),
            dones=dones,
            infos=(),
            outcome=outcome,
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
        self.model.trainer.tracker.observe(own)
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


class SideOutput(KVWriter):
    """The output of a side's logger: it hands the metrics to the contest's logger, under the side's label."""

    def __init__(self, logger: Logger, label: str) -> None:
        self._logger = logger
        self._label = label

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        for key, value in key_values.items():
            section, _, name = key.partition("/")
            if section != "time":
                self._logger.record(f"{section}{self._label}/{name}", value, key_excluded[key])

    def close(self) -> None:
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
