"""A model as text: its agents, who shares what, and the sizes of its networks."""

from collections.abc import Sequence

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import group_numbers
from sb3_marl.spaces.sets.sizes import SizedSet
from sb3_marl.utils.text import format_table, printable

_MOST_ROWS = 12


def describe(policy: MultiAgentPolicy) -> str:
    """Agents that are alike in all columns share a row. Agents with the same number in a column share that network."""
    roster = policy.roster
    sharing = policy.sharing
    has_critics = bool(policy.copies_of("critic"))
    actor_of_agent = group_numbers(sharing.actors)
    critic_of_agent = group_numbers(sharing.critics)

    agents_by_row: dict[tuple[str | int, ...], list[str]] = {}
    for index, agent in enumerate(roster.agents):
        observation_space, action_space = roster.agent_spaces[agent]
        row: tuple[str | int, ...] = (_brief(observation_space), _brief(action_space), actor_of_agent[index])
        if has_critics:
            view = sharing.scopes[index]
            seen = "itself" if len(view.agents) == 1 else f"{len(view.agents)} agents"
            if view.uses_state:
                seen = f"{seen} and the other sides" if view.keeps_observations else "the state"
            row += (critic_of_agent[index], seen)
        agents_by_row.setdefault(row, []).append(printable(agent))

    header = ["agents", "observation", "action", "actor"]
    if has_critics:
        header += ["critic", "critic sees"]
    rows = [[_span(agents), *row] for row, agents in agents_by_row.items()]
    lines = [format_table(header, rows[:_MOST_ROWS])]
    if len(rows) > _MOST_ROWS:
        lines.append(f"and {len(rows) - _MOST_ROWS} more rows")

    sizes = {name: sum(p.numel() for p in network.parameters()) for name, network in policy.named_children()}
    weights = [f"{name} {size:,}" for name, size in sizes.items() if size and not name.endswith("_target")]
    return "\n".join([*lines, "Weights: " + ", ".join(weights)])


def _brief(space: object) -> str:
    """A Box's bounds can fill a screen."""
    kind = type(space).__name__
    if kind in ("Dict", "Tuple"):
        return f"{kind} of {len(space)}"  # type: ignore[arg-type]
    if isinstance(space, SizedSet):
        return f"{kind.removeprefix('Sized')} of up to {space.size}"
    return str(space) if kind == "Discrete" else f"{kind}{getattr(space, 'shape', '')}"


def _span(agents: Sequence[str]) -> str:
    return ", ".join(agents) if len(agents) <= 3 else f"{agents[0]} ... {agents[-1]} ({len(agents)})"
