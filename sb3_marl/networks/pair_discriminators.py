"""Discriminators that each see two neighbouring features of an observation, such as the x and y of an offset."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional

from sb3_marl.networks.layers import index_buffer, join
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.roster import Block, Roster
from sb3_marl.spaces.tensors import Observations

#: Wider observations get no pairs. Those would cost more than the learner, and some would hold up by chance.
MOST_FEATURES = 128
#: In standard deviations. A peak that could narrow would fit better, but the learner needs its slope to find it.
PEAK_WIDTH = 0.8
#: Rounds a peak's tip, where the distance has no gradient.
_TIP = 1e-3


def has_pairs(block: Block) -> bool:
    return 0 < block.observation.size <= MOST_FEATURES


class PairDiscriminators(nn.Module):
    """For each group and each pair ``x`` of features, ``logit = bias + height * exp(-|x - centre| / width)``.

    With so few weights, a pair cannot memorise many episodes. All agents get as many pairs as the widest one: the
    features that an agent lacks are 0.
    """

    group_of_agent: th.Tensor

    def __init__(self, roster: Roster, groups: Sequence[Group]) -> None:
        super().__init__()
        self._widths = [block.observation.size if has_pairs(block) else 0 for block in roster.blocks]
        self.n_pairs = max(*self._widths, 2) - 1
        index_buffer(self, "group_of_agent", group_numbers(groups))
        # A peak starts at the experts' mean, which is where an error that they correct comes to rest.
        self.centres = nn.Parameter(th.zeros(len(groups), self.n_pairs, 2))
        self.heights = nn.Parameter(th.zeros(len(groups), self.n_pairs, 1))
        self.bias = nn.Parameter(th.zeros(len(groups), self.n_pairs, 1))

    def forward(self, observations: Observations) -> th.Tensor:
        """``[agents, pairs, batch]`` logits, for standardised observations."""
        return self.bias[self.group_of_agent].addcmul(self.heights[self.group_of_agent], self._nearness(observations))

    def _nearness(self, observations: Observations) -> th.Tensor:
        """``[agents, pairs, batch]``: 1 at the peak's centre, and 0 far from it."""
        padded = [
            functional.pad(vectors[:, :width], (0, 0, 0, self.n_pairs + 1 - width))
            for vectors, width in zip(observations.vectors, self._widths, strict=True)
        ]
        features = join(padded) / PEAK_WIDTH
        centres = self.centres[self.group_of_agent] / PEAK_WIDTH
        along_first = features[:, :-1] - centres[..., :1]
        along_second = features[:, 1:] - centres[..., 1:]
        distances = (along_first.square() + along_second.square() + _TIP).sqrt()
        return (-distances).exp()


class Peers(nn.Module):
    """Agents with equal spaces, whose steps at one time are judged together.

    :param has_peers: for each agent, whether it is judged with the others of its block that are.
    """

    has_peers: th.Tensor

    def __init__(self, roster: Roster, has_peers: np.ndarray) -> None:
        super().__init__()
        self._blocks = roster.blocks
        self.register_buffer("has_peers", th.tensor(has_peers), persistent=False)

    def total(self, values: th.Tensor) -> th.Tensor:
        """``[agents, batch]``: the sum of each agent's value and its peers'."""
        has_peers = self.has_peers[:, None]
        totals = [own.sum(0).expand_as(own) for own in self._by_block(values * has_peers)]
        return th.where(has_peers, join(totals), values)

    def largest(self, values: th.Tensor) -> th.Tensor:
        """``[agents, pairs, batch]``: the largest value among the peers of each agent's block. None may be negative."""
        return join([own.amax(0).expand_as(own) for own in self._by_block(values * self.has_peers[:, None, None])])

    def _by_block(self, values: th.Tensor) -> list[th.Tensor]:
        return [values[block.rows] for block in self._blocks]


class TeamPairDiscriminators(PairDiscriminators):
    """For each pair, this judges the peer that is nearest to the peak, and gives all of them its logit.

    It can tell that *someone* is on each landmark. No agent's own observation shows that, if the experts decide anew
    in each episode who goes where.
    """

    def __init__(self, roster: Roster, peers: Peers) -> None:
        super().__init__(roster, blocks_as_groups(roster))
        self.peers = peers

    def _nearness(self, observations: Observations) -> th.Tensor:
        return self.peers.largest(super()._nearness(observations) * observations.acting[:, None])


def blocks_as_groups(roster: Roster) -> list[Group]:
    return [tuple(range(block.rows.start, block.rows.stop)) for block in roster.blocks]
