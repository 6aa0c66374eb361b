"""The steps of one on-policy rollout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_marl.buffers.advantages import STARTS, Advantages, NextStep, decision_advantages, generalized_advantages
from sb3_marl.buffers.carried import CarriedDecisions
from sb3_marl.buffers.sequences import LIFE_STARTS, LOSS_MASK, MEMORIES, Sequences
from sb3_marl.spaces.roster import ACTING, STATE, JointObservation, Roster
from sb3_marl.utils.validation import format_bytes, total_memory


class RolloutBuffer:
    """Arrays of ``[steps, envs, ...]``, under the keys of a joint observation and those below.

    :param rnn_sizes: the sizes of the actors' and of the critics' LSTM state.
    :param sequence_length: LSTMs are trained on this many consecutive steps, so their state is kept that often.
    """

    def __init__(
        self,
        n_steps: int,
        n_envs: int,
        roster: Roster,
        with_state: bool,
        rnn_sizes: tuple[int, int],
        sequence_length: int,
    ) -> None:
        self.n_steps = n_steps
        self.n_envs = n_envs
        self.pos = 0
        self._recurrent = any(rnn_sizes)
        self.sequence_length = min(sequence_length, n_steps) if self._recurrent else 1
        self.observation_keys = [key for key in roster.fields if with_state or key != STATE]
        #: What the latest step led to.
        self.last_outcome: JointObservation | None = None
        #: The steps of a rollout that was cut short by a change of its shape. They join the next one.
        self.leftover: Sequences | None = None
        self._carried: CarriedDecisions | None = None
        #: Whether an agent has ever had a reward after its death.
        self._pays_the_dead = False
        self._is_dead = np.zeros((n_envs, len(roster)), bool)

        columns = {key: roster.fields[key] for key in self.observation_keys}
        columns["actions"] = (roster.action_size,), np.float32
        columns[STARTS] = (), np.bool_
        # ``final_values`` is what follows an agent's end: 0, unless that came by a time limit.
        for name in ("log_probs", "values", "rewards", "final_values"):
            columns[name] = (len(roster),), np.float32
        for name in ("ends", "timed_out"):
            columns[name] = (len(roster),), np.bool_
        row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        n_bytes = n_steps * n_envs * row_bytes
        memory = total_memory()
        if n_bytes > memory:
            raise ValueError(
                f"A rollout of {n_steps * n_envs:,} steps for {len(roster)} agents needs {format_bytes(n_bytes)}, but "
                f"this machine has {format_bytes(memory)} of memory. Lower n_steps, or shrink the observations."
            )
        self.arrays: dict[str, np.ndarray] = {
            name: np.zeros((n_steps, n_envs, *shape), dtype) for name, (shape, dtype) in columns.items()
        }
        n_sequences = math.ceil(n_steps / self.sequence_length)
        self.memories = [np.zeros((n_sequences, n_envs, len(roster), size), np.float32) for size in rnn_sizes]

    @property
    def full(self) -> bool:
        return self.pos == self.n_steps

    def has_shape(self, n_steps: int, n_envs: int, sequence_length: int) -> bool:
        same_sequences = not self._recurrent or self.sequence_length == min(sequence_length, n_steps)
        return (self.n_steps, self.n_envs) == (n_steps, n_envs) and same_sequences

    def add(
        self, step: dict[str, np.ndarray], memories: tuple[np.ndarray, ...], outcome: JointObservation | None = None
    ) -> None:
        self.last_outcome = outcome
        for name, array in self.arrays.items():
            array[self.pos] = step[name]
        if self._recurrent and self.pos % self.sequence_length == 0:
            for kept, memory in zip(self.memories, memories, strict=True):
                kept[self.pos // self.sequence_length] = memory
        self.pos += 1

    def clear(self) -> None:
        self.pos = 0
        self.leftover = None
        self._carried = None

    def break_episodes(self, values_of: Callable[[JointObservation], np.ndarray]) -> None:
        """The env is reset in the middle of its episodes, which counts as a time limit.

        Agents that would have acted next bootstrap from their next values, and those that have just acted and now
        wait from their last ones. The open decisions of the other waiting agents are lost.

        :param values_of: the critics' ``[envs, agents]`` values of the observation after the latest step.
        """
        if not self.pos:
            self._carried = None
            return
        last = {name: array[self.pos - 1] for name, array in self.arrays.items()}
        is_cut_off = last[ACTING] & ~last["ends"]
        last["final_values"][is_cut_off] = last["values"][is_cut_off]
        if self.last_outcome is not None:
            acts_next = self.last_outcome[ACTING] & ~last["ends"]
            last["final_values"][acts_next] = values_of(self.last_outcome)[acts_next]
            is_cut_off |= acts_next
            self.last_outcome = None
        last["timed_out"] |= is_cut_off
        last["ends"] |= is_cut_off

    def advantages(self, next_step: NextStep, gamma: float, gae_lambda: float) -> np.ndarray | Advantages:
        """Of the full rollout: a plain ``[steps, envs, agents]`` array if all agents have acted at every step."""
        arrays = self.arrays
        nobody_waits = arrays[ACTING].all() and (next_step.acting | arrays["ends"][-1]).all()
        if nobody_waits and self._carried is None and not self._pays_the_dead:
            next_values = np.concatenate([arrays["values"][1:], next_step.values[None]])
            next_values = np.where(arrays["ends"], arrays["final_values"], next_values)
            return generalized_advantages(
                arrays["rewards"], arrays["values"], next_values, arrays["ends"], gamma, gae_lambda
            )
        return decision_advantages(arrays, next_step, gamma, gae_lambda, self._pays_the_dead)

    def finish(self, next_step: NextStep, gamma: float, gae_lambda: float) -> Sequences:
        """Empty the full rollout, and return the sequences that hold a complete decision, with their advantages."""
        sequences = self._finish_own_steps(next_step, gamma, gae_lambda)
        leftover = self.leftover
        self.leftover = None
        return sequences if leftover is None else sequences.joined(leftover)

    def finish_early(
        self, values_of: Callable[[JointObservation], np.ndarray], gamma: float, gae_lambda: float
    ) -> Sequences:
        """``finish``, where the episodes do not go on in a next rollout."""
        self.break_episodes(values_of)
        shape = self._is_dead.shape
        nothing_follows = NextStep(np.zeros(shape, bool), np.zeros(shape, np.float32), np.ones(self.n_envs, bool))
        return self.finish(nothing_follows, gamma, gae_lambda)

    def _finish_own_steps(self, next_step: NextStep, gamma: float, gae_lambda: float) -> Sequences:
        self._note_deaths()
        advantages = self.advantages(next_step, gamma, gae_lambda)
        self.pos = 0
        if isinstance(advantages, np.ndarray):
            return self._sequences({"advantages": advantages})

        earlier = None if self._carried is None else self._carried.with_gamma(gamma)
        is_plain = np.array_equal(advantages.is_complete, self.arrays[ACTING]) and earlier is None
        if is_plain and self.arrays[ACTING].any(axis=2).all():
            return self._sequences({"advantages": advantages.values})
        sequences = self._sequences({"advantages": advantages.values, LOSS_MASK: advantages.is_complete})
        carried = CarriedDecisions.left_open(sequences, advantages, self.arrays["rewards"], gamma)
        sequences = sequences.take(np.flatnonzero(sequences.steps[LOSS_MASK].any(axis=(1, 2))))
        if earlier is not None:
            sequences = sequences.joined(earlier.completed(advantages.from_start))
            carried = carried.joined(earlier.still_open(advantages.from_start, self.arrays["rewards"], gamma))
        self._carried = carried if len(carried.steps) else None
        return sequences

    def _note_deaths(self) -> None:
        arrays = self.arrays
        deaths = arrays["ends"] & ~arrays["timed_out"]
        if arrays[ACTING].all():
            self._is_dead = deaths[-1]
            return
        for step in range(self.n_steps):
            self._is_dead &= ~(arrays[ACTING][step] | arrays[STARTS][step, :, None])
            self._pays_the_dead = self._pays_the_dead or bool(arrays["rewards"][step][self._is_dead].any())
            self._is_dead |= deaths[step]

    def _sequences(self, more_columns: dict[str, np.ndarray]) -> Sequences:
        """Sequence ``i * n_envs + j`` is the ``i``-th of env copy ``j``."""
        names = (*self.observation_keys, "actions", "log_probs", "values")
        columns = {name: self.arrays[name] for name in names} | more_columns
        memories = {}
        if self._recurrent:
            # An LSTM forgets at an episode's start, and after its own agent has ended.
            life_starts = np.repeat(self.arrays[STARTS][..., None], self.arrays["ends"].shape[2], axis=2)
            life_starts[1:] |= self.arrays["ends"][:-1]
            columns[LIFE_STARTS] = life_starts
            for name, memory in zip(MEMORIES, self.memories, strict=True):
                memories[name] = memory.reshape(len(memory) * self.n_envs, *memory.shape[2:])
        return Sequences({name: self._cut(array) for name, array in columns.items()}, memories)

    def _cut(self, array: np.ndarray) -> np.ndarray:
        """From ``[steps, envs, ...]`` to ``[sequences, steps, ...]``. Nobody is present in the last ones' padding."""
        length = self.sequence_length
        n_missing = -self.n_steps % length
        if n_missing:
            array = np.concatenate([array, np.zeros((n_missing, *array.shape[1:]), array.dtype)])
        by_sequence = array.reshape(-1, length, *array.shape[1:]).swapaxes(1, 2)
        return by_sequence.reshape(len(by_sequence) * self.n_envs, length, *array.shape[2:])

    def get_state(self) -> dict[str, Any]:
        return {
            "arrays": {name: array[: self.pos] for name, array in self.arrays.items()},
            "memories": [memory[: math.ceil(self.pos / self.sequence_length)] for memory in self.memories],
            "sequence_length": self.sequence_length,
            "last_outcome": self.last_outcome if self.pos else None,
            "leftover": None if self.leftover is None else self.leftover._asdict(),
            "carried": None if self._carried is None else self._carried.state_dict(),
            "pays_the_dead": self._pays_the_dead,
            "is_dead": self._is_dead,
        }

    def set_state(self, state: dict[str, Any]) -> bool:
        """Take over a saved part of a rollout, if this one can go on from it."""
        # The first release did not store who had timed out.
        arrays = {"timed_out": state["arrays"]["final_values"] != 0} | state["arrays"]
        pos = len(arrays[STARTS])
        length = state.get("sequence_length", self.sequence_length)
        is_cut_alike = length == self.sequence_length or pos <= min(length, self.sequence_length)
        if arrays.keys() != self.arrays.keys() or not is_cut_alike:
            return False
        n_sequences = math.ceil(pos / self.sequence_length)
        saved = [*(arrays[name] for name in self.arrays), *(memory[:n_sequences] for memory in state["memories"])]
        own = [*(array[:pos] for array in self.arrays.values()), *(memory[:n_sequences] for memory in self.memories)]
        if [array.shape for array in saved] != [array.shape for array in own]:
            return False
        for target, source in zip(own, saved, strict=True):
            target[...] = source
        self.pos = pos
        self.last_outcome = state.get("last_outcome")
        self.leftover = Sequences(**state["leftover"]) if state.get("leftover") else None
        self._carried = CarriedDecisions.from_state_dict(state["carried"]) if state.get("carried") else None
        self._pays_the_dead = state.get("pays_the_dead", False)
        self._is_dead[:] = state.get("is_dead", False)
        return True
