"""A rollout cut into sequences, which minibatches are drawn from. Without LSTMs, a sequence is one step."""

from typing import NamedTuple

import numpy as np

from sb3_marl.buffers.samplers import epoch
from sb3_marl.buffers.store import Arrays
from sb3_marl.spaces.packed import NOBODY, PackedRoster, moved
from sb3_marl.spaces.roster import ACTING, MEMBERS, WAITING
from sb3_marl.spaces.tensors import BYTES_PER_DRAW

#: ``[agents]`` for each step: whether a sample counts, if not all do in which their agents act.
LOSS_MASK = "loss_mask"
#: ``[agents]`` for each step: whether an LSTM is reset before it.
LIFE_STARTS = "life_starts"


class Sequences(NamedTuple):
    #: ``[sequences, steps, ...]``
    steps: Arrays
    #: ``[sequences, agents, size]``: each part of the LSTMs' state before the first step, in the policy's order.
    rnn_states: Arrays

    @property
    def shape(self) -> tuple[int, int]:
        """The number of sequences, and their length."""
        n_sequences, length = self.steps["actions"].shape[:2]
        return n_sequences, length

    def take(self, indices: np.ndarray) -> "Sequences":
        return Sequences(*({name: array[indices] for name, array in part.items()} for part in self))

    def joined(self, other: "Sequences") -> "Sequences":
        """Both, end to end. The shorter sequences are padded with steps in which nobody acts."""
        length = max(self.shape[1], other.shape[1])
        first, second = self._masked_steps(length), other._masked_steps(length)
        steps = {name: np.concatenate([array, second[name]]) for name, array in first.items()}
        states = {name: np.concatenate([array, other.rnn_states[name]]) for name, array in self.rnn_states.items()}
        return Sequences(steps, states)

    def with_empty(self, count: int) -> "Sequences":
        """With a loss mask, and ``count`` more sequences in which nobody acts."""
        parts = self._masked_steps(self.shape[1]), self.rnn_states
        return Sequences(*({n: np.pad(a, [(0, count)] + [(0, 0)] * (a.ndim - 1)) for n, a in p.items()} for p in parts))

    def _masked_steps(self, length: int) -> Arrays:
        """The steps with a loss mask, padded to ``length``."""
        steps = self.steps | {LOSS_MASK: self.steps.get(LOSS_MASK, self.steps[ACTING])}
        if length == self.shape[1]:
            return steps
        padding = [(0, 0), (0, length - self.shape[1])]
        return {name: np.pad(array, padding + [(0, 0)] * (array.ndim - 2)) for name, array in steps.items()}

    def flat_steps(self) -> Arrays:
        """``[sequences * steps, ...]``"""
        n_sequences, length = self.shape
        return {name: array.reshape(n_sequences * length, *array.shape[2:]) for name, array in self.steps.items()}

    def takes_part(self) -> np.ndarray:
        """``[sequences, agents]``: who acts or waits at any step of each."""
        return np.asarray((self.steps[ACTING] | self.steps.get(WAITING, False)).any(axis=1))

    def packed(self, roster: PackedRoster) -> "Sequences":
        """Each agent that takes part in a sequence keeps one packed index for all of it."""
        n_sequences, length = self.shape
        takes_part = self.takes_part()
        places = np.full(takes_part.shape, NOBODY, np.int32)
        roster.give_places(places, takes_part)
        moves = roster.packing_moves(places.repeat(length, axis=0))
        steps = moved(self.flat_steps(), roster.full, roster, moves)
        steps[MEMBERS] = roster.members(moves, n_sequences * length)
        return Sequences(
            {name: array.reshape(n_sequences, length, *array.shape[1:]) for name, array in steps.items()},
            moved(self.rnn_states, roster.full, roster, roster.packing_moves(places)),
        )

    def minibatches_per_draw(self, batch_size: int) -> int:
        """How many minibatches are gathered at once."""
        n_sequences, length = self.shape
        sequence_bytes = sum(array.nbytes for array in self.steps.values()) // max(n_sequences, 1)
        minibatch_bytes = max(batch_size // length, 1) * sequence_bytes
        return max(BYTES_PER_DRAW // max(minibatch_bytes, 1), 1)

    def draws(self, batch_size: int, per_draw: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One pass in random order, as indices of sequences: ``[minibatches, sequences]`` for each draw."""
        n_sequences, length = self.shape
        if not n_sequences:
            return []
        per_minibatch = max(batch_size // length, 1)
        minibatches, rest = epoch(n_sequences, per_minibatch, rng)
        draws = [minibatches[first : first + per_draw] for first in range(0, len(minibatches), per_draw)]
        # Where the number of samples varies, the last few would otherwise get a whole update to themselves.
        is_scrap = LOSS_MASK in self.steps and draws and 2 * len(rest) < per_minibatch
        if len(rest) and not is_scrap:
            draws.append(rest[None])
        return draws
