"""Draws the learning curves of ``sb3-marl plot``."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from sb3_marl.experiments.baselines import RANDOM_NAME
from sb3_marl.experiments.curves import EVALUATION, TRAINING, Curve
from sb3_marl.utils.figures import Line, new_figure, save_figure

_MOST_PANELS = 36
_MOST_COLUMNS = 3
_N_COLOURS = 10
_LABEL_WIDTH = 48
_INCHES_PER_LABEL_LINE = 0.18
_LINE_STYLES = ("-", "--", ":", "-.")
_RULE_COLOURS = ("black", "darkmagenta", "darkgoldenrod", "teal")
_BASELINE_STYLES: tuple[str | tuple[int, tuple[int, int]], ...] = ("--", ":", "-.", (0, (8, 2)))
_Y_LABELS = {TRAINING: "return while exploring", EVALUATION: "return in evaluation"}


def check_panels(curves: Sequence[Curve]) -> None:
    n_panels = len({curve.panel for curve in curves if curve.panel.phase == TRAINING})
    if n_panels > _MOST_PANELS:
        raise ValueError(f"That makes {n_panels} panels, of {_MOST_PANELS} at most. Use --by team, or --env.")


def draw(curves: Sequence[Curve], baselines: Sequence[Curve], x_axis: str, path: Path) -> None:
    """:param baselines: curves of one point, which are drawn as horizontal lines."""
    panels = list(dict.fromkeys(curve.panel for curve in curves))
    n_columns = min(len(panels), _MOST_COLUMNS)
    n_rows = math.ceil(len(panels) / _MOST_COLUMNS)
    figure = new_figure(1 + 4.2 * n_columns, 3.4 * n_rows)
    legend_height = 0
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place, xlabel=x_axis, ylabel=_Y_LABELS[panel.phase])
        axes.set_title(f"{panel.env}: {panel.agents}", parse_math=False, fontsize="medium")
        lines = [_line(curve, curves) for curve in curves if curve.panel == panel]
        lines += [_horizontal_line(baseline, baselines) for baseline in baselines if baseline.panel == panel]
        legend_height = max(legend_height, _draw_with_legend(axes, lines))
        axes.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    figure.set_figheight(figure.get_figheight() + n_rows * legend_height * _INCHES_PER_LABEL_LINE)
    save_figure(figure, path)


def _draw_with_legend(axes: Axes, lines: list[Line]) -> int:
    """The legend goes below the panel, where it hides no line. Returns its number of text lines."""
    handles = [line.draw(axes) for line in lines]
    labels = [textwrap.fill(line.label, _LABEL_WIDTH) for line in lines]
    # The labels are set afterwards, since matplotlib hides one that starts with "_", and reads "$" as maths.
    legend = axes.legend(
        handles, ["."] * len(lines), fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.18), frameon=False
    )
    for text, label in zip(legend.texts, labels, strict=True):
        text.set(text=label, parse_math=False)
    return sum(label.count("\n") + 1 for label in labels)


def _line(curve: Curve, curves: Sequence[Curve]) -> Line:
    """An algorithm and variant has one colour in all panels."""
    number = list(dict.fromkeys(other.name for other in curves)).index(curve.name)
    style = _LINE_STYLES[number // _N_COLOURS % len(_LINE_STYLES)]
    label = f"{curve.name} ({curve.n_runs} runs)" if curve.n_runs > 1 else curve.name
    return Line(label, curve.x, curve.iqm, f"C{number % _N_COLOURS}", style, curve.interval)


def _horizontal_line(baseline: Curve, baselines: Sequence[Curve]) -> Line:
    """The colour tells the baseline, and the dashes tell the env's arguments."""
    rules = list(dict.fromkeys(other.algo for other in baselines if other.algo != RANDOM_NAME))
    variants = list(dict.fromkeys(other.variant for other in baselines if other.panel.env == baseline.panel.env))
    colour = "gray" if baseline.algo == RANDOM_NAME else _RULE_COLOURS[rules.index(baseline.algo) % len(_RULE_COLOURS)]
    style = _BASELINE_STYLES[variants.index(baseline.variant) % len(_BASELINE_STYLES)]
    return Line(baseline.name, None, baseline.iqm, colour, style)
