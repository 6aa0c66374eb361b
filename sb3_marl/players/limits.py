"""The limits that a user's policy, in any of its forms, is meant to keep in an env."""

from collections.abc import Mapping, Sequence

from sb3_marl.diagnostics.limits import Limit, limits_for
from sb3_marl.players.lineup import SeveralModels, agents_by_policy, model_views
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.fleets.settings import limits_for_fleet


def limits_of(policy: object, roster: Roster) -> list[Limit]:
    """:param policy: as ``make_players`` takes it, with its checkpoints loaded."""
    entries = agents_by_policy(policy, roster, "model") if isinstance(policy, Mapping) else [(policy, roster.agents)]
    return [limit for own, agents in entries for limit in _limits_for_agents(own, roster, agents)]


def _limits_for_agents(policy: object, roster: Roster, agents: Sequence[AgentID]) -> list[Limit]:
    if isinstance(policy, MultiAgentAlgorithm):
        return limits_for(limits_for_fleet(policy.cost_limits, policy.roster, agents), agents, must_match=False)
    policy, chosen = policy if isinstance(policy, tuple) and len(policy) == 2 else (policy, None)
    if not isinstance(policy, MultiAgentAlgorithm | SeveralModels):
        return []
    # These models know the agents under ids of their own.
    limits: dict[tuple, Limit] = {}
    for model, view in model_views(policy, roster, agents, chosen):
        env_agent = dict(zip(view.model_agents, view.sides[0], strict=True))
        for limit in limits_for(model.cost_limits, view.model_agents, must_match=False):
            members = tuple(env_agent[agent] for agent in limit.agents)
            # A side that is larger than the model's takes several views, and still has one limit.
            identity = model, limit.key, limit.pattern
            if identity in limits:
                members = limits[identity].agents + members
            limits[identity] = limit._replace(pattern=members, agents=members)
    return list(limits.values())
