"""Monte Carlo returns of whole episodes. The functions take the columns of episodes that lie end to end."""

import numpy as np

from sb3_marl.buffers.batches import Batch
from sb3_marl.buffers.links import CONTINUES, DONES, TERMINATED, TRUNCATED, rows_of_episodes
from sb3_marl.buffers.returns import discounted_returns
from sb3_marl.buffers.store import Arrays, Store
from sb3_marl.buffers.transitions import NOW, Relabel, ReplaySteps
from sb3_marl.spaces.roster import ACTING

#: What the functions read, beside the rewards.
_FLAGS = (CONTINUES, TERMINATED, TRUNCATED, NOW + ACTING)


def whole_returns(episodes: Arrays, gamma: float) -> np.ndarray:
    """``[steps, agents]``: the discounted return of an agent's life. Rewards after it count until it acts again."""
    acting = episodes[NOW + ACTING]
    steps = np.arange(len(acting))[:, None]
    latest_ends = np.maximum.accumulate(np.where(episodes[TERMINATED] | episodes[TRUNCATED], steps, -1))
    has_ended = latest_ends >= np.maximum.accumulate(acting * steps)
    goes_on = episodes[CONTINUES][:-1, None] & ~(has_ended[:-1] & acting[1:])
    return discounted_returns(episodes["rewards"], goes_on, gamma)


def steps_left(episodes: Arrays) -> np.ndarray:
    """``[steps, agents]``: how many more steps follow in an agent's life."""
    is_last = episodes[TERMINATED] | episodes[TRUNCATED] | ~episodes[CONTINUES][:, None]
    steps = np.arange(len(is_last))[:, None]
    return np.asarray(np.minimum.accumulate(np.where(is_last, steps, len(steps))[::-1])[::-1] - steps)


class ReplayReturns:
    """The whole returns of a replay buffer's steps.

    An episode is summed when one of its steps is first drawn, and again after a change of ``gamma``. Under a learned
    reward or cost limits, it is summed for every batch.
    """

    def __init__(self) -> None:
        self._store: Store | None = None
        self._gamma: float | None = None

    def of(
        self, batch: Batch, steps: ReplaySteps, gamma: float, relabel: Relabel | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """``[batch, agents]``: the returns, and the steps that are left, or -1 until the episode has ended."""
        store = steps.store
        self._note_new_rows(store)
        if gamma != self._gamma:
            self._is_summed[: store.size] = False
            self._gamma = gamma
        rows = batch.columns["rows"].cpu().numpy()
        last_rows = self._last_rows[rows]
        is_known = last_rows >= 0
        ends = np.unique(last_rows[is_known & ~self._is_summed[rows]])
        if len(ends):
            summed = rows_of_episodes(store, ends).rows
            episodes = store.take(summed, _FLAGS) | {"rewards": steps.rewards_at(summed, relabel)}
            self._returns[summed] = whole_returns(episodes, gamma)
            self._steps_left[summed] = steps_left(episodes)
            self._is_summed[summed] = relabel is None and not steps.prices
        return self._returns[rows] * is_known[:, None], np.where(is_known[:, None], self._steps_left[rows], -1)

    def _note_new_rows(self, store: Store) -> None:
        if store is not self._store:
            self._store = store
            self._n_noted = 0
            #: For each row, that of its episode's last step, or -1.
            self._last_rows = np.zeros(store.capacity, np.int64)
            self._is_summed = np.zeros(store.capacity, bool)
            self._returns = np.zeros(store.arrays["rewards"].shape, np.float32)
            self._steps_left = np.zeros(self._returns.shape, np.int32)
        rows = store.newest_rows(store.n_written - self._n_noted)
        self._n_noted = store.n_written
        self._last_rows[rows] = -1
        self._is_summed[rows] = False
        ends = rows[store.arrays[DONES][rows]]
        if len(ends):
            episodes = rows_of_episodes(store, ends)
            self._last_rows[episodes.rows] = ends[episodes.owners]
