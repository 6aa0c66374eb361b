"""Tells an argument that was left out from one that was given its default value. Internal."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from sb3_marl.utils.validation import check_keys

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def notes_given_arguments(constructor: _Constructor) -> _Constructor:
    """Decorate ``__init__``, so that it finds the names of its keyword arguments in ``self._given_arguments``.

    An unknown name is refused with the one that may have been meant.
    """
    _, *known = inspect.signature(constructor).parameters

    @wraps(constructor)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        check_keys(type(self).__name__, kwargs, known)
        self._given_arguments = frozenset(kwargs)
        constructor(self, *args, **kwargs)

    return cast(_Constructor, noting)
