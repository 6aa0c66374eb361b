"""Settings as values that JSON and YAML can hold, for people to read. They cannot be turned back. Internal."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from sb3_marl.utils.schedules import DecayingRate

_LARGEST_ARRAY = 64


def plain(value: object) -> Any:
    """Numbers, text, lists and dicts. A class or a function becomes its name, and another object a description."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist()) if value.size <= _LARGEST_ARRAY else f"an array of shape {value.shape}"
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, DecayingRate):
        return f"DecayingRate(start={value.start}, halved_after={value.halved_after})"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    has_own_repr = type(value).__repr__ is not object.__repr__
    return repr(value) if has_own_repr else type(value).__qualname__
