"""Restates the settings that name agents, for a team with other agents."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import AgentID, Roster

#: The settings that may be a dict of values by agent, and those that may be a dict of groups.
BY_AGENT = ("critic_scope", "action_noise")
GROUPS = ("policy_groups", "critic_groups")


def settings_for_fleet(
    settings: Mapping[str, Any], known: Roster, stand_ins: Mapping[AgentID, AgentID]
) -> dict[str, Any]:
    """Each agent gets what its stand-in has. A pattern that already says so stays as it was written."""
    restated = dict(settings)
    for name in BY_AGENT:
        if isinstance(settings.get(name), Mapping):
            entries = [(_followers(patterns, known, stand_ins), value) for patterns, value in settings[name].items()]
            restated[name] = {_as_key(patterns): value for patterns, value in entries if patterns is not None}
    for name in GROUPS:
        if isinstance(settings.get(name), Mapping):
            groups = {group: _followers(patterns, known, stand_ins) for group, patterns in settings[name].items()}
            restated[name] = {group: patterns for group, patterns in groups.items() if patterns is not None}
    return restated


def _followers(patterns: Any, known: Roster, stand_ins: Mapping[AgentID, AgentID]) -> Any:
    """What names the agents whose stand-ins ``patterns`` names, or None if there are none."""
    named = set(select(known.agents, patterns, "A setting"))
    followers = [agent for agent, stand_in in stand_ins.items() if stand_in in named]
    with suppress(ValueError):  # It names an agent that has left.
        if select(list(stand_ins), patterns, "A setting") == followers:
            return patterns
    return followers or None


def _as_key(patterns: Any) -> Any:
    return tuple(patterns) if isinstance(patterns, list) else patterns
