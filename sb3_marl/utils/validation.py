"""Checks on users' arguments, with messages that name the cause and the fix. Internal."""

import importlib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import psutil

from sb3_marl.utils.spelling import intended_name, most_alike_first

_MOST_LISTED = 12


def listing(names: Iterable[object]) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def suggest(given: object, known: Iterable[object]) -> str:
    """Return a sentence with the name that ``given`` misspells, or else with the known names."""
    names = list(dict.fromkeys(known))
    intended = intended_name(given, names)
    if intended is not None:
        return f"Did you mean {intended!r}?"
    return f"Choose from {listing(names if len(names) <= _MOST_LISTED else most_alike_first(given, names))}."


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def check_keys(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise TypeError(f"{owner} has no argument {key!r}. {suggest(key, known)}")


def without_sb3_defaults(given: Mapping[str, Any], **defaults: object) -> dict[str, Any]:
    """Drop SB3's arguments that we lack, if they ask for what we do anyway. Pasted settings often hold them."""
    for name, default in defaults.items():
        if given.get(name, default) != default:
            raise ValueError(f"SB3's {name}={given[name]!r} is not supported here. Leave it out, or pass {default!r}.")
    return {name: value for name, value in given.items() if name not in defaults}


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_subclass(name: str, value: object, base: type) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise ValueError(f"{name} must be a subclass of {base.__module__}.{base.__name__}, not {value!r}.")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int. Whole floats pass, because people write ``1e6``."""
    if isinstance(value, Integral | float) and not isinstance(value, bool):
        is_whole = isinstance(value, Integral) or value.is_integer()
        if is_whole and int(value) >= minimum:
            return int(value)
    raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_number(name: str, value: object, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> float:
    """Return ``value`` as a finite float within the bounds; ``above`` excludes the lower one."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    fits_low = number > low if above else number >= low
    if math.isfinite(number) and fits_low and number <= high:
        return number
    bounds = ""
    if math.isfinite(low):
        bounds += f" above {low:g}" if above else f" of at least {low:g}"
    if math.isfinite(high):
        bounds += f" and at most {high:g}"
    raise ValueError(f"{name} must be a finite number{bounds}, not {value!r}.")


def keyword_defaults(cls: type, below: type = object) -> dict[str, Any]:
    """Return the optional constructor arguments of ``cls``, with those that it passes on through ``**kwargs``.

    :param below: a base class to which nothing is passed on.
    """
    defaults: dict[str, Any] = {}
    for base in cls.__mro__[: cls.__mro__.index(below)]:
        constructor: Callable[..., None] | None = vars(base).get("__init__")
        if constructor is None:
            continue
        parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            if parameter.default is not parameter.empty and not parameter.name.startswith("_"):
                defaults.setdefault(parameter.name, parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{needed_by} needs {module}. Install it with: pip install 'sb3_marl[{extra}]'") from error


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def total_memory() -> int:
    """Return the bytes of memory on this machine, or in this container if that is less."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            limits.append(int(Path(file).read_text()))
        except (OSError, ValueError):
            continue
    return min(limits)


def format_bytes(n_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes / 1e3:.1f} kB"
