"""Makes and writes matplotlib figures, without a window. Internal."""

from pathlib import Path
from typing import TYPE_CHECKING

from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_choice, import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_path(path: str | Path) -> Path:
    """The file to write: a PNG, unless the path names another type. Whatever would prevent drawing is refused."""
    path = Path(path) if Path(path).suffix else Path(f"{path}.png")
    check_choice("The plot's file type", _file_type(path), ("png", "svg", "pdf"))
    import_extra("matplotlib.figure", "plot", "Plotting")
    return path


def new_figure(width: float, height: float) -> "Figure":
    """:param width: in inches, as is ``height``."""
    return import_extra("matplotlib.figure", "plot", "Plotting").Figure((width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=_file_type(path), dpi=100)


def _file_type(path: Path) -> str:
    return path.suffix[1:].lower()
