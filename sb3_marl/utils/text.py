"""Plain-text tables. Internal."""

from collections.abc import Sequence
from numbers import Real
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Columns of numbers are aligned to the right, and fractions have two decimals."""
    numeric = [any(isinstance(row[column], Real) for row in rows) for column in range(len(header))]
    cells = [[_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in cells
    )


def printable(value: Any) -> str:
    """An id may hold line breaks or terminal codes, which must not reach the screen as such."""
    text = str(value)
    return text if text.isprintable() else repr(text)


def _text(cell: Any) -> str:
    return f"{cell:.2f}" if isinstance(cell, float) else "" if cell is None else printable(cell)
