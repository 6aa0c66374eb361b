"""Draws learning curves."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_marl.experiments.curves import Curve
from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_choice, import_extra

_MOST_PANELS, _MOST_COLUMNS = 36, 3
_STYLES, _N_COLORS = ("-", "--", ":", "-."), 10


def draw(curves: Sequence[Curve], x_axis: str, output: str | Path) -> Path:
    """A panel for each env and part of its team. An algorithm and variant has one colour throughout."""
    path = Path(output) if Path(output).suffix else Path(f"{output}.png")
    check_choice("The plot's file type", kind := path.suffix[1:].lower(), ("png", "svg", "pdf"))
    panels = list(dict.fromkeys((curve.env, curve.agents) for curve in curves))
    if len(panels) > _MOST_PANELS:
        raise ValueError(f"That makes {len(panels)} panels, of {_MOST_PANELS} at most. Use --by team, or --env.")
    n_columns, n_rows = min(len(panels), _MOST_COLUMNS), math.ceil(len(panels) / _MOST_COLUMNS)
    figure = import_extra("matplotlib.figure", "plot", "Plotting").Figure(
        (1 + 4.2 * n_columns, 3.4 * n_rows), layout="constrained"
    )
    methods = list(dict.fromkeys((curve.algo, curve.variant) for curve in curves))
    for place, (env, agents) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, place, xlabel=x_axis, ylabel="return while exploring")
        axes.set_title(f"{env}: {agents}", parse_math=False, fontsize="medium")
        shown = [curve for curve in curves if (curve.env, curve.agents) == (env, agents)]
        lines = [_line(axes, curve, methods.index((curve.algo, curve.variant))) for curve in shown]
        for text, curve in zip(axes.legend(lines, ["."] * len(lines), fontsize="small").texts, shown, strict=True):
            runs = f" ({curve.n_runs} runs)" * (curve.n_runs > 1)
            text.set(text=f"{curve.algo} {curve.variant}".rstrip() + runs, parse_math=False)
        axes.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=100)
    return path


def _line(axes: Any, curve: Curve, number: int) -> Any:
    color, style = f"C{number % _N_COLORS}", _STYLES[number // _N_COLORS % len(_STYLES)]
    if curve.interval is not None:
        axes.fill_between(curve.x, *curve.interval, color=color, alpha=0.2, linewidth=0)
    return axes.plot(curve.x, curve.iqm, color=color, linestyle=style, marker="." if len(curve.x) == 1 else "")[0]
