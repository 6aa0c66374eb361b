"""Line charts as inline SVG. Titles and labels may be users' text, and are escaped here."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

#: Okabe and Ito's colours, which readers with a colour weakness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#777777"
BLACK = "#1c1c1c"

_WIDTH = 360
_HEIGHT = 200
_LEFT = 52
_RIGHT = _WIDTH - 18
_TOP = 8
_BOTTOM = _HEIGHT - 22
_MOST_DOTTED_POINTS = 25
#: The difference of two such numbers is still finite.
_LARGEST = 1e300


class Line(NamedTuple):
    label: str
    x: np.ndarray
    y: np.ndarray
    colour: str = COLOURS[0]
    is_dashed: bool = False
    #: The half-width of a band around the line.
    error: np.ndarray | None = None

    def known_part(self) -> "Line":
        known = (np.abs(self.y) < _LARGEST) & (np.abs(self.x) < _LARGEST)
        return self._replace(x=self.x[known], y=self.y[known], error=None if self.error is None else self.error[known])

    def band(self) -> tuple[np.ndarray, np.ndarray]:
        error = 0 if self.error is None else np.where(self.error < _LARGEST, self.error, 0)
        return self.y - error, self.y + error


class _Axis(NamedTuple):
    """Maps the values from ``low`` to ``high`` to the pixels from ``first`` to ``last``."""

    low: float
    high: float
    first: float
    last: float

    def pixels(self, values: np.ndarray) -> np.ndarray:
        return self.first + (values - self.low) / (self.high - self.low) * (self.last - self.first)

    def ticks(self) -> np.ndarray:
        """Up to six round values."""
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)


def chart(title: str, lines: Sequence[Line], last_timestep: float, y_range: Sequence[float] = ()) -> str:
    """A ``<figure>``, or an empty text if no line has a point.

    :param y_range: values that the vertical axis must include.
    """
    lines = [line for line in map(Line.known_part, lines) if len(line.x)]
    if not lines:
        return ""
    values = np.concatenate([y_range, *(edge for line in lines for edge in line.band())])
    low = float(values.min())
    high = float(values.max())
    is_flat = high - low <= max(1e-6 * abs(high), 1 / _LARGEST)
    padding = (0.1 * abs(high) + 1 / _LARGEST if high else 1.0) if is_flat else 0.04 * (high - low)
    x_axis = _Axis(0, max(last_timestep, 1), _LEFT, _RIGHT)
    y_axis = _Axis(low - padding, high + padding, _BOTTOM, _TOP)
    drawing = _grid(x_axis, y_axis) + "".join(_drawn(line, x_axis, y_axis) for line in lines)
    legend = " ".join(_legend_entry(line) for line in lines if line.label)
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{drawing}</svg>'
        f'<p class="legend">{legend}</p></figure>'
    )


def _grid(x_axis: _Axis, y_axis: _Axis) -> str:
    parts = []
    y_ticks = y_axis.ticks()
    for tick, y in zip(y_ticks, y_axis.pixels(y_ticks), strict=True):
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y + 3.5:.1f}" text-anchor="end">{_short(tick)}</text>')
    x_ticks = x_axis.ticks()
    for tick, x in zip(x_ticks, x_axis.pixels(x_ticks), strict=True):
        parts.append(f'<path d="M{x:.1f} {_BOTTOM}v4" stroke="{GREY}"/>')
        parts.append(f'<text x="{x:.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{_short(tick)}</text>')
    return "".join(parts) + f'<path d="M{_LEFT} {_BOTTOM}H{_RIGHT}" stroke="{GREY}"/>'


def _drawn(line: Line, x_axis: _Axis, y_axis: _Axis) -> str:
    xs = x_axis.pixels(line.x)
    ys = y_axis.pixels(line.y)
    parts = []
    if line.error is not None:
        lower, upper = map(y_axis.pixels, line.band())
        outline = f"{_points(xs, lower)} {_points(xs[::-1], upper[::-1])}"
        parts.append(f'<polygon points="{outline}" fill="{line.colour}" opacity="0.18"/>')
    dashes = ' stroke-dasharray="5 4"' if line.is_dashed else ""
    parts.append(f'<polyline points="{_points(xs, ys)}" stroke="{line.colour}"{dashes}/>')
    if len(xs) <= _MOST_DOTTED_POINTS and not line.is_dashed:
        parts += [
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{line.colour}"/>' for x, y in zip(xs, ys, strict=True)
        ]
    return "".join(parts)


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _legend_entry(line: Line) -> str:
    style = "dashed" if line.is_dashed else "solid"
    return f'<span><i style="border-top: 2px {style} {line.colour}"></i>{escape(line.label)}</span>'


def _short(number: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if unit <= abs(number) < 1000 * unit:
            return f"{number / unit:.6g}{suffix}"
    return f"{number:.6g}"
