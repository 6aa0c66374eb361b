"""Lets an ordinary model learn as one side of an env that a contest's collector steps."""

from collections.abc import Sequence

import numpy as np

from sb3_marl.diagnostics.numbers import NumberReader
from sb3_marl.envs.contract import Step
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.identity import Likeness
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, JointObservation, Roster
from sb3_marl.spaces.views import AgentView, Side
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Learner
from sb3_marl.utils.declines import Declines


class SideLearner(Learner):
    """Cuts each step down to the agents of the ``sides`` that one model plays. That is one, unless they share it."""

    def __init__(self, model: MultiAgentAlgorithm, roster: Roster, sides: Sequence[Side]) -> None:
        self.model = model
        self.view = AgentView(roster, sides, model.roster, reads_neighbors=model.policy.reads_neighbors)
        #: The id of its first agent.
        self.name = str(sides[0][0])
        #: For each env copy of the view, whether the model plays there. A league's snapshots play in the others.
        self.in_charge = np.ones(0, bool)
        #: Whether the model stores the env's own rewards, and asks a learned reward anew for each batch.
        self._relabels = False
        #: Why its replayed steps cannot get a learned reward's current value, if so.
        self.why_not_relabeled: str | None = None
        self._declines = Declines()
        #: The step in progress: what the model saw, where it was in charge, and what it chose.
        self._observation: JointObservation = {}
        self._was_in_charge = self.in_charge
        self._actions = np.zeros(0, np.float32)

    def connect(self, driver: EnvDriver) -> None:
        """Tell the model where its steps will come from."""
        relabel = None
        self.why_not_relabeled = None
        if driver.learned_reward is not None and "replay_buffer" in self.model.extras:
            try:
                relabel = driver.learned_reward.relabel_for(self.view.roster, self.view.sides)
            except ValueError as reason:
                self.why_not_relabeled = str(reason)
        self._relabels = relabel is not None
        n_copies = driver.venv.num_envs * len(self.view.sides)
        self.model.connect(n_copies, relabel)
        if len(self.in_charge) != n_copies:
            self.in_charge = np.ones(n_copies, bool)

    def review_steps(self, likeness: Likeness) -> bool:
        return self.model.review_steps(likeness)

    def start_episodes(self, n_envs: int) -> None:
        self.model.trainer.tracker.break_episodes()
        self.model.learner.start_episodes(n_envs * len(self.view.sides))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        if self.why_not_relabeled:
            self._declines.warn(f"Replayed steps keep the learned reward of their time. {self.why_not_relabeled}")
        self._was_in_charge = self.in_charge
        self._observation = self._seen(observation)
        self._actions = np.zeros((len(self.in_charge), self.view.roster.action_size), np.float32)
        self.model.learner.act(self._observation, self._actions)
        env_indices = self.in_charge.nonzero()[0]
        self.view.write_actions(actions, env_indices, self._actions[env_indices])

    def observe(self, transition: Transition) -> None:
        view = self.view
        step = transition.step
        in_charge = self._was_in_charge[:, None]
        rewards = view.by_agent(step.rewards) * in_charge
        dones = view.for_each_side(step.dones)
        outcome = self._seen(step.outcome)
        own_step = Step(
            new_obs=outcome,
            mean_rewards=rewards.mean(axis=1),
            dones=dones,
            infos=(),
            outcome=outcome,
            rewards=rewards,
            terminated=view.by_agent(step.terminated) & in_charge,
            truncated=view.by_agent(step.truncated) & in_charge,
            env_rewards=view.by_agent(step.env_rewards) * in_charge if self._relabels else rewards,
        )
        # The contest logs the episodes, so the model gets none.
        own = transition._replace(
            observation=self._observation, actions=self._actions, step=own_step, ended=dones.nonzero()[0], episodes=[]
        )
        if self.model.trainer.ranks.rank == 0:
            self.model.trainer.tracker.observe(own)
        self.model.learner.observe(own._replace(costs=self._costs_of(transition)))

    def update_is_due(self) -> bool:
        return self.model.update_is_due()

    def update_if_due(self) -> None:
        self.model.learner.update_if_due()

    def catch_up(self) -> None:
        self.model.catch_up()

    def _costs_of(self, transition: Transition) -> dict[str, np.ndarray] | None:
        """The numbers that the model's limits name, for its own agents."""
        if not self.model.cost_limits:
            return None
        reader = NumberReader(self.view.whole, self.model.cost_limits, only_costs=True)
        numbers = reader.read(transition.observation, transition.step.infos)
        return {key: self.view.by_agent(values) for key, values in numbers.items()}

    def _seen(self, whole: JointObservation) -> JointObservation:
        """The model's observation. Where a snapshot plays, its agents are absent, so nothing is learned there."""
        reads_state = self.model.policy.sharing.uses_state
        seen = self.view.observation(whole, with_state=reads_state)
        if not reads_state and self.view.roster.state_size:
            seen[STATE] = np.zeros((len(seen[ACTING]), *self.view.roster.fields[STATE][0]), np.float32)
        for key in (ACTING, WAITING):
            if key in seen:
                seen[key] &= self._was_in_charge[:, None]
        return seen
