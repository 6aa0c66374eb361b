"""What ``FixedAgents`` of an earlier release saved of its episodes in progress."""

from typing import Any

import numpy as np


def upgraded_env_snapshot(snapshot: dict[str, Any] | None) -> dict[str, Any] | None:
    """A version 1 snapshot of an env, with a member's number where a pool saved one-hot ``[members, envs]`` flags.

    The wrappers' arrays have no names. But those of the fixed agents follow the wrapper's seed, which is one integer,
    and the arrays of the next wrapper start with one that has a single axis.
    """
    if snapshot is None:
        return None
    arrays = []
    follows_seed = False
    for array in snapshot["counters"]:
        if array.ndim < 2:
            follows_seed = array.shape == (1,) and array.dtype == np.int64
        arrays.append(array.argmax(axis=0) if follows_seed and array.ndim == 2 and array.dtype == bool else array)
    return snapshot | {"counters": arrays}
