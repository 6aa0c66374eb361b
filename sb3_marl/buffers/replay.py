"""Uniform replay of joint transitions, with n-step returns."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.agents import PRESENT, STATE, Team, TeamObservation
from sb3_marl.batches import Batch, action_tensors, batch_last, observation_tensors
from sb3_marl.checks import check_flag, format_bytes, total_memory

_NOW, _NEXT = "observation/", "next_observation/"
#: What is drawn at once should stay within the cache.
_BYTES_PER_DRAW = 2**20


class ReplayBuffer:
    """A ring of arrays, with one row per joint step of one env copy.

    Each row links to the next step of its episode, so n-step returns work for any number of env copies.
    The algorithm builds the buffer. ``size()`` and the options are public; the rest, subclassing included, is internal.

    :param bootstrap_terminal: treat a termination like a time limit, and bootstrap through it.
    """

    def __init__(
        self,
        buffer_size: int,
        team: Team,
        device: th.device,
        with_state: bool,
        *,
        bootstrap_terminal: bool = False,
    ) -> None:
        check_flag("bootstrap_terminal", bootstrap_terminal)
        self.buffer_size = buffer_size
        self.team = team
        self.device = device
        self.with_state = with_state
        self.bootstrap_terminal = bootstrap_terminal
        self._keys = [key for key in team.fields if with_state or key != STATE]

        columns = {prefix + key: team.fields[key] for prefix in (_NOW, _NEXT) for key in self._keys}
        columns["actions"] = (team.action_size,), np.float32
        columns["rewards"] = (len(team),), np.float32
        columns["terminated"] = columns["truncated"] = (len(team),), np.bool_
        columns["following"] = (), np.int64
        row_bytes = sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        self.n_bytes = row_bytes * buffer_size
        if self.n_bytes > (memory := total_memory()):
            raise ValueError(
                f"A replay buffer of {buffer_size:,} steps for {len(team)} agents needs {format_bytes(self.n_bytes)}, "
                f"but this machine has {format_bytes(memory)} of memory. Lower buffer_size "
                f"({memory // 2 // row_bytes:,} steps would fill half of the memory), or shrink the observations."
            )
        self.arrays: dict[str, np.ndarray] = {
            name: np.zeros((buffer_size, *shape), dtype) for name, (shape, dtype) in columns.items()
        }
        self.reset()

    def size(self) -> int:
        """The number of joint steps held."""
        return self.buffer_size if self.full else self.pos

    def reset(self) -> None:
        self.pos, self.full = 0, False
        self.break_episodes()

    def break_episodes(self) -> None:
        """Say that the next steps do not continue the last ones, because the env was reset."""
        #: For each env copy, the row that its next step continues, or -1.
        self._open_rows = np.zeros(0, np.int64)

    def add(
        self,
        observation: TeamObservation,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observation: TeamObservation,
        terminated: np.ndarray,
        truncated: np.ndarray,
        dones: np.ndarray,
    ) -> None:
        """Store one step of every env copy. ``next_observation`` is from before any reset."""
        arrays, end = self.arrays, self.pos + len(actions)
        rows = np.arange(self.pos, end) % self.buffer_size
        if len(self._open_rows) == len(rows):
            continued = self._open_rows >= 0
            arrays["following"][self._open_rows[continued]] = rows[continued]
        for key in self._keys:
            arrays[_NOW + key][rows] = observation[key]
            arrays[_NEXT + key][rows] = next_observation[key]
        # An agent that is bootstrapped is valued as if it had gone on, so the critics must still see it.
        bootstrapped = truncated | terminated if self.bootstrap_terminal else truncated & ~terminated
        arrays[_NEXT + PRESENT][rows] = next_observation[PRESENT] | bootstrapped
        for block in self.team.blocks:
            if block.mask_key and bootstrapped.any():
                # Envs forbid everything once an agent is done, but its value needs an action. The last mask stands in.
                usable = block.action.allows_an_action(next_observation[block.mask_key])[..., None]
                arrays[_NEXT + block.mask_key][rows] = np.where(
                    usable, next_observation[block.mask_key], observation[block.mask_key]
                )
        arrays["actions"][rows] = actions
        arrays["rewards"][rows] = rewards
        arrays["terminated"][rows] = terminated
        arrays["truncated"][rows] = truncated
        arrays["following"][rows] = rows
        # Its last observation is in this row only, so a return of several steps ends here for all.
        self._open_rows = np.where(dones | bootstrapped.any(axis=1), -1, rows)
        self.pos, self.full = end % self.buffer_size, self.full or end >= self.buffer_size

    def batches_per_draw(self, batch_size: int) -> int:
        return max(1, _BYTES_PER_DRAW * self.buffer_size // (self.n_bytes * batch_size))

    def sample(self, batch_size: int, rng: np.random.Generator, n_steps: int = 1, gamma: float = 1.0) -> Batch:
        return self.read(rng.integers(self.size(), size=batch_size), n_steps, gamma)

    def read(self, rows: np.ndarray, n_steps: int = 1, gamma: float = 1.0) -> Batch:
        """The transitions that start at ``rows`` and last up to ``n_steps``."""
        arrays, last = self.arrays, rows
        rewards = arrays["rewards"].take(rows, axis=0)
        discounts = self._discounts(rows, gamma)
        for _ in range(n_steps - 1):
            following = arrays["following"].take(last)
            moved, last = (following != last)[:, None], following
            rewards += discounts * moved * arrays["rewards"].take(last, axis=0)
            discounts = np.where(moved, discounts * self._discounts(last, gamma), discounts)
        now = {key: arrays[_NOW + key].take(rows, axis=0) for key in self._keys}
        later = {key: arrays[_NEXT + key].take(last, axis=0) for key in self._keys}
        return Batch(
            observations=observation_tensors(self.team, now, self.device, self.with_state),
            actions=action_tensors(self.team, arrays["actions"].take(rows, axis=0), self.device),
            rewards=batch_last(rewards, self.device),
            next_observations=observation_tensors(self.team, later, self.device, self.with_state),
            discounts=batch_last(discounts, self.device),
        )

    def _discounts(self, rows: np.ndarray, gamma: float) -> np.ndarray:
        goes_on = ~self.arrays["terminated"].take(rows, axis=0) | self.bootstrap_terminal
        return goes_on * np.float32(gamma)

    def get_state(self) -> dict[str, Any]:
        return {
            "arrays": {name: array[: self.size()] for name, array in self.arrays.items()},
            "position": self.pos,
            "open_rows": self._open_rows,
            "bootstrap_terminal": self.bootstrap_terminal,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over saved steps. Nothing changes unless they all fit."""
        saved = state["arrays"]
        size, position = len(saved["following"]), state["position"]
        if size > self.buffer_size:
            raise ValueError(f"it holds {size:,} steps, more than buffer_size={self.buffer_size:,}. Raise buffer_size")
        if state["bootstrap_terminal"] != self.bootstrap_terminal:
            raise ValueError(f"it was filled with bootstrap_terminal={state['bootstrap_terminal']}. Use the same")
        for name, array in self.arrays.items():
            if name not in saved:
                raise ValueError(f"it has no {name!r}. The state is only stored under critic_scope='state'")
            if saved[name].shape != (size, *array.shape[1:]) or saved[name].dtype != array.dtype:
                raise ValueError(f"its array {name!r} has the wrong shape or type")
        following, open_rows = saved["following"], state["open_rows"]
        if not 0 <= position <= size or np.any((following < 0) | (following >= size)) or np.any(open_rows >= size):
            raise ValueError("its links between steps point outside it")

        # A ring that had wrapped is unrolled if it now has more room, so that the oldest steps still go first.
        turn = position % size if 0 < size < self.buffer_size else 0
        for name, array in self.arrays.items():
            array[: size - turn], array[size - turn : size] = saved[name][turn:], saved[name][:turn]
        self.arrays["following"][:size] = (self.arrays["following"][:size] - turn) % max(size, 1)
        self._open_rows = np.where(open_rows >= 0, (open_rows - turn) % max(size, 1), -1)
        self.full = size == self.buffer_size
        self.pos = position % size if self.full else size
