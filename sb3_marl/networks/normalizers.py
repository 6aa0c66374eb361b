"""Running statistics that live in the policy, so that they are saved and deployed with it."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import Team
from sb3_marl.batches import Observations
from sb3_marl.groups import Group, group_numbers
from sb3_marl.networks.stacks import index_buffer

_CLIP = 10.0
_VARIANCE_FLOOR = 1e-8


class Moments(nn.Module):
    """Sums over what each agent saw while present, pooled within its group.

    ``shift`` and ``scale`` (``[agents, features, 1]``) change only in ``refresh``, and start as 0 and 1.

    :param measured: the features to normalise; the others pass unchanged.
    :param centred: False only divides by the root mean square, which keeps a reward's sign.
    """

    sums: th.Tensor
    shift: th.Tensor
    scale: th.Tensor
    group: th.Tensor
    measured: th.Tensor

    def __init__(self, group_of_agent: Sequence[int], measured: np.ndarray, centred: bool = True) -> None:
        super().__init__()
        shape = (len(group_of_agent), len(measured))
        self.centred = centred
        # The count, the sum and the sum of squares. In float64 they stay more precise than their float32 inputs.
        self.register_buffer("sums", th.zeros(*shape, 3, dtype=th.float64))
        self.register_buffer("shift", th.zeros(*shape, 1))
        self.register_buffer("scale", th.ones(*shape, 1))
        self.register_buffer("measured", th.as_tensor(measured)[:, None], persistent=False)
        index_buffer(self, "group", np.unique(group_of_agent, return_inverse=True)[1])

    def update(self, values: th.Tensor, present: th.Tensor) -> None:
        """Add ``[agents, features, batch]`` values, where ``present`` (``[agents, batch]``) is 1."""
        counts = present[:, None].double().expand_as(values)
        values = values * counts
        self.sums.add_(th.stack([counts, values, values * values], dim=2).sum(3))

    def refresh(self) -> None:
        pooled = th.zeros_like(self.sums).index_add_(0, self.group, self.sums)[self.group]
        mean, square = (pooled[..., 1:] / pooled[..., :1].clamp(min=1)).split(1, dim=2)
        if self.centred:
            self.shift.copy_(mean * self.measured)
            square = square - mean * mean
        # What has not varied yet keeps its own units, so that its first change is not blown up.
        self.scale.copy_(th.where((square > _VARIANCE_FLOOR) & self.measured, square.rsqrt(), 1.0))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return (values - self.shift).mul_(self.scale).clamp_(-_CLIP, _CLIP)


class ObservationNormalizer(nn.Module):
    """Standardises Box observations, and the state. Agents that share an actor share statistics."""

    def __init__(self, team: Team, groups: Sequence[Group], with_state: bool) -> None:
        super().__init__()
        numbers = group_numbers(groups)
        self._rows = [block.rows for block in team.blocks]
        self.blocks = nn.ModuleList(Moments(numbers[block.rows], block.observation.measured) for block in team.blocks)
        self.state = Moments([0], np.ones(team.state_size * team.n_frames, bool)) if with_state else None

    def update(self, observations: Observations) -> None:
        for moments, vectors, rows in zip(self.blocks, observations.vectors, self._rows, strict=True):
            moments.update(vectors, observations.present[rows])  # type: ignore[operator]
        if self.state is not None and observations.state is not None:
            self.state.update(observations.state, th.ones_like(observations.present[:1]))

    def refresh(self) -> None:
        for moments in self.modules():
            if isinstance(moments, Moments):
                moments.refresh()

    def forward(self, observations: Observations) -> Observations:
        vectors = [moments.forward(vectors) for moments, vectors in zip(self.blocks, observations.vectors, strict=True)]
        state = observations.state
        if self.state is not None and state is not None:
            state = self.state(state)
        return observations._replace(vectors=vectors, state=state)
