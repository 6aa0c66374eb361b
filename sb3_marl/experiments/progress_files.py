"""Writes ``progress.csv``, and reads it also after pandas or a spreadsheet has sorted it or saved it again."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from sb3_marl.utils.text import shortened
from sb3_marl.utils.typed_text import PASTED_CHARACTERS, decode_text

#: A row's numbers, by column. NaN marks a missing one.
Row = dict[str, float]
#: A column's cells as text, by the number of their line.
_Cells = dict[int, str]

_DELIMITERS = ",;\t|"
#: What pandas, R and spreadsheets write for a missing value.
_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}
_INFINITE = {"inf", "-inf"}
#: How numbers are written in the columns that do not get six significant digits.
_FORMATS = {"timesteps": ".0f", "seconds": ".2f"}


def _number_pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group_mark} ']\d{{3}})+|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:e[-+]?\d+)?", re.ASCII)


#: By the decimal mark. The other of the two marks may separate thousands.
_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def as_csv(columns: Collection[str], rows: Iterable[Row], with_header: bool = True) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, restval="nan", lineterminator="\n")
    if with_header:
        writer.writeheader()
    writer.writerows({name: format(value, _FORMATS.get(name, ".6g")) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def read_progress_file(path: Path, needed: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The columns of numbers, in the order of their timesteps. A missing file has none.

    :param needed: the columns that it must have, beside ``timesteps``.
    """
    try:
        text = decode_text(path.read_bytes()) if path.is_file() else ""
        if not text.strip():
            return {}
        cells = _read_cells(text.translate(PASTED_CHARACTERS))
        for column in needed:
            if column not in cells:
                raise ValueError(f"it has no column {column!r}. Give that column its name back")
        return _in_order(list(cells["timesteps"]), _read_numbers(cells))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}. Or move the file away, to go on without it.") from None


def _lines_from_header(text: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line, without a title above the header, blank lines and comments."""
    for delimiter in _DELIMITERS:  # The right one makes a cell of ``timesteps``.
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines: list[tuple[int, list[str]]] = []
        for cells in ([cell.strip() for cell in row] for row in reader):
            is_content = any(cells) and (not cells[0].startswith("#") or cells[0].lower() in _MISSING)
            if is_content and (lines or "timesteps" in map(str.lower, cells)):
                lines.append((reader.line_num, cells))
        if lines:
            return lines
    raise ValueError("no line names the column 'timesteps'. Put back the header that sb3-marl train wrote")


def _read_cells(text: str) -> dict[str, _Cells]:
    (_, header), *lines = _lines_from_header(text)
    lines = [(number, cells) for number, cells in lines if cells != header]
    if "timesteps" not in header:  # Otherwise the case is kept, as it may be that of an agent's id.
        header = [name.lower() for name in header]
    # pandas writes its index without a name, and calls it "Unnamed: 0" the next time.
    places = [place for place, name in enumerate(header) if name and not name.startswith("Unnamed: ")]
    columns = [header[place] for place in places]
    if len(set(columns)) < len(columns):
        repeated = next(name for name in columns if columns.count(name) > 1)
        raise ValueError(f"it has two columns called {shortened(repeated)!r}. Keep one")
    width = places[-1] + 1
    if lines and len(lines[-1][1]) < width and not text.endswith(("\n", "\r")):
        del lines[-1]  # A run is writing this line, or was killed while it did.

    for number, cells in lines:
        if len(cells) < width or any(cells[len(header) :]):
            raise ValueError(f"line {number} has {len(cells)} cells, for {len(header)} columns. Give it one for each")
    return {header[place]: {number: cells[place] for number, cells in lines} for place in places}


def _read_numbers(cells: Mapping[str, _Cells]) -> dict[str, np.ndarray]:
    """A cell such as 0.25 tells its column's decimal mark. A column without one, such as 1,600, follows the others."""
    readings = {column: _readings(column, texts) for column, texts in cells.items()}
    known_marks = [mark for mark in _NUMBERS if any(by_mark.keys() == {mark} for by_mark in readings.values())]
    numbers = {}
    for column, by_mark in readings.items():
        if len(by_mark) == 2 and len(known_marks) == 1:
            numbers[column] = by_mark[known_marks[0]]
        elif by_mark:
            numbers[column] = _only_meaning(cells[column], list(by_mark.values()))
    return numbers


def _readings(column: str, cells: _Cells) -> dict[str, np.ndarray]:
    """The column's numbers, for each decimal mark that all of its cells allow."""
    parsed = {mark: [_number(cell.lower(), mark) for cell in cells.values()] for mark in _NUMBERS}
    readings = {mark: np.array(numbers, float) for mark, numbers in parsed.items() if None not in numbers}
    # Any other column may be a user's notes.
    is_logged = column in ("timesteps", "seconds", "ep_rew_mean") or "/" in column
    if is_logged and not readings:
        line = list(cells)[max(numbers.index(None) for numbers in parsed.values())]
        raise ValueError(
            f"line {line} has {shortened(cells[line])!r} under {shortened(column)!r}, which is not a number like the "
            "others there. Write numbers as -1234.5, and leave the cell of a missing one empty"
        )
    return readings


def _only_meaning(cells: _Cells, readings: list[np.ndarray]) -> np.ndarray:
    for (line, cell), one, other in zip(cells.items(), readings[0], readings[-1], strict=True):
        if one != other and not math.isnan(one):
            raise ValueError(
                f"{cell!r} on line {line} could be {one:g} or {other:g}. Save all numbers with a decimal point, and "
                "without separators for thousands"
            )
    return readings[0]


def _number(cell: str, decimal_mark: str) -> float | None:
    if cell in _MISSING:
        return math.nan
    if cell in _INFINITE:
        return float(cell)
    if not _NUMBERS[decimal_mark].fullmatch(cell):
        return None
    without_groups = re.sub(rf"[^\de+{decimal_mark}-]", "", cell)
    return float(without_groups.replace(",", "."))


def _in_order(lines: list[int], columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Sort the rows by timesteps, and drop those that repeat another."""
    table = np.column_stack(list(columns.values()))
    first_rows: dict[float, int] = {}
    for row, (line, timesteps) in enumerate(zip(lines, columns["timesteps"].tolist(), strict=True)):
        if not (timesteps.is_integer() and timesteps >= 0):
            raise ValueError(f"line {line} has no whole number under 'timesteps'. Write one, or delete the line")
        first = first_rows.setdefault(timesteps, row)
        if not np.array_equal(table[row], table[first], equal_nan=True):
            raise ValueError(f"lines {lines[first]} and {line} differ, but both are for step {timesteps:.0f}. Keep one")
    order = [first_rows[timesteps] for timesteps in sorted(first_rows)]
    return {name: column[order] for name, column in columns.items()}
