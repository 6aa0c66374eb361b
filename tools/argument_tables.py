"""Writes the manual's tables of arguments from the code: ``make tables``.

A page asks for a table with two comments, and whatever stands between them is replaced::

    <!-- arguments of sb3_marl.MATD3 beside sb3_marl.MADDPG -->
    <!-- end of arguments -->

``beside`` is optional. It leaves out the rows that are the same for that other class.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from sb3_marl.policies.encoders import Encoder
from sb3_marl.policies.options import PolicyOptions
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.schedules import DecayingRate
from sb3_marl.utils.settings import Setting, settings_table
from sb3_marl.utils.validation import keyword_defaults

DOCS = Path(__file__).parent.parent / "docs"
END = "<!-- end of arguments -->"
_MARKED_TABLE = re.compile(
    r"^(?P<start><!-- arguments of (?P<owner>[\w.]+)(?: beside (?P<other>[\w.]+))? -->)\n"
    rf"(?:\|.*\n|\n)*{END}$",
    re.MULTILINE,
)
_PARAM = re.compile(r"^:param (\w+): (.*(?:\n +.*)*)", re.MULTILINE)


class Argument(NamedTuple):
    default: object
    description: str


def arguments_of(owner: Callable) -> dict[str, Argument]:
    """A class's table of settings, or else the optional arguments of a class or function."""
    if not isinstance(owner, type):
        return _with_descriptions(owner.__kwdefaults__, [owner])
    if issubclass(owner, PolicyOptions | Encoder):
        return _as_arguments(owner.options() if issubclass(owner, PolicyOptions) else settings_table(owner))
    if not issubclass(owner, MultiAgentAlgorithm):
        return _with_descriptions(keyword_defaults(owner), owner.__mro__)
    arguments = _as_arguments(settings_table(owner))
    if owner.default_policy_kwargs:
        arguments["policy_kwargs"] = arguments["policy_kwargs"]._replace(default=owner.default_policy_kwargs)
    return arguments


def as_code(value: object) -> str:
    """A default as a user would type it."""
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, int) and value >= 10_000:
        return f"{value:_}"
    return repr(value).replace("'", '"')


def table(owner: Callable, other: Callable | None = None) -> str:
    told_elsewhere = {} if other is None else arguments_of(other)
    lines = ["| Argument | Default | Meaning |", "|---|---|---|"]
    for name, argument in arguments_of(owner).items():
        told = told_elsewhere.get(name)
        # A decaying rate equals the plain number that it starts from.
        if told is None or argument != told or type(argument.default) is not type(told.default):
            default = f"`{as_code(argument.default)}`"
            if isinstance(argument.default, DecayingRate):
                default += f", [halved](defaults.md#rates-that-decay) after {argument.default.halved_after:,} updates"
            cells = [f"`{name}`", default, argument.description]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def with_fresh_tables(page: str) -> str:
    def rewritten(match: re.Match[str]) -> str:
        other = None if match["other"] is None else resolve_name(match["other"])
        return f"{match['start']}\n\n{table(resolve_name(match['owner']), other)}\n\n{END}"

    fresh_page, n_tables = _MARKED_TABLE.subn(rewritten, page)
    if n_tables != len(re.findall("(?m)^<!-- arguments", page)):
        raise ValueError(f"Each '<!-- arguments of NAME -->' must be followed by '{END}', with only a table between.")
    return fresh_page


def _as_arguments(settings: Mapping[str, Setting]) -> dict[str, Argument]:
    return {name: Argument(entry.default, entry.description) for name, entry in settings.items()}


def _with_descriptions(defaults: Mapping[str, object], documented: Sequence[Callable]) -> dict[str, Argument]:
    """Each description comes from the first of ``documented`` whose docstring has a ``:param`` line for it."""
    descriptions: dict[str, str] = {}
    for owner in documented:
        for name, text in _PARAM.findall(inspect.cleandoc(owner.__doc__ or "")):
            sentence = " ".join(text.split()).replace("``", "`")
            descriptions.setdefault(name, sentence[0].upper() + sentence[1:])
    missing = [name for name in defaults if name not in descriptions]
    if missing:
        raise ValueError(f"{documented[0].__name__} does not describe {missing}. Add ':param' lines to its docstring.")
    return {name: Argument(default, descriptions[name]) for name, default in defaults.items()}


def main() -> None:
    for path in sorted(DOCS.rglob("*.md")):
        page = path.read_text("utf-8")
        fresh_page = with_fresh_tables(page)
        if fresh_page != page:
            path.write_text(fresh_page, "utf-8")
            print(f"Rewrote the tables of {path.relative_to(DOCS.parent)}")


if __name__ == "__main__":
    main()
