"""The weights with which several discriminators' logits are summed, and the loss that they learn from."""

import math
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_marl.networks.layers import index_buffer
from sb3_marl.networks.pair_discriminators import Peers
from sb3_marl.spaces.groups import Group, group_numbers

_FIRST_WEIGHT = 0.3
#: Over n samples, a useless member seems useful by about 1 / sqrt(n). A member must do better than this times that.
_LASSO = 0.4
#: The lasso alone would keep one of several members that agree, and leave some agents without a reward.
_RIDGE = 0.05


class MemberWeights(nn.Module):
    """Each group's weights, which are never negative, and its bias. Logits are ``[agents, members, batch]``.

    :param n_samples: how many independent samples the demonstrations are worth.
    :param n_own: the first members score an agent's own step.
    :param n_team: the others score it together with its peers', and are the same for all of them.
    """

    group_of_agent: th.Tensor

    def __init__(self, groups: Sequence[Group], peers: Peers, n_samples: float, n_own: int, n_team: int = 0) -> None:
        super().__init__()
        index_buffer(self, "group_of_agent", group_numbers(groups))
        self.peers = peers
        self.weight = nn.Parameter(th.full((len(groups), n_own + n_team, 1), _FIRST_WEIGHT))
        self.bias = nn.Parameter(th.zeros(len(groups), 1))
        self._split = [n_own, n_team]
        self._lasso = _LASSO / math.sqrt(n_samples)

    def forward(self, logits: th.Tensor) -> th.Tensor:
        """``[agents, batch]``: the part of the joint logit that each agent can change, which is its reward."""
        return (self.weight[self.group_of_agent] * logits).sum(1) + self.bias[self.group_of_agent]

    def joint_logits(self, logits: th.Tensor, mask: th.Tensor) -> th.Tensor:
        """``[agents, batch]``: the logit of all peers' steps together, where ``mask`` is set.

        A team member sees more steps than an own one does. Against a single agent's members, it would win for that
        reason alone, and reward everyone for what the best peer does.
        """
        own, team = (self.weight[self.group_of_agent] * logits).split(self._split, dim=1)
        return self.peers.total((own.sum(1) + self.bias[self.group_of_agent]) * mask) + team.sum(1)

    def penalty(self, logits: th.Tensor, mask: th.Tensor) -> th.Tensor:
        """``[agents, 1]``: an elastic net on the deviation of each term in ``joint_logits``."""
        shares = (mask / mask.sum(1, keepdim=True).clamp(min=1))[:, None]
        means = (shares * logits).sum(2, keepdim=True)
        deviations = (shares * (logits - means).square()).sum(2, keepdim=True).sqrt()
        own, team = (self.weight[self.group_of_agent] * deviations).split(self._split, dim=1)

        # The chance gains of n peers add up to sqrt(n) times one peer's.
        n_peers = self.peers.total(th.ones_like(self.bias[self.group_of_agent]))
        lasso = self.peers.total(own.sum(1)) / n_peers.sqrt() + team.sum(1)
        ridge = self.peers.total(own.square().sum(1)) + team.square().sum(1)
        return self._lasso * lasso + _RIDGE * ridge

    @th.no_grad()
    def drop_negative(self) -> None:
        self.weight.clamp_(min=0)
