"""Works out anew, for another ``gamma``, the columns of a replay buffer that hold discounted sums.

Those are the rewards and discounts of agents that wait, and the returns of whole episodes. Each step's own rewards are
stored too, so nothing is lost.
"""

import numpy as np

from sb3_marl.buffers.columns import NEXT, NEXT_ROW, NOW
from sb3_marl.buffers.decisions import (
    DISCOUNTS,
    LAST_ROWS,
    NO_ROW,
    REWARDS,
    STEPS,
    Arrays,
    OpenDecisions,
    Teams,
    for_any_member,
)
from sb3_marl.spaces.roster import ACTING

#: In ``"steps_left"``: the return of this step is not known.
UNKNOWN = -1


def discount_decisions(
    arrays: Arrays, gamma: float, teams: Teams, bootstrap_terminal: bool, opened: OpenDecisions | None = None
) -> None:
    """In place: ``reward = r0 + gamma r1 + ...`` and ``discount = gamma ** steps``, for every decision.

    :param arrays: the rows that are in use.
    :param opened: the decisions to which rewards may still be added.
    """
    size = len(arrays[STEPS])
    # A decision's steps lie as many rows apart as there were env copies.
    n_steps = arrays[STEPS].copy()
    strides = (arrays[LAST_ROWS] - np.arange(size)[:, None]) % size // np.maximum(n_steps - 1, 1)
    if opened is not None:
        is_open = opened.rows != NO_ROW
        place = opened.rows[is_open], is_open.nonzero()[1]
        n_steps[place] = opened.n_steps[is_open]
        strides[place] = len(opened.rows)

    rows, agents = n_steps.nonzero()
    arrays[REWARDS][rows, agents] = 0
    has_died = np.zeros(n_steps.shape, bool)
    for step in range(n_steps.max(initial=0)):
        lasts = n_steps[rows, agents] > step
        rows, agents = rows[lasts], agents[lasts]
        later = (rows + step * strides[rows, agents]) % size, agents
        arrays[REWARDS][rows, agents] += gamma**step * arrays["rewards"][later]
        has_died[rows, agents] |= arrays["terminated"][later] & (not bootstrap_terminal)

    arrives = np.take_along_axis(arrays[NEXT + ACTING], arrays[LAST_ROWS], axis=0)
    goes_on = for_any_member(arrives & ~has_died, teams) & (arrays[STEPS] > 0)
    arrays[DISCOUNTS][:] = np.where(goes_on, gamma ** arrays[STEPS], 0)


def discounted_returns(arrays: Arrays, gamma: float, next_rows: np.ndarray) -> np.ndarray:
    """``G = r + gamma * G of the next step``, for all rows at once. An episode's last row is its own next one."""
    stays = ~(arrays["terminated"] | arrays["truncated"])
    # Rewards after an agent's death count for its last life, until it acts again.
    earns_on = (stays | ~arrays[NOW + ACTING][next_rows]) & (next_rows != np.arange(len(next_rows)))[:, None]
    returns = arrays["rewards"].copy()
    discounts = np.float32(gamma) * earns_on
    # A parallel scan: each round doubles the number of steps that are summed.
    for _ in range(len(next_rows).bit_length()):
        if not discounts.any():
            break
        returns += discounts * returns[next_rows]
        discounts = discounts * discounts[next_rows]
        next_rows = next_rows[next_rows]
    return returns


def discount_returns(arrays: Arrays, gamma: float) -> None:
    """In place, for the rows of a replay buffer."""
    next_rows = arrays[NEXT_ROW]
    rows = np.arange(len(next_rows))
    # A row has no link where one agent is bootstrapped while others go on. Its next step lies as far on as any other's.
    goes_on = arrays[NEXT + ACTING] & ~(arrays["terminated"] | arrays["truncated"])
    lacks_link = (next_rows == rows) & goes_on.any(axis=1) & (arrays["steps_left"] != UNKNOWN).any(axis=1)
    strides = np.unique((next_rows - rows)[next_rows != rows] % len(rows))
    if len(strides) == 1:
        next_rows = np.where(lacks_link, (rows + strides[0]) % len(rows), next_rows)
    else:
        # The number of env copies has varied, so the returns up to such a row cannot be worked out.
        last_rows = next_rows
        for _ in range(len(rows).bit_length()):
            last_rows = last_rows[last_rows]
        arrays["steps_left"][lacks_link[last_rows]] = UNKNOWN
    arrays["returns"][:] = discounted_returns(arrays, gamma, next_rows)
