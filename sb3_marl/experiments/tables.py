"""Results as rows: printed, or written as CSV or JSON."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_marl.utils.files import write_file
from sb3_marl.utils.text import as_text_cell, format_table


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Any]]
    #: What the numbers mean, for the screen.
    note: str = ""

    def __str__(self) -> str:
        """The table without its empty columns, and the note."""
        if not self.rows:
            return self.note
        shown = [place for place in range(len(self.header)) if any(row[place] not in ("", None) for row in self.rows)]
        header = [self.header[place] for place in shown]
        rows = [[row[place] for place in shown] for row in self.rows]
        return f"{format_table(header, rows)}\n{self.note}".rstrip()

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]

    def write_csv(self, path: str | Path) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([as_text_cell(cell) for cell in row] for row in (self.header, *self.rows))
        write_file(path, text.getvalue())

    def write_json(self, path: str | Path, **details: Any) -> None:
        write_file(path, json.dumps({"table": self.records(), **details}, indent=1))
