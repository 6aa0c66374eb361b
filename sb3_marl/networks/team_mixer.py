"""The mixers of VDN and QMIX, for values that come from any critic."""

import torch as th
from torch import nn

from sb3_marl.networks.losses import Transitions
from sb3_marl.networks.mixers import MonotonicMixers, SumMixers
from sb3_marl.spaces.groups import CriticScope, Groups, partition
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.validation import check_choice, check_count


class TeamMixer(nn.Module):
    """Joins the values of a team's members into one value, which learns the mean of their rewards.

    Values go in and out as ``[agents, batch]``: each agent's row gets the value of its team.

    :param roster: the policy's ``network_roster``: the model's ``roster`` without any flags of neighbours.
    :param teams: who is a team, in the forms of ``policy_groups``: ``"shared"`` makes one of all agents.
    :param kind: ``"monotonic"`` as in QMIX, with weights that come from the members' observations other than images;
        or ``"sum"`` as in VDN.
    :param width: the width of a monotonic mixer's hidden layer.
    """

    def __init__(self, roster: Roster, teams: Groups = "shared", kind: str = "monotonic", width: int = 32) -> None:
        super().__init__()
        check_choice("The mixer's kind", kind, ("monotonic", "sum"))
        width = check_count("The mixer's width", width)
        #: Each team's agents, as indices. An algorithm's ``mixed_teams`` must return this.
        self.teams = partition(roster, teams, "teams")
        scopes = [CriticScope(team) for team in self.teams]
        n_features = {block.index: block.observation.size for block in roster.blocks}
        self.mixers = SumMixers(scopes) if kind == "sum" else MonotonicMixers(scopes, roster, n_features, width)

    def forward(self, values: th.Tensor, observations: Observations) -> th.Tensor:
        """Each team's value, from those of its members that act."""
        return self.mixers(values, observations.vectors, observations)

    def td_target(self, batch: Transitions, next_values: th.Tensor) -> th.Tensor:
        """The TD target of each team, which goes on while any of its members does.

        :param next_values: the teams' values at ``batch.next_observations``, mixed already.
        """
        return self.mixers.team_target(batch, next_values)

    def averaged(self, losses: th.Tensor, observations: Observations, importance: th.Tensor | None = None) -> th.Tensor:
        """``[agents, batch]`` losses, weighted so that their sum is each team's mean over the samples that count."""
        return self.mixers.averaged(losses, observations, importance)

    def clip_gradients(self, max_norm: float) -> None:
        self.mixers.clip_gradients(max_norm)
