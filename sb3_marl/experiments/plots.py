"""Draws learning curves."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_marl.experiments.curves import Curve
from sb3_marl.utils.figures import figure_path, new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MOST_PANELS = 36
_MOST_COLUMNS = 3
_N_COLORS = 10
_LINE_STYLES = ("-", "--", ":", "-.")


def draw(curves: Sequence[Curve], x_axis: str, output: str | Path) -> Path:
    """Draw a panel for each env and set of agents. An algorithm and variant has one colour throughout."""
    path = figure_path(output)
    panels = list(dict.fromkeys((curve.env, curve.agents) for curve in curves))
    if len(panels) > _MOST_PANELS:
        raise ValueError(f"That makes {len(panels)} panels, of {_MOST_PANELS} at most. Use --by team, or --env.")
    n_columns = min(len(panels), _MOST_COLUMNS)
    n_rows = math.ceil(len(panels) / _MOST_COLUMNS)
    figure = new_figure(1 + 4.2 * n_columns, 3.4 * n_rows)

    methods = list(dict.fromkeys((curve.algo, curve.variant) for curve in curves))
    for place, (env, agents) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place, xlabel=x_axis, ylabel="return while exploring")
        axes.set_title(f"{env}: {agents}", parse_math=False, fontsize="medium")
        shown = [curve for curve in curves if (curve.env, curve.agents) == (env, agents)]
        lines = [_line(axes, curve, methods.index((curve.algo, curve.variant))) for curve in shown]
        # The labels are set afterwards, since matplotlib hides one that starts with "_", and reads "$" as maths.
        legend = axes.legend(lines, ["."] * len(lines), fontsize="small")
        for text, curve in zip(legend.texts, shown, strict=True):
            text.set(text=_label(curve), parse_math=False)
        axes.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    save_figure(figure, path)
    return path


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
