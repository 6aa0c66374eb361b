"""Checks that the agents' observations show which side they are on.

A model that plays several sides is not told which one it acts for. That does no harm where the observation shows it,
as a board does by the number of each player's pieces. Elsewhere, sides with opposite goals would get one policy.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, JointObservation
from sb3_marl.spaces.views import AgentView

#: The largest error allowed in a predicted one-hot side.
_TOLERANCE = 0.25
#: A larger change of the weights would read the side from differences that are too small for a network to learn from.
_LARGEST_CORRECTION = 100.0
#: Noise in n features fits any n labels, so a fit that keeps needing corrections has found no rule.
_MOST_CORRECTIONS = 1000


class SideCheck:
    """Looks for a linear function from an observation to its side that fits every decision so far.

    In a team, each member has its own function. Images are not read.
    """

    def __init__(self, view: AgentView) -> None:
        self._view = view
        sizes = [view.whole.locate(agent)[0].observation.size for agent in view.sides[0]]
        self._fits = [_LinearFit(size, len(view.sides)) for size in sizes]
        #: False for good, once there is no such function.
        self.passes = all(sizes)

    def add(self, observation: JointObservation) -> None:
        """Take in the decisions of one step."""
        roster = self._view.whole
        for side, target in zip(self._view.sides, np.eye(len(self._view.sides)), strict=True):
            for agent, fit in zip(side, self._fits, strict=True):
                if not self.passes:
                    return
                block, index_in_block = roster.locate(agent)
                acting = observation[ACTING][:, roster.index[agent]]
                self.passes = fit.extend(observation[block.keys[VECTOR]][acting, index_in_block], target)

    def state_dict(self) -> dict[str, Any]:
        return {"passes": self.passes, "fits": [{"weights": fit.weights, "basis": fit.basis} for fit in self._fits]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.passes = state["passes"]
        for fit, saved in zip(self._fits, state["fits"], strict=True):
            fit.weights = saved["weights"]
            fit.basis = saved["basis"]


class _LinearFit:
    """Online minimum-norm interpolation: the smallest weights that are exact on each input they once got wrong."""

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        #: The last row is the bias.
        self.weights = np.zeros((n_inputs + 1, n_outputs))
        #: Orthonormal rows that span those inputs.
        self.basis = np.zeros((0, n_inputs + 1))

    def extend(self, inputs: np.ndarray, target: np.ndarray) -> bool:
        """Make the weights fit these inputs too, which all have one target. Returns False if they cannot."""
        while len(self.basis) < _MOST_CORRECTIONS:
            errors = target - (inputs @ self.weights[:-1] + self.weights[-1])
            is_wrong = np.abs(errors) > _TOLERANCE
            if not is_wrong.any():
                return True
            row = np.argwhere(is_wrong)[0, 0]
            # Only the part of the input that is orthogonal to the earlier ones can be used without undoing their fit.
            new_part = np.append(inputs[row].astype(np.float64), 1.0)
            for _ in range(2):  # Gram-Schmidt needs a second pass to stay accurate.
                new_part -= (self.basis @ new_part) @ self.basis
            length = np.linalg.norm(new_part)
            if np.linalg.norm(errors[row]) > _LARGEST_CORRECTION * length:
                return False
            self.basis = np.vstack([self.basis, new_part / length])
            self.weights = self.weights + np.outer(new_part, errors[row]) / length**2
        return False
