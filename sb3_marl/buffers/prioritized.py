"""Prioritized replay (Schaul et al. 2016, arXiv 1511.05952)."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.buffers.batches import Batch
from sb3_marl.buffers.links import DONES
from sb3_marl.buffers.replay import ReplayBuffer
from sb3_marl.buffers.samplers import SumTree
from sb3_marl.buffers.store import Arrays, Columns
from sb3_marl.buffers.transitions import ReturnOptions
from sb3_marl.spaces.roster import JointObservation, Roster
from sb3_marl.utils.validation import check_number

_SMALLEST_PRIORITY = 1e-6


class PrioritizedReplayBuffer(ReplayBuffer):
    """Replays a step more often the larger its last TD error was, averaged over the agents that acted.

    :param alpha: a step is drawn in proportion to its priority to this power; 0 is uniform.
    :param beta: the critics' losses are weighted by its probability to the power ``-beta``; 1 removes all bias.
    """

    def __init__(self, buffer_size: int, *args: Any, alpha: float = 0.6, beta: float = 0.4, **kwargs: Any) -> None:
        self.alpha = check_number("alpha", alpha, high=1.0)
        self.beta = check_number("beta", beta, high=1.0)
        super().__init__(buffer_size, *args, **kwargs)

    def reset(self) -> None:
        super().reset()
        self._tree = SumTree(self.buffer_size)
        self._largest = 1.0

    def add(self, observation: JointObservation, next_observation: JointObservation, step: Arrays) -> None:
        """A new step has the largest priority so far, so that it is replayed soon."""
        priorities = np.full(len(step[DONES]), self._largest, np.float32)
        super().add(observation, next_observation, step | {"priorities": priorities})
        self._set_priorities(self.store.newest_rows(len(priorities)), priorities)

    def batches_per_draw(self, batch_size: int) -> int:
        return 1

    def sample(self, batch_size: int, options: ReturnOptions, rng: np.random.Generator) -> Batch:
        rows = self.draw_rows(batch_size, rng)
        batch, _ = self.steps.read(rows, options, rng)
        return batch._replace(importance=self._importance(self._tree.masses[rows]))

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._tree.draw(count, rng)

    def weigh_sequences(self, batch: Batch, rows: np.ndarray, is_sample: np.ndarray) -> Batch:
        """A sequence may have been drawn for any of its steps, so its chance goes with their mean mass."""
        weights = self._importance(self._tree.masses[rows].mean(axis=0, where=is_sample))
        return batch._replace(importance=weights.repeat(len(rows)))

    def note_errors(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        counted = batch.observations.counted.cpu().numpy()
        errors = np.abs(values.cpu().numpy() - targets.cpu().numpy()) * counted
        priorities = errors.sum(0) / np.maximum(counted.sum(0), 1) + np.float32(_SMALLEST_PRIORITY)
        # A decision whose transition is not complete yet has no error, and keeps its priority until it has.
        is_known = counted.any(0) | ~batch.observations.acting.cpu().numpy().any(0)
        largest = float(priorities.max())
        if np.isfinite(largest):
            self._largest = max(self._largest, largest)
            self._set_priorities(batch.columns["rows"].cpu().numpy()[is_known], priorities[is_known])

    def get_state(self, n_newest: int | None = None) -> dict[str, Any]:
        return super().get_state(n_newest) | {"largest_priority": self._largest}

    def set_state(self, state: dict[str, Any]) -> None:
        """Steps from a uniform buffer all start at the same priority."""
        saved = state["arrays"]
        priorities = saved.get("priorities", np.ones(len(saved[DONES]), np.float32))
        largest = check_number("its largest priority", state.get("largest_priority", 1.0), above=True)
        if not np.all((priorities > 0) & np.isfinite(priorities)):
            raise ValueError("its priorities are not all positive numbers")
        super().set_state(state | {"arrays": saved | {"priorities": priorities}})
        self._tree = SumTree(self.buffer_size)
        self._largest = largest
        self._tree.fill(self.arrays["priorities"][: self.store.size].astype(np.float64) ** self.alpha)

    def _columns(self, roster: Roster) -> Columns:
        return {**super()._columns(roster), "priorities": ((), np.float32)}

    def _importance(self, masses: np.ndarray) -> th.Tensor:
        return th.as_tensor((masses.min() / masses) ** self.beta, dtype=th.float32, device=self.device)

    def _set_priorities(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        self.arrays["priorities"][rows] = priorities
        self._tree.set(rows, self.arrays["priorities"][rows].astype(np.float64) ** self.alpha)
