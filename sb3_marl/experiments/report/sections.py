"""Which charts a run's history gives, and what they mean."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.history import PREDICTED, REALIZED, RETURN, RETURNS, History
from sb3_marl.diagnostics.trends import standard_error
from sb3_marl.experiments.report.charts import BLACK, COLOURS, GREY, Line, chart

_ACTION_TITLES = {
    "at_bound": "Share of continuous actions at a bound",
    "std": "Spread of continuous actions (std)",
    "commonest": "Share of the commonest choice",
}
#: Figures of updates that are neither by agent nor a mere count.
_OF_UPDATES = re.compile(r"(train|gail|pool)(\.[^/]*)?/(?!n_updates$)[^/]+|rollout(\.[^/]*)?/exploration_rate")


class Section(NamedTuple):
    title: str
    #: How to read the charts, and what to say if there are none.
    guide: str
    if_empty: str
    #: As HTML.
    charts: list[str]


def sections_of(history: History) -> list[Section]:
    charts = _Charts(history)
    n_agents = len(history.by_agent("ep_rew"))
    only_some = f" Only the first {len(COLOURS)} of {n_agents} agents are drawn." if n_agents > len(COLOURS) else ""
    sections = [
        Section(
            "Returns",
            "Over timesteps. Training returns include exploration. Bands are two standard errors, and equal lines "
            f"hide each other.{only_some}",
            "No episode has been recorded.",
            charts.returns(),
        ),
        Section(
            "Values and the returns that followed",
            "For a sample of decisions, in the env's units, and discounted. The lines should meet. After a time limit, "
            f"the critic's own value stands in for the rest of the return.{only_some}",
            "This run has recorded no values.",
            charts.values(),
        ),
        Section(
            "Actions",
            f"As taken in training, exploration included. Continuous ones are scaled to [-1, 1].{only_some}",
            "This run has recorded no action statistics.",
            charts.actions(),
        ),
        Section(
            "The env's own numbers",
            "Means of the numbers in the agents' infos.",
            "This run has recorded no numbers from the agents' infos.",
            [charts.of_column(name, name.removeprefix("env/")) for name in history.columns if name.startswith("env/")],
        ),
        Section(
            "Losses and updates",
            "Under the names of the logs. A loss need not fall while a team learns, since its data keeps changing.",
            "This run has recorded no losses.",
            charts.updates(),
        ),
    ]
    return [section._replace(charts=[figure for figure in section.charts if figure]) for section in sections]


class _Charts:
    """All of a page's charts have the same horizontal axis."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._timesteps = history.columns["timesteps"]
        self._last = max(self._timesteps.max(initial=0), history.evaluation_timesteps.max(initial=0))

    def of_column(self, name: str, title: str, y_range: tuple[float, ...] = ()) -> str:
        column = self._history.columns.get(name)
        return "" if column is None else chart(title, [Line("", self._timesteps, column)], self._last, y_range)

    def returns(self) -> list[str]:
        history = self._history
        means = {"ep_rew_mean": ("last 100 episodes", BLACK), RETURN: ("since the last point", COLOURS[0])}
        training = [
            Line(label, self._timesteps, history.columns[name], colour)
            for name, (label, colour) in means.items()
            if name in history.columns
        ]
        by_agent = history.by_agent(RETURNS) or history.by_agent("ep_rew")
        agents_differ = len({column.tobytes() for column in by_agent.values()}) > 1
        return [
            self._beside_random("Training, mean over agents", training),
            self._evaluations(),
            chart("Training, by agent", self._by_agent(by_agent), self._last) if agents_differ else "",
            self.of_column("recent/success_rate", "Success rate in training", (0, 1)),
            self.of_column("rollout/ep_len_mean", "Length of the last 100 episodes", (0,)),
        ]

    def values(self) -> list[str]:
        realized = self._history.by_agent(REALIZED)
        charts = []
        for agent, predicted in islice(self._history.by_agent(PREDICTED).items(), len(COLOURS)):
            lines = [Line("value", self._timesteps, predicted)]
            if agent in realized:
                lines.insert(0, Line("return that followed", self._timesteps, realized[agent], COLOURS[1]))
            charts.append(chart(agent, lines, self._last))
        return charts

    def actions(self) -> list[str]:
        return [
            chart(title, self._by_agent(self._history.by_agent(f"actions/{name}")), self._last, (0, 1))
            for name, title in _ACTION_TITLES.items()
        ]

    def updates(self) -> list[str]:
        names = [name for name in self._history.columns if _OF_UPDATES.fullmatch(name)]
        return [self.of_column(name, name) for name in sorted(names, key=lambda name: ("loss" not in name, name))]

    def _evaluations(self) -> str:
        history = self._history
        means = np.array([returns.mean() for returns in history.evaluations])
        errors = np.array([2 * standard_error(returns) for returns in history.evaluations])
        label = "against random players" if history.is_self_play else "without exploration"
        line = Line(label, history.evaluation_timesteps, means, error=errors)
        return self._beside_random("Evaluation, mean over agents", [line])

    def _beside_random(self, title: str, lines: list[Line]) -> str:
        random_returns = self._history.random_returns
        if random_returns is not None and any(len(line.x) for line in lines):
            level = np.full(2, random_returns.mean())
            error = np.full(2, 2 * standard_error(random_returns))
            lines = [*lines, Line("random team", np.array([0, self._last]), level, GREY, is_dashed=True, error=error)]
        return chart(title, lines, self._last)

    def _by_agent(self, columns: Mapping[str, np.ndarray]) -> list[Line]:
        """An agent has one colour throughout the page."""
        agents = dict.fromkeys([*self._history.by_agent("ep_rew"), *columns])
        return [
            Line(agent, self._timesteps, columns[agent], colour)
            for agent, colour in zip(agents, COLOURS, strict=False)
            if agent in columns
        ]
