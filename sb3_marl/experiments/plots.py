"""Draws learning curves."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_marl.experiments.baselines import RANDOM_NAME
from sb3_marl.experiments.curves import EVALUATION, TRAINING, Curve
from sb3_marl.experiments.levels import Level
from sb3_marl.utils.figures import new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MOST_PANELS = 36
_MOST_COLUMNS = 3
_N_COLORS = 10
_LABEL_WIDTH = 48
_INCHES_PER_LABEL_LINE = 0.18
_LINE_STYLES = ("-", "--", ":", "-.")
_RULE_COLORS = ("black", "darkmagenta", "darkgoldenrod", "teal")
_LEVEL_STYLES = ("--", ":", "-.", (0, (8, 2)))
_Y_LABELS = {TRAINING: "return while exploring", EVALUATION: "return in evaluation"}


def check_panels(curves: Sequence[Curve]) -> None:
    n_panels = len({curve.panel for curve in curves if curve.panel.phase == TRAINING})
    if n_panels > _MOST_PANELS:
        raise ValueError(f"That makes {n_panels} panels, of {_MOST_PANELS} at most. Use --by team, or --env.")


def draw(curves: Sequence[Curve], levels: Sequence[Level], x_axis: str, path: Path) -> None:
    """An algorithm and variant has one colour in all panels, and so has a baseline."""
    panels = list(dict.fromkeys(curve.panel for curve in curves))
    n_columns = min(len(panels), _MOST_COLUMNS)
    n_rows = math.ceil(len(panels) / _MOST_COLUMNS)
    figure = new_figure(1 + 4.2 * n_columns, 3.4 * n_rows)

    methods = list(dict.fromkeys((curve.algo, curve.variant) for curve in curves))
    legend_lines = 0
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place, xlabel=x_axis, ylabel=_Y_LABELS[panel.phase])
        axes.set_title(f"{panel.env}: {panel.agents}", parse_math=False, fontsize="medium")
        lines = []
        labels = []
        for curve in curves:
            if curve.panel == panel:
                lines.append(_line(axes, curve, methods.index((curve.algo, curve.variant))))
                labels.append(_label(curve))
        for level in levels:
            if level.panel == panel:
                lines.append(_horizontal_line(axes, level, levels))
                labels.append(f"{level.name} {level.variant}".rstrip())
        legend_lines = max(legend_lines, _add_legend(axes, lines, labels))
        axes.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    figure.set_figheight(figure.get_figheight() + n_rows * legend_lines * _INCHES_PER_LABEL_LINE)
    save_figure(figure, path)


def _add_legend(axes: "Axes", lines: list["Line2D"], labels: list[str]) -> int:
    """It goes below the panel, where it hides no line. Returns its number of text lines."""
    labels = [textwrap.fill(label, _LABEL_WIDTH) for label in labels]
    # The labels are set afterwards, since matplotlib hides one that starts with "_", and reads "$" as maths.
    legend = axes.legend(
        lines, ["."] * len(lines), fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.18), frameon=False
    )
    for text, label in zip(legend.texts, labels, strict=True):
        text.set(text=label, parse_math=False)
    return sum(label.count("\n") + 1 for label in labels)


def _label(curve: Curve) -> str:
    name = f"{curve.algo} {curve.variant}".rstrip()
    return f"{name} ({curve.n_runs} runs)" if curve.n_runs > 1 else name


def _line(axes: "Axes", curve: Curve, number: int) -> "Line2D":
    color = f"C{number % _N_COLORS}"
    style = _LINE_STYLES[number // _N_COLORS % len(_LINE_STYLES)]
    if curve.interval is not None:
        low, high = curve.interval
        axes.fill_between(curve.x, low, high, color=color, alpha=0.2, linewidth=0)
    marker = "." if len(curve.x) == 1 else ""
    return axes.plot(curve.x, curve.iqm, color=color, linestyle=style, marker=marker)[0]


def _horizontal_line(axes: "Axes", level: Level, levels: Sequence[Level]) -> "Line2D":
    """The colour tells the baseline, and the dashes tell the form of the env."""
    rules = list(dict.fromkeys(other.name for other in levels if other.name != RANDOM_NAME))
    variants = list(dict.fromkeys(other.variant for other in levels if other.panel.env == level.panel.env))
    color = "gray" if level.name == RANDOM_NAME else _RULE_COLORS[rules.index(level.name) % len(_RULE_COLORS)]
    style = _LEVEL_STYLES[variants.index(level.variant) % len(_LEVEL_STYLES)]
    return axes.axhline(level.value, color=color, linestyle=style, linewidth=1.2)
