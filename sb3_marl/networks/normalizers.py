"""Running statistics that live in the policy, so that they are saved and deployed with it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import PRESENT, STATE, Block, Team, TeamObservation
from sb3_marl.batches import Observations
from sb3_marl.groups import Group, group_numbers
from sb3_marl.layouts import VECTOR

_VARIANCE_FLOOR = 1e-8


class Moments(nn.Module):
    """Sums over what each agent saw while present, pooled within its group.

    ``shift`` and ``scale`` (``[agents, features, 1]``) change only in ``refresh``, and start as 0 and 1.
    The bookkeeping is done in NumPy, whose small operations cost a fraction of torch's.

    :param measured: the features to normalise; the others pass unchanged.
    :param centred: False only divides by the root mean square, which keeps a reward's sign.
    """

    sums: th.Tensor
    shift: th.Tensor
    scale: th.Tensor
    #: Normalised values are clipped to this size.
    limit = 10.0

    def __init__(self, group_of_agent: Sequence[int], measured: np.ndarray, centred: bool = True) -> None:
        super().__init__()
        shape = (len(group_of_agent), len(measured))
        self.centred = centred
        # The count, the sum and the sum of squares. In float64 they stay more precise than their float32 inputs.
        self.register_buffer("sums", th.zeros(*shape, 3, dtype=th.float64))
        self.register_buffer("shift", th.zeros(*shape, 1))
        self.register_buffer("scale", th.ones(*shape, 1))
        self._measured, self._group = measured[:, None], np.unique(group_of_agent, return_inverse=True)[1]

    def update(self, values: np.ndarray, present: np.ndarray) -> None:
        """Add ``[batch, agents, features]`` values, where ``present`` (``[batch, agents]``) is set."""
        values = np.multiply(values, present[..., None], dtype=np.float64)
        sums = np.empty(self.sums.shape)
        sums[..., 0], sums[..., 1], sums[..., 2] = present.sum(0)[:, None], values.sum(0), (values * values).sum(0)
        self.sums.add_(th.from_numpy(sums).to(self.sums.device))

    def refresh(self) -> None:
        pooled = self.sums.cpu().numpy()
        if self._group.max() + 1 < len(self._group):
            by_group = np.zeros_like(pooled)
            np.add.at(by_group, self._group, pooled)
            pooled = by_group[self._group]
        count = np.where(pooled[..., :1] > 0, pooled[..., :1], 1.0)
        mean, square = pooled[..., 1:2] / count, pooled[..., 2:] / count
        if self.centred:
            self.shift.copy_(th.from_numpy(mean * self._measured))
            square = square - mean * mean
        variance = np.where(self._measured, self._usable_variance(square, pooled[..., :1]), 1.0)
        self.scale.copy_(th.from_numpy(variance**-0.5))

    def _usable_variance(self, variance: np.ndarray, count: np.ndarray) -> np.ndarray:
        """What has not varied yet keeps its own units, so that its first change is not blown up."""
        return np.where(variance > _VARIANCE_FLOOR, variance, 1.0)

    def by_column(self) -> tuple[th.Tensor, th.Tensor]:
        """The shift and the scale of each entry of a value."""
        return self.shift, self.scale

    def forward(self, values: th.Tensor) -> th.Tensor:
        shift, scale = self.by_column()
        return (values - shift).mul_(scale).clamp_(-self.limit, self.limit)


class ObservationNormalizer(nn.Module):
    """Standardises Box observations, and the state. Agents that share an actor share statistics."""

    def __init__(
        self,
        team: Team,
        groups: Sequence[Group],
        with_state: bool,
        make_moments: Callable[[Sequence[int], Block], Moments] = lambda groups, b: Moments(
            groups, b.observation.measured
        ),
    ) -> None:
        super().__init__()
        numbers = group_numbers(groups)
        self._team = team
        self.blocks: Any = nn.ModuleList(make_moments(numbers[block.rows], block) for block in team.blocks)
        self.state = Moments([0], np.ones(team.state_size * team.n_frames, bool)) if with_state else None

    def update(self, observation: TeamObservation) -> None:
        present = observation[PRESENT]
        for moments, block in zip(self.blocks, self._team.blocks, strict=True):
            if block.observation.size:
                moments.update(observation[block.keys[VECTOR]], present[:, block.rows])
        if self.state is not None and STATE in observation:
            self.state.update(observation[STATE][:, None], np.ones_like(present[:, :1]))

    def refresh(self) -> None:
        for moments in (*self.blocks, self.state):
            if moments is not None:
                moments.refresh()

    def forward(self, observations: Observations) -> Observations:
        vectors = [moments.forward(vectors) for moments, vectors in zip(self.blocks, observations.vectors, strict=True)]
        state = observations.state
        if self.state is not None and state is not None:
            state = self.state(state)
        return observations._replace(vectors=vectors, state=state)
