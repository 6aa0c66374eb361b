"""Carries a policy's weights and statistics over to a policy for other agents. Each agent gets its stand-in's."""

from collections.abc import Mapping, Sequence

import torch as th
from torch import nn

from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.entities.nodes import input_nodes
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.policies.agent_weights import Weights, agent_weights, fill, inherit_masks
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import CriticScope, Group
from sb3_marl.spaces.roster import AgentID, Block, Roster
from sb3_marl.training.fleets.stand_ins import stand_ins_of

#: In a shared critic: the first layer's bias, and what is added to that for each of its agents.
_BIAS = "first.bias"
_MEMBER_BIAS = "member.bias"


def carry_actors(source: MultiAgentPolicy, target: MultiAgentPolicy, stand_ins: Mapping[AgentID, AgentID]) -> None:
    """Fill in all actors, with their observations' statistics."""
    for group in target.sharing.actors:
        agent = target.roster.agents[group[0]]
        try:
            _carry_actor(source, target, agent, stand_ins[agent])
        except ValueError as error:
            raise not_carried(agent, str(error)) from None
    target.exploration = source.exploration


def not_carried(agent: AgentID, reason: str) -> ValueError:
    return ValueError(
        f"The model's actors do not carry over to agent {agent!r} of this env: {reason}. Only the numbers of "
        "agents and entities may differ, and the layers slice and flatten_outer tie an actor to those."
    )


def carry_critics(source: MultiAgentPolicy, target: MultiAgentPolicy, stand_ins: Mapping[AgentID, AgentID]) -> bool:
    """Fill in the critics that do not depend on the number of agents, with their values' scale. True if that is all."""
    trained = dict(source.named_modules())
    pairs = [(trained.get(name), new) for name, new in target.named_modules() if isinstance(new, Critics)]
    all_kept = True
    for agent, stand_in in stand_ins.items():
        index = target.roster.index[agent]
        old_index = source.roster.index[stand_in]
        if not all(isinstance(old, Critics) and _critic_fits(old, old_index, new, index) for old, new in pairs):
            all_kept = False
            continue
        for old, new in pairs:
            assert isinstance(old, Critics)
            _carry_critic(old, old_index, new, index, is_new_agent=agent != stand_in)
        if source.value_moments is not None:
            group = _group_of(source.sharing.critics, old_index)
            for name, tensor in target.value_moments.state_dict().items():
                tensor[index] = _for_any_member(source.value_moments, name, group)
    return all_kept


def carry_other_modules(source: MultiAgentPolicy, target: MultiAgentPolicy) -> None:
    """Keep what else has been learned, such as SAC's temperatures, wherever its shapes have not changed."""
    trained = dict(source.named_children())
    for name, module in target.named_children():
        is_by_agent = any(isinstance(part, AgentNetworks | Moments) for part in module.modules())
        if not is_by_agent and name in trained and _module_shapes(trained[name]) == _module_shapes(module):
            module.load_state_dict(trained[name].state_dict())


def _carry_actor(source: MultiAgentPolicy, target: MultiAgentPolicy, agent: AgentID, stand_in: AgentID) -> None:
    block, _ = source.network_roster.locate(stand_in)
    if source.reads_entities and _outline(block) != _outline(target.network_roster.locate(agent)[0]):
        spaces = target.roster.agent_spaces[agent]
        raise ValueError(f"its spaces are {spaces}, not {source.roster.agent_spaces[stand_in]}")
    group = _group_of(source.sharing.actors, source.roster.index[stand_in])
    weights = agent_weights(source, stand_in, "actor")[0]
    if source.normalizer is not None:
        rows = [index - block.rows.start for index in group]
        weights["statistics.sums"] = _for_any_member(source.normalizer.moments[block.index], "sums", rows)
    fill(agent_weights(target, agent, "actor"), weights)
    if any(source.roster.agents[index] in source.masked_agents for index in group):
        inherit_masks(target, agent)


def _for_any_member(moments: Moments, name: str, rows: Sequence[int]) -> th.Tensor:
    """Each agent has sums of its own, and a group pools them. Their mean gives any group the same statistics."""
    of_members = moments.state_dict()[name][list(rows)]
    return of_members.mean(0) if name == "sums" else of_members[0]


def has_same_outlines(known: Roster, roster: Roster) -> bool:
    """Whether each agent has a stand-in whose spaces differ from its own at most in the numbers of entities."""
    stand_ins = stand_ins_of(known, roster.agents)
    return len(stand_ins) == len(roster) and all(
        _outline(roster.locate(agent)[0]) == _outline(known.locate(stand_in)[0])
        for agent, stand_in in stand_ins.items()
    )


def _outline(block: Block) -> tuple[list, list, set]:
    """A block's spaces, apart from the numbers of entities."""
    widths = [(name, entry.node.width) for name, entry in input_nodes(block.observation).items()]
    action_paths = [leaf.path for leaf in block.action.leaves]
    bounds = set(zip(block.action.low, block.action.high, strict=True))
    return widths, action_paths, bounds


def _critic_fits(old: Critics, old_index: int, new: Critics, index: int) -> bool:
    """A pooled critic reads any number of agents. One that concatenates them must read the same ones, or its own."""
    if isinstance(old, ConcatCritics) and isinstance(new, ConcatCritics):
        scope = new.scopes[index]
        if scope.uses_state or _others_read(old.roster, old.scopes[old_index]) != _others_read(new.roster, scope):
            return False
    return _shapes(old.agent_state(old_index)) == _shapes(new.agent_state(index))


def _others_read(roster: Roster, scope: CriticScope) -> list[AgentID]:
    return [roster.agents[index] for index in scope.agents] if len(scope.agents) > 1 else []


def _carry_critic(old: Critics, old_index: int, new: Critics, index: int, is_new_agent: bool) -> None:
    """A shared critic has a bias for each of its agents. A new agent starts from their mean."""
    weights = old.agent_state(old_index)
    views = new.agent_state(index)
    for name in views.keys() - {_MEMBER_BIAS}:
        views[name].copy_(weights[name])
    own_bias: th.Tensor | float = 0.0
    if _MEMBER_BIAS in weights:
        by_member = weights[_MEMBER_BIAS]
        own_bias = by_member.mean(1) if is_new_agent else by_member[:, old.locate(old_index)[2]]
    if _MEMBER_BIAS in views:
        views[_MEMBER_BIAS][:, new.locate(index)[2]] = own_bias
    elif _MEMBER_BIAS in weights:
        views[_BIAS] += own_bias


def _group_of(groups: Sequence[Group], index: int) -> Group:
    return next(group for group in groups if index in group)


def _shapes(weights: Weights) -> dict[str, th.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if name != _MEMBER_BIAS}


def _module_shapes(module: nn.Module) -> dict[str, th.Size]:
    return _shapes(module.state_dict())
