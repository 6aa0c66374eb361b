"""Limits on costs: how users state them, and whether a team has kept them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import AgentID
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import check_number

#: By the key of a cost in the agents' infos: a limit for all agents, or ``{agent or pattern: limit}``.
CostLimits = dict[str, float | dict[Any, float]]
EVERYONE = "*"
#: Costs that add up to the bound exactly may exceed it by this share, through rounding.
_TOLERANCE = 1e-6


class Limit(NamedTuple):
    """A bound on the sum of a cost over an episode, averaged over episodes and over some agents."""

    key: str
    pattern: Any
    agents: tuple[AgentID, ...]
    bound: float

    @property
    def name(self) -> str:
        whose = ", ".join(map(str, self.agents)) if isinstance(self.pattern, tuple) else self.pattern
        return self.key if whose == EVERYONE else f"{self.key} of {whose}"

    def excess(self, cost: float) -> float:
        """By which share of the bound this cost exceeds it, or 0. A cost that is unknown, or NaN, keeps no limit."""
        if math.isnan(cost):
            return math.inf
        is_kept = cost <= self.bound + _TOLERANCE * abs(self.bound)
        return 0.0 if is_kept else (cost - self.bound) / (abs(self.bound) or 1.0)

    def verdict(self, cost: float) -> str:
        name = printable(self.name)
        if math.isnan(cost):
            return f"The limit on {name} was NOT CHECKED: no agent's info holds {self.key!r}. Report it even if 0."
        outcome = "was NOT KEPT" if self.excess(cost) else "was kept"
        return f"The limit on {name} {outcome}: {cost:.4g} per agent and episode, against {self.bound:.4g}."


def check_cost_limits(name: str, value: object) -> CostLimits:
    """The check of the setting, for which None stands for no limits."""
    is_dict = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    if not (is_dict or value is None):
        raise ValueError(f"{name} must be a dict by the key in the infos, such as {{'cost': 25}}, not {value!r}.")
    checked: CostLimits = {}
    for key, given in (value if isinstance(value, Mapping) else {}).items():
        where = f"{name}[{key!r}]"
        if isinstance(given, Mapping) and given:
            checked[key] = {pattern: check_number(where, bound, low=-math.inf) for pattern, bound in given.items()}
        else:
            checked[key] = check_number(where, given, low=-math.inf)
    return checked


def limits_for(cost_limits: CostLimits, agents: Sequence[AgentID], must_match: bool = True) -> list[Limit]:
    """:param must_match: False leaves out a pattern that names none of these agents."""
    limits = []
    for key, given in cost_limits.items():
        for pattern, bound in (given if isinstance(given, Mapping) else {EVERYONE: given}).items():
            try:
                members = select(agents, pattern, f"cost_limits[{key!r}]")
            except ValueError:
                if must_match:
                    raise
            else:
                limits.append(Limit(key, pattern, tuple(members), bound))
    return limits


def limits_among(cost_limits: object, agents: Sequence[AgentID]) -> CostLimits:
    """A user's ``cost_limits``, without the patterns that name other agents than these."""
    kept: dict[str, Any] = {}
    for limit in limits_for(check_cost_limits("cost_limits", cost_limits), agents, must_match=False):
        kept.setdefault(limit.key, {})[limit.pattern] = limit.bound
    return kept
