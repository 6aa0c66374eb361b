"""Prioritized replay (Schaul et al. 2016, arXiv 1511.05952)."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th

from sb3_marl.buffers.columns import NEXT_ROW
from sb3_marl.buffers.decisions import Teams
from sb3_marl.buffers.replay import Relabel, ReplayBuffer
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Batch
from sb3_marl.utils.validation import check_number

_SMALLEST_PRIORITY = 1e-6
#: A wide tree has few levels, and each level costs a handful of NumPy calls for the whole batch.
_FAN_OUT = 32
_WIDEST_TOP = 2048


class SumTree:
    """Draws indices in proportion to their masses."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _WIDEST_TOP * _FAN_OUT**depth:
            depth += 1
        top = -(-size // _FAN_OUT**depth)
        #: From the leaves up. An entry is the sum of ``_FAN_OUT`` entries of the level below.
        self._levels = [np.zeros(top * _FAN_OUT**level) for level in range(depth, -1, -1)]
        self.masses = self._levels[0]

    def set(self, indices: np.ndarray, masses: Any) -> None:
        self.masses[indices] = masses
        # Sums are taken afresh, so rounding errors do not pile up, and they depend on the masses alone.
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FAN_OUT
            above[indices] = below.reshape(-1, _FAN_OUT).take(indices, axis=0).sum(axis=1)

    def fill(self, masses: np.ndarray) -> None:
        """Set the first masses. ``set`` would take ``_FAN_OUT`` times their memory to do so."""
        self.masses[: len(masses)] = masses
        for below, above in pairwise(self._levels):
            above[:] = below.reshape(-1, _FAN_OUT).sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        # A share in (0, 1] of a running sum first reaches it at an entry that has mass.
        shares = 1.0 - rng.random((len(self._levels), count))
        sums = self._levels[-1].cumsum()
        indices = sums.searchsorted(shares[0] * sums[-1])
        for level, share in zip(self._levels[-2::-1], shares[1:], strict=True):
            sums = level.reshape(-1, _FAN_OUT).take(indices, axis=0).cumsum(axis=1)
            indices = indices * _FAN_OUT + (sums >= (share * sums[:, -1])[:, None]).argmax(axis=1)
        return np.asarray(indices)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Replays a step more often the larger its last TD error was, averaged over the agents that were present.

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

    def add(self, observation: Any, actions: np.ndarray, *rest: Any) -> None:
        rows = np.arange(self.pos, self.pos + len(actions)) % self.buffer_size
        super().add(observation, actions, *rest)
        self._set_priorities(rows, np.float32(self._largest))

    def batches_per_draw(self, batch_size: int) -> int:
        return 1

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        n_steps: int = 1,
        gamma: float = 1.0,
        relabel: Relabel | None = None,
        teams: Teams = (),
    ) -> Batch:
        rows = self.draw_rows(batch_size, rng)
        weights = self._importance(self._tree.masses[rows])
        return self.read(rows, n_steps, gamma, relabel, teams=teams, rng=rng)._replace(rows=rows, importance=weights)

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._tree.draw(count, rng)

    def weigh_sequences(self, batch: Batch, rows: np.ndarray, is_sample: np.ndarray) -> Batch:
        """A sequence may have been drawn for any of its steps, so its chance goes with their mean mass."""
        weights = self._importance(self._tree.masses[rows].mean(axis=0, where=is_sample))
        return batch._replace(rows=rows.ravel(), importance=weights.repeat(len(rows)))

    def note_errors(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        if batch.rows is None:
            return
        counted = batch.observations.counted.cpu().numpy()
        errors = np.abs(values.cpu().numpy() - targets.cpu().numpy()) * counted
        priorities = errors.sum(0) / np.maximum(counted.sum(0), 1) + np.float32(_SMALLEST_PRIORITY)
        # A decision whose transition is not complete yet has no error, and keeps its priority until it has.
        is_known = counted.any(0) | ~batch.observations.acting.cpu().numpy().any(0)
        largest = float(priorities.max())
        if np.isfinite(largest):
            self._largest = max(self._largest, largest)
            self._set_priorities(batch.rows[is_known], priorities[is_known])

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"largest_priority": self._largest}

    def set_state(self, state: dict[str, Any]) -> None:
        """Steps from a uniform buffer all start at the same priority."""
        saved = state["arrays"]
        priorities = saved.get("priorities", np.ones(len(saved[NEXT_ROW]), np.float32))
        largest = check_number("its largest priority", state.get("largest_priority", 1.0), above=True)
        if not np.all((priorities > 0) & np.isfinite(priorities)):
            raise ValueError("its priorities are not all positive numbers")
        super().set_state(state | {"arrays": saved | {"priorities": priorities}})
        self._tree = SumTree(self.buffer_size)
        self._largest = largest
        self._tree.fill(self.arrays["priorities"][: self.size()].astype(np.float64) ** self.alpha)

    def _columns(self, roster: Roster) -> dict[str, Any]:
        return super()._columns(roster) | {"priorities": ((), np.float32)}

    def _importance(self, masses: np.ndarray) -> th.Tensor:
        return th.as_tensor((masses.min() / masses) ** self.beta, dtype=th.float32, device=self.device)

    def _set_priorities(self, rows: np.ndarray, priorities: Any) -> None:
        self.arrays["priorities"][rows] = priorities
        self._tree.set(rows, self.arrays["priorities"][rows].astype(np.float64) ** self.alpha)
