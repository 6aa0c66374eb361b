"""One agent's share of a policy's tensors."""

from collections.abc import Mapping

import torch as th

from sb3_marl.networks.entities.nodes import input_nodes
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import role_of
from sb3_marl.spaces.roster import AgentID, Block
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.utils.validation import check_choice

Weights = dict[str, th.Tensor]


def agent_weights(policy: MultiAgentPolicy, agent: AgentID, network: str) -> list[Weights]:
    """Views of one agent's ``"actor"`` or ``"critic"`` with its statistics, then of the copies to change too."""
    check_choice("network", network, ("actor", "critic"))
    block, index = policy.roster.locate(agent)[0], policy.roster.index[agent]
    if network == "critic":
        if not policy.copies_of("critic"):
            raise ValueError("This model has no critics: it is a Q-learner, or was saved with exclude=['critic'].")
        states = [
            {
                f"{twin}.{name}": view
                for twin, part in enumerate(twins)
                for name, view in part.agent_state(index).items()
            }
            for twins in policy.copies_of("critic")
        ]
        moments, groups, first_row = policy.value_moments, policy.sharing.critics, 0
    else:
        states = [actor.agent_state(index) for actor in (policy.acting_actor, *policy.copies_of("actor"))]
        moments = None if policy.normalizer is None else policy.normalizer.blocks[block.index]
        groups, first_row = policy.sharing.actors, block.rows.start
    if moments is None:
        return states
    statistics, members = moments.state_dict(prefix="statistics."), next(group for group in groups if index in group)
    rows = [{name: tensor[member - first_row] for name, tensor in statistics.items()} for member in (index, *members)]
    return [states[0] | rows[0], *states[1:], *rows[1:]]


def save_agent(policy: MultiAgentPolicy, path: File, agent: AgentID, network: str) -> None:
    state = {name: tensor.clone() for name, tensor in agent_weights(policy, agent, network)[0].items()}
    write_archive(path, "network", {"network": network}, {}, {"network": state})


def load_agent(policy: MultiAgentPolicy, path: File, agent: AgentID) -> None:
    policy.roster.locate(agent)  # An unknown agent is not the file's fault.
    with read_archive(path, "network") as archive:
        saved = archive.tensors()["network"]
        try:
            fill(agent_weights(policy, agent, archive.data["network"]), saved)
        except ValueError as error:
            raise CheckpointError(f"it does not fit agent {agent!r}: {str(error).rstrip('.')}") from None


def check_fit(given: Mapping[str, th.Tensor], own: Mapping[str, th.Tensor], exact: bool) -> None:
    advice = "Use the same spaces, groups, scope and policy_kwargs"
    if exact and (odd := sorted(given.keys() ^ own.keys())):
        raise ValueError(f"only one of the two has {odd[0]!r}. {advice}")
    for name in given.keys() & own.keys():
        if given[name].shape != own[name].shape:
            raise ValueError(f"{name!r} has shape {tuple(given[name].shape)}, not {tuple(own[name].shape)}. {advice}")


def fill(targets: list[Weights], weights: Weights) -> None:
    """Nothing changes unless the weights fit."""
    check_fit(weights, targets[0], exact=True)
    for target in targets:
        for name, tensor in target.items():
            tensor.copy_(weights[name])


def _outline(block: Block) -> tuple:
    """A block's spaces, apart from the numbers of entities."""
    widths = [(name, entry.node.width) for name, entry in input_nodes(block.observation).items()]
    return (
        widths,
        [leaf.path for leaf in block.action.leaves],
        set(zip(block.action.low, block.action.high, strict=True)),
    )


def carry_actors(source: MultiAgentPolicy, target: MultiAgentPolicy) -> None:
    """Give each of another team's actors the weights of the agent with the same id, or else the same role."""
    for group in target.sharing.actors:
        agent = target.roster.agents[group[0]]
        alike = (
            [agent]
            if agent in source.roster.index
            else [a for a in source.roster.agents if role_of(a) == role_of(agent)]
        )
        try:
            if not alike:
                raise ValueError("the model has no agent of its role")
            if _outline(source.roster.locate(alike[0])[0]) != _outline(target.roster.locate(agent)[0]):
                raise ValueError(
                    f"its spaces are {target.roster.agent_spaces[agent]}, not {source.roster.agent_spaces[alike[0]]}"
                )
            fill(agent_weights(target, agent, "actor"), agent_weights(source, alike[0], "actor")[0])
        except ValueError as error:
            raise ValueError(
                f"The model's actors do not carry over to agent {agent!r} of this env: {error}. Only the numbers of "
                "agents and entities may differ, and agent_index and flatten_outer tie an actor to those."
            ) from None
