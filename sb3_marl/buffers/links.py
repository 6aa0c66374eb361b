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

from sb3_marl.buffers.store import Store
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster

#: ``[rows]`` columns: the number of envs, which is how many rows apart one env's steps lie; whether the episode
#: ends at this step; and whether its next step is stored. Both flags are off where a reset has cut the episode short.
N_ENVS = "n_envs"
DONES = "dones"
CONTINUES = "continues"
#: ``[rows, agents]`` columns: whose life ends with a value of 0, and whose ends at a time limit, to be bootstrapped.
TERMINATED = "terminated"
TRUNCATED = "truncated"
#: ``[rows]``, in replay only: how many rows ahead an n-step return goes on, or 0 if it does not. It also stops where an
#: agent is truncated, because that agent's last observation is in no later row.
NEXT_STEP = "next_step"
COLUMNS = {N_ENVS: ((), np.int32), DONES: ((), np.bool_), CONTINUES: ((), np.bool_)}

#: A search reads at least this many steps at a time, which costs about as much as the calls that it takes.
_STEPS_PER_SEARCH = 2048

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
        """Follow one step of all envs. The arrays are ``[envs, agents]``, and ``dones`` is ``[envs]``.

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
        self.teammates = np.arange(arrives.shape[1])[None].repeat(max(map(len, teams), default=1), axis=0)
        for members in teams:
            self.teammates[:, members] = np.resize(members, (len(self.teammates), 1))

    def transitions(self, rows: np.ndarray, agents: np.ndarray, n_decisions: int = 1) -> Transitions:
        """From the decisions of these agents in these rows, over up to ``n_decisions`` complete transitions each.

        This looks ahead in windows of growing length, so that its cost follows the lengths of the transitions.
        """
        length = max(n_decisions, _STEPS_PER_SEARCH // max(len(rows), 1))
        result, is_found = self._search(rows, agents, n_decisions, length)
        missing = np.flatnonzero(~is_found)
        while len(missing):
            length = max(3 * length, _STEPS_PER_SEARCH // len(missing))
            longer, is_found = self._search(rows[missing], agents[missing], n_decisions, length)
            for column, entries in zip(result, longer, strict=True):
                column[missing] = entries
            missing = missing[~is_found]
        return result

    def _search(
        self, rows: np.ndarray, agents: np.ndarray, n_decisions: int, length: int
    ) -> tuple[Transitions, np.ndarray]:
        """The transitions, and which of them end within ``length`` steps. Arrays are ``[members, steps, rows]``."""
        arrays = self._arrays
        steps = np.arange(length)[:, None]
        window = rows_after(arrays, rows, steps)
        place = window, rows, self.teammates[:, None].take(agents, axis=2)
        arrives = self.own_entries(self._arrives, *place)
        team_arrives = arrives.any(axis=0)
        n_earlier = team_arrives.cumsum(axis=0) - team_arrives
        # A death counts until its team's next decision.
        deaths = np.where(self.own_entries(arrays[TERMINATED], *place), n_earlier, -1)
        has_died = np.maximum.accumulate(deaths, axis=1) == n_earlier
        all_died = has_died.all(axis=0)
        bootstraps = (arrives & ~has_died).any(axis=0)
        is_complete = team_arrives | arrays[DONES].take(window) | (all_died & (not self._rewards_after_done))

        stops = is_complete
        if n_decisions > 1:
            stops = stops & ~(bootstraps & (n_earlier < n_decisions - 1) & (arrays[NEXT_STEP].take(window) > 0))
        stops = stops | ~arrays[CONTINUES].take(window)
        last_steps = stops.argmax(axis=0)
        # A transition that is not complete is left out if it follows one that is.
        last_complete = np.where(is_complete & (steps <= last_steps), steps, -1).max(axis=0)
        last_steps = np.where(last_complete < 0, last_steps, last_complete)
        last = last_steps * len(rows) + np.arange(len(rows))
        ends = (array.take(last) for array in (window, bootstraps, all_died, is_complete))
        return Transitions(last_steps + 1, *ends), stops.any(axis=0)

    def own_entries(self, array: np.ndarray, rows: np.ndarray, origins: np.ndarray, agents: np.ndarray) -> np.ndarray:
        """``array[rows, agents]``, of the agents that had those indices in the rows ``origins``."""
        if self._find_agents is None:
            return np.asarray(array.take(rows * array.shape[1] + agents))
        is_own = self._find_agents(rows, origins, agents)
        return np.asarray((array[rows] * is_own).sum(axis=-1, dtype=array.dtype))


def rows_after(arrays: Mapping[str, np.ndarray], rows: np.ndarray, n_steps: np.ndarray | int) -> np.ndarray:
    """The rows of the same envs, that many steps later."""
    return np.asarray((rows + arrays[N_ENVS][rows] * n_steps) % len(arrays[N_ENVS]))


def spans_of(arrays: Mapping[str, np.ndarray], rows: np.ndarray, n_steps: np.ndarray) -> Spans:
    """The ``n_steps`` steps that start at each of these rows."""
    owners = np.repeat(np.arange(len(rows)), n_steps)
    delays = np.arange(len(owners)) - (n_steps.cumsum() - n_steps)[owners]
    return Spans(owners, delays, rows_after(arrays, rows[owners], delays))


def rows_of_episodes(store: Store, last_rows: np.ndarray) -> Spans:
    """The steps of the episodes that end in these rows, as far back as the store still holds them."""
    arrays = store.arrays
    lengths = np.zeros(len(last_rows), np.int64)
    missing = np.arange(len(last_rows))
    length = 32
    while len(missing):
        ends = last_rows[missing]
        n_envs = arrays[N_ENVS][ends]
        steps_ago = np.arange(1, length + 1)[:, None]
        window = rows_after(arrays, ends, -steps_ago)
        is_held = store.ages(ends) + steps_ago * n_envs < store.size
        is_own = is_held & arrays[CONTINUES][window] & (arrays[N_ENVS][window] == n_envs)
        lengths[missing] = 1 + is_own.argmin(axis=0)
        missing = missing[is_own.all(axis=0)]
        length *= 3
    return spans_of(arrays, rows_after(arrays, last_rows, 1 - lengths), lengths)


def check_links(arrays: Mapping[str, np.ndarray], position: int, n_open_rows: int = 0) -> None:
    """Raise a ``ValueError`` unless each saved row that continues does so in a newer one, so that all searches end.

    :param n_open_rows: the number of newest rows that the next step may continue.
    """
    n_envs = arrays[N_ENVS]
    if np.any(n_envs < 1):
        raise ValueError("its numbers of envs are not all positive")
    ages = (position - 1 - np.arange(len(n_envs))) % max(len(n_envs), 1)
    rows = np.flatnonzero(arrays[CONTINUES])
    if (
        np.any(n_envs[rows] > ages[rows])
        or np.any(n_envs[rows_after(arrays, rows, 1)] != n_envs[rows])
        or np.any(n_envs[ages < n_open_rows] != n_open_rows)
        or np.any(arrays[NEXT_STEP] != n_envs * (arrays[NEXT_STEP] > 0) * arrays[CONTINUES])
    ):
        raise ValueError("its links between steps point outside it")
