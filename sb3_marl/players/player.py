"""A fixed policy that plays some agents of an env, and a pool of such players."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sb3_marl.envs.transition import Transition
from sb3_marl.players.policies import FixedPolicy
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation
from sb3_marl.spaces.views import AgentView
from sb3_marl.training.collector import Learner

#: In ``Pool.in_charge``: no member of the pool plays in this env copy.
NOBODY = -1


class Player(Learner):
    """A policy, the view through which it sees the env, and its RNN state. A ``Collector`` can drive it.

    :param n_envs: the number of real env copies.
    """

    def __init__(self, policy: FixedPolicy, view: AgentView, n_envs: int) -> None:
        self.policy = policy
        self.view = view
        #: Arrays of ``[the view's env copies, the view's agents, ...]``, which are changed in place. So players of one
        #: view that are never in charge of the same env copy may share them.
        self.rnn_state = tuple(
            np.zeros((n_envs * len(view.sides), len(view.roster), *shape), np.float32) for shape in policy.rnn_shapes
        )

    @property
    def agents(self) -> list[AgentID]:
        return [agent for side in self.view.sides for agent in side]

    def act(self, observation: JointObservation, actions: np.ndarray, in_charge: np.ndarray | None = None) -> None:
        """Write its agents' part of ``actions``. The policy is only asked in env copies where one of them acts.

        :param in_charge: for each env copy of the view, whether to play there. By default, it plays in all.
        """
        is_asked = self.view.by_agent(observation[ACTING]).any(axis=1)
        if in_charge is not None:
            is_asked &= in_charge
        env_indices = np.flatnonzero(is_asked)
        if not len(env_indices):
            return
        seen = self.view.observation_at(observation, env_indices)
        chosen, next_state = self.policy.act(seen, tuple(part[env_indices] for part in self.rnn_state))
        self.view.write_actions(actions, env_indices, chosen, seen[ACTING])
        for part, next_part in zip(self.rnn_state, next_state, strict=True):
            # The state of an agent that waits stays as it is.
            rows, agents = seen[ACTING].nonzero()
            part[env_indices[rows], agents] = next_part[rows, agents]

    def start_episodes(self, n_envs: int) -> None:
        for part in self.rnn_state:
            part[:] = 0

    def observe(self, transition: Transition) -> None:
        if self.rnn_state:
            step = transition.step
            self.reset_rnn_state(step.terminated | step.truncated | step.dones[:, None])

    def reset_rnn_state(self, ended: np.ndarray) -> None:
        """:param ended: ``[envs, all agents]``: whose life, or whose episode, has just ended."""
        for part in self.rnn_state:
            env_indices, positions = self.view.by_agent(ended).nonzero()
            part[env_indices, self.view.model_indices[positions]] = 0

    def release(self, agents: Collection[AgentID]) -> bool:
        """Stop playing these agents of its one side. The rest keep their RNN state. Return whether any is left."""
        view = self.view
        (side,) = view.sides
        kept = {agent: own for agent, own in zip(side, view.model_agents, strict=True) if agent not in agents}
        if kept:
            self.view = AgentView(view.whole, [tuple(kept)], view.roster, tuple(kept.values()), view.reads_neighbors)
        return bool(kept)


class Pool(Learner):
    """Members that can play the same agents, of which one is in charge in each env copy. The owner draws which.

    :param members: by number. A member is the players that together cover those agents.
    :param n_copies: the number of env copies of the players' views.
    """

    def __init__(self, members: Mapping[int, Sequence[Player]], n_copies: int) -> None:
        self.members = dict(members)
        #: For each env copy of the views, a member's number or ``NOBODY``.
        self.in_charge = np.full(n_copies, NOBODY)

    @property
    def players(self) -> list[Player]:
        return [player for member in self.members.values() for player in member]

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        for number in sorted(set(self.in_charge.tolist()) - {NOBODY}):
            for player in self.members[number]:
                player.act(observation, actions, self.in_charge == number)

    def start_episodes(self, n_envs: int) -> None:
        for player in self.players:
            player.start_episodes(n_envs)

    def observe(self, transition: Transition) -> None:
        """Call this before new members are drawn for the episodes that have ended."""
        for number in set(self.in_charge.tolist()) - {NOBODY}:
            for player in self.members[number]:
                player.observe(transition)

    def release(self, agents: Collection[AgentID]) -> bool:
        """Stop playing these agents. Return whether any is left."""
        for number, member in self.members.items():
            self.members[number] = [player for player in member if player.release(agents)]
        return bool(self.players)
