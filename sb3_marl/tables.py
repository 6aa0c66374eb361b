"""Plain-text tables. Internal."""

from collections.abc import Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]], numbers: bool = False) -> str:
    """:param numbers: align all columns but the first to the right."""
    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.rjust(width) if numbers and column else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def _printable(value: Any) -> str:
    """An id may hold line breaks or terminal codes, which must not reach the screen as such."""
    text = str(value)
    return text if text.isprintable() else repr(text)
