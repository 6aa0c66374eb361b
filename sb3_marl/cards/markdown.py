"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from sb3_marl.utils.text import printable


def code(text: object) -> str:
    """A code span. Nothing in one is a link, HTML or markup."""
    line = printable(text)
    ticks = _more_backticks_than(line, 1)
    padding = " " if "`" in line or not line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def code_block(language: str, text: str) -> str:
    fence = _more_backticks_than(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """:param rows: cells of Markdown. A bar would end its cell even within a code span, so it is escaped."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _more_backticks_than(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
