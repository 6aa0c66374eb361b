"""What ``team.json`` says of a team: its agents, their spaces, and which network serves whom."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.export.talking_networks import TalkingNetwork
from sb3_marl.export.team_networks import TeamNetwork, input_dtype
from sb3_marl.networks.heads import LOG_STD_RANGE, GaussianHead, Head, QHead
from sb3_marl.players.lineup import SeveralModels
from sb3_marl.policies.agent_weights import require_decentralized
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.runtime import FORMAT, FORMAT_VERSION
from sb3_marl.spaces.groups import role_of
from sb3_marl.spaces.layouts import Path, leaves_of
from sb3_marl.spaces.neighbors import flags_path
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.version import __version__


@dataclass
class ExportedActor:
    """One network, and the env's agents that it serves."""

    name: str
    model: MultiAgentAlgorithm
    network: TeamNetwork
    #: Whether ``policy_groups`` puts its agents in a group, even if there is only one.
    is_declared_shared: bool
    #: For each agent, its place among the network's members, and whether it was trained with masks from ``info``.
    members: dict[AgentID, int] = field(default_factory=dict)
    needs_mask: dict[AgentID, bool] = field(default_factory=dict)
    #: For each agent, a number that it shares with those that may hear it.
    sides: dict[AgentID, int] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return f"{self.name}.onnx"


def find_actors(team: MultiAgentAlgorithm | SeveralModels) -> list[ExportedActor]:
    """Each network once, however many agents or sides share it. They are numbered, so no id becomes a path."""
    actors: dict[Hashable, ExportedActor] = {}
    side_numbers: dict[Hashable, int] = {}
    for agent in team.roster.agents:
        model, own_id = team.model_for(agent) if isinstance(team, SeveralModels) else (team, agent)
        policy = model.policy
        stack, slot, member = policy.acting_actor.locate(policy.roster.index[own_id])
        if (stack, slot) not in actors:
            _check_head(policy)
            is_shared = policy.roster.index[own_id] in policy.sharing.declared_shared
            network = _network_of(policy, own_id)
            actors[stack, slot] = ExportedActor(f"actor_{len(actors)}", model, network, is_shared)
        actors[stack, slot].members[agent] = member
        actors[stack, slot].needs_mask[agent] = own_id in policy.masked_agents
        in_contest = team.side_of(agent) if isinstance(team, SeveralModels) else None
        in_model = None if policy.channel is None else policy.channel.side_of(own_id)
        actors[stack, slot].sides[agent] = side_numbers.setdefault((in_contest, in_model), len(side_numbers))
    return list(actors.values())


def _network_of(policy: MultiAgentPolicy, agent: AgentID) -> TeamNetwork:
    if policy.channel is not None:
        return TalkingNetwork(policy, agent)
    require_decentralized(policy)
    return TeamNetwork(policy, agent)


def describe(roster: Roster, algorithm: str, actors: list[ExportedActor], files: dict[str, bytes]) -> dict[str, Any]:
    """:param files: the contents of the actors' ONNX files, by name."""
    blocks: list[dict[str, Any]] = []
    networks = {}
    for actor in actors:
        block = _describe_block(actor, roster)
        if block not in blocks:
            blocks.append(block)
        networks[actor.name] = {
            "file": actor.file_name,
            "sha256": hashlib.sha256(files[actor.file_name]).hexdigest(),
            "block": f"block_{blocks.index(block)}",
            "inputs": list(actor.network.examples),
            "outputs": actor.network.output_names,
        }

    actor_of = {agent: actor for actor in actors for agent in actor.members}
    agents = []
    roles: dict[str, list[AgentID]] = {}
    for agent in roster.agents:
        actor = actor_of[agent]
        index = actor.members[agent] if actor.network.is_indexed else None
        entry = {"id": agent, "actor": actor.name, "index": index, "needs_mask": actor.needs_mask[agent]}
        agents.append(entry | {"side": actor.sides[agent]})
        if not roster.solo:
            roles.setdefault(role_of(agent), []).append(agent)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "sb3_marl_version": __version__,
        "algorithm": algorithm,
        "single_agent_env": roster.solo,
        "agents": agents,
        "possible_agents": list(roster.env_agents),
        "roles": {role: _describe_role(members, actor_of) for role, members in roles.items()},
        "networks": networks,
        "blocks": {f"block_{number}": block for number, block in enumerate(blocks)},
    }


def _check_head(policy: MultiAgentPolicy) -> None:
    if type(policy.action_head) not in (Head, GaussianHead, QHead):
        raise ValueError(
            f"The runtime cannot choose actions as a {type(policy.action_head).__name__} does. "
            "Use export_onnx, whose files hold the head."
        )


def _describe_role(agents: list[AgentID], actor_of: dict[AgentID, ExportedActor]) -> dict[str, Any]:
    """The actor that serves further agents of these agents' role, or the reason why none does."""
    actor = actor_of[agents[0]]
    is_shared = actor.is_declared_shared or len(actor.members) > 1
    if not is_shared or any(actor_of[agent] is not actor for agent in agents):
        return {
            "refusal": "The agents of its role do not share one actor, so none serves a further agent. "
            "Train with policy_groups='shared' or 'by_role'."
        }
    if actor.model.policy.agent_index:
        return {
            "refusal": "The actor of its role is told each agent's index, and has none for a further agent. "
            "Train without agent_index."
        }
    sides = {actor.sides[agent] for agent in agents}
    if len(sides) > 1 and actor.model.policy.channel is not None:
        return {
            "refusal": "The agents of its role are on several sides, so it is unclear who would hear a further one."
        }
    return {"actor": actor.name, "needs_mask": any(actor.needs_mask[agent] for agent in agents), "side": min(sides)}


def _describe_block(actor: ExportedActor, roster: Roster) -> dict[str, Any]:
    """All that the runtime needs around a network. Networks for which this is equal form a block."""
    module = actor.network.actor
    return {
        "observation_space": _describe_space(module.observation_space),
        "action_space": _describe_space(module.action_space),
        "sets": [_describe_set(*entry) for entry in module.network.block.observation.padding.sets.items()],
        "state_size": module.state_size,
        "picks_entities": module.choice_flags is not None,
        "plain_keys": sorted(roster.plain_keys),
        "head": _describe_head(actor.model.policy, module.agent),
        "messages": _describe_messages(actor.model.policy, module.agent),
    }


def _describe_messages(policy: MultiAgentPolicy, agent: AgentID) -> dict[str, Any] | None:
    if policy.channel is None:
        return None
    return {
        "size": policy.channel.size,
        "rounds": policy.channel.n_rounds,
        "reads_neighbors": flags_path(policy.roster.agent_spaces[agent][0]) is not None,
        "has_turns": policy.roster.has_turns,
    }


def _describe_head(policy: MultiAgentPolicy, agent: AgentID) -> dict[str, Any]:
    head = policy.action_head
    # Any other head samples from the softmax of its logits.
    epsilon, temperature = policy.exploration if isinstance(head, QHead) else (0.0, 1.0)
    scale = ActionScale(policy.roster)
    start = policy.roster.columns_of(agent).start
    continuous = slice(start, start + policy.roster.locate(agent)[0].action.n_continuous)
    return {
        "squash": head.squash,
        "centre": scale.centre[continuous].tolist(),
        "reach": scale.reach[continuous].tolist(),
        "log_std_range": LOG_STD_RANGE if isinstance(head, GaussianHead) else None,
        "temperature": float(temperature) if temperature else None,
        "epsilon": float(epsilon),
    }


def _describe_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, _describe_space(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [[key, _describe_space(part)] for key, part in enumerate(space.spaces)]}
    (leaf,) = leaves_of(space)
    kinds = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
    low, high = (leaf.space.low, leaf.space.high) if leaf.is_box else (leaf.first, leaf.first + leaf.categories - 1)
    return {
        "type": next(kind.__name__ for kind in kinds if isinstance(space, kind)),
        "shape": [int(size) for size in leaf.shape],
        "dtype": str(leaf.space.dtype),
        "low": _describe_bound(low.reshape(leaf.shape)),
        "high": _describe_bound(high.reshape(leaf.shape)),
        "input_dtype": input_dtype(leaf),
    }


def _describe_set(path: Path, space: spaces.Space) -> dict[str, Any]:
    """Where a Sequence or a Graph is. The observation space describes its padded form."""
    if isinstance(space, spaces.Sequence):
        return {"path": list(path), "type": "Sequence", "stack": space.stack}
    return {"path": list(path), "type": "Graph", "stack": True}


def _describe_bound(bound: np.ndarray) -> Any:
    """One number if all entries have it. JSON has no infinity, so that is the text "inf" or "-inf"."""
    distinct = np.unique(bound)
    bound = distinct.reshape(()) if len(distinct) == 1 else bound
    numbers = bound.astype(object)
    numbers[bound == np.inf] = "inf"
    numbers[bound == -np.inf] = "-inf"
    return numbers.tolist()
