"""Whether a policy's networks can take packed batches, in which any member of a group may be in any of its rows."""

from torch import nn

from sb3_marl.networks.critics import ConcatCritics
from sb3_marl.networks.mixers import SumMixers
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.spaces.groups import Group, Sharing
from sb3_marl.spaces.roster import Roster


def why_sharing_forbids_packing(roster: Roster, sharing: Sharing, pooled_critic: bool, has_critics: bool) -> str | None:
    """What can be told before the critics are built."""
    groups = sorted(sharing.actors)
    if sharing.uses_state:
        return "its critics read the env's state"
    if groups != sorted(sharing.critics):
        return "its critic_groups differ from its policy_groups"
    if len({(roster.locate(roster.agents[group[0]])[0], len(group)) for group in groups}) > len(roster.blocks):
        return "agents with equal spaces are in groups of different sizes"
    for group in groups:
        if all(len(sharing.scopes[index].agents) == 1 for index in group):
            continue
        seen = sharing.scopes[group[0]].agents
        if has_critics and not pooled_critic:
            return "its critics concatenate several agents (pooled_critic=True would not)"
        if any(sharing.scopes[index].agents is not seen for index in group) or _splits_a_group(seen, groups):
            return "critic_scope treats the members of one group differently"
    return None


def why_network_forbids_packing(name: str, network: nn.Module, groups: list[Group]) -> str | None:
    """A module of one's own allows packing with a class attribute ``takes_packed_batches = True``.

    :param name: the policy's attribute that holds the network.
    """
    if isinstance(network, nn.ModuleList):
        return next(filter(None, (why_network_forbids_packing(name, part, groups) for part in network)), None)
    if isinstance(network, AgentNetworks):
        if not network.decentralized:
            return f"its {name} is not decentralized"
        stacks = [part.stack for part in network.networks]
        if len(stacks) > len(network.roster.blocks) or sorted(g for s in stacks for g in s.groups) != sorted(groups):
            return f"its {name} is not one stack of the policy_groups for each block"
        if isinstance(network, ConcatCritics) and any(len(scope.agents) > 1 for scope in network.scopes):
            return f"its {name} concatenates several agents"
    if isinstance(network, SumMixers) and any(_splits_a_group(team, groups) for team in network.teams):
        return f"its {name} treats the members of one group differently"
    if not getattr(network, "takes_packed_batches", False):
        return f"its {name} ({type(network).__name__}) may need a row for every agent"
    return None


def _splits_a_group(agents: Group, groups: list[Group]) -> bool:
    chosen = set(agents)
    return any(0 < len(chosen.intersection(group)) < len(group) for group in groups)
