"""A class's table of settings. An algorithm's signature, checks, checkpoints and docs all come from there.

A class declares a setting in its body. A subclass inherits it, and may give it another default::

    class MADDPG(OffPolicyLearner):
        policy_delay: int = setting(1, "Critic updates per actor update.", count())

    class MATD3(MADDPG):
        policy_delay = 2
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sb3_marl.utils.schedules import storable_schedule
from sb3_marl.utils.validation import check_choice, check_count, check_flag, check_number

#: Gets a setting's name and value. It returns the value in its plain form, or raises a ``ValueError``.
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Setting:
    default: object
    description: str
    check: Check | None
    #: The part that is built from this setting, after which a change would have no effect.
    fixed_by: str | None
    annotation: object = inspect.Parameter.empty

    def checked(self, name: str, value: object) -> object:
        return value if self.check is None else self.check(name, value)


def setting(default: object, description: str, check: Check | None = None, *, fixed_by: str | None = None) -> Any:
    """Declare a constructor argument in the body of an algorithm. It becomes an attribute, and is saved.

    :param default: its value if none is given.
    :param description: a sentence or two for ``help()``.
    :param check: a function of the name and the value. It returns the value, or raises a ``ValueError``.
    :param fixed_by: ``"networks"`` if they are built from it. ``learn`` then refuses a later change.
    """
    return Setting(default, description, check, fixed_by)


def settings_table(cls: type) -> dict[str, Setting]:
    """The settings that ``cls`` declares or inherits, those of its bases first."""
    table: dict[str, Setting] = {}
    for base in reversed(cls.__mro__):
        annotations = inspect.get_annotations(base)
        for name, value in vars(base).items():
            if isinstance(value, Setting):
                table[name] = replace(value, annotation=annotations.get(name, inspect.Parameter.empty))
            elif name in table and not isinstance(value, property):
                table[name] = replace(table[name], default=value)
    return table


def count(minimum: int = 1) -> Check:
    """Allows whole numbers from ``minimum`` on."""
    return partial(check_count, minimum=minimum)


def number(low: float = 0.0, high: float = math.inf, *, above: bool = False) -> Check:
    """Allows finite numbers from ``low`` to ``high``.

    :param above: the lower bound itself is not allowed.
    """
    return partial(check_number, low=low, high=high, above=above)


def one_of(*choices: object) -> Check:
    """Allows these values."""

    def check(name: str, value: object) -> object:
        check_choice(name, value, choices)
        return value

    return check


def optional(check: Check) -> Check:
    """Allows None too."""
    return lambda name, value: None if value is None else check(name, value)


def schedule(name: str, value: object) -> object:
    """Allows a number, or a function of the remaining progress. ``self.scheduled(value)`` gives its current value."""
    return storable_schedule(name, value)


def flag(name: str, value: object) -> object:
    """Allows True and False."""
    check_flag(name, value)
    return value


def options(name: str, value: object) -> dict[str, Any]:
    """A dict of keyword arguments, for which None stands for an empty one."""
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{name} must be a dict, not {value!r}.")
    return dict(value or {})
