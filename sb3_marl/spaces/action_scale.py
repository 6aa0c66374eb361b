"""Joint actions between the env's units and the [-1, 1] that networks work in. Internal."""

import numpy as np

from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.roster import Roster

#: Envs often write the largest float for "no bound".
_AS_GOOD_AS_INFINITE = 1e30
_ALL = slice(None)


def bounded(layout: ActionLayout) -> np.ndarray:
    """Which continuous entries have both bounds."""
    return np.asarray(np.all(np.abs([layout.low, layout.high]) < _AS_GOOD_AS_INFINITE, axis=0))


class ActionScale:
    """Maps by ``action = centre + reach * scaled``. Choices, and values without both bounds, keep their units."""

    def __init__(self, roster: Roster) -> None:
        columns = np.concatenate([np.tile(_columns(block.action), len(block)) for block in roster.blocks], axis=1)
        self.low, self.high, self.centre, self.reach = columns
        self._has_only_choices = not any(block.action.n_continuous for block in roster.blocks)

    def to_env(self, scaled: np.ndarray, columns: slice = _ALL) -> np.ndarray:
        """:param columns: the part of the joint action that ``scaled`` holds."""
        if self._has_only_choices:
            return scaled.astype(np.float32)
        actions = self.centre[columns] + self.reach[columns] * scaled.astype(np.float64)
        return np.minimum(np.maximum(actions, self.low[columns]), self.high[columns]).astype(np.float32)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return np.asarray((actions - self.centre) / np.where(self.reach > 0, self.reach, 1.0), np.float32)


def _columns(layout: ActionLayout) -> np.ndarray:
    """A column for each entry of one agent's action, with the rows low, high, centre and reach (half the range)."""
    low, high = np.where(bounded(layout), [layout.low, layout.high], [[-1.0], [1.0]])
    choices = np.array([[0, n - 1, 0, 1] for n in layout.categories]).reshape(-1, 4).T
    return np.hstack([[layout.low, layout.high, (high + low) / 2, (high - low) / 2], choices])
