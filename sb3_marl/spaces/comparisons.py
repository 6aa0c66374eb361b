"""Whether one space can stand for another. Internal."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.layouts import is_image

#: Compares two spaces that are not nested.
LeafTest = Callable[[spaces.Space, spaces.Space], bool]
#: A logged action may exceed a bound by this much, through rounding.
ROUNDING = 1e-4


def _equal(first: spaces.Space, second: spaces.Space) -> bool:
    return first is second or first == second


def same_space(first: spaces.Space, second: spaces.Space, same_leaf: LeafTest = _equal) -> bool:
    """Equality that also minds the order of a Dict's keys, which decides the layout."""
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        same_keys = list(first.spaces) == list(second.spaces)
        return same_keys and all(same_space(first[key], second[key], same_leaf) for key in first.spaces)
    if isinstance(first, spaces.Tuple) and isinstance(second, spaces.Tuple):
        pairs = zip(first.spaces, second.spaces, strict=False)
        return len(first) == len(second) and all(same_space(*pair, same_leaf) for pair in pairs)
    return same_leaf(first, second)


def same_shape(first: spaces.Space, second: spaces.Space) -> bool:
    """For observations, which networks read whatever their bounds are."""
    if all(isinstance(space, spaces.Box | spaces.MultiBinary) for space in (first, second)):
        return (first.shape or (1,)) == (second.shape or (1,)) and is_image(first) == is_image(second)
    return _equal(first, second)


def lies_within(inner: spaces.Space, outer: spaces.Space) -> bool:
    """For actions: a narrower range is safe. Choices must be the same, since masks have a flag for each."""
    if not (isinstance(inner, spaces.Box) and isinstance(outer, spaces.Box)):
        return _equal(inner, outer)
    if (inner.shape or (1,)) != (outer.shape or (1,)):
        return False
    bounds = np.array([inner.low, inner.high])
    return np.allclose(bounds, bounds.clip(outer.low, outer.high), atol=ROUNDING)
