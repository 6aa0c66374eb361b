"""Opens a table, finds the columns that were asked for, and reads them a chunk of rows at a time."""

import csv
import gzip
import io
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import pandas as pd

from sb3_marl.utils.text import natural_order, shortened
from sb3_marl.utils.typed_text import best_reading
from sb3_marl.utils.validation import import_extra, suggest

CELLS_PER_CHUNK = 2**19
#: The header must lie within a file's first bytes and lines.
_HEAD_BYTES = 2**20
_HEAD_LINES = 100
_SEPARATORS = ",;\t|"
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", ".npz", ".pkl", ".pickle", ".zip"}


def plain_name(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_]+", "_", str(name).strip().casefold())


class Source(ABC):
    """A chunk is a DataFrame whose columns are labelled by their positions, and whose index holds the rows' numbers."""

    header: list[str]
    #: What separates the cells of a text file.
    separator: str | None = None

    @abstractmethod
    def chunks(self, columns: Sequence[int], as_text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        """:param as_text: the columns that a text file must not read as numbers."""

    @property
    def rows_per_chunk(self) -> int:
        return max(CELLS_PER_CHUNK // max(len(self.header), 1), 1)

    def matching(self, name: str) -> list[int]:
        """The columns with this name, or else those that it matches as a pattern."""
        exact = [column for column, own in enumerate(self.header) if own == name]
        columns = exact or _matches(name, self.header)
        names = {column: plain_name(self.header[column]) for column in columns}
        # Numbered columns have an order of their own, which holds in every export.
        are_numbered = len({re.sub(r"\d+", "0", own) for own in names.values()}) == 1
        return sorted(columns, key=lambda column: natural_order(names[column])) if are_numbered else columns

    def find(self, name: str, argument: str) -> list[int]:
        columns = self.matching(name)
        if not columns:
            for_none = f" If the table has a single {argument}, pass None." if argument in ("episode", "agent") else ""
            hint = suggest(name, filter(None, self.header))
            raise ValueError(f"it has no column {name!r} for {argument}. {hint}{for_none}")
        names = [plain_name(self.header[column]) for column in columns]
        if len(set(names)) < len(names):
            raise ValueError(f"it has several columns of one name for {argument}={name!r}. Rename all but one")
        return columns


def _matches(name: str, header: Sequence[str]) -> list[int]:
    wanted = plain_name(name)
    names = [plain_name(own) for own in header]
    equal = [column for column, own in enumerate(names) if own == wanted]
    pattern = wanted.replace("[", "[[]")  # Brackets are for units, as in "power [kW]".
    return equal or [column for column, own in enumerate(names) if own and fnmatchcase(own, pattern)]


class Frame(Source):
    """Its rows count from 0, as in ``iloc``."""

    def __init__(self, frame: pd.DataFrame) -> None:
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self._frame = frame.reset_index(levels) if levels else frame
        self.header = [str(name) for name in self._frame.columns]

    def chunks(self, columns: Sequence[int], as_text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        for first in range(0, len(self._frame), self.rows_per_chunk):
            chunk = self._frame.iloc[first : first + self.rows_per_chunk].iloc[:, list(columns)]
            yield _labelled(chunk, columns, first)


class ParquetFile(Source):
    """Its rows count from 0."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parquet = import_extra("pyarrow.parquet", "tables", "A Parquet file")
        with path.open("rb") as file:
            self.header = self._parquet.read_schema(file).names

    def chunks(self, columns: Sequence[int], as_text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        names = [self.header[column] for column in columns]
        first = 0
        with self._path.open("rb") as file:
            for batch in self._parquet.ParquetFile(file).iter_batches(self.rows_per_chunk, columns=names):
                yield _labelled(batch.to_pandas(ignore_metadata=True)[names], columns, first)
                first += len(batch)


def _labelled(chunk: pd.DataFrame, columns: Sequence[int], first_row: int) -> pd.DataFrame:
    return chunk.set_axis(list(columns), axis=1).set_axis(pd.RangeIndex(first_row, first_row + len(chunk)))


class TextFile(Source):
    """Its rows count as in a spreadsheet, from 1 for the file's first line.

    :param wanted: the header is the first line that has the most of these names, and the separator what splits it so.
    """

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self._path = path
        with self._open() as file:
            head = sample = file.read(_HEAD_BYTES)
            # Plain ASCII does not tell the encoding, and the first accent may come late.
            while sample.isascii() and (block := file.read(_HEAD_BYTES)):
                sample = block
        if len(sample) == _HEAD_BYTES:
            sample = sample[: sample.rfind(b"\n")]  # The last character may be cut in two.
        encoding = best_reading(sample).encoding
        self._encoding = "utf-8-sig" if encoding == "utf_8" else encoding
        lines = io.StringIO(head.decode(self._encoding, "ignore"), newline=None).readlines()[:_HEAD_LINES]
        if not lines:
            raise ValueError("it is empty")
        candidates = [
            (number, separator, [cell.strip() for cell in _cells(line, separator)])
            for number, line in enumerate(lines, 1)
            for separator in _SEPARATORS
        ]

        def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
            cells = candidate[2]
            names = set(map(plain_name, cells))
            n_found = sum(plain_name(name) in names or ("*" in name and bool(_matches(name, cells))) for name in wanted)
            return n_found, len(cells) > 1

        self._header_line, self.separator, self.header = max(candidates, key=fit)

    def chunks(self, columns: Sequence[int], as_text: Collection[int], decimal: str = ".") -> Iterator[pd.DataFrame]:
        spare = len(self.header)  # A cell in this column shows that a row has too many.
        with io.TextIOWrapper(self._open(), self._encoding, newline=None) as file:
            for _ in range(self._header_line):
                file.readline()
            reader = pd.read_csv(
                file,
                sep=self.separator,
                decimal=decimal,
                header=None,
                names=range(spare + 1),
                index_col=False,
                dtype=dict.fromkeys([*as_text, spare], str),
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=self.separator != "\t",
                chunksize=self.rows_per_chunk,
                low_memory=False,
            )
            while (chunk := self._next_chunk(reader)) is not None:
                chunk.index += self._header_line + 1
                overflow = chunk[spare].dropna()
                if len(overflow):
                    raise self._too_many_cells(overflow.index[0])
                yield chunk[list(columns)]

    def _next_chunk(self, reader: Iterator[pd.DataFrame]) -> pd.DataFrame | None:
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):  # The spare column tells.
                return next(reader, None)
        except UnicodeDecodeError:
            raise ValueError("it is not text in one encoding. Save it as UTF-8") from None
        except pd.errors.ParserError as error:
            line = re.search(r"fields in line (\d+)", str(error))
            if line is None:
                raise ValueError(f"{shortened(error, 200).strip()}. Look for a quote that is not closed") from None
            raise self._too_many_cells(int(line[1]) + self._header_line) from None

    def _too_many_cells(self, row: int) -> ValueError:
        return ValueError(
            f"row {row} has more cells than the header's {len(self.header)}. Put quotes around a cell that holds "
            f"{self.separator!r}, or save the table with another separator"
        )

    def _open(self) -> IO[bytes]:
        return gzip.open(self._path) if self._path.suffix.lower() == ".gz" else self._path.open("rb")  # type: ignore[return-value]


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error:
        return []


def open_table(table: Any, wanted: Sequence[str]) -> Source:
    if isinstance(table, pd.DataFrame):
        return Frame(table)
    if not isinstance(table, str | os.PathLike):
        raise ValueError(f"it is a {type(table).__name__}. Pass a pandas DataFrame, or a CSV or Parquet file's path")
    path = Path(table).expanduser()
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError("it is neither CSV nor Parquet. Save it as one of those, or pass it as a DataFrame")
    return ParquetFile(path) if suffix in (".parquet", ".pq") else TextFile(path, wanted)
