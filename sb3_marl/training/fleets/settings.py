"""Restates the settings that name agents, for a team with other agents."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sb3_marl.diagnostics.limits import CostLimits, limits_for
from sb3_marl.spaces.groups import role_of, select
from sb3_marl.spaces.roster import AgentID, Roster

#: The settings that may be a dict of values by agent, and those that may be a dict of groups.
BY_AGENT = ("critic_scope", "action_noise")
GROUPS = ("policy_groups", "critic_groups")


def settings_for_fleet(settings: Mapping[str, Any], known: Roster, agents: Sequence[AgentID]) -> dict[str, Any]:
    """Agents that have left are no longer named. A new one is named wherever all known agents of its role are."""
    restated = {**settings, "cost_limits": limits_for_fleet(settings["cost_limits"], known, agents)}
    for name in BY_AGENT:
        if isinstance(settings.get(name), Mapping):
            restated[name] = _by_agent(settings[name], known, agents)
    for name in GROUPS:
        if isinstance(settings.get(name), Mapping):
            restated[name] = _groups(settings[name], known, agents)
    options = settings["policy_kwargs"] or {}
    if isinstance(options.get("message_groups"), Mapping):
        restated["policy_kwargs"] = {**options, "message_groups": _groups(options["message_groups"], known, agents)}
    return restated


def limits_for_fleet(cost_limits: CostLimits, known: Roster, agents: Sequence[AgentID]) -> CostLimits:
    """The same for ``cost_limits``. A limit whose agents have all left goes with them."""
    restated = {
        key: _bounds_for_fleet(key, bounds, known, agents) if isinstance(bounds, Mapping) else bounds
        for key, bounds in cost_limits.items()
    }
    return {key: bounds for key, bounds in restated.items() if bounds != {}}


def key_for_fleet(patterns: Any, known: Roster, agents: Sequence[AgentID]) -> Any:
    """What a key of a dict by agent becomes, or None if all of its agents have left."""
    restated = _restated(patterns, known, agents)
    return tuple(restated) if isinstance(restated, list) else restated


def _bounds_for_fleet(key: str, bounds: dict[Any, float], known: Roster, agents: Sequence[AgentID]) -> dict[Any, float]:
    """Where each known agent of a role has a limit, but no one limit covers the role, new agents get the lowest."""
    restated = _by_agent(bounds, known, agents)
    limits = limits_for({key: bounds}, known.agents)
    known_limited = {agent for limit in limits for agent in limit.agents}
    limited = {agent for limit in limits_for({key: restated}, agents) for agent in limit.agents}
    free_roles = {role_of(agent) for agent in known.agents if agent not in known_limited}
    for role in dict.fromkeys(map(role_of, known.agents)):
        new_agents = tuple(agent for agent in agents if role_of(agent) == role and agent not in limited)
        if new_agents and role not in free_roles:
            restated[new_agents] = min(limit.bound for limit in limits if role in map(role_of, limit.agents))
    return restated


def _groups(groups: Mapping[str, Any], known: Roster, agents: Sequence[AgentID]) -> dict[str, Any]:
    restated = {group: _restated(patterns, known, agents) for group, patterns in groups.items()}
    return {group: patterns for group, patterns in restated.items() if patterns is not None}


def _by_agent(values: Mapping[Any, Any], known: Roster, agents: Sequence[AgentID]) -> dict[Any, Any]:
    restated = {key_for_fleet(patterns, known, agents): value for patterns, value in values.items()}
    return {patterns: value for patterns, value in restated.items() if patterns is not None}


def _restated(patterns: Any, known: Roster, agents: Sequence[AgentID]) -> Any:
    """The patterns as they were written if they still name all that they should, and else a list of ids or None."""
    named = set(select(known.agents, patterns, "A setting"))
    whole_roles = set(map(role_of, named)) - {role_of(agent) for agent in known.agents if agent not in named}
    members = [agent for agent in agents if agent in named or role_of(agent) in whole_roles]
    with suppress(ValueError):  # It names an agent that has left.
        if set(members).issubset(select(agents, patterns, "A setting")):
            return patterns
    return members or None
