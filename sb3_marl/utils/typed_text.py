"""What goes wrong in text that people type or paste, whether it is YAML, CSV or in Python's notation."""

import math
import re

import charset_normalizer

from sb3_marl.utils.text import shortened

#: Web pages and word processors put these characters in place of the plain ones.
PASTED_CHARACTERS = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{MINUS SIGN}": "-"})
#: Digits with commas and no spaces between them: the list in ``[64,64]``, or the number in ``[1,000, 5,000]``.
COMMA_RUN = re.compile(r"(?<![\d.])(?<![\d.],)[-+]?[\d.]++(?:,[\d.]++)+")
HOW_TO_WRITE_NUMBERS = "Write numbers without commas, as in 100_000 or 0.95"

#: UTF-8, then what Windows editors and shells write, in order of preference.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_ZERO_AFTER_COMMA = re.compile(r"(?<![\d.])(0|[1-9]\d*+),0\d")
_SPACED_ITEM_AFTER = re.compile(r", +[^\s#\])}]")


def decode_text(raw: bytes) -> str:
    return str(best_reading(raw))


def best_reading(raw: bytes) -> charset_normalizer.CharsetMatch:
    # The library ranks readings by how much they look like prose, which our files do not. So our order decides.
    readings = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not readings:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")
    return min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding))


def check_commas(text: str, position: int) -> None:
    """Refuse a number at this position that has commas in it, and would be read as several numbers."""
    run = COMMA_RUN.match(text, position)
    if run is None:
        return
    # In ``[1,500, 2,500]``, the commas with a space separate the items, so those without one probably do not.
    among_spaced_items = text.endswith((", ", ": "), 0, position) or _SPACED_ITEM_AFTER.match(text, run.end())
    if _ZERO_AFTER_COMMA.search(run[0]) or (among_spaced_items and _THOUSANDS.fullmatch(run[0])):
        raise ValueError(
            f"{shortened(run[0])} could be one number or several. {HOW_TO_WRITE_NUMBERS}, "
            "and lists with a space after each comma"
        )
