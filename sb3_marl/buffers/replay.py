"""Uniform replay of joint transitions, with n-step returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_marl.buffers import decisions
from sb3_marl.buffers.columns import EPISODE_STARTS, N_ENVS, NEXT, NEXT_ROW, NOW, RNN_STATES
from sb3_marl.buffers.decisions import NO_ROW, Arrays, OpenDecisions, Outcome, Teams, follow_decisions, for_any_member
from sb3_marl.buffers.discounting import UNKNOWN, discount_decisions, discount_returns
from sb3_marl.buffers.lanes import Lanes, state_for
from sb3_marl.buffers.loading import check_fit, move_rows
from sb3_marl.buffers.on_device import DeviceColumns
from sb3_marl.spaces.layouts import Shape
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import BYTES_PER_DRAW, Batch, action_tensors, batch_last, observation_tensors
from sb3_marl.utils.flags import any_set
from sb3_marl.utils.validation import check_flag, format_bytes, total_memory

_LARGEST_STATE = float(np.finfo(np.float16).max)
_RETURN_COLUMNS = ("returns", "steps_left")
#: How often rows without a complete transition are drawn anew. Those that remain add no loss.
_REDRAWS = 4

#: Gives the rewards to learn from, for a batch of observations, joint actions and the env's rewards.
Relabel = Callable[[JointObservation, np.ndarray, np.ndarray], np.ndarray]


class ReplayBuffer:
    """A ring of arrays, with one row per joint step of one env copy.

    Each row links to the next step of its episode, so n-step returns work for any number of env copies.
    The last row of an episode links to itself. With two copies, of which the second ends an episode in row 3::

        row        0   1   2   3   4   5
        env copy   0   1   0   1   0   1
        next row   2   3   4   3   4   5     (rows 4 and 5 have no next step yet)

    The algorithm builds the buffer. ``size()``, ``reset()`` and the options are public. The rest is internal.

    :param bootstrap_terminal: treat a termination like a time limit, and bootstrap through it.
    """

    def __init__(
        self,
        buffer_size: int,
        roster: Roster,
        device: th.device,
        with_state: bool,
        rnn_size: int,
        *,
        bootstrap_terminal: bool = False,
    ) -> None:
        check_flag("bootstrap_terminal", bootstrap_terminal)
        self.buffer_size = buffer_size
        self.device = device
        self.with_state = with_state
        #: The width of all LSTMs' state for one agent, or 0.
        self.rnn_size = rnn_size
        self.bootstrap_terminal = bootstrap_terminal
        #: What the stored sums of rewards were discounted by, if that is known.
        self._gamma: float | None = None
        self._allocate(roster)
        self.reset()

    def _allocate(self, roster: Roster) -> None:
        """Make empty columns for this roster. If they would not fit in memory, nothing changes."""
        buffer_size = self.buffer_size
        columns = self._columns(roster)
        row_bytes = sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        n_bytes = row_bytes * buffer_size
        memory = total_memory()
        if n_bytes > memory:
            raise ValueError(
                f"A replay buffer of {buffer_size:,} steps for {len(roster)} agents needs "
                f"{format_bytes(n_bytes)}, but this machine has {format_bytes(memory)} of memory. Lower "
                f"buffer_size ({memory // 2 // row_bytes:,} steps would fill half of the memory), or shrink the "
                "observations."
            )
        self.n_bytes = n_bytes
        #: That of the rows and the batches. If it is packed, ``add`` still takes steps of the full roster.
        self.roster = roster
        self._lanes = Lanes(roster) if isinstance(roster, PackedRoster) else None
        self._keys = self._keys_of(roster)
        self.arrays: Arrays = {name: np.zeros((buffer_size, *shape), dtype) for name, (shape, dtype) in columns.items()}
        #: None for as long as every transition has been one step.
        self._open_decisions: OpenDecisions | None = None
        observed = [prefix + key for prefix in (NOW, NEXT) for key in self._keys]
        bulky = {name: self.arrays[name] for name in observed if self.arrays[name].dtype != np.bool_}
        self._on_device = DeviceColumns.if_they_fit(bulky, self.device)

    def _keys_of(self, roster: Roster) -> list[str]:
        return [key for key in roster.fields if self.with_state or key != STATE]

    def _columns(self, roster: Roster) -> dict[str, tuple[Shape, type]]:
        """The shape and dtype of each part of a row."""
        columns = {prefix + key: roster.fields[key] for prefix in (NOW, NEXT) for key in self._keys_of(roster)}
        columns["actions"] = (roster.action_size,), np.float32
        columns["rewards"] = (len(roster),), np.float32
        columns["terminated"] = (len(roster),), np.bool_
        columns["truncated"] = (len(roster),), np.bool_
        columns[NEXT_ROW] = (), np.int64
        if self.rnn_size:
            # A stored state is from older weights, which puts it further off than half precision does.
            columns[RNN_STATES] = (len(roster), self.rnn_size), np.float16
            columns[EPISODE_STARTS] = (), np.bool_
            columns[N_ENVS] = (), np.int32
        return columns

    def size(self) -> int:
        """The number of joint steps held."""
        return self.buffer_size if self.full else self.pos

    def reset(self) -> None:
        """Forget all steps."""
        self.pos = 0
        self.full = False
        self.break_episodes()

    def break_episodes(self) -> None:
        """Say that the next steps do not continue the last ones, because the env was reset."""
        #: For each env copy, the row that its next step continues, if any.
        self._open_rows = np.zeros(0, np.int64)
        #: For each env copy, the steps of its latest episode, and whether that has ended.
        self._lengths = np.zeros(0, np.int64)
        self._ended = np.zeros(0, bool)
        if self._open_decisions is not None:
            self._open_decisions.rows[:] = NO_ROW
        if self._lanes is not None:
            self._lanes.start_episodes(0)

    def use_gamma(self, gamma: float, teams: Teams) -> None:
        """Discount the stored sums of rewards anew, if ``gamma`` has changed."""
        if gamma != self._gamma and self.size():
            arrays = {name: array[: self.size()] for name, array in self.arrays.items()}
            if self._open_decisions is not None:
                discount_decisions(arrays, gamma, teams, self.bootstrap_terminal, self._open_decisions)
            if "returns" in arrays:
                discount_returns(arrays, gamma)
        self._gamma = gamma

    def unpack(self) -> None:
        """From now on, keep a place for every agent."""
        if isinstance(self.roster, PackedRoster):
            self._lay_out_for(self.roster.full)

    def _lay_out_for(self, roster: Roster) -> None:
        """Move the steps into wider lanes, or out of lanes."""
        state = self.get_state()
        self._allocate(roster)
        self.set_state(state)

    def add(
        self,
        observation: JointObservation,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observation: JointObservation,
        terminated: np.ndarray,
        truncated: np.ndarray,
        dones: np.ndarray,
        gamma: float = 1.0,
        teams: Teams = (),
        rnn_state: np.ndarray | None = None,
    ) -> None:
        """Store one step of every env copy. ``next_observation`` is from before any reset.

        :param gamma: discounts the rewards that an agent gets while it waits.
        :param teams: agents whose values are mixed into one.
        :param rnn_state: ``[envs, agents, rnn_size]``, from before this step.
        """
        if self._lanes is not None:
            roster = self._lanes.roster_for(observation[ACTING], next_observation[ACTING], rewards)
            if roster is not self.roster:
                self._lay_out_for(roster)
        if self._lanes is not None:
            others = {"actions": actions, "rewards": rewards, "terminated": terminated, "truncated": truncated}
            observation, next_observation, packed = self._lanes.pack(observation, next_observation, others)
            self._lanes.end_step(terminated | truncated, dones)
            actions, rewards, terminated, truncated = packed.values()

        arrays = self.arrays
        end = self.pos + len(actions)
        rows = np.arange(self.pos, end) % self.buffer_size
        # An agent that is bootstrapped is valued as if it had gone on, so the critics must still see it.
        bootstrapped = truncated | terminated if self.bootstrap_terminal else truncated & ~terminated
        arrives = next_observation[ACTING] | bootstrapped
        outcome = Outcome(observation[ACTING], rewards, arrives, terminated & ~bootstrapped, dones)
        if self._open_decisions is not None or not outcome.is_simultaneous():
            self._decisions_for(len(rows), gamma, teams).add(arrays, rows, outcome, gamma, teams)

        if len(self._open_rows) == len(rows):
            continued = self._open_rows != NO_ROW
            arrays[NEXT_ROW][self._open_rows[continued]] = rows[continued]
        place = slice(self.pos, end) if end <= self.buffer_size else rows  # A slice is quicker to write to.
        is_bootstrapping = any_set(bootstrapped)
        for key in self._keys:
            arrays[NOW + key][place] = observation[key]
            arrays[NEXT + key][place] = next_observation[key]
        arrays[NEXT + ACTING][place] = arrives
        for block in self.roster.blocks:
            if block.mask_key and is_bootstrapping:
                # Envs forbid everything once an agent is done, but its value needs an action. The last mask stands in.
                next_mask = next_observation[block.mask_key]
                usable = block.action.allows_an_action(next_mask)[..., None]
                arrays[NEXT + block.mask_key][place] = np.where(usable, next_mask, observation[block.mask_key])
        if self._on_device is not None:
            self._on_device.note_written(place)
        arrays["actions"][place] = actions
        arrays["rewards"][place] = rewards
        arrays["terminated"][place] = terminated
        arrays["truncated"][place] = truncated
        arrays[NEXT_ROW][place] = rows
        if "steps_left" in arrays:
            arrays["steps_left"][place] = UNKNOWN
        if rnn_state is not None:
            arrays[RNN_STATES][place] = rnn_state.clip(-_LARGEST_STATE, _LARGEST_STATE)
            arrays[EPISODE_STARTS][place] = self._open_lengths(len(rows)) == 0
            arrays[N_ENVS][place] = len(rows)

        self._lengths = self._open_lengths(len(rows)) + 1
        self._ended = dones.copy()
        # A bootstrapped agent's last observation is only in this row, so no n-step return may run past the row.
        is_last = dones | bootstrapped.any(axis=1) if is_bootstrapping else dones
        self._open_rows = np.where(is_last, NO_ROW, rows)
        self.pos = end % self.buffer_size
        self.full = self.full or end >= self.buffer_size

    def _open_lengths(self, n_envs: int) -> np.ndarray:
        """The steps so far of each env copy's episode in progress."""
        return np.where(self._ended, 0, self._lengths) if len(self._lengths) == n_envs else np.zeros(n_envs, np.int64)

    def _decisions_for(self, n_envs: int, gamma: float, teams: Teams) -> OpenDecisions:
        if self._open_decisions is None:
            self._open_decisions = self._start_decisions(n_envs, gamma, teams)
        elif len(self._open_decisions.rows) != n_envs:
            self._open_decisions = OpenDecisions(n_envs, len(self.roster), self._open_decisions.pays_the_dead)
        return self._open_decisions

    def _start_decisions(self, n_envs: int, gamma: float, teams: Teams) -> OpenDecisions:
        """Add the columns of decisions. In the rows so far, each transition is one step."""
        arrays = self.arrays
        rows = np.arange(self.size())
        self._add_decision_columns()
        arrays[decisions.REWARDS][rows] = arrays["rewards"][rows]
        arrays[decisions.DISCOUNTS][rows] = gamma * self._goes_on(arrays, rows, teams)
        arrays[decisions.STEPS][rows] = for_any_member(arrays[NOW + ACTING][rows], teams)
        arrays[decisions.LAST_ROWS][rows] = rows[:, None]

        # Agents that have died in the episodes in progress may still get rewards.
        opened = OpenDecisions(n_envs, len(self.roster))
        lengths = np.minimum(self._open_lengths(n_envs), self.size() // n_envs)
        for steps_ago in range(lengths.max(), 0, -1):
            rows = (self.pos + np.arange(n_envs) - n_envs * steps_ago) % self.buffer_size
            decided = (steps_ago <= lengths)[:, None] & (arrays[decisions.STEPS][rows] > 0)
            died = decided & (arrays[decisions.DISCOUNTS][rows] == 0)
            opened.rows = np.where(decided, np.where(died, rows[:, None], NO_ROW), opened.rows)
            opened.n_steps[decided] = steps_ago
        opened.has_died[:] = True
        return opened

    def _add_decision_columns(self) -> None:
        for name, dtype in decisions.COLUMNS.items():
            self.arrays[name] = np.zeros((self.buffer_size, len(self.roster)), dtype)

    def batches_per_draw(self, batch_size: int) -> int:
        return max(1, BYTES_PER_DRAW * self.buffer_size // (self.n_bytes * batch_size))

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        n_steps: int = 1,
        gamma: float = 1.0,
        relabel: Relabel | None = None,
        teams: Teams = (),
    ) -> Batch:
        return self.read(self.draw_rows(batch_size, rng), n_steps, gamma, relabel, teams=teams, rng=rng)

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        rows = rng.integers(self.size(), size=count)
        for _ in range(0 if self._open_decisions is None else _REDRAWS):
            is_empty = ~self.arrays[decisions.STEPS][rows].any(axis=1)
            rows[is_empty] = rng.integers(self.size(), size=is_empty.sum())
        return rows

    def weigh_sequences(self, batch: Batch, rows: np.ndarray, is_sample: np.ndarray) -> Batch:
        """The batch of these ``[steps, sequences]`` rows, with whatever makes up for how they were drawn."""
        return batch

    def read(
        self,
        rows: np.ndarray,
        n_steps: int = 1,
        gamma: float = 1.0,
        relabel: Relabel | None = None,
        arrays: Arrays | None = None,
        teams: Teams = (),
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """The transitions that start at ``rows`` and last for up to ``n_steps`` of each agent's decisions.

        :param arrays: steps from ``copy_steps``, to read in place of the buffer's.
        :param teams: agents whose values are mixed into one. Their returns do not stop at their own deaths, but when
            no member of the team is left, so what a member earns after it respawns still counts.
        :param rng: picks whose transition a sample is, where agents that acted together next act apart.
        """
        return self.read_transitions(rows, n_steps, gamma, relabel, arrays, teams, rng)[0]

    def read_transitions(
        self,
        rows: np.ndarray,
        n_steps: int,
        gamma: float,
        relabel: Relabel | None,
        arrays: Arrays | None = None,
        teams: Teams = (),
        rng: np.random.Generator | None = None,
    ) -> tuple[Batch, np.ndarray]:
        """What ``read`` gives, and the row in which each transition ends."""
        arrays = arrays or self.arrays
        observation = self._take_observation(NOW, rows, arrays)
        observations = observation_tensors(self.roster, observation, self.device, self.with_state)
        if decisions.STEPS in arrays:

            def rewards_at(rows: np.ndarray) -> np.ndarray:
                return self._rewards_at(rows, arrays, decisions.REWARDS, relabel)

            rng = rng or np.random.default_rng(0)
            returns = follow_decisions(arrays, rows, observation[ACTING], n_steps, rewards_at, rng)
            rewards, discounts, loss_mask, last_rows = returns
            observations = observations._replace(loss_mask=batch_last(loss_mask, self.device))
        else:
            rewards, discounts, last_rows = self._follow_steps(rows, n_steps, gamma, relabel, arrays, teams)
        next_observation = self._take_observation(NEXT, last_rows, arrays)
        known_returns: dict[str, Any] = {
            name: batch_last(arrays[name][rows], self.device) for name in _RETURN_COLUMNS if name in arrays
        }
        batch = Batch(
            observations,
            action_tensors(self.roster, arrays["actions"].take(rows, axis=0), self.device),
            batch_last(rewards, self.device),
            observation_tensors(self.roster, next_observation, self.device, self.with_state),
            batch_last(discounts, self.device),
            **known_returns,
        )
        return batch, last_rows

    def _follow_steps(
        self, rows: np.ndarray, n_steps: int, gamma: float, relabel: Relabel | None, arrays: Arrays, teams: Teams
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The n-step rewards and discounts where all agents act at every step, and the rows in which they end."""
        links = [rows]
        for _ in range(n_steps - 1):
            links.append(arrays[NEXT_ROW].take(links[-1]))
        chain = np.array(links)
        step_rewards = self._rewards_at(chain.ravel(), arrays, "rewards", relabel).reshape(*chain.shape, -1)
        step_discounts = self._goes_on(arrays, chain, teams) * np.float32(gamma)
        rewards = step_rewards[0]
        discounts = step_discounts[0]
        for step in range(1, n_steps):
            moved = (chain[step] != chain[step - 1])[:, None]
            rewards += discounts * moved * step_rewards[step]
            discounts = np.where(moved, discounts * step_discounts[step], discounts)
        return rewards, discounts, chain[-1]

    def _rewards_at(self, rows: np.ndarray, arrays: Arrays, column: str, relabel: Relabel | None) -> np.ndarray:
        rewards = arrays[column].take(rows, axis=0)
        if relabel is None:
            return rewards
        return relabel(self.observation_at(rows, arrays), arrays["actions"][rows], rewards)

    def _goes_on(self, arrays: Arrays, rows: np.ndarray, teams: Teams) -> np.ndarray:
        """Whether each agent's return runs past the steps in ``rows``."""
        goes_on: np.ndarray = ~arrays["terminated"].take(rows, axis=0) | self.bootstrap_terminal
        if teams and not goes_on.all():
            return for_any_member(goes_on & arrays[NEXT + ACTING].take(rows, axis=0), teams)
        return goes_on

    def observation_at(self, rows: np.ndarray, arrays: Arrays) -> JointObservation:
        return {key: arrays[NOW + key].take(rows, axis=0) for key in self._keys}

    def _take_observation(self, prefix: str, rows: np.ndarray, arrays: Arrays) -> dict[str, Any]:
        """Like ``observation_at``, but what is on the device comes from there, as tensors."""
        names = [prefix + key for key in self._keys]
        taken = self._on_device.take(names, rows) if self._on_device and arrays is self.arrays else {}
        by_key = zip(self._keys, names, strict=True)
        return {key: taken[name] if name in taken else arrays[name].take(rows, axis=0) for key, name in by_key}

    def note_errors(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        """Hear how far off the ``[agents, batch]`` values of a drawn batch were."""

    def keep_returns(self) -> None:
        """From now on, have room for what ``close_episodes`` finds."""
        for name in _RETURN_COLUMNS:
            if name not in self.arrays:
                self.arrays[name] = np.zeros((self.buffer_size, len(self.roster)), np.float32)
                self.arrays[name][: self.size()] = UNKNOWN

    def close_episodes(self, env_indices: np.ndarray, gamma: float) -> list[np.ndarray]:
        """Fill in the returns of the episodes that the last step ended in these env copies, and give their rows."""
        arrays = self.arrays
        n_envs = len(self._open_rows)
        episodes = []
        for env_index in env_indices:
            length = min(int(self._lengths[env_index]), self.size() // n_envs)
            rows = (self.pos + env_index - n_envs * np.arange(length, 0, -1)) % self.buffer_size
            returns = arrays["rewards"][rows]
            steps_left = np.zeros((length, len(self.roster)), np.float32)
            stays = ~(arrays["terminated"][rows] | arrays["truncated"][rows])
            # Rewards after an agent's death count for its last life, until it acts again.
            earns_on = stays[:-1] | ~arrays[NOW + ACTING][rows[1:]]
            for step in range(length - 2, -1, -1):
                returns[step] += gamma * earns_on[step] * returns[step + 1]
                steps_left[step] = stays[step] * (steps_left[step + 1] + 1)
            arrays["returns"][rows] = returns
            arrays["steps_left"][rows] = steps_left
            episodes.append(rows)
        return episodes

    def copy_steps(self, rows: np.ndarray) -> Arrays:
        """The consecutive steps of one episode, linked among themselves."""
        steps = {name: array[rows] for name, array in self.arrays.items() if name != "priorities"}
        places = np.arange(len(rows))
        steps[NEXT_ROW] = np.where(steps[NEXT_ROW] == rows, places, places + 1)
        if decisions.STEPS in steps:
            steps[decisions.LAST_ROWS] = places[:, None] + np.maximum(steps[decisions.STEPS] - 1, 0)
        return steps

    def get_state(self) -> dict[str, Any]:
        state = {
            "arrays": {name: array[: self.size()] for name, array in self.arrays.items()},
            "position": self.pos,
            "open_rows": self._open_rows,
            "open_lengths": self._open_lengths(len(self._lengths)),
            "bootstrap_terminal": self.bootstrap_terminal,
            "gamma": self._gamma,
        }
        if self._open_decisions is not None:
            state["open_decisions"] = self._open_decisions.state_dict()
        if self._lanes is not None:
            state["lanes"] = self._lanes.state_dict()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over saved steps. Nothing changes unless they all fit. Arrays that are not views end up empty."""
        state = self._in_common_layout(state)
        size = len(state["arrays"][NEXT_ROW])
        unknown_returns = np.broadcast_to(np.float32(UNKNOWN), (size, len(self.roster)))
        saved = dict.fromkeys(_RETURN_COLUMNS, unknown_returns) | state["arrays"]
        check_fit(self, state, saved)

        self._gamma = state.get("gamma")
        if "returns" in state["arrays"]:
            self.keep_returns()
        self._open_decisions = None
        for name in decisions.COLUMNS:
            self.arrays.pop(name, None)
        if "open_decisions" in state:
            self._add_decision_columns()
            self._open_decisions = OpenDecisions(0, 0)
            self._open_decisions.load_state_dict(state["open_decisions"])
        if isinstance(self.roster, PackedRoster):
            self._lanes = Lanes.from_state_dict(self.roster.full, state["lanes"])
            self.roster = self._lanes.roster
        self._lengths = state.get("open_lengths", np.zeros(0, np.int64))
        self._ended = np.zeros(len(self._lengths), bool)
        self._open_rows = state["open_rows"].copy()
        self.full = size == self.buffer_size
        self.pos = state["position"] % size if self.full else size

        # A ring that had wrapped is unrolled if it now has more room, so that the oldest steps still go first.
        first_row = state["position"] % size if 0 < size < self.buffer_size else 0
        for name, array in self.arrays.items():
            move_rows(saved[name], array, first_row)
        if self._on_device is not None:
            self._on_device.note_written(slice(size))
        links = [self.arrays[NEXT_ROW][:size], self._open_rows]
        if self._open_decisions is not None:
            links += [self.arrays[decisions.LAST_ROWS][:size], self._open_decisions.rows]
        for rows in links if first_row else ():
            is_link = rows != NO_ROW
            np.subtract(rows, first_row, out=rows, where=is_link)
            np.mod(rows, size, out=rows, where=is_link)

    def _in_common_layout(self, state: dict[str, Any]) -> dict[str, Any]:
        """Widen or unpack this buffer, or the saved one, until the two are laid out alike."""
        saved = state.get("lanes")
        roster = self.roster
        if isinstance(roster, PackedRoster):
            if saved is None or saved["groups"] != roster.full_groups:
                self.unpack()
            elif any(np.greater(saved["widths"], roster.widths)):
                self._lay_out_for(roster.with_widths(np.maximum(saved["widths"], roster.widths).tolist()))
        if saved is None or (isinstance(self.roster, PackedRoster) and saved["widths"] == self.roster.widths):
            return state
        return state_for(self.roster, state, NOW + MEMBERS)
