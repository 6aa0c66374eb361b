"""What goes wrong in text that people type or paste, whether it is YAML or in Python's notation."""

import re

#: Web pages and word processors put these characters in place of the plain ones.
PASTED_CHARACTERS = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{MINUS SIGN}": "-"})
#: Digits with commas and no spaces between them: the list in ``[64,64]``, or the number in ``[1,000, 5,000]``.
COMMA_RUN = re.compile(r"(?<![\d.])(?<![\d.],)[-+]?[\d.]++(?:,[\d.]++)+")
HOW_TO_WRITE_NUMBERS = "Write numbers without commas, as in 100_000 or 0.95"

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_ZERO_AFTER_COMMA = re.compile(r"(?<![\d.])(0|[1-9]\d*+),0\d")
_SPACED_ITEM_AFTER = re.compile(r", +[^\s#\])}]")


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


def shortened(text: object, limit: int = 80) -> str:
    """Cut the middle out of a long text. A message names the cause at its start, and the fix at its end."""
    text = str(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
