"""Which agents a model can serve. A new one gets the actor of its stand-in, a known agent of its role."""

from collections.abc import Iterable

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import role_of
from sb3_marl.spaces.neighbors import without_neighbors
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.utils.validation import listing, suggest

INDEXED = (
    "The actors are told which agent they act for (agent_index), so they only fit the agents that they were trained "
    "with. Train with policy_kwargs={'agent_index': False}; recommend turns the index on, so pass that to the "
    "advice's build()."
)
_NOT_DECENTRALIZED = "The actors read from each other. Fit them to the env with load(path, env) or set_env(env)."
_OTHER_SIDE = (
    "This model plays one side, and agents of another would hear its messages. Ask its League or MixedTeams, or pass "
    "each side's observations in a call of its own, under the model's ids."
)


def agents_by_role(roster: Roster) -> dict[str, list[AgentID]]:
    roles: dict[str, list[AgentID]] = {}
    for agent in roster.agents:
        roles.setdefault(role_of(agent), []).append(agent)
    return roles


def stand_ins_of(known: Roster, agents: Iterable[AgentID]) -> dict[AgentID, AgentID]:
    """Each agent itself if it is known, and else the first known one of its role. Other roles are left out."""
    first_of_role = {role: members[0] for role, members in agents_by_role(known).items()}
    found = {agent: agent if agent in known.index else first_of_role.get(role_of(agent)) for agent in agents}
    return {agent: stand_in for agent, stand_in in found.items() if stand_in is not None}


def why_number_is_fixed(policy: MultiAgentPolicy, agents: list[AgentID]) -> str | None:
    """Why no agent can join or leave these known ones, with the fix. None if they use one actor, which anyone may."""
    if policy.roster.solo:
        return "The model was trained in an env for a single agent."
    indices = {policy.roster.index[agent] for agent in agents}
    has_one_actor = any(indices.issubset(group) for group in policy.sharing.actors)
    if not (has_one_actor and indices <= policy.sharing.declared_shared):
        return (
            f"The number of agents like {agents[0]!r} is fixed, since policy_groups does not give them one shared "
            "actor. Train with policy_groups='shared' or 'by_role'."
        )
    return INDEXED if policy.agent_index else None


def why_not_joined(policy: MultiAgentPolicy, agents: Iterable[AgentID]) -> str | None:
    """Why the policy has no actor for one of these agents, or None if it has one for each."""
    known = policy.roster
    roles = agents_by_role(known)
    one_of_each_role = {role_of(agent): agent for agent in agents if agent not in known.index}
    for role, agent in one_of_each_role.items():
        if role not in roles or known.solo:
            return f"Unknown agent {agent!r}. {suggest(agent, known.agents)}"
        reason = why_number_is_fixed(policy, roles[role])
        if reason is not None:
            return f"Unknown agent {agent!r}: the model's are {listing(known.agents)}. {reason}"
    return None


def why_other_side(policy: MultiAgentPolicy, agents: Iterable[AgentID]) -> str | None:
    """The refusal for a policy with messages, if another policy played one of these agents in its training."""
    if policy.channel is None:
        return None
    new_agents = set(agents).difference(policy.roster.index)
    return None if new_agents.isdisjoint(policy.roster.env_agents) else _OTHER_SIDE


def checked_stand_ins(policy: MultiAgentPolicy, agents: list[AgentID]) -> dict[AgentID, AgentID]:
    """The stand-in of each of these agents. One that the policy cannot act for is an error."""
    reason = why_not_joined(policy, agents) or why_other_side(policy, agents)
    new_agents = set(agents) - policy.roster.index.keys()
    if reason is None and new_agents and policy.channel is None and not policy.actor.decentralized:
        reason = _NOT_DECENTRALIZED
    if reason is not None:
        raise ValueError(reason)
    # A new agent needs an action mask if any agent of its role has had one, so such an agent stands in for it.
    masked = {role_of(agent): agent for agent in policy.roster.agents if agent in policy.masked_agents}
    return {
        agent: agent if agent in policy.roster.index else masked.get(role_of(agent), stand_in)
        for agent, stand_in in stand_ins_of(policy.roster, agents).items()
    }


def why_spaces_differ(known: Roster, roster: Roster) -> str | None:
    """How an env's agents differ from their stand-ins, or None if their spaces fit."""
    if known.n_frames != roster.n_frames:
        return f"The env stacks {roster.n_frames} frames, where the model needs {known.n_frames}. {known.how_to_fit}"
    for agent, stand_in in stand_ins_of(known, roster.agents).items():
        by_kind = zip(("observation", "action"), known.agent_spaces[stand_in], roster.agent_spaces[agent], strict=True)
        for kind, trained, given in by_kind:
            if not known.can_use(kind, trained, given):
                return (
                    f"Agent {agent!r} has the {kind} space {given}, where its actor needs {trained}. "
                    f"{known.how_to_fit} Only an entity policy's spaces may grow with the number of agents, once "
                    "load(path, env) or set_env(env) has fitted it."
                )
    return None


def why_not_served(policy: MultiAgentPolicy, roster: Roster) -> str | None:
    """Why the policy as it is cannot act for all agents of an env, or None if it can."""
    reason = why_not_joined(policy, roster.agents) or why_spaces_differ(policy.roster, roster)
    return reason or (None if policy.actor.decentralized else _NOT_DECENTRALIZED)


def why_not_carried(policy: MultiAgentPolicy, roster: Roster) -> str | None:
    """Why the actors cannot be built anew for the agents of this env, or None if they can."""
    if policy.reads_entities:
        # Its actors may also be independent, and their spaces are checked as the weights are carried over.
        return INDEXED if policy.agent_index and set(policy.roster.agents) != set(roster.agents) else None
    as_read = without_neighbors(roster) if policy.reads_neighbors else roster
    reason = why_not_joined(policy, roster.agents) or _why_not_left(policy, roster)
    return reason or why_spaces_differ(policy.network_roster, as_read)


def _why_not_left(policy: MultiAgentPolicy, roster: Roster) -> str | None:
    """Why the policy cannot do without the agents that this env lacks."""
    roles = agents_by_role(policy.roster)
    smaller_roles = dict.fromkeys(role_of(agent) for agent in policy.roster.agents if agent not in roster.index)
    return next(filter(None, (why_number_is_fixed(policy, roles[role]) for role in smaller_roles)), None)
