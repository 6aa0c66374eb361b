"""Makes and writes matplotlib figures, without a window. Internal."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_choice


class Line(NamedTuple):
    #: For a legend. It may be a user's text, so ``draw`` does not hand it to matplotlib.
    label: str
    #: None for a horizontal line, which has one value in ``y``.
    x: np.ndarray | None
    y: np.ndarray
    colour: str
    style: str | tuple[int, tuple[int, int]] = "-"
    #: ``[2, points]``: the lower and upper edge of a band around the line.
    band: np.ndarray | None = None

    def draw(self, axes: Axes, most_markers: int = 1) -> Line2D:
        """:param most_markers: a line with no more points than this shows each as a dot."""
        if self.x is None:
            if self.band is not None:
                axes.axhspan(*self.band.ravel(), color=self.colour, alpha=0.2, linewidth=0)
            return axes.axhline(self.y.item(), color=self.colour, linestyle=self.style, linewidth=1.2)
        if self.band is not None:
            axes.fill_between(self.x, *self.band, color=self.colour, alpha=0.2, linewidth=0)
        marker = "." if len(self.x) <= most_markers else ""
        return axes.plot(self.x, self.y, color=self.colour, linestyle=self.style, marker=marker)[0]


def figure_path(path: str | Path) -> Path:
    """The file to write: a PNG, unless the path names another type that can be written."""
    path = Path(path) if Path(path).suffix else Path(f"{path}.png")
    check_choice("The plot's file type", path.suffix[1:].lower(), ("png", "svg", "pdf"))
    return path


def new_figure(width: float, height: float) -> Figure:
    """:param width: in inches, as is ``height``."""
    return Figure((width, height), layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
