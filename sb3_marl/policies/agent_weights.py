"""One agent's share of a policy's tensors."""

from collections.abc import Iterable, Mapping

import torch as th

from sb3_marl.networks.critics import Critics
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import AgentID
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.utils.validation import check_choice

Weights = dict[str, th.Tensor]


def agent_weights(policy: MultiAgentPolicy, agent: AgentID, network: str) -> list[Weights]:
    """Views of one agent's ``"actor"`` or ``"critic"``.

    The first entry is the network with its statistics. The others must change with it: its target, and the statistics
    of the agents that share it.
    """
    check_choice("network", network, ("actor", "critic"))
    block, _ = policy.roster.locate(agent)
    index = policy.roster.index[agent]
    if network == "critic":
        if not policy.copies_of("critic"):
            raise ValueError("This model has no critics: it is a Q-learner, or was saved with exclude=['critic'].")
        states = [_twins_state(twins, index) for twins in policy.copies_of("critic")]
        moments = policy.value_moments
        groups = policy.sharing.critics
        first_row = 0
    else:
        states = [actor.agent_state(index) for actor in (policy.acting_actor, *policy.copies_of("actor"))]
        moments = None if policy.normalizer is None else policy.normalizer.moments[block.index]
        groups = policy.sharing.actors
        first_row = block.rows.start
    if moments is None:
        return states
    statistics = moments.state_dict(prefix="statistics.")
    members = next(group for group in groups if index in group)
    rows = [{name: tensor[member - first_row] for name, tensor in statistics.items()} for member in (index, *members)]
    return [states[0] | rows[0], *states[1:], *rows[1:]]


def _twins_state(twins: Iterable[Critics], index: int) -> Weights:
    """One agent's part of each of the ``n_critics`` critics, with that critic's number before each name."""
    weights: Weights = {}
    for number, critics in enumerate(twins):
        weights |= {f"{number}.{name}": tensor for name, tensor in critics.agent_state(index).items()}
    return weights


def require_decentralized(policy: MultiAgentPolicy) -> None:
    if not policy.actor.decentralized:
        raise ValueError(
            "This model's actors are not decentralized: each reads from other agents, so none can be saved or exported "
            "alone. Use model.save(path, exclude=['critic']) for the whole team or, with message_size, export_team."
        )


def save_agent(policy: MultiAgentPolicy, path: File, agent: AgentID, network: str) -> None:
    if network == "actor":
        require_decentralized(policy)
    state = {name: tensor.clone() for name, tensor in agent_weights(policy, agent, network)[0].items()}
    data = {"network": network, "needs_mask": network == "actor" and agent in policy.masked_agents}
    write_archive(path, "network", data, {}, {"network": state})


def load_agent(policy: MultiAgentPolicy, path: File, agent: AgentID) -> None:
    policy.roster.locate(agent)  # An unknown agent is not the file's fault.
    with read_archive(path, "network") as archive:
        saved = archive.tensors()["network"]
        try:
            fill(agent_weights(policy, agent, archive.data["network"]), saved)
        except ValueError as error:
            raise CheckpointError(f"it does not fit agent {agent!r}: {str(error).rstrip('.')}") from None
        if archive.data.get("needs_mask"):
            inherit_masks(policy, agent)


def inherit_masks(policy: MultiAgentPolicy, agent: AgentID) -> None:
    """An actor that was trained with masks has not learned to avoid forbidden actions, whomever it now serves."""
    roster = policy.roster
    group = next(group for group in policy.sharing.actors if roster.index[agent] in group)
    block, _ = roster.locate(agent)
    if block.mask_key and not block.observation.has_mask:
        policy.masked_agents.update(roster.agents[index] for index in group)


def check_fit(given: Mapping[str, th.Tensor], own: Mapping[str, th.Tensor], exact: bool) -> None:
    """Refuse weights whose shapes differ from our own, and if ``exact``, also those whose names do."""
    advice = "Use the same spaces, groups, scope and policy_kwargs"
    unmatched = sorted(given.keys() ^ own.keys())
    if exact and unmatched:
        if ".norms." in unmatched[0]:
            advice += ", with the same layer_norm. Q-learners have it by default since version 0.3"
        raise ValueError(f"only one of the two has {unmatched[0]!r}. {advice}")
    for name in given.keys() & own.keys():
        if given[name].shape != own[name].shape:
            raise ValueError(f"{name!r} has shape {tuple(given[name].shape)}, not {tuple(own[name].shape)}. {advice}")


def fill(targets: list[Weights], weights: Weights) -> None:
    """Copy the weights into the views that ``agent_weights`` gave. Nothing changes unless they fit."""
    check_fit(weights, targets[0], exact=True)
    for target in targets:
        for name, tensor in target.items():
            tensor.copy_(weights[name])
