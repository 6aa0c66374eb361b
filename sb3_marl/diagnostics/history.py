"""A run's past, as the diagnoses read it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

#: Keys of the logs. Those of the second group are followed by ``/<agent>``.
RETURN = "recent/ep_rew_mean"
LARGEST_RETURN = "values/largest_return"

RETURNS = "recent/ep_rew"
PREDICTED = "values/predicted"
REALIZED = "values/realized"


@dataclass(frozen=True)
class History:
    #: ``timesteps`` and logged metrics, under the names of ``progress.csv``. NaN marks a missing one.
    columns: Mapping[str, np.ndarray]
    #: The agents play against themselves, so their returns do not measure their skill.
    is_self_play: bool = False
    #: The team keeps ``cost_limits``, for which it may give up return, and its values include the costs.
    has_limits: bool = False
    #: When the team was evaluated, and its ``[evaluations, episodes]`` returns.
    evaluation_timesteps: np.ndarray = field(default_factory=lambda: np.zeros(0))
    evaluations: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    #: A random team's return in each of some episodes, if it has played.
    random_returns: np.ndarray | None = None
    #: For some agents: how the team's return in each episode changed when random actions replaced that agent's.
    stand_in_gains: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def returns(self) -> np.ndarray:
        """The mean return in training. Older run folders only have that of the last 100 episodes."""
        missing = np.full(len(self.columns["timesteps"]), np.nan)
        return self.columns.get(RETURN, self.columns.get("ep_rew_mean", missing))

    def named(self, key: str) -> list[np.ndarray]:
        """The columns of a key. Each side of a contest has its own, such as ``train.red_0/loss``."""
        pattern = _with_any_side(key)
        return [column for name, column in self.columns.items() if re.fullmatch(pattern, name)]

    def by_agent(self, prefix: str) -> dict[str, np.ndarray]:
        """The columns ``<prefix>/<agent>``, by the agent's label."""
        pattern = re.compile(f"{_with_any_side(prefix)}/(?P<agent>.+)")
        matches = ((pattern.fullmatch(name), column) for name, column in self.columns.items())
        return {match["agent"]: column for match, column in matches if match}


def _with_any_side(key: str) -> str:
    section, slash, rest = key.partition("/")
    return rf"{re.escape(section)}(\.[^/]*)?{slash}{re.escape(rest)}"
