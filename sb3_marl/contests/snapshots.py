"""A league's past selves: a bounded pool of snapshots, with the learner's results against each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.players.player import NOBODY, Player, Pool
from sb3_marl.players.policies import SampledPolicy
from sb3_marl.policies.base import MultiAgentPolicy

#: A snapshot's results are an average over about this many of its latest episodes.
_EPISODES_AVERAGED = 200


@dataclass(eq=False)
class Snapshot:
    #: How many snapshots were taken before this one.
    number: int
    policy: MultiAgentPolicy
    #: The learner's mean return against it, and its mean share of the points: 1 for a win, and 0.5 for a draw.
    learner_return: float = 0.0
    learner_score: float = 0.5
    n_episodes: int = 0

    def add_results(self, returns: np.ndarray, scores: np.ndarray) -> None:
        self.n_episodes += len(returns)
        weight = min(len(returns) / min(self.n_episodes, _EPISODES_AVERAGED), 1.0)
        self.learner_return += weight * (float(returns.mean()) - self.learner_return)
        self.learner_score += weight * (float(scores.mean()) - self.learner_score)


class SnapshotPool(Pool):
    """The snapshots of one learner's model. Where none of them is in charge, the learner is.

    :param generator: what the snapshots sample their actions with.
    """

    def __init__(self, learner: SideLearner, generator: th.Generator) -> None:
        super().__init__({}, 0)
        self.learner = learner
        self._generator = generator
        #: Oldest first. Those in ``leaving`` have been dropped, but still have episodes to finish.
        self.snapshots: list[Snapshot] = []
        self.leaving: list[Snapshot] = []
        #: The numbers of the two that new episodes choose from: any one, and a hard one.
        self.drawn = np.full(2, NOBODY)
        self._n_taken = 0
        #: Only one snapshot plays in each env copy, so all share one RNN state.
        self._rnn_state: tuple[np.ndarray, ...] = ()

    def take_snapshot(self, pool_size: int) -> None:
        """In a full pool, the snapshot with the closest neighbours in time makes room, so the rest span the run."""
        model = self.learner.model
        weights = {name: tensor.clone() for name, tensor in model.policy.acting_state().items()}
        # Between updates, each rank has observation statistics of its own.
        model.trainer.ranks.copy_from_first(list(weights.values()))
        self.snapshots.append(self._add(weights, number=self._n_taken))
        self._n_taken += 1
        while len(self.snapshots) > pool_size:
            numbers = [-1, *(snapshot.number for snapshot in self.snapshots)]
            gaps_if_dropped = np.subtract(numbers[2:], numbers[:-2])
            self.leaving.append(self.snapshots.pop(int(gaps_if_dropped.argmin())))

    def find(self, number: int) -> Snapshot:
        return next(snapshot for snapshot in (*self.snapshots, *self.leaving) if snapshot.number == number)

    def draw(self, rng: np.random.Generator) -> None:
        """Draw the opponents of the next episodes, and free the dropped snapshots that no longer play."""
        if self.snapshots:
            self.drawn = np.array([self.snapshots[rng.integers(len(self.snapshots))].number, self.draw_hard(rng)])
        for snapshot in [snapshot for snapshot in self.leaving if snapshot.number not in self.in_charge]:
            self.leaving.remove(snapshot)
            del self.members[snapshot.number]

    def draw_hard(self, rng: np.random.Generator) -> int:
        """Prioritized fictitious self-play (Vinyals et al. 2019), by rank, so that the units of reward do not matter.

        Each snapshot is half as likely as the next harder one. An untried one counts as the hardest.
        """
        returns = [snapshot.learner_return if snapshot.n_episodes else -np.inf for snapshot in self.snapshots]
        weights = 0.5 ** np.argsort(np.argsort(returns, kind="stable"))
        return self.snapshots[rng.choice(len(weights), p=weights / weights.sum())].number

    def start_episodes(self, n_envs: int) -> None:
        n_copies = n_envs * len(self.learner.view.sides)
        self.in_charge = np.full(n_copies, NOBODY)
        self._rnn_state = self.learner.model.policy.initial_rnn_state(n_copies)
        for player in self.players:
            player.rnn_state = self._rnn_state

    def state_dict(self) -> dict[str, Any]:
        def saved(snapshot: Snapshot) -> dict[str, Any]:
            weights = {name: tensor.cpu().numpy() for name, tensor in snapshot.policy.state_dict().items()}
            return vars(snapshot) | {"policy": weights}

        return {
            "snapshots": [saved(snapshot) for snapshot in self.snapshots],
            "leaving": [saved(snapshot) for snapshot in self.leaving],
            "n_taken": self._n_taken,
            "drawn": self.drawn,
            "in_charge": self.in_charge,
            "rnn_state": self._rnn_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def loaded(policy: Mapping[str, np.ndarray], **fields: Any) -> Snapshot:
            return self._add({name: th.from_numpy(array) for name, array in policy.items()}, **fields)

        self._rnn_state = tuple(state["rnn_state"])
        self.snapshots = [loaded(**saved) for saved in state["snapshots"]]
        self.leaving = [loaded(**saved) for saved in state["leaving"]]
        self._n_taken = state["n_taken"]
        self.drawn = state["drawn"]
        self.in_charge = state["in_charge"]
        self.learner.in_charge = self.in_charge == NOBODY

    def _add(self, weights: Mapping[str, th.Tensor], **fields: Any) -> Snapshot:
        """A new member, whose policy has only actors."""
        model = self.learner.model
        with th.random.fork_rng(devices=[]):  # New networks draw their weights from the global generator.
            policy = type(model.policy)(model.roster, model.policy.sharing, **model.policy_kwargs)
        policy.load_state_dict(weights)
        snapshot = Snapshot(policy=policy.requires_grad_(False).to(model.device), **fields)
        player = Player(SampledPolicy(policy, self._generator), self.learner.view, n_envs=0)
        player.rnn_state = self._rnn_state
        self.members[snapshot.number] = [player]
        return snapshot
