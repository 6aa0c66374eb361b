"""The reward of the absorbing state, which an agent enters when it terminates (Kostrikov et al., arXiv 1809.02925).

The paper adds one absorbing step to each termination, and lets the discriminator learn that step's logit. All such
steps are alike, so the best logit is known: against that of the other steps, it is the log of the experts'
terminations per step over the learner's.

The absorbing state then earns that logit for ever. Taking it off every reward, the absorbing state's included, leaves
the best policy as it is, and the absorbing state at the 0 that every learner assumes. So no learner has to change,
and the wrapper need not know ``gamma``.
"""

import math
from collections.abc import Sequence

import numpy as np

from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.spaces.groups import Group, group_numbers

#: Added to both sides' terminations per step, so that the logit is finite if one never terminates, and 0 if neither.
_RATE_FLOOR = 1e-3


class AbsorbingState:
    """Counts each group's steps and terminations.

    :param horizon: the learner's counts fade by a factor of e over this many joint steps.
    """

    def __init__(self, experts: ExpertSteps, groups: Sequence[Group], horizon: int) -> None:
        group_of_agent = np.array(group_numbers(groups))
        self._same_group = (group_of_agent[:, None] == group_of_agent).astype(np.float64)
        self._expert_rates = self._rates(experts.terminations, experts.counts)
        self._horizon = horizon
        #: The learner's terminations and steps, ``[2, agents]``.
        self.counts = np.zeros((2, len(group_of_agent)))

    def add(self, acted: np.ndarray, terminated: np.ndarray) -> None:
        """Count one step of every env, from ``[envs, agents]`` flags."""
        self.counts *= math.exp(-len(acted) / self._horizon)
        self.counts += [terminated.sum(0), acted.sum(0)]

    def logits(self) -> np.ndarray:
        """``[agents]``: positive where the experts terminate more often than the learner."""
        return np.asarray(np.log(self._expert_rates / self._rates(*self.counts)))

    def _rates(self, terminations: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.asarray((self._same_group @ terminations) / np.maximum(self._same_group @ steps, 1) + _RATE_FLOOR)
