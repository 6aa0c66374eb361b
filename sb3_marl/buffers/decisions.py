"""Replay for agents that wait: a transition runs from one of an agent's decisions to its next, or to its end.

::

    env step      0      1      2      3
    who acts      a      b      b      a
    a's reward    r0     r1     r2
    a's first transition:  reward = r0 + gamma r1 + gamma² r2,  discount = gamma³,  next observation = step 3's

The transition is kept in the row of its decision. A team whose values are mixed decides when any member does.
A replay buffer only starts these columns once an agent waits, or gets a reward without acting.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.utils.flags import all_set

#: ``[rows, agents]`` columns: the discounted rewards, the discount of the next value, the number of env steps
#: (0 if there is no decision, or its transition is not complete yet), and the row of the last of those steps.
REWARDS = "decision_rewards"
DISCOUNTS = "decision_discounts"
STEPS = "decision_steps"
LAST_ROWS = "decision_last_rows"
COLUMNS = {REWARDS: np.float32, DISCOUNTS: np.float32, STEPS: np.int32, LAST_ROWS: np.int64}

Arrays = dict[str, np.ndarray]
#: The indices of each team's members.
Teams = Sequence[Sequence[int]]
NO_ROW = -1


def for_any_member(flags: np.ndarray, teams: Teams) -> np.ndarray:
    """``[..., agents]`` flags, set for a whole team where they are set for one of its members."""
    spread = flags.copy()
    for members in teams:
        spread[..., members] = flags[..., members].any(axis=-1, keepdims=True)
    return spread


class Outcome(NamedTuple):
    """One step of every env copy, as ``[envs, agents]`` arrays."""

    acted: np.ndarray
    rewards: np.ndarray
    #: Who has a next observation to be valued at: it acts next, or has run out of time.
    arrives: np.ndarray
    dies: np.ndarray
    #: ``[envs]``
    dones: np.ndarray

    def is_simultaneous(self) -> bool:
        """Whether each transition is just this step: nobody starts to wait, and only those who acted get rewards."""
        settled = self.arrives | self.dies
        if all_set(self.acted):
            return all_set(settled)
        return not ((self.acted & ~settled).any() or self.rewards[~self.acted].any())


class OpenDecisions:
    """Each agent's latest decision in each env copy, for as long as rewards may still be added to it."""

    def __init__(self, n_envs: int, n_agents: int, pays_the_dead: bool = False) -> None:
        self.rows = np.full((n_envs, n_agents), NO_ROW)
        self.n_steps = np.zeros((n_envs, n_agents), np.int64)
        self.has_died = np.zeros((n_envs, n_agents), bool)
        #: Once an agent has had a reward after its death, a death no longer completes a transition.
        self.pays_the_dead = pays_the_dead

    def add(self, arrays: Arrays, rows: np.ndarray, outcome: Outcome, gamma: float, teams: Teams) -> None:
        """Start the decisions of the step in ``rows``, and add that step to all that are open."""
        arrays[REWARDS][rows] = 0
        arrays[DISCOUNTS][rows] = 0
        arrays[STEPS][rows] = 0
        arrays[LAST_ROWS][rows] = rows[:, None]
        # A decision whose row the ring has reached again is lost.
        self.rows[(self.n_steps + 1) * len(rows) > len(arrays[STEPS])] = NO_ROW
        decides = for_any_member(outcome.acted, teams)
        self.rows = np.where(decides, rows[:, None], self.rows)
        self.n_steps[decides] = 0
        self.has_died[decides] = False

        is_open = self.rows != NO_ROW
        self.pays_the_dead = self.pays_the_dead or bool(outcome.rewards[is_open & self.has_died].any())
        _, agents = np.nonzero(is_open)
        arrays[REWARDS][self.rows[is_open], agents] += gamma ** self.n_steps[is_open] * outcome.rewards[is_open]
        self.n_steps += 1
        self.has_died |= outcome.dies

        closes = is_open & (for_any_member(outcome.arrives, teams) | outcome.dones[:, None])
        all_dead = ~for_any_member(~self.has_died, teams)
        is_complete = closes if self.pays_the_dead else closes | (is_open & all_dead)
        goes_on = for_any_member(outcome.arrives & ~self.has_died, teams)
        env_indices, agents = np.nonzero(is_complete)
        place = self.rows[is_complete], agents
        arrays[DISCOUNTS][place] = np.where(goes_on, gamma**self.n_steps, 0)[is_complete]
        arrays[STEPS][place] = self.n_steps[is_complete]
        arrays[LAST_ROWS][place] = rows[env_indices]
        self.rows[closes] = NO_ROW

    def state_dict(self) -> dict[str, np.ndarray | bool]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.rows = state["rows"].copy()
        self.n_steps = state["n_steps"].copy()
        self.has_died = state["has_died"].copy()
        self.pays_the_dead = bool(state["pays_the_dead"])


class Returns(NamedTuple):
    """The transitions that start at some rows, as ``[batch, agents]`` arrays."""

    rewards: np.ndarray
    discounts: np.ndarray
    loss_mask: np.ndarray
    #: ``[batch]``: the row whose next observation the counted agents are valued at.
    last_rows: np.ndarray


def follow_decisions(
    arrays: Arrays,
    rows: np.ndarray,
    acted: np.ndarray,
    n_decisions: int,
    rewards_at: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> Returns:
    """Sum up to ``n_decisions`` of each agent's transitions, from those that start at ``rows``.

    :param rewards_at: the ``[rows, agents]`` rewards of the decisions in some rows.
    """
    agents = np.arange(acted.shape[1])
    is_complete = arrays[STEPS][rows] > 0
    rewards = rewards_at(rows)
    discounts = arrays[DISCOUNTS][rows]
    last_rows = arrays[LAST_ROWS][rows]
    for _ in range(n_decisions - 1):
        next_rows = arrays["following"][last_rows]
        goes_on = (discounts > 0) & (next_rows != last_rows) & (arrays[STEPS][next_rows, agents] > 0)
        distinct_rows, places = np.unique(next_rows, return_inverse=True)
        next_rewards = rewards_at(distinct_rows)[places.reshape(next_rows.shape), agents]
        rewards = np.where(goes_on, rewards + discounts * next_rewards, rewards)
        discounts = np.where(goes_on, discounts * arrays[DISCOUNTS][next_rows, agents], discounts)
        last_rows = np.where(goes_on, arrays[LAST_ROWS][next_rows, agents], last_rows)

    # A sample has one next observation, but agents that acted together may next act at different steps. So one of them
    # is picked, and counts with those that arrive when it does. Their weight makes up for when they are left out.
    counted = acted & is_complete
    bootstraps = counted & (discounts > 0)
    picked = (bootstraps * (1 + rng.random(bootstraps.shape))).argmax(axis=1)
    picked_rows = last_rows[np.arange(len(rows)), picked]
    together = bootstraps & (last_rows == picked_rows[:, None])
    weights = bootstraps.sum(axis=1, keepdims=True) / np.maximum(together.sum(axis=1, keepdims=True), 1)
    loss_mask = np.where(bootstraps, together * weights, counted)
    return Returns(rewards, discounts, loss_mask, picked_rows)
