"""Plain-text tables, and users' text made safe to show. Internal."""

import re
from collections.abc import Sequence
from numbers import Real


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table. Columns of numbers are aligned to the right, and fractions have two decimals."""
    is_numeric = [any(isinstance(row[column], Real) for row in rows) for column in range(len(header))]
    table = [[_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = []
    for row in table:
        columns = zip(row, widths, is_numeric, strict=True)
        cells = [cell.rjust(width) if numeric else cell.ljust(width) for cell, width, numeric in columns]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def printable(value: object) -> str:
    """Quote a text that holds line breaks or terminal codes, as an agent's id may, before it reaches the screen."""
    text = str(value)
    return text if text.isprintable() else repr(text)


def log_label(name: object, longest: int) -> str:
    """A name that is safe in a CSV header, a console table and a TensorBoard tag. Two names may give the same."""
    return re.sub(r"[^\w.-]", "_", str(name))[:longest]


def _text(cell: object) -> str:
    if cell is None:
        return ""
    return f"{cell:.2f}" if isinstance(cell, float) else printable(cell)
