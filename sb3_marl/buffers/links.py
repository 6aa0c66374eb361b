"""Links each decision to its agent's next: across turns, deaths, respawns and time limits.

A transition runs from one of an agent's decisions to its next, or to its end (a semi-Markov decision process)::

    env step      0      1      2      3
    who acts      a      b      b      a
    a's reward    r0     r1     r2
    a's first transition:  reward = r0 + gamma r1 + gamma² r2,  discount = gamma³,  next observation = step 3's

A team whose values are mixed decides when any member does. Links are not stored. They are found when steps are read,
from flags that say what happened at each step, so they hold for any part of a store, wherever its rows are moved.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sb3_marl.spaces.roster import ACTING, JointObservation, Roster

#: ``[rows]`` columns: the number of env copies, which is how many rows apart one copy's steps lie; whether the episode
#: ends at this step; and whether its next step is stored. Both flags are off where a reset has cut the episode short.
N_ENVS = "n_envs"
DONES = "dones"
CONTINUES = "continues"
#: ``[rows, agents]`` columns: whose life ends with a value of 0, and whose ends at a time limit, to be bootstrapped.
TERMINATED = "terminated"
TRUNCATED = "truncated"
COLUMNS = {N_ENVS: ((), np.int32), DONES: ((), np.bool_), CONTINUES: ((), np.bool_)}

#: The indices of each team's members.
Teams = Sequence[Sequence[int]]


def for_any_member(flags: np.ndarray, teams: Teams) -> np.ndarray:
    """``[..., agents]`` flags, set for a whole team where they are set for one of its members."""
    spread = flags.copy()
    for members in teams:
        spread[..., members] = flags[..., members].any(axis=-1, keepdims=True)
    return spread


def observation_to_bootstrap(
    roster: Roster, observation: JointObservation, next_observation: JointObservation, truncated: np.ndarray
) -> JointObservation:
    """The next observation as the critics must see it: the ``truncated`` agents are valued as if they had gone on."""
    result = next_observation | {ACTING: next_observation[ACTING] | truncated}
    for block in roster.blocks:
        if block.mask_key:
            # Envs forbid everything once an agent is done, but its value needs an action. The last mask stands in.
            next_mask = next_observation[block.mask_key]
            usable = block.action.allows_an_action(next_mask)[..., None]
            result[block.mask_key] = np.where(usable, next_mask, observation[block.mask_key])
    return result


class Timing:
    """Watches an env's steps for the two things that make a transition longer than one step."""

    def __init__(self) -> None:
        #: Whether an agent has ever had to wait for its next decision.
        self.agents_wait = False
        #: Whether an agent has ever had a reward after its death. Its last transition then lasts for the episode.
        self.rewards_after_done = False
        #: ``[envs, agents]``: who has died in the episodes in progress, and not acted since. None stands for nobody.
        self.has_died: np.ndarray | None = None

    def add(
        self,
        acting: np.ndarray,
        rewards: Iterable[np.ndarray],
        arrives: np.ndarray,
        terminated: np.ndarray,
        dones: np.ndarray,
    ) -> None:
        """Follow one step of all env copies. The arrays are ``[envs, agents]``, and ``dones`` is ``[envs]``.

        :param rewards: each kind of reward that is summed.
        :param arrives: who has a next observation to be valued at: it acts next, or has reached a time limit.
        """
        if self.has_died is None and np.count_nonzero(arrives) == arrives.size:
            return
        self.agents_wait = self.agents_wait or bool(np.count_nonzero(acting & ~(arrives | terminated)))
        is_dead = np.zeros_like(acting) if self.has_died is None else self.has_died & ~acting
        self.rewards_after_done = self.rewards_after_done or any(np.count_nonzero(kind[is_dead]) for kind in rewards)
        is_dead |= terminated
        is_dead[dones] = False
        self.has_died = is_dead if np.count_nonzero(is_dead) else None

    def state_dict(self) -> dict[str, bool | np.ndarray | None]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """What either has seen of the env holds for both."""
        self.agents_wait |= bool(state["agents_wait"])
        self.rewards_after_done |= bool(state["rewards_after_done"])
        self.has_died = state["has_died"]


class Transitions(NamedTuple):
    """Where the transitions of some decisions end. Each array has one entry for each decision."""

    rows: np.ndarray
    agents: np.ndarray
    #: The env steps that it lasts, and the row of the last of them.
    n_steps: np.ndarray
    last_rows: np.ndarray
    #: Whether the value at the next observation of that row counts.
    bootstraps: np.ndarray
    has_died: np.ndarray
    #: Whether it has reached its end. If not, it runs as far as steps are stored.
    is_complete: np.ndarray


class Spans(NamedTuple):
    """The steps of some transitions, end to end. Each array has one entry for each step."""

    #: The index of its transition, its number within that, and its row.
    owners: np.ndarray
    delays: np.ndarray
    rows: np.ndarray


class Links:
    """Follows agents through the rows of a store.

    :param arrays: the store's columns, which include those above.
    :param arrives: ``[rows, agents]``: who has a next observation to be valued at.
    :param rewards_after_done: whether to follow the dead, to their next decision or to the episode's end.
    :param find_agents: for packed rows, where an agent that is dead may be at any index. See ``own_entries``.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        arrives: np.ndarray,
        rewards_after_done: bool,
        teams: Teams = (),
        find_agents: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._arrays = arrays
        self._arrives = arrives
        self._rewards_after_done = rewards_after_done
        self._find_agents = find_agents
        #: ``[members, agents]``: each agent's team. A smaller team repeats its members, and a lone agent itself.
        self._teammates = np.tile(np.arange(arrives.shape[1]), (max(map(len, teams), default=1), 1))
        for members in teams:
            self._teammates[:, members] = np.resize(members, (len(self._teammates), 1))

    def transitions(self, rows: np.ndarray, agents: np.ndarray, n_decisions: int = 1) -> Transitions:
        """From the decisions of these agents in these rows, over up to ``n_decisions`` complete transitions each."""
        result = self._to_next_decisions(rows, agents)
        going = np.flatnonzero(result.bootstraps)
        for _ in range(n_decisions - 1):
            going = going[leads_on(self._arrays, result.last_rows[going])]
            later = self._to_next_decisions(rows_after(self._arrays, result.last_rows[going], 1), agents[going])
            extended = going[later.is_complete]
            result.n_steps[extended] += later.n_steps[later.is_complete]
            result.last_rows[extended] = later.last_rows[later.is_complete]
            result.bootstraps[extended] = later.bootstraps[later.is_complete]
            going = going[later.bootstraps]
        return result

    def _to_next_decisions(self, rows: np.ndarray, agents: np.ndarray) -> Transitions:
        arrays = self._arrays
        teammates = self._teammates[:, None, agents]
        # One member's death does not end a team's transition.
        stops_at_death = not self._rewards_after_done and len(teammates) == 1

        def is_last(window: np.ndarray, chosen: np.ndarray) -> np.ndarray:
            place = window, rows[chosen], teammates[..., chosen]
            stops = self.own_entries(self._arrives, *place).any(axis=0) | ~arrays[CONTINUES][window]
            return stops | self.own_entries(arrays[TERMINATED], *place)[0] if stops_at_death else stops

        n_steps = count_steps(arrays, rows, is_last)
        last_rows = rows_after(arrays, rows, n_steps - 1)
        teammates = teammates[:, 0]
        if stops_at_death or not len(rows):
            has_died = arrays[TERMINATED][last_rows, teammates]
        else:
            steps = spans_of(arrays, rows, n_steps)
            deaths = self.own_entries(arrays[TERMINATED], steps.rows, rows[steps.owners], teammates[:, steps.owners])
            has_died = np.logical_or.reduceat(deaths, np.flatnonzero(steps.delays == 0), axis=1)
        arrives = self.own_entries(self._arrives, last_rows, rows, teammates)
        all_died = has_died.all(axis=0)
        is_complete = arrives.any(axis=0) | arrays[DONES][last_rows] | (all_died & (not self._rewards_after_done))
        return Transitions(rows, agents, n_steps, last_rows, (arrives & ~has_died).any(axis=0), all_died, is_complete)

    def own_entries(self, array: np.ndarray, rows: np.ndarray, origins: np.ndarray, agents: np.ndarray) -> np.ndarray:
        """``array[rows, agents]``, of the agents that had those indices in the rows ``origins``."""
        if self._find_agents is None:
            return np.asarray(array[rows, agents])
        is_own = self._find_agents(rows, origins, agents)
        return np.asarray((array[rows] * is_own).sum(axis=-1, dtype=array.dtype))


def rows_after(arrays: Mapping[str, np.ndarray], rows: np.ndarray, n_steps: np.ndarray | int) -> np.ndarray:
    """The rows of the same env copies, that many steps later."""
    return np.asarray((rows + arrays[N_ENVS][rows] * n_steps) % len(arrays[N_ENVS]))


def leads_on(arrays: Mapping[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Whether an n-step return may run past these rows. A truncated agent's last observation is in no later one."""
    return np.asarray(arrays[CONTINUES][rows] & ~arrays[TRUNCATED][rows].any(axis=-1))


def count_steps(
    arrays: Mapping[str, np.ndarray],
    rows: np.ndarray,
    is_last: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """The number of steps from each row up to and including the first for which ``is_last`` holds.

    This looks ahead in windows of doubling length, so that the cost follows the number of steps that are counted.

    :param is_last: takes a ``[steps, chosen]`` window of rows, and the indices in ``rows`` that it starts from.
    """
    n_steps = np.zeros(len(rows), np.int64)
    chosen = np.arange(len(rows))
    length = 2
    while len(chosen):
        stops = is_last(rows_after(arrays, rows[chosen], n_steps[chosen] + np.arange(length)[:, None]), chosen)
        is_found = stops.any(axis=0)
        n_steps[chosen] += np.where(is_found, stops.argmax(axis=0) + 1, length)
        chosen = chosen[~is_found]
        length *= 2
    return n_steps


def spans_of(arrays: Mapping[str, np.ndarray], rows: np.ndarray, n_steps: np.ndarray) -> Spans:
    """The ``n_steps`` steps that start at each of these rows."""
    owners = np.repeat(np.arange(len(rows)), n_steps)
    delays = np.arange(len(owners)) - (n_steps.cumsum() - n_steps)[owners]
    return Spans(owners, delays, rows_after(arrays, rows[owners], delays))


def check_rows(arrays: Mapping[str, np.ndarray], position: int) -> None:
    """Raise a ``ValueError`` unless each saved row that continues does so in a newer one, so that all searches end."""
    n_envs = arrays[N_ENVS]
    if np.any(n_envs < 1):
        raise ValueError("its numbers of env copies are not all positive")
    rows = np.flatnonzero(arrays[CONTINUES])
    n_newer_rows = (position - 1 - rows) % max(len(n_envs), 1)
    if np.any(n_envs[rows] > n_newer_rows) or np.any(n_envs[rows_after(arrays, rows, 1)] != n_envs[rows]):
        raise ValueError("its links between steps point outside it")
