"""The sides of an env, and the algorithm and settings of the model that plays each."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_marl.algorithms import check_algorithm_class, find_algorithm
from sb3_marl.diagnostics.limits import EVERYONE, check_cost_limits, limits_for
from sb3_marl.spaces.groups import Groups, partition, per_agent, role_of, select
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.views import Side
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.fleets.settings import BY_AGENT, GROUPS


def make_sides(roster: Roster, sides: Groups | None = None) -> list[Side]:
    """:param sides: written like ``policy_groups``. By default each role is a side or, with one role, each agent."""
    if sides is None:
        has_roles = len({role_of(agent) for agent in roster.agents}) > 1
        sides = "by_role" if has_roles else "independent"
    return [tuple(roster.agents[index] for index in group) for group in partition(roster, sides, "sides")]


def like_sides(roster: Roster, sides: Sequence[Side]) -> list[list[Side]]:
    """Gather the sides whose agents have equal spaces, so that one model can play any of them."""
    by_spaces: dict[tuple[int, ...], list[Side]] = {}
    for side in sides:
        by_spaces.setdefault(tuple(roster.locate(agent)[0].index for agent in side), []).append(side)
    return list(by_spaces.values())


def settings_for_sides(
    roster: Roster, sides: Sequence[Side], settings: Mapping[str, Any], model_agents: Side
) -> dict[str, Any]:
    """Cut the settings that name agents down to those of ``sides``, under the ids that their model knows them by."""

    def for_own_agents(values: Mapping[AgentID, Any]) -> dict[AgentID, Any]:
        # Sides that share a model share its settings, also where only one of them is named.
        pairs = [pair for side in reversed(sides) for pair in zip(model_agents, side, strict=True)]
        return {model_agent: values[agent] for model_agent, agent in pairs if agent in values}

    own = dict(settings)
    for name in BY_AGENT:
        if isinstance(settings.get(name), Mapping):
            own[name] = for_own_agents(per_agent(roster.agents, settings[name], name))
    for name in GROUPS:
        if isinstance(settings.get(name), Mapping):
            partition(roster, settings[name], name)  # This refuses an agent that is in two groups.
            groups = settings[name].items()
            group_of = {agent: group for group, patterns in groups for agent in select(roster.agents, patterns, name)}
            own[name] = {}
            for agent, group in for_own_agents(group_of).items():
                own[name].setdefault(group, []).append(agent)
    if settings.get("cost_limits"):
        own["cost_limits"] = {}
        for limit in limits_for(check_cost_limits("cost_limits", settings["cost_limits"]), roster.agents):
            members = tuple(for_own_agents(dict.fromkeys(limit.agents)))
            if members:
                pattern = EVERYONE if len(members) == len(model_agents) else members
                bounds = own["cost_limits"].setdefault(limit.key, {})
                bounds[pattern] = min(
                    limit.bound, bounds.get(pattern, limit.bound)
                )  # Two may now name the same agents.
    return own


def settings_agree(roster: Roster, sides: Sequence[Side], settings: Mapping[str, Any]) -> bool:
    """Whether one model can have the settings of all these sides."""
    by_side = [settings_for_sides(roster, [side], settings, sides[0]) for side in sides]
    for name in (*BY_AGENT, *GROUPS):
        if not isinstance(settings.get(name), Mapping):
            continue
        # The names of groups do not matter, and neither does a side that is not named.
        named = [own[name] for own in by_side if own[name]]
        if len({repr(list(value.values()) if name in GROUPS else value) for value in named}) > 1:
            return False
    return True


def algorithm_class(algorithm: Any) -> type[MultiAgentAlgorithm]:
    """:param algorithm: a class, or a name as ``--algo`` takes it."""
    if isinstance(algorithm, str):
        return find_algorithm(algorithm)
    check_algorithm_class(algorithm, "A side's algorithm")
    return algorithm


def critics_see_others(algorithm: type[MultiAgentAlgorithm], settings: Mapping[str, Any]) -> bool:
    """A critic whose scope is ``"all"`` reads the other sides' observations too, unless it has no input for them."""
    scope = settings.get("critic_scope") or algorithm.default_scope
    scopes = {algorithm.default_scope, *scope.values()} if isinstance(scope, Mapping) else {scope}
    is_pooled = (settings.get("policy_kwargs") or {}).get("pooled_critic")
    return algorithm.scope_is_critic_input and "all" in scopes and "state" not in scopes and not is_pooled
