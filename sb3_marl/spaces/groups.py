"""Who shares weights (groups), whom a critic sees (scopes), and what runs as one matmul (stacks). Internal."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from sb3_marl.spaces.roster import AgentID, Block, Roster
from sb3_marl.utils.validation import check_choice, listing, suggest

Groups = str | Mapping[str, Any]
Scope = str | Mapping[Any, str]
#: Indices into ``roster.agents``.
Group = tuple[int, ...]

_Value = TypeVar("_Value")
_SCOPES = ("all", "role", "self", "state")


def role_of(agent: AgentID) -> str:
    """The id without its trailing number: ``adversary_0`` is an ``adversary``."""
    if isinstance(agent, tuple) and agent and isinstance(agent[-1], int):
        return str(agent[:-1])
    return re.sub(r"[_\-\s]?\d+$", "", str(agent))


def select(agents: Sequence[AgentID], patterns: Any, argument: str, what: str = "agent") -> list[AgentID]:
    """The agents that an id, a pattern with wildcards, or a list of those names."""
    if not isinstance(patterns, list | tuple | set | frozenset) or (isinstance(patterns, tuple) and patterns in agents):
        patterns = [patterns]
    chosen: set[AgentID] = set()
    for pattern in patterns:
        # An exact id wins, because an id may itself hold wildcard characters.
        matches = [pattern] if pattern in agents else [a for a in agents if fnmatchcase(str(a), str(pattern))]
        if not matches:
            raise ValueError(f"{argument} names {pattern!r}, which matches no {what}. {suggest(pattern, agents)}")
        chosen.update(matches)
    if not chosen:
        raise ValueError(f"{argument} names no {what}. List some of {listing(agents)}.")
    return [agent for agent in agents if agent in chosen]


def per_agent(agents: Sequence[AgentID], values: Mapping[Any, _Value], argument: str) -> dict[AgentID, _Value]:
    """Spread ``{pattern: value}`` over the agents that the patterns name."""
    patterns: dict[AgentID, Any] = {}
    for pattern in values:
        for agent in select(agents, pattern, argument):
            if agent in patterns:
                raise ValueError(
                    f"{argument} names agent {agent!r} twice, as {patterns[agent]!r} and as {pattern!r}. "
                    "Narrow one of the two."
                )
            patterns[agent] = pattern
    return {agent: values[pattern] for agent, pattern in patterns.items()}


def partition(roster: Roster, groups: Groups, argument: str) -> list[Group]:
    """Divide the roster as ``groups`` says. Agents that a dict leaves out are alone."""
    names: dict[AgentID, str] = {}
    if isinstance(groups, Mapping):
        for name, patterns in groups.items():
            for agent in select(roster.agents, patterns, f"{argument}[{name!r}]"):
                if names.setdefault(agent, name) != name:
                    raise ValueError(
                        f"{argument} puts agent {agent!r} in both {names[agent]!r} and {name!r}. Keep it in one."
                    )
    elif not isinstance(groups, str):
        raise ValueError(
            f"{argument} must be 'independent', 'shared', 'by_role' or a dict such as "
            f"{{'hunters': ['adversary_*']}}, not {groups!r}."
        )
    else:
        check_choice(argument, groups, ("independent", "shared", "by_role"))
        if groups != "independent":
            names = {agent: role_of(agent) if groups == "by_role" else "" for agent in roster.agents}

    members: dict[Hashable, list[int]] = {}
    for index, agent in enumerate(roster.agents):
        key = ("group", names[agent]) if agent in names else ("alone", index)
        members.setdefault(key, []).append(index)
    return [tuple(group) for group in members.values()]


def resolve_groups(roster: Roster, groups: Groups, argument: str) -> list[Group]:
    """The groups that share weights."""
    resolved = partition(roster, groups, argument)
    for group in resolved:
        # The roster is sorted by block, so a group that spans two blocks has its ends in different ones.
        first = roster.agents[group[0]]
        last = roster.agents[group[-1]]
        if roster.locate(first)[0] is not roster.locate(last)[0]:
            raise ValueError(
                f"{argument} makes {first!r} and {last!r} share a network, but their observation and action spaces "
                f"differ: {roster.agent_spaces[first]} against {roster.agent_spaces[last]}. Share only among agents "
                "with equal spaces, with 'by_role' or a dict of groups, or use 'independent'."
            )
    return resolved


def grouped_agents(roster: Roster, groups: Groups, argument: str) -> frozenset[int]:
    """The agents that valid ``groups`` do not leave independent."""
    if not isinstance(groups, Mapping):
        return frozenset(() if groups == "independent" else roster.index.values())
    named = [agent for patterns in groups.values() for agent in select(roster.agents, patterns, argument)]
    return frozenset(roster.index[agent] for agent in named)


def group_numbers(groups: Sequence[Group]) -> list[int]:
    """The number of each agent's group."""
    number_of = {index: number for number, group in enumerate(groups) for index in group}
    return [number_of[index] for index in range(len(number_of))]


@dataclass(frozen=True)
class CriticScope:
    """What one agent's critic sees: some agents' actions, with their observations or with the global state."""

    agents: Group
    uses_state: bool = False
    #: The state comes beside the agents' observations, and not in their place.
    keeps_observations: bool = False

    @property
    def reads_others(self) -> bool:
        """Whether the critic reads the observation of any agent but its own."""
        return self.keeps_observations or (len(self.agents) > 1 and not self.uses_state)


@dataclass(frozen=True)
class Sharing:
    """``policy_groups``, ``critic_groups`` and ``critic_scope``, resolved for a roster."""

    actors: list[Group]
    critics: list[Group]
    scopes: list[CriticScope]
    #: The agents that ``policy_groups`` puts in a group, even if they are alone there. More may join such a group.
    declared_shared: frozenset[int]

    @property
    def uses_state(self) -> bool:
        return any(scope.uses_state for scope in self.scopes)


def resolve_scopes(roster: Roster, scope: Scope, default: str) -> list[CriticScope]:
    """One scope per agent. Agents that a dict leaves out get the algorithm's ``default``."""
    named = per_agent(roster.agents, scope, "critic_scope") if isinstance(scope, Mapping) else {}
    everyone = tuple(range(len(roster)))
    roles: dict[str, list[int]] = {}
    for index, agent in enumerate(roster.agents):
        roles.setdefault(role_of(agent), []).append(index)
    # The agents of a role share one tuple. A copy for each would grow with the square of their number.
    role_mates = {role: tuple(indices) for role, indices in roles.items()}

    scopes = []
    for index, agent in enumerate(roster.agents):
        choice = named.get(agent, default) if isinstance(scope, Mapping) else scope
        check_choice(f"critic_scope of agent {agent!r}", choice, _SCOPES)
        if choice == "state" and not roster.state_size:
            raise ValueError(
                f"critic_scope is 'state' for agent {agent!r}, but the env has no state(), or one that is an image. "
                "Give the env a state() that returns numbers, or use critic_scope='all'."
            )
        seen = {"self": (index,), "role": role_mates[role_of(agent)]}.get(choice, everyone)
        sees_other_sides = choice == "all" and roster.state_is_others
        scopes.append(CriticScope(seen, choice == "state" or sees_other_sides, sees_other_sides))
    return scopes


@dataclass(frozen=True)
class Stack:
    """Equally large groups of one block, whose networks are the slots of one tensor."""

    block: Block
    groups: tuple[Group, ...]

    @property
    def n_slots(self) -> int:
        return len(self.groups)

    @property
    def n_members(self) -> int:
        return len(self.groups[0])

    @property
    def agents(self) -> list[int]:
        return [index for group in self.groups for index in group]


def make_stacks(roster: Roster, groups: Sequence[Group], shape_of: Callable[[Group], Hashable] = len) -> list[Stack]:
    """Gather the groups whose networks have equal shapes, block by block."""
    stacks: dict[tuple[int, int, Hashable], list[Group]] = {}
    for group in sorted(groups):
        block = roster.locate(roster.agents[group[0]])[0]
        stacks.setdefault((block.index, len(group), shape_of(group)), []).append(group)
    return [Stack(roster.blocks[key[0]], tuple(members)) for key, members in stacks.items()]
