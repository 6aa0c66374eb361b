"""Uniform replay of joint transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_marl.buffers import links, samplers
from sb3_marl.buffers.batches import AgentColumn, Batch
from sb3_marl.buffers.links import (
    CONTINUES,
    DONES,
    N_ENVS,
    NEXT_STEP,
    TERMINATED,
    TRUNCATED,
    Timing,
    observation_to_bootstrap,
)
from sb3_marl.buffers.on_device import DeviceCopy
from sb3_marl.buffers.packing import Packer, check_packing, laid_out_for
from sb3_marl.buffers.store import Arrays, Columns, Store, n_rows_in, newest_part
from sb3_marl.buffers.transitions import NEXT, NOW, RNN_STATES, ReplaySteps, ReturnOptions
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, WAITING, JointObservation, Roster
from sb3_marl.spaces.tensors import BYTES_PER_DRAW
from sb3_marl.utils.validation import check_flag

_LARGEST_STATE = float(np.finfo(np.float16).max)


class ReplayBuffer:
    """Keeps the latest joint steps, each with its own rewards. Returns are summed when a batch is drawn.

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
        declared: Mapping[str, AgentColumn],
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
        self.declared = dict(declared)
        self._reward_names = ["rewards", *(name for name, column in declared.items() if column.is_reward)]
        #: By a declared column of costs, the reward that a unit of it takes away.
        self.prices: dict[str, float] = {}
        self._timing = Timing()
        #: Logged steps, which no new step replaces.
        self.logs: ReplayBuffer | None = None
        self._given_keys = [key for key in roster.fields if key != MEMBERS and (with_state or key != STATE)]
        self._allocate(roster)
        self.reset()

    def _allocate(self, roster: Roster) -> None:
        """Make an empty store for this roster. If it would not fit in memory, nothing changes."""
        keys = [key for key in roster.fields if self.with_state or key != STATE]
        observed = {prefix + key: roster.fields[key] for prefix in (NOW, NEXT) for key in keys}
        what = f"A replay buffer of {self.buffer_size:,} steps for {len(roster)} agents"
        self.store = Store(self.buffer_size, {**observed, **self._columns(roster)}, what, "buffer_size")
        self.n_bytes = self.store.row_bytes * self.buffer_size
        #: That of the rows and the batches. If it is packed, ``add`` still takes steps of the full roster.
        self.roster = roster
        self._packer = Packer(roster) if isinstance(roster, PackedRoster) else None
        bulky = [name for name, (_, dtype) in observed.items() if dtype != np.bool_]
        device_copy = DeviceCopy.if_it_fits(self.store, bulky, self.device)
        self.steps = ReplaySteps(
            self.store, roster, self.device, keys, self._timing, self.declared, device_copy, self.prices
        )

    def _columns(self, roster: Roster) -> Columns:
        """Those beside the observations."""
        n_agents = len(roster)
        columns = {
            **links.COLUMNS,
            NEXT_STEP: ((), np.int32),
            "actions": ((roster.action_size,), np.float32),
            "rewards": ((n_agents,), np.float32),
            TERMINATED: ((n_agents,), np.bool_),
            TRUNCATED: ((n_agents,), np.bool_),
            **{name: ((n_agents, *column.shape), column.dtype) for name, column in self.declared.items()},
        }
        if self.rnn_size:
            # A stored state is from older weights, which puts it further off than half precision does.
            columns[RNN_STATES] = (n_agents, self.rnn_size), np.float16
        return columns

    @property
    def arrays(self) -> Arrays:
        return self.store.arrays

    def size(self) -> int:
        """The number of joint steps held, with those of any logs."""
        return self.store.size + (0 if self.logs is None else self.logs.size())

    def reset(self) -> None:
        """Forget all steps."""
        self.store.clear()
        self.break_episodes()
        self.logs = None

    def keep_newest(self, n_steps: int) -> None:
        """Forget the older steps that were collected. The logs stay."""
        logs = self.logs
        self.logs = None
        if not n_steps:
            self.reset()
        elif n_steps < self.store.size:
            self.set_state(self.get_state(n_steps))
        self.logs = logs

    def set_logs(self, columns: Arrays) -> None:
        """Replace the logs by these steps of one env."""
        has_next_decision = columns[NEXT + ACTING] | columns[TERMINATED]
        timing = Timing()
        timing.agents_wait = bool(np.any(columns[NOW + ACTING] & ~has_next_decision))
        state = {"arrays": columns, "position": 0, "n_open_rows": 0, "timing": timing.state_dict(), "packing": None}
        self.logs = self._buffer_of_logs(state | {"bootstrap_terminal": self.bootstrap_terminal})

    def _buffer_of_logs(self, state: dict[str, Any]) -> "ReplayBuffer":
        roster = self.roster.full if isinstance(self.roster, PackedRoster) else self.roster
        arguments = (roster, self.device, self.with_state, self.rnn_size, self.declared)
        logs = ReplayBuffer(n_rows_in(state), *arguments, bootstrap_terminal=self.bootstrap_terminal)  # type: ignore[arg-type]
        logs.set_state(state)
        return logs

    def break_episodes(self) -> None:
        """Say that the next steps do not continue the last ones, because the env was reset."""
        #: The rows of the latest step, and their number, for as long as the next step may continue them.
        self._open_rows: slice | np.ndarray = slice(0)
        self._n_open_rows = 0
        self._timing.has_died = None
        if self._packer is not None:
            self._packer.start_episodes(0)

    def unpack(self) -> None:
        """From now on, keep a place for every agent."""
        if isinstance(self.roster, PackedRoster):
            self._lay_out_for(self.roster.full)

    def _lay_out_for(self, roster: Roster) -> None:
        """Move the steps into a wider packing, or into the full roster."""
        state = self.get_state()
        self._allocate(roster)
        self.set_state(state)

    def add(self, observation: JointObservation, next_observation: JointObservation, step: Arrays) -> None:
        """Store one step of every env.

        :param next_observation: from before any reset.
        :param step: ``"actions"``, ``"rewards"``, the env's flags under ``TERMINATED``, ``TRUNCATED`` and ``DONES``,
            the declared columns, and with LSTMs their state from before this step.
        """
        row = dict(step)
        acts_next = next_observation[ACTING]
        if self.bootstrap_terminal:
            row[TRUNCATED] = step[TRUNCATED] | step[TERMINATED]
            row[TERMINATED] = np.zeros_like(step[TERMINATED])
        if np.count_nonzero(row[TRUNCATED]):
            row[TRUNCATED] = row[TRUNCATED] & ~row[TERMINATED]
            next_observation = observation_to_bootstrap(self.roster, observation, next_observation, row[TRUNCATED])
        for key in self._given_keys:
            row[NOW + key] = observation[key]
            row[NEXT + key] = next_observation[key]
        n_envs = len(acts_next)
        if self.rnn_size:
            row[RNN_STATES] = row[RNN_STATES].clip(-_LARGEST_STATE, _LARGEST_STATE)
        if n_envs != self._n_open_rows:
            self.break_episodes()

        had_died = self._timing.has_died
        rewards = list(map(row.__getitem__, self._reward_names))
        self._timing.add(observation[ACTING], rewards, row[NEXT + ACTING], row[TERMINATED], row[DONES])
        if self._packer is not None:
            is_rewarded = np.any(rewards, axis=0) & (False if had_died is None else had_died)
            row = self._packed(row, acts_next, is_rewarded)

        arrays = self.store.arrays
        continues = ~arrays[DONES][self._open_rows]
        arrays[CONTINUES][self._open_rows] = continues
        truncated = arrays[TRUNCATED][self._open_rows]
        leads_on = continues & ~truncated.any(axis=1) if np.count_nonzero(truncated) else continues
        arrays[NEXT_STEP][self._open_rows] = n_envs * leads_on
        self._open_rows = self.store.add({**row, N_ENVS: n_envs, CONTINUES: False, NEXT_STEP: 0})
        self._n_open_rows = n_envs

    def _packed(self, row: Arrays, acts_next: np.ndarray, is_rewarded: np.ndarray) -> Arrays:
        """The row in the store's layout, which is widened or unpacked if it has too few places.

        :param is_rewarded: the dead that get a reward. They have a place for this step alone.
        """
        assert self._packer is not None
        has_ended = row[TERMINATED] | row[TRUNCATED]
        is_alive = row[NOW + ACTING] | row.get(NOW + WAITING, False)
        stays = acts_next | row.get(NEXT + WAITING, False)
        needs_place = is_alive | stays | is_rewarded
        roster = self._packer.roster_for(needs_place)
        if roster is not self.roster:
            self._lay_out_for(roster)
        if self._packer is None:
            return row
        leaves = (has_ended | (is_rewarded & ~is_alive)) & ~stays | row[DONES][:, None]
        stored = {name: array for name, array in row.items() if name in self.store.arrays}
        packed, members = self._packer.pack(stored, needs_place, leaves)
        return packed | {NOW + MEMBERS: members, NEXT + MEMBERS: members}

    def batches_per_draw(self, batch_size: int) -> int:
        """Small batches are drawn several at a time, which spares most of the calls."""
        return max(1, BYTES_PER_DRAW // (self.store.row_bytes * batch_size))

    def sample(self, batch_size: int, options: ReturnOptions, rng: np.random.Generator) -> Batch:
        return self.steps.read(self.draw_rows(batch_size, rng), options, rng)[0]

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self._timing.agents_wait or self._timing.rewards_after_done:
            return samplers.uniform(self.store.size, count, rng, usable=self.store.arrays[NOW + ACTING])
        return rng.integers(self.store.size, size=count)

    def weigh_sequences(self, batch: Batch, rows: np.ndarray, is_sample: np.ndarray) -> Batch:
        """The batch of these ``[steps, sequences]`` rows, with whatever makes up for how they were drawn."""
        return batch

    def note_errors(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        """Hear how far off the ``[agents, batch]`` values of a drawn batch were."""

    def get_state(self, n_newest: int | None = None) -> dict[str, Any]:
        """:param n_newest: the most rows that it holds of the collected steps. Logs are always whole."""
        logs = {} if self.logs is None else {"logs": self.logs.get_state()}
        return {
            **logs,
            **newest_part(self.store.state_dict(), n_newest or self.buffer_size),
            "n_open_rows": self._n_open_rows,
            "bootstrap_terminal": self.bootstrap_terminal,
            "timing": self._timing.state_dict(),
            "packing": None if self._packer is None else self._packer.state_dict(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over saved steps, and any logs among them.

        Nothing changes unless they all fit. Arrays that are not views end up empty.
        """
        self._check_fit(state)
        logs = self._buffer_of_logs(state["logs"]) if "logs" in state else self.logs
        state = self._in_common_layout(state)
        self.store.load_state_dict({"arrays": state["arrays"], "position": state["position"]})
        self.logs = logs
        self._timing.load_state_dict(state["timing"])
        self._n_open_rows = state["n_open_rows"]
        self._open_rows = self.store.newest_rows(self._n_open_rows)
        if self._packer is not None:
            self._packer.places = state["packing"]["places"].copy()

    def _check_fit(self, state: Mapping[str, Any]) -> None:
        """Raise a ``ValueError`` for what the store's own checks would miss, or could not explain."""
        saved = state["arrays"]
        if state["bootstrap_terminal"] != self.bootstrap_terminal:
            raise ValueError(f"it was filled with bootstrap_terminal={state['bootstrap_terminal']}. Use the same")
        saved_size = saved[RNN_STATES].shape[-1] if RNN_STATES in saved else 0
        if self.rnn_size not in (0, saved_size):
            raise ValueError(
                f"it holds {saved_size} numbers of LSTM state for each agent, and this model needs {self.rnn_size}. "
                "Load it into a model with the policy and the policy_kwargs that filled it"
            )
        if self.with_state and NOW + STATE not in saved:
            raise ValueError(f"it has no {NOW + STATE!r}. The state is only stored under critic_scope='state'")
        links.check_links(saved, state["position"], state["n_open_rows"])
        full = self.roster.full if isinstance(self.roster, PackedRoster) else self.roster
        has_died = state["timing"]["has_died"]
        if has_died is not None:
            shape = state["n_open_rows"] or len(has_died), len(full)
            if has_died.shape != shape or has_died.dtype != bool:
                raise ValueError("its record of who has died has the wrong shape or type")
        if state["packing"] is not None:
            check_packing(full, state["packing"], saved[NOW + MEMBERS])

    def _in_common_layout(self, state: dict[str, Any]) -> dict[str, Any]:
        """Widen or unpack this buffer, or the saved one, until the two are laid out alike."""
        saved = state["packing"]
        roster = self.roster
        if isinstance(roster, PackedRoster):
            if saved is None or saved["groups"] != roster.full_groups:
                self.unpack()
            elif any(np.greater(saved["widths"], roster.widths)):
                self._lay_out_for(roster.with_widths(np.maximum(saved["widths"], roster.widths).tolist()))
        if saved is None or (isinstance(self.roster, PackedRoster) and saved["widths"] == self.roster.widths):
            return state
        return laid_out_for(self.roster, state, NOW + MEMBERS)
