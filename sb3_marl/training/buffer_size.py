"""The size of a replay buffer for which the user has named none."""

import math

from sb3_marl.spaces.roster import Roster

_MOST_BYTES = 4 * 10**9


def default_buffer_size(roster: Roster, usual_size: int) -> int:
    """A Sequence or a Graph is stored with its padding, so the usual number of steps may not fit in memory."""
    if not roster.has_sets:
        return usual_size
    n_values = sum(math.prod(shape) for shape, _ in roster.fields.values())
    # A step holds two observations, of 4 bytes a value.
    return min(usual_size, max(_MOST_BYTES // (8 * n_values), 1))
