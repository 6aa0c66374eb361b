"""Uniform replay of joint transitions, with n-step returns."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch as th

from sb3_marl.spaces.roster import PRESENT, STATE, JointObservation, Roster
from sb3_marl.spaces.tensors import BYTES_PER_DRAW, Batch, action_tensors, batch_last, observation_tensors
from sb3_marl.utils.validation import check_flag, format_bytes, total_memory

_NOW, _NEXT = "observation/", "next_observation/"
_RETURN_COLUMNS, _UNKNOWN = ("returns", "steps_left"), -1
#: Loading holds this much of a buffer twice.
BYTES_PER_MOVE = 4 * 2**20

#: Gives the rewards to learn from, for a batch of observations, joint actions and the env's rewards.
Relabel = Callable[[JointObservation, np.ndarray, np.ndarray], np.ndarray]
#: The indices of each team's members.
Teams = Sequence[Sequence[int]]


class ReplayBuffer:
    """A ring of arrays, with one row per joint step of one env copy.

    Each row links to the next step of its episode, so n-step returns work for any number of env copies.
    The algorithm builds the buffer. ``size()`` and the options are public; the rest, subclassing included, is internal.

    :param bootstrap_terminal: treat a termination like a time limit, and bootstrap through it.
    """

    def __init__(
        self,
        buffer_size: int,
        roster: Roster,
        device: th.device,
        with_state: bool,
        *,
        bootstrap_terminal: bool = False,
    ) -> None:
        check_flag("bootstrap_terminal", bootstrap_terminal)
        self.buffer_size = buffer_size
        self.roster = roster
        self.device = device
        self.with_state = with_state
        self.bootstrap_terminal = bootstrap_terminal
        self._keys = [key for key in roster.fields if with_state or key != STATE]

        columns = self._columns()
        row_bytes = sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        self.n_bytes = row_bytes * buffer_size
        if self.n_bytes > (memory := total_memory()):
            raise ValueError(
                f"A replay buffer of {buffer_size:,} steps for {len(roster)} agents needs "
                f"{format_bytes(self.n_bytes)}, but this machine has {format_bytes(memory)} of memory. Lower "
                f"buffer_size ({memory // 2 // row_bytes:,} steps would fill half of the memory), or shrink the "
                "observations."
            )
        self.arrays: dict[str, np.ndarray] = {
            name: np.zeros((buffer_size, *shape), dtype) for name, (shape, dtype) in columns.items()
        }
        self.reset()

    def _columns(self) -> dict[str, Any]:
        """The shape and dtype of each part of a row."""
        roster = self.roster
        columns = {prefix + key: roster.fields[key] for prefix in (_NOW, _NEXT) for key in self._keys}
        columns["actions"] = (roster.action_size,), np.float32
        columns["rewards"] = (len(roster),), np.float32
        columns["terminated"] = columns["truncated"] = (len(roster),), np.bool_
        columns["following"] = (), np.int64
        return columns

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
        #: For each env copy, the steps of its latest episode, and whether that has ended.
        self._lengths, self._ended = np.zeros(0, np.int64), np.zeros(0, bool)

    def add(
        self,
        observation: JointObservation,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observation: JointObservation,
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
        for block in self.roster.blocks:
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
        if "steps_left" in arrays:
            arrays["steps_left"][rows] = _UNKNOWN
        goes_on = self._lengths * ~self._ended if len(self._lengths) == len(rows) else np.zeros_like(rows)
        self._lengths, self._ended = goes_on + 1, dones.copy()
        # Its last observation is in this row only, so a return of several steps ends here for all.
        self._open_rows = np.where(dones | bootstrapped.any(axis=1), -1, rows)
        self.pos, self.full = end % self.buffer_size, self.full or end >= self.buffer_size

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
        return self.read(rng.integers(self.size(), size=batch_size), n_steps, gamma, relabel, teams=teams)

    def read(
        self,
        rows: np.ndarray,
        n_steps: int = 1,
        gamma: float = 1.0,
        relabel: Relabel | None = None,
        arrays: dict[str, np.ndarray] | None = None,
        teams: Teams = (),
    ) -> Batch:
        """The transitions that start at ``rows`` and last up to ``n_steps``.

        :param arrays: steps from ``copy_steps``, to read in place of the buffer's.
        :param teams: agents whose values are mixed into one. Their returns do not stop at their own deaths, but when
            no member of the team is left, so what a member earns after it respawns still counts.
        """
        arrays = arrays or self.arrays
        # At an episode's end a row follows itself.
        chain = np.array(list(accumulate(range(n_steps - 1), lambda at, _: arrays["following"].take(at), initial=rows)))
        paid = arrays["rewards"].take(chain, axis=0)
        if relabel is not None:
            steps = chain.ravel()
            stored = self.observation_at(steps, arrays), arrays["actions"][steps], paid.reshape(len(steps), -1)
            paid = relabel(*stored).reshape(paid.shape)
        factors = self._goes_on(arrays, chain, teams) * np.float32(gamma)
        rewards, discounts = paid[0], factors[0]
        for step in range(1, n_steps):
            moved = (chain[step] != chain[step - 1])[:, None]
            rewards += discounts * moved * paid[step]
            discounts = np.where(moved, discounts * factors[step], discounts)
        returns: dict = {
            name: batch_last(arrays[name][rows], self.device) for name in _RETURN_COLUMNS if name in arrays
        }
        later = {key: arrays[_NEXT + key].take(chain[-1], axis=0) for key in self._keys}
        return Batch(
            observation_tensors(self.roster, self.observation_at(rows, arrays), self.device, self.with_state),
            action_tensors(self.roster, arrays["actions"].take(rows, axis=0), self.device),
            batch_last(rewards, self.device),
            observation_tensors(self.roster, later, self.device, self.with_state),
            batch_last(discounts, self.device),
            **returns,
        )

    def _goes_on(self, arrays: dict[str, np.ndarray], chain: np.ndarray, teams: Teams) -> np.ndarray:
        """Whether each agent's return runs past each step in ``chain``, as ``[steps, batch, agents]``."""
        goes_on: np.ndarray = ~arrays["terminated"].take(chain, axis=0) | self.bootstrap_terminal
        if teams and not goes_on.all():
            survives = goes_on & arrays[_NEXT + PRESENT].take(chain, axis=0)
            for members in teams:
                goes_on[..., members] = survives[..., members].any(axis=-1, keepdims=True)
        return goes_on

    def observation_at(self, rows: np.ndarray, arrays: dict[str, np.ndarray]) -> JointObservation:
        return {key: arrays[_NOW + key].take(rows, axis=0) for key in self._keys}

    def note_errors(self, batch: Batch, values: th.Tensor, targets: th.Tensor) -> None:
        """Hear how far off the ``[agents, batch]`` values of a drawn batch were."""

    def keep_returns(self) -> None:
        """From now on, have room for what ``close_episodes`` finds."""
        for name in _RETURN_COLUMNS:
            if name not in self.arrays:
                self.arrays[name] = np.zeros((self.buffer_size, len(self.roster)), np.float32)
                self.arrays[name][: self.size()] = _UNKNOWN

    def close_episodes(self, copies: np.ndarray, gamma: float) -> list[np.ndarray]:
        """Fill in the returns of the episodes that the last step ended in these copies, and give their rows."""
        arrays, n_envs, episodes = self.arrays, len(self._open_rows), []
        for copy, length in zip(copies, np.minimum(self._lengths[copies], self.size() // n_envs), strict=True):
            rows = (self.pos + copy - n_envs * np.arange(length, 0, -1)) % self.buffer_size
            returns, steps_left = arrays["rewards"][rows], np.zeros((length, len(self.roster)), np.float32)
            stays = ~(arrays["terminated"][rows] | arrays["truncated"][rows])
            for step in range(length - 2, -1, -1):
                returns[step] += gamma * stays[step] * returns[step + 1]
                steps_left[step] = stays[step] * (steps_left[step + 1] + 1)
            arrays["returns"][rows], arrays["steps_left"][rows] = returns, steps_left
            episodes.append(rows)
        return episodes

    def copy_steps(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The consecutive steps of one episode, linked among themselves."""
        steps = {name: array[rows] for name, array in self.arrays.items() if name != "priorities"}
        return steps | {"following": np.arange(len(rows)) + (steps["following"] != rows)}

    def get_state(self) -> dict[str, Any]:
        return {
            "arrays": {name: array[: self.size()] for name, array in self.arrays.items()},
            "position": self.pos,
            "open_rows": self._open_rows,
            "open_lengths": self._lengths * ~self._ended,
            "bootstrap_terminal": self.bootstrap_terminal,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over saved steps. Nothing changes unless they all fit. Arrays that are not views end up empty."""
        saved = state["arrays"]
        size, position = len(saved["following"]), state["position"]
        unknown_returns = np.broadcast_to(np.float32(_UNKNOWN), (size, len(self.roster)))
        saved = dict.fromkeys(_RETURN_COLUMNS, unknown_returns) | saved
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

        if "returns" in state["arrays"]:
            self.keep_returns()
        self._lengths = state.get("open_lengths", np.zeros(0, np.int64))
        self._ended = np.zeros(len(self._lengths), bool)
        # A ring that had wrapped is unrolled if it now has more room, so that the oldest steps still go first.
        turn = position % size if 0 < size < self.buffer_size else 0
        for name, array in self.arrays.items():
            _move_rows(saved[name], array, turn)
        next_rows = self.arrays["following"][:size]
        next_rows -= turn
        next_rows %= max(size, 1)
        self._open_rows = np.where(open_rows >= 0, (open_rows - turn) % max(size, 1), -1)
        self.full = size == self.buffer_size
        self.pos = position % size if self.full else size


def _move_rows(source: np.ndarray, target: np.ndarray, first_row: int) -> None:
    """Fill the start of ``target`` with ``source``, rotated so that its ``first_row`` comes first.

    The target's rows take no memory until they are written. So the source is cut shorter after each piece that is
    copied from its end, and the two together never take much more than one of them.
    """
    n_rows = len(source)
    rows_per_move = max(1, BYTES_PER_MOVE // max(1, target[0].nbytes))
    for start in reversed(range(0, n_rows, rows_per_move)):
        stop = min(start + rows_per_move, n_rows)
        target[(np.arange(start, stop) - first_row) % n_rows] = source[start:stop]
        if source.flags.owndata:
            source.resize((start, *source.shape[1:]), refcheck=False)
