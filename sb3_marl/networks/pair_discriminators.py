"""Discriminators that each see two features of an observation that belong together, such as an offset's x and y."""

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
#: A constant feature has no covariance with any other. This pairs it with the one that is most often near its mean.
_TIE_BREAK = 1e-3


def has_pairs(block: Block) -> bool:
    return 0 < block.observation.size <= MOST_FEATURES


class PairDiscriminators(nn.Module):
    """For each group and each pair ``x`` of features, ``logit = bias + height * exp(-|x - centre| / width)``.

    With so few weights, a pair cannot memorise many episodes. All agents get as many pairs as the widest one: the
    features that an agent lacks are 0.

    :param experts: their standardised steps, which decide which features are paired.
    """

    group_of_agent: th.Tensor
    #: ``[groups, pairs, 2]``: the indices of each pair's features.
    features: th.Tensor

    def __init__(self, roster: Roster, groups: Sequence[Group], experts: Observations) -> None:
        super().__init__()
        self._widths = [block.observation.size if has_pairs(block) else 0 for block in roster.blocks]
        self.n_pairs = max(*self._widths, 2) - 1
        index_buffer(self, "group_of_agent", group_numbers(groups))
        values = self._padded(experts)
        is_step = experts.acting > 0
        by_group = [th.cat([values[agent][:, is_step[agent]] for agent in group], dim=1) for group in groups]
        self.register_buffer("features", th.stack([related_pairs(own) for own in by_group]))
        # A peak starts at the experts' mean, which is where an error that they correct comes to rest.
        self.centres = nn.Parameter(th.zeros(len(groups), self.n_pairs, 2))
        self.heights = nn.Parameter(th.zeros(len(groups), self.n_pairs, 1))
        self.bias = nn.Parameter(th.zeros(len(groups), self.n_pairs, 1))

    def forward(self, observations: Observations) -> th.Tensor:
        """``[agents, pairs, batch]`` logits, for standardised observations."""
        return self.bias[self.group_of_agent].addcmul(self.heights[self.group_of_agent], self._nearness(observations))

    @th.no_grad()
    def drop_negative(self) -> None:
        """A pit would reward any way out of it, also those that no expert takes."""
        self.heights.clamp_(min=0)

    def _nearness(self, observations: Observations) -> th.Tensor:
        """``[agents, pairs, batch]``: 1 at the peak's centre, and 0 far from it."""
        values = self._padded(observations)
        agents = th.arange(len(values), device=values.device)[:, None, None]
        pairs = values[agents, self.features[self.group_of_agent]]
        offsets = (pairs - self.centres[self.group_of_agent][..., None]) / PEAK_WIDTH
        distances = (offsets.square().sum(2) + _TIP).sqrt()
        return (-distances).exp()

    def _padded(self, observations: Observations) -> th.Tensor:
        """``[agents, features, batch]``"""
        by_block = zip(observations.vectors, self._widths, strict=True)
        return join([functional.pad(own[:, :width], (0, 0, 0, self.n_pairs + 1 - width)) for own, width in by_block])


def related_pairs(values: th.Tensor) -> th.Tensor:
    """``[features - 1, 2]``: pairs among ``[features, steps]`` that tend to be near their means at the same steps.

    They are the edges of a maximum spanning tree, as in Chow and Liu (1968). So each feature is paired with its closest
    relative, wherever the observation lists the two.
    """
    nearness = (-values.abs().double() / PEAK_WIDTH).exp()
    n_steps = max(values.shape[1], 1)
    means = nearness.sum(1) / n_steps
    scores = nearness @ nearness.T / n_steps - (1 - _TIE_BREAK) * means.outer(means)

    # Prim's algorithm: each round adds the best edge from the tree to a feature outside it.
    is_in_tree = th.arange(len(values)) == 0
    pairs = []
    while not is_in_tree.all():
        leads_out = is_in_tree[:, None] & ~is_in_tree
        pairs.append(divmod(int(scores.where(leads_out, -th.inf).argmax()), len(values)))
        is_in_tree[pairs[-1][1]] = True
    return th.tensor(pairs)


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

    def __init__(self, roster: Roster, peers: Peers, experts: Observations) -> None:
        super().__init__(roster, blocks_as_groups(roster), experts)
        self.peers = peers

    def _nearness(self, observations: Observations) -> th.Tensor:
        return self.peers.largest(super()._nearness(observations) * observations.acting[:, None])


def blocks_as_groups(roster: Roster) -> list[Group]:
    return [tuple(range(block.rows.start, block.rows.stop)) for block in roster.blocks]
