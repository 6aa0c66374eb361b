"""An exploration bonus for unusual observations, for tasks whose rewards random play rarely finds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.buffers.store import Arrays
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING
from sb3_marl.training.on_policy import OnPolicyLearner
from sb3_marl.utils.schedules import storable_schedule
from sb3_marl.utils.settings import setting

#: The bonus's unit until the first reward. Values and advantages are standardised, so the bonus then guides the agents
#: however small it is. It must be small, so that the first reward outweighs it in any units.
_UNIT_BEFORE_ANY_REWARD = 1e-10


def novelty(observations: np.ndarray) -> np.ndarray:
    """How unusual each of the ``[batch, features]`` observations is among them, less the mean of that.

    It is the root mean square of the standardised features that vary. A flag that is set in a share ``p`` of the
    batch adds about ``1 / p`` to the sum of squares, as in a count-based bonus.
    """
    squares = observations - observations[0]  # This makes a constant feature exactly 0.
    squares -= squares.mean(axis=0)
    np.square(squares, out=squares)
    variances = squares.mean(axis=0)
    varies = variances > np.finfo(variances.dtype).tiny
    weights = np.zeros_like(variances)
    weights[varies] = 1 / variances[varies] / varies.sum()
    distances = np.sqrt(squares @ weights)
    return np.asarray(distances - distances.mean())


class NoveltyBonus(OnPolicyLearner):
    """Adds each observation's ``novelty`` within its rollout to the rewards. Logged returns stay the env's own."""

    novelty_coef: float | Schedule = setting(
        0.0,
        "The weight of an exploration bonus for unusual observations, in units of the largest reward so far. Try 0.005 "
        "if random play rarely finds a reward. It ignores images. A number or a schedule.",
        storable_schedule,
    )
    _largest_reward: float

    def train(self) -> None:
        buffer = self.rollout_buffer
        if self.novelty_coef and buffer is not None and buffer.full:
            self._add_bonus(buffer.arrays)
        super().train()

    def _add_bonus(self, rollout: Arrays) -> None:
        rewards = rollout["rewards"]
        self._largest_reward = max(self._largest_reward, float(np.abs(rewards).max()))
        weight = self.scheduled(self.novelty_coef) * (self._largest_reward or _UNIT_BEFORE_ANY_REWARD)
        for block in self.roster.blocks:
            for row, agent in enumerate(block.agents):
                index = self.roster.index[agent]
                acting = rollout[ACTING][..., index]
                if block.observation.size and acting.any():
                    observations = rollout[block.keys[VECTOR]][acting, row]
                    rewards[acting, index] += weight * novelty(observations)

    def _init_parts(self) -> None:
        super()._init_parts()
        self._largest_reward = 0.0

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {"largest_reward": self._largest_reward}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        super()._set_progress(progress)
        self._largest_reward = progress["largest_reward"]
