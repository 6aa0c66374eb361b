"""Numbers the labels of a column of episodes or of agents, in an order that does not depend on that of the rows."""

import re
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from sb3_marl.datasets.tables.cells import AmbiguousDateError, Times, as_text, cell_error, is_numeric
from sb3_marl.datasets.tables.growing import GrowingArray
from sb3_marl.datasets.tables.sources import plain_name
from sb3_marl.spaces.roster import AgentID
from sb3_marl.utils.text import from_text_cell, natural_order


class Labels:
    """Reads the column chunk by chunk. It keeps a code for each row, and each label once."""

    def __init__(self) -> None:
        self._codes = GrowingArray(np.int32)
        self._code_of: dict[Any, int] = {}
        #: For each label, the row in which it first appears.
        self._first_rows: list[int] = []
        self._name = ""

    def add(self, column: pd.Series) -> None:
        self._name = column.name
        codes, labels = pd.factorize(column)
        known = np.fromiter(map(self._code_of.get, labels.tolist(), repeat(-1)), np.int32, len(labels))
        is_new = known < 0
        if is_new.any():
            known[is_new] = len(self._code_of) + np.arange(is_new.sum())
            self._code_of.update(zip(labels[is_new].tolist(), known[is_new].tolist(), strict=True))
            # Labels are numbered in the order in which they first appear.
            first_places = np.maximum.accumulate(codes).searchsorted(np.flatnonzero(is_new))
            self._first_rows += column.index[first_places].tolist()
        self._codes.append(known[codes])

    def as_episodes(self, times: Times) -> np.ndarray:
        """Each row's episode. Numbers and dates keep their order, and other labels are sorted by name."""
        labels = self._labels()
        try:
            if not _are_names(labels):
                times.add(labels)
                return self._row_codes(np.unique(times.finish(), return_inverse=True)[1])
        except AmbiguousDateError:
            raise
        except ValueError:
            pass  # Any text can name an episode.
        names = as_text(labels).tolist()
        return self._row_codes(_ranks(names, _sorted_names(names)))

    def as_agents(self, is_from_text: bool) -> tuple[np.ndarray, list[AgentID]]:
        """Each row's index into the agents' ids. In a text file, those are integers if all are written as such."""
        labels = self._labels()
        is_whole = is_numeric(labels) and (labels % 1 == 0).all()
        names = as_text(labels.astype(np.int64) if is_whole else labels).tolist()
        if is_from_text:
            names = [from_text_cell(name) for name in names]
        has_stray_codes = np.array([bool(re.search(r"[\x00-\x1f\x7f]", name)) for name in names])
        if has_stray_codes.any():  # They do not show, and would make a further agent of a few rows.
            raise cell_error(labels, has_stray_codes, ", which has a control character. Delete that")
        spelling_of: dict[str, str] = {}
        is_respelt = np.array([spelling_of.setdefault(plain_name(name), name) != name for name in names])
        if is_respelt.any():
            other = spelling_of[plain_name(names[is_respelt.argmax()])]
            raise cell_error(labels, is_respelt, f", and an earlier row {other!r}. Spell each agent in one way")
        agents = _sorted_names(names)
        may_be_integers = is_whole or is_from_text
        are_integers = may_be_integers and all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for name in agents)
        return self._row_codes(_ranks(names, agents)), [int(name) if are_integers else name for name in agents]

    def _labels(self) -> pd.Series:
        return pd.Series(list(self._code_of), self._first_rows, name=self._name)

    def _row_codes(self, rank_of_label: np.ndarray) -> np.ndarray:
        codes = self._codes.take()
        return np.asarray(rank_of_label.astype(np.min_scalar_type(rank_of_label.max()))[codes])


def _are_names(labels: pd.Series) -> bool:
    """Whether the first label only looks like a number: 1 beside 1a, 1.1 beside 1.10, or a very long id."""
    text = as_text(labels)
    numbers = pd.to_numeric(text, errors="coerce").astype(np.float64)
    return bool(pd.notna(numbers.iloc[0]) and (numbers.isna().any() or numbers.nunique() < text.nunique()))


def _sorted_names(names: list[str]) -> list[str]:
    """Each once. Case only decides between names that are otherwise equal."""
    return sorted(set(names), key=lambda name: (natural_order(name.casefold()), name))


def _ranks(names: list[str], ordered: list[str]) -> np.ndarray:
    rank_of = {name: rank for rank, name in enumerate(ordered)}
    return np.array([rank_of[name] for name in names])
