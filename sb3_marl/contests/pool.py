"""A league's past selves: a bounded number of snapshots, with the learner's results against each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.training.algorithm import MultiAgentAlgorithm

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


class Pool:
    """The snapshots of one model, oldest first."""

    def __init__(self, model: MultiAgentAlgorithm) -> None:
        self._model = model
        self.snapshots: list[Snapshot] = []
        #: Those that have been dropped, but still have episodes to finish.
        self.leaving: list[Snapshot] = []
        self._n_taken = 0

    def take_snapshot(self, pool_size: int) -> None:
        """In a full pool, the snapshot with the closest neighbours in time makes room, so the rest span the run."""
        self.snapshots.append(Snapshot(self._n_taken, self._policy_with(self._model.policy.acting_state())))
        self._n_taken += 1
        while len(self.snapshots) > pool_size:
            numbers = [-1, *(snapshot.number for snapshot in self.snapshots)]
            gaps_if_dropped = np.subtract(numbers[2:], numbers[:-2])
            self.leaving.append(self.snapshots.pop(int(gaps_if_dropped.argmin())))

    def release(self, numbers_in_play: np.ndarray) -> None:
        self.leaving = [snapshot for snapshot in self.leaving if snapshot.number in numbers_in_play]

    def find(self, number: int) -> Snapshot:
        return next(snapshot for snapshot in (*self.snapshots, *self.leaving) if snapshot.number == number)

    def draw_any(self, rng: np.random.Generator) -> int:
        return self.snapshots[rng.integers(len(self.snapshots))].number

    def draw_hard(self, rng: np.random.Generator) -> int:
        """The worse the learner does against a snapshot, the likelier it is. An untried one counts as the hardest."""
        returns = [snapshot.learner_return if snapshot.n_episodes else -np.inf for snapshot in self.snapshots]
        # Ranks make this the same for any units of reward.
        ranks = np.argsort(np.argsort(returns, kind="stable"))
        weights = 0.5**ranks
        return self.snapshots[rng.choice(len(weights), p=weights / weights.sum())].number

    def state_dict(self) -> dict[str, Any]:
        def saved(snapshot: Snapshot) -> dict[str, Any]:
            weights = {name: tensor.cpu().numpy() for name, tensor in snapshot.policy.state_dict().items()}
            return vars(snapshot) | {"policy": weights}

        return {
            "snapshots": [saved(snapshot) for snapshot in self.snapshots],
            "leaving": [saved(snapshot) for snapshot in self.leaving],
            "n_taken": self._n_taken,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def loaded(saved: dict[str, Any]) -> Snapshot:
            policy = self._policy_with({name: th.from_numpy(array) for name, array in saved["policy"].items()})
            return replace(Snapshot(**saved), policy=policy)

        self.snapshots = [loaded(saved) for saved in state["snapshots"]]
        self.leaving = [loaded(saved) for saved in state["leaving"]]
        self._n_taken = state["n_taken"]

    def _policy_with(self, weights: Mapping[str, th.Tensor]) -> MultiAgentPolicy:
        """A policy of actors alone."""
        model = self._model
        with th.random.fork_rng(devices=[]):  # New networks draw their weights from the global generator.
            policy = type(model.policy)(model.roster, model.policy.sharing, **model.policy_kwargs)
        policy.load_state_dict(weights)
        return policy.requires_grad_(False).to(model.device)
