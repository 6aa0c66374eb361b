"""Which charts a run's history gives, for each section of the page."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.history import PREDICTED, REALIZED, RETURN, RETURNS, History
from sb3_marl.diagnostics.trends import standard_error
from sb3_marl.utils.figures import Line

#: Okabe and Ito's colours, which readers with a colour weakness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#777777"
_BLACK = "#1c1c1c"
#: Larger values are left out, since an axis that spans them would overflow.
_LARGEST = 1e300
_ACTION_TITLES = {
    "at_bound": "Share of continuous actions at a bound",
    "std": "Spread of continuous actions (std)",
    "commonest": "Share of the commonest choice",
}
#: The metrics of updates, except those by agent and the count of updates.
_OF_UPDATES = re.compile(r"(train|gail|pool)(\.[^/]*)?/(?!n_updates$)[^/]+|rollout(\.[^/]*)?/exploration_rate")


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    #: Values that the vertical axis must include.
    y_range: tuple[float, ...] = ()


class Charts:
    """Each public method gives the charts of one section. A chart without a point is left out."""

    def __init__(self, history: History) -> None:
        self._history = history

    def returns(self) -> list[Chart]:
        history = self._history
        training = self._line("last 100 episodes", history.columns.get("ep_rew_mean"), _BLACK)
        training += self._line("since the last point", history.columns.get(RETURN))
        label = "against random players" if history.is_self_play else "without exploration"
        evaluation = _mean_line(label, history.evaluation_timesteps, history.evaluations)
        by_agent = history.by_agent(RETURNS) or history.by_agent("ep_rew")
        agents_differ = len({column.tobytes() for column in by_agent.values()}) > 1
        return _with_lines(
            Chart("Training, mean over agents", self._beside_random(training)),
            Chart("Evaluation, mean over agents", self._beside_random(evaluation)),
            Chart("Training, by agent", self._by_agent(by_agent) if agents_differ else []),
            self._of_column("recent/success_rate", "Success rate in training", (0, 1)),
            self._of_column("rollout/ep_len_mean", "Length of the last 100 episodes", (0,)),
        )

    def values(self) -> list[Chart]:
        realized = self._history.by_agent(REALIZED)
        charts = [
            Chart(agent, self._line("return that followed", realized.get(agent), COLOURS[1]) + self._line("value", own))
            for agent, own in islice(self._history.by_agent(PREDICTED).items(), len(COLOURS))
        ]
        return _with_lines(*charts)

    def actions(self) -> list[Chart]:
        charts = [
            Chart(title, self._by_agent(self._history.by_agent(f"actions/{name}")), (0, 1))
            for name, title in _ACTION_TITLES.items()
        ]
        return _with_lines(*charts)

    def infos(self) -> list[Chart]:
        names = [name for name in self._history.columns if name.startswith("env/")]
        return _with_lines(*(self._of_column(name, name.removeprefix("env/")) for name in names))

    def limits(self) -> list[Chart]:
        charts = [
            Chart(f"{name}: {title}", self._line("", column), (0,))
            for prefix, title in (("deterministic_cost", "sum per episode"), ("multiplier", "multiplier"))
            for name, column in self._history.by_agent(prefix).items()
        ]
        return _with_lines(*charts)

    def updates(self) -> list[Chart]:
        names = sorted(filter(_OF_UPDATES.fullmatch, self._history.columns), key=lambda n: ("loss" not in n, n))
        return _with_lines(*(self._of_column(name, name) for name in names))

    def _of_column(self, name: str, title: str, y_range: tuple[float, ...] = ()) -> Chart:
        return Chart(title, self._line("", self._history.columns.get(name)), y_range)

    def _line(self, label: str, column: np.ndarray | None, colour: str = COLOURS[0]) -> list[Line]:
        """A line through the column's known values, or none if it has none."""
        if column is None:
            return []
        known = np.abs(column) < _LARGEST
        return [Line(label, self._history.columns["timesteps"][known], column[known], colour)] if known.any() else []

    def _by_agent(self, columns: Mapping[str, np.ndarray]) -> list[Line]:
        """An agent has one colour throughout the page."""
        agents = dict.fromkeys([*self._history.by_agent("ep_rew"), *columns])
        colours = zip(agents, COLOURS, strict=False)
        return [line for agent, colour in colours for line in self._line(agent, columns.get(agent), colour)]

    def _beside_random(self, lines: list[Line]) -> list[Line]:
        if self._history.random_returns is None or not lines:
            return lines
        random_team = _mean_line("random team", np.zeros(1), self._history.random_returns[None])
        return lines + [line._replace(x=None, colour=GREY, style="--") for line in random_team]


def _mean_line(label: str, timesteps: np.ndarray, returns: np.ndarray) -> list[Line]:
    """The mean of ``[points, episodes]`` returns, with a band of two standard errors. None if no point is known."""
    known = (np.abs(returns) < _LARGEST).all(axis=1)
    if not known.any():
        return []
    means = returns[known].mean(axis=1)
    errors = np.array([2 * standard_error(episodes) for episodes in returns[known]])
    errors = np.where(errors < _LARGEST, errors, 0)
    return [Line(label, timesteps[known], means, COLOURS[0], band=np.stack([means - errors, means + errors]))]


def _with_lines(*charts: Chart) -> list[Chart]:
    return [chart for chart in charts if chart.lines]
