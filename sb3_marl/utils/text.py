"""Plain-text tables, and users' text made safe to show. Internal."""

import io
import re
import sys
from collections.abc import Sequence
from numbers import Real

from rich.console import Console
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

#: The most characters of an error message. It may quote a user's file, whose values can be of any length.
MAX_MESSAGE = 600
#: A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table. Columns of numbers are aligned to the right, and fractions have two decimals."""
    table = Table(box=None, pad_edge=False)
    for column, name in enumerate(header):
        is_numeric = any(isinstance(row[column], Real) for row in rows)
        table.add_column(_cell(name), justify="right" if is_numeric else "left")
    table.add_row(*(Rule(characters="-") for _ in header))
    for row in rows:
        table.add_row(*map(_cell, row))
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def printable(value: object) -> str:
    """Quote a text that holds line breaks or terminal codes, as an agent's id may, before it reaches the screen."""
    text = str(value)
    return text if text.isprintable() else repr(text)


def shortened(text: object, limit: int = 80) -> str:
    """Cut the middle out of a long text. A message names the cause at its start, and the fix at its end."""
    text = str(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def log_label(name: object, longest: int) -> str:
    """A name that is safe in a CSV header, a console table and a TensorBoard tag. Two names may give the same."""
    return re.sub(r"[^\w.-]", "_", str(name))[:longest]


def natural_order(text: object) -> list[tuple[int, str]]:
    """A sorting key that puts ``unit_2`` before ``unit_10``."""
    parts = re.split(r"([0-9]+)", str(text))  # The odd ones are the numbers, of which a longer one is larger.
    return [(len(part.lstrip("0")), part.lstrip("0")) if place % 2 else (0, part) for place, part in enumerate(parts)]


def as_text_cell(cell: object) -> object:
    """A cell for a CSV file. An apostrophe keeps a spreadsheet from running a text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def from_text_cell(cell: str) -> str:
    """The inverse of ``as_text_cell``."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _cell(value: object) -> Text:
    """As ``Text``, a user's brackets are not read as rich's markup."""
    if value is None:
        return Text()
    return Text(f"{value:.2f}" if isinstance(value, float) else printable(value))
