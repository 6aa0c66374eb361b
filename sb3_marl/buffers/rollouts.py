"""The steps of one on-policy rollout, and the minibatches made of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_marl.spaces.roster import PRESENT, STATE, Roster
from sb3_marl.spaces.tensors import BYTES_PER_DRAW
from sb3_marl.utils.validation import format_bytes, total_memory

#: Whether an env copy is at the first step of an episode; the state of the actors' and the critics' LSTMs.
STARTS, MEMORIES = "starts", ("actor_memory", "critic_memory")


class RolloutBuffer:
    """Arrays of ``[steps, copies, ...]``, under the keys of a team observation and those below.

    :param sequence_length: LSTMs are trained on this many consecutive steps, so their state is kept that often.
    """

    def __init__(
        self,
        n_steps: int,
        n_envs: int,
        roster: Roster,
        with_state: bool,
        memory_sizes: tuple[int, int],
        sequence_length: int,
    ) -> None:
        self.n_steps, self.n_envs, self.pos = n_steps, n_envs, 0
        self._recurrent = any(memory_sizes)
        self.sequence_length = min(sequence_length, n_steps) if self._recurrent else 1
        self.observation_keys = [key for key in roster.fields if with_state or key != STATE]
        columns = {key: roster.fields[key] for key in self.observation_keys}
        columns |= {"actions": ((roster.action_size,), np.float32), STARTS: ((), np.bool_)}
        # ``final_values`` is what follows an agent's last step: 0, unless that was truncated.
        columns |= dict.fromkeys(("log_probs", "values", "rewards", "final_values"), ((len(roster),), np.float32))
        columns["ends"] = (len(roster),), np.bool_
        n_bytes = (
            n_steps * n_envs * sum(int(np.prod(shape)) * np.dtype(kind).itemsize for shape, kind in columns.values())
        )
        if n_bytes > (memory := total_memory()):
            raise ValueError(
                f"A rollout of {n_steps * n_envs:,} steps for {len(roster)} agents needs {format_bytes(n_bytes)}, but "
                f"this machine has {format_bytes(memory)} of memory. Lower n_steps, or shrink the observations."
            )
        self.arrays: dict[str, np.ndarray] = {
            name: np.zeros((n_steps, n_envs, *shape), kind) for name, (shape, kind) in columns.items()
        }
        n_sequences = -(-n_steps // self.sequence_length)
        self.memories = [np.zeros((n_sequences, n_envs, len(roster), size), np.float32) for size in memory_sizes]

    @property
    def full(self) -> bool:
        return self.pos == self.n_steps

    def has_shape(self, n_steps: int, n_envs: int, sequence_length: int) -> bool:
        same_sequences = not self._recurrent or self.sequence_length == min(sequence_length, n_steps)
        return (self.n_steps, self.n_envs) == (n_steps, n_envs) and same_sequences

    def add(self, step: dict[str, np.ndarray], memories: tuple[np.ndarray, ...]) -> None:
        for name, array in self.arrays.items():
            array[self.pos] = step[name]
        if self.pos % self.sequence_length == 0:
            for kept, memory in zip(self.memories, memories, strict=True):
                kept[self.pos // self.sequence_length] = memory
        self.pos += 1

    def break_episodes(self) -> None:
        """The env was reset in the middle of its episodes. The last values stand in for what would have followed."""
        if self.pos:
            ends, last = self.arrays["ends"][self.pos - 1], self.pos - 1
            self.arrays["final_values"][last] += self.arrays["values"][last] * ~ends
            ends[:] = True

    def draws(
        self, extra: dict[str, np.ndarray], batch_size: int, rng: np.random.Generator
    ) -> Iterator[tuple[dict[str, np.ndarray], int]]:
        """One pass in random order, as arrays that hold some equal minibatches end to end, and their number.

        A minibatch holds whole sequences, step after step, and their LSTM states.

        :param extra: more ``[steps, copies, ...]`` arrays to take along.
        """
        length = self.sequence_length
        columns = {name: self.arrays[name] for name in (*self.observation_keys, "actions", "log_probs")} | extra
        if self._recurrent:
            columns[STARTS] = self._life_starts()
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in columns.items()}
        order, per_batch = rng.permutation(len(self.memories[0]) * self.n_envs), max(batch_size // length, 1)
        at_once = max(BYTES_PER_DRAW // (per_batch * length * sum(array[0].nbytes for array in flat.values())), 1)
        whole, rest = np.split(order, [len(order) // per_batch * per_batch])
        by_minibatch = whole.reshape(-1, per_batch)
        together = [by_minibatch[first : first + at_once] for first in range(0, len(by_minibatch), at_once)]
        if len(rest):
            together.append(rest[None])
        for chosen in together:
            sequences, copies = np.divmod(chosen, self.n_envs)
            # ``[minibatches, steps, sequences]``
            steps = sequences[:, None] * length + np.arange(length)[:, None]
            rows = (np.minimum(steps, self.n_steps - 1) * self.n_envs + copies[:, None]).ravel()
            drawn = {name: array.take(rows, axis=0) for name, array in flat.items()}
            drawn[PRESENT] &= (steps < self.n_steps).reshape(-1, 1)  # The last sequence may be padded.
            if self._recurrent:
                by_minibatch_starts = drawn[STARTS].reshape(*steps.shape, -1)
                # ``[agents, steps, minibatches * sequences]``
                drawn[STARTS] = np.concatenate(list(by_minibatch_starts), axis=1).transpose(2, 0, 1)
                for name, memory in zip(MEMORIES, self.memories, strict=True):
                    drawn[name] = memory[sequences.ravel(), copies.ravel()]
            yield drawn, len(chosen)

    def _life_starts(self) -> np.ndarray:
        """``[steps, copies, agents]``: where an LSTM forgets, at an episode's start and after its agent has ended."""
        starts = np.repeat(self.arrays[STARTS][..., None], self.arrays["ends"].shape[2], axis=2)
        starts[1:] |= (self.arrays["ends"] & self.arrays[PRESENT])[:-1]
        return starts

    def get_state(self) -> dict[str, Any]:
        return {"arrays": {name: array[: self.pos] for name, array in self.arrays.items()}, "memories": self.memories}

    def set_state(self, state: dict[str, Any]) -> bool:
        """Take over a saved part of a rollout, if it is of one with the same shape."""
        pos = len(state["arrays"][STARTS])
        saved, own = (
            [*state["arrays"].values(), *state["memories"]],
            [*(a[:pos] for a in self.arrays.values()), *self.memories],
        )
        if [array.shape for array in saved] != [array.shape for array in own]:
            return False
        for target, source in zip(own, saved, strict=True):
            target[...] = source
        self.pos = pos
        return True
