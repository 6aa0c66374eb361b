"""Turns a chunk of one column into numbers. A column is a Series with the table's row numbers, under its own name."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import product
from numbers import Real

import numpy as np
import pandas as pd

from sb3_marl.datasets.tables.growing import GrowingArray
from sb3_marl.utils.text import shortened

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_OTHER_MARK = {".": ",", ",": "."}
_DAYS = [
    *(mark.join(order) for mark in "/.-" for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%d", "%m", "%y"))),
    *(mark.join(order) for mark in "/.-" for order in (("%m", "%d", "%Y"), ("%m", "%d", "%y"))),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y", ""),
]
_TIMES = ["", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]


class AmbiguousDateError(ValueError):
    """The day and the month of a date could change places."""


def cell_error(column: pd.Series, is_bad: np.ndarray | pd.Series, problem: str) -> ValueError:
    """About the first bad cell."""
    place = int(np.argmax(is_bad))
    value = column.iloc[place]
    content = "is empty" if pd.isna(value) is True else f"holds {shortened(value)!r}"
    return ValueError(f"row {column.index[place]}, column {column.name!r} {content}{problem}")


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def as_text(column: pd.Series) -> pd.Series:
    """Without the spaces around each cell. A blank one is missing."""
    text = column.astype("string").str.strip()
    return text.mask(text == "")


def _are_numbers(column: pd.Series) -> pd.Series:
    """For a column of any objects, as pandas makes of numbers with a text among them."""
    return column.map(lambda cell: isinstance(cell, Real) and not pd.isna(cell)).astype(bool)


def _with_plain_spaces(text: pd.Series) -> pd.Series:
    return text.str.replace("\N{NO-BREAK SPACE}", " ").str.replace("\N{NARROW NO-BREAK SPACE}", " ")


def _grouped(mark: str) -> str:
    """The pattern of a number whose thousands are set apart by this mark, or by spaces or apostrophes."""
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{mark} ']\d{{3}})+(?:[{_OTHER_MARK[mark]}]\d*)?"


def decimal_mark(columns: Iterable[pd.Series], separator: str | None) -> str | None:
    """The mark that these cells show to be the decimal one, or None. ``1,234`` shows nothing, and ``0,234`` does."""
    columns = [column.mask(_are_numbers(column)) if column.dtype == object else column for column in columns]
    texts = [_with_plain_spaces(as_text(column).dropna()) for column in columns if not is_numeric(column)]
    for mark in ",.":
        pattern = rf"[-+]?[\d{_OTHER_MARK[mark]} ']*[{mark}]\d+(?:[eE][-+]?\d+)?"
        if any((text.str.fullmatch(pattern) & ~text.str.fullmatch(_grouped(mark))).any() for text in texts):
            return mark
    # Semicolons go with decimal commas, where a point may set thousands apart.
    for text in texts if separator == ";" else ():
        _refuse_ambiguous(text, ".")
    return None


def _refuse_ambiguous(text: pd.Series, mark: str) -> None:
    is_ambiguous = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}").fillna(False).to_numpy(bool)
    if is_ambiguous.any():
        problem = ", which is ambiguous: that mark may set decimals or thousands apart. Pass decimal='.' or decimal=','"
        raise cell_error(text, is_ambiguous, problem)


def numbers_in(column: pd.Series, decimal: str | None) -> np.ndarray:
    """float64, with NaN for an empty cell. True and yes are 1."""
    if is_numeric(column):
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    if column.dtype == object and _are_numbers(column).any():  # Those have no marks to be read.
        is_number = _are_numbers(column)
        read = numbers_in(column.mask(is_number), decimal)
        return np.where(is_number, column.where(is_number).to_numpy(np.float64), read)
    text = as_text(column)
    plain = _with_plain_spaces(text).str.replace("\N{MINUS SIGN}", "-").str.lower().replace(_WORDS)
    if decimal is None:
        _refuse_ambiguous(text, ",")
    thousands = _OTHER_MARK[decimal or "."]
    is_grouped = plain.str.fullmatch(_grouped(thousands)).fillna(False)
    plain = plain.mask(is_grouped, plain.str.replace(rf"[^-+\d{decimal or '.'}]", "", regex=True))
    plain = plain.mask(plain.str.contains(thousands, regex=False).fillna(False)).str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_bad = np.isnan(numbers) & text.notna().to_numpy()
    if is_bad.any():
        raise cell_error(text, is_bad, f", which is not a number. {_how_to_mend(text[is_bad].iloc[0], thousands)}")
    return np.asarray(numbers)


def _how_to_mend(cell: str, thousands: str) -> str:
    if cell.startswith("["):
        return "Give each number of a list a column of its own"
    if re.fullmatch(rf"[-+]?\d*[{thousands}]\d+", cell):
        return f"Use one decimal mark throughout. If that is {thousands!r}, pass decimal={thousands!r}"
    return "Write a plain number there"


class Times:
    """Reads a column of numbers, dates or times, chunk by chunk, as numbers that keep their order.

    A date may have several readings, as 01/02/2024 does. All are followed, until a later cell rules them out.
    """

    def __init__(self, decimal: str | None, date_format: str | None) -> None:
        self._decimal = decimal
        self._date_format = date_format
        #: The times so far, under each format that they allow. The format of numbers is None.
        self._readings: dict[str | None, GrowingArray] = {}
        self._ambiguity: ValueError | None = None

    def add(self, column: pd.Series) -> None:
        """:param column: without empty cells."""
        if column.dtype.kind in "mM":
            self._readings.setdefault(None, GrowingArray(np.float64)).append(_microseconds(column))
            return
        if not self._readings:
            self._readings = {own: GrowingArray(np.float64) for own in self._formats_of(column)}
        if None in self._readings:
            self._readings[None].append(numbers_in(column, self._decimal))
            return

        text = as_text(column)
        read = {
            own: _microseconds(pd.to_datetime(text, format=own, errors="coerce", utc=True)) for own in self._readings
        }
        fitting = {own: times for own, times in read.items() if not np.isnan(times).any()}
        if not fitting:
            is_bad = max((np.isnan(times) for times in read.values()), key=np.argmax)
            raise cell_error(text, is_bad, ", which is not a date like those above it. Write them all in one format")
        self._readings = {own: self._readings[own] for own in fitting}
        for own, times in fitting.items():
            self._readings[own].append(times)
        first, *others = fitting.values()
        if others and self._ambiguity is None and (first != others[0]).any():
            formats = " or ".join(f"date_format={own!r}" for own in fitting)
            problem = f", which is ambiguous: either the day or the month may come first. Pass {formats}"
            self._ambiguity = cell_error(text, first != others[0], problem)

    @property
    def has_no_dates(self) -> bool:
        """Whether the cells are times of day alone."""
        return any(own and own.startswith(("%H", "%I")) and "%d" not in own for own in self._readings)

    def finish(self) -> np.ndarray:
        if len(self._readings) > 1 and self._ambiguity is not None:
            raise AmbiguousDateError(str(self._ambiguity))
        _, times = self._readings.popitem()
        self._readings.clear()
        return times.take()

    def _formats_of(self, column: pd.Series) -> list[str | None]:
        """Those that fit the first cell."""
        if is_numeric(column) and not self._date_format:
            return [None]
        cell = as_text(column.iloc[:1]).iloc[0]
        candidates = (f"{day} {time}".strip() for day, time in product(_DAYS, _TIMES))
        if self._date_format and _has_format(cell, self._date_format):
            return [self._date_format]
        if re.match(r"\d{4}-\d\d-\d\d", cell):
            return ["ISO8601"]
        formats: list[str | None] = [own for own in candidates if _has_format(cell, own)]
        if not formats and not re.fullmatch(r"[-+]?[\d., ']+([eE][-+]?\d+)?", cell):
            problem = ", which is neither a number nor a date in a known format. For a date, pass its date_format"
            raise cell_error(column, np.ones(1, bool), problem)
        return formats or [None]


def _has_format(cell: str, date_format: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.strptime(cell, date_format))
    return False


def _microseconds(times: pd.Series) -> np.ndarray:
    """float64 holds them exactly, for dates from 1685 to 2255."""
    return np.where(times.isna(), np.nan, times.dt.as_unit("us").array.asi8)
