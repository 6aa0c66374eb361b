"""Returns and advantages, as pure functions of any column of rewards. Time is the first axis.

Nothing discounted is ever stored, so these serve a cost, a learned reward or a new ``gamma`` just as well.
"""

import numpy as np


def n_step_returns(rewards: np.ndarray, discounts: np.ndarray, is_step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``R = r_0 + d_0 r_1 + d_0 d_1 r_2 + ...``, and ``D = d_0 d_1 ...``, for the n-step target ``R + D V(s_n)``.

    Sutton and Barto 2018, section 7.1.

    :param rewards: ``[n, batch, agents]``, as are the ``discounts``: gamma, or 0 at a termination.
    :param is_step: ``[n - 1, batch, 1]``: whether each step after the first exists.
    """
    total = rewards[0]
    discount = discounts[0]
    for step, exists in enumerate(is_step, start=1):
        total = total + discount * exists * rewards[step]
        discount = np.where(exists, discount * discounts[step], discount)
    return total, discount


def discounts_after(n_steps: np.ndarray, gamma: float) -> np.ndarray:
    """``gamma ** n_steps``, in the precision of the rewards."""
    return np.asarray(np.float32(gamma) ** n_steps, np.float32)


def discounted_sums(rewards: np.ndarray, delays: np.ndarray, gamma: float) -> np.ndarray:
    """``R = r_0 + gamma r_1 + gamma² r_2 + ...``, for runs of rewards that differ in length and lie end to end.

    :param delays: each reward's step within its run, so 0 starts a run.
    """
    discounts = discounts_after(np.arange(delays.max(initial=0) + 1), gamma)
    return np.asarray(np.add.reduceat(discounts.take(delays) * rewards, np.flatnonzero(delays == 0)))


def discounted_returns(rewards: np.ndarray, goes_on: np.ndarray, gamma: float) -> np.ndarray:
    """The Monte Carlo return, ``G_t = r_t + gamma G_{t+1}``, as a parallel scan: each pass doubles the steps in a sum.

    :param goes_on: whether the return runs past each step but the last.
    """
    returns = rewards.copy()
    discounts = np.float32(gamma) * goes_on
    n_summed = 1
    while discounts.any():
        returns[:-n_summed] += discounts * returns[n_summed:]
        discounts = discounts[:-n_summed] * discounts[n_summed:]
        n_summed *= 2
    return returns


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """GAE: ``A_t = δ_t + gamma λ A_{t+1}``, with ``δ_t = r_t + gamma V'_t - V_t``. ``A + V`` is the λ-return.

    Schulman et al. 2016, arXiv 1506.02438.

    :param ends: where nothing later counts, except that step's ``next_values``.
    """
    advantages = rewards + gamma * next_values - values
    weights = np.float32(gamma * gae_lambda) * ~ends
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += weights[step] * advantages[step + 1]
    return advantages


def linked_advantages(
    rewards: np.ndarray,
    discounts: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    successors: np.ndarray,
    steps: np.ndarray,
    gae_lambda: float,
) -> np.ndarray:
    """GAE over decisions that are any number of steps apart: ``A = R + D (V' + λ A') - V``.

    Each array has one entry for each decision, in order of time.

    :param rewards: ``R``, the discounted rewards up to the agent's next decision, whose value is weighted by ``D``.
    :param successors: the index of that next decision, or -1 where ``A'`` is not known and counts as 0.
    :param steps: the step of each decision.
    """
    advantages = np.zeros(len(rewards) + 1, np.float32)
    edges = np.flatnonzero(np.diff(steps, prepend=-1, append=-1)).tolist()
    for now in map(slice, edges[-2::-1], edges[:0:-1]):
        next_returns = next_values[now] + np.float32(gae_lambda) * advantages[successors[now]]
        advantages[now] = rewards[now] + discounts[now] * next_returns - values[now]
    return advantages[:-1]
