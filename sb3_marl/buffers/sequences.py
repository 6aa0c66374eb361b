"""A rollout cut into sequences, which minibatches are drawn from. Without LSTMs, a sequence is one step."""

from typing import NamedTuple

import numpy as np

from sb3_marl.spaces.packed import NOBODY, PackedRoster, moved
from sb3_marl.spaces.roster import ACTING, MEMBERS
from sb3_marl.spaces.tensors import BYTES_PER_DRAW

#: ``[agents, size]`` for each sequence: the state of the actors' and of the critics' LSTMs before its first step.
MEMORIES = ("actor_memory", "critic_memory")
#: ``[agents]`` for each step: whether a sample counts, if not all do in which their agents act.
LOSS_MASK = "loss_mask"
#: ``[agents]`` for each step: whether an LSTM forgets before it.
LIFE_STARTS = "life_starts"


class Sequences(NamedTuple):
    #: ``[sequences, steps, ...]``
    steps: dict[str, np.ndarray]
    #: ``[sequences, ...]``
    memories: dict[str, np.ndarray]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of sequences, and their length."""
        n_sequences, length = self.steps["actions"].shape[:2]
        return n_sequences, length

    def take(self, indices: np.ndarray) -> "Sequences":
        return Sequences(*({name: array[indices] for name, array in part.items()} for part in self))

    def joined(self, other: "Sequences") -> "Sequences":
        """Both, end to end. The shorter sequences are padded with steps in which nobody is present."""
        length = max(self.shape[1], other.shape[1])
        first, second = self._masked_steps(length), other._masked_steps(length)
        steps = {name: np.concatenate([array, second[name]]) for name, array in first.items()}
        memories = {name: np.concatenate([array, other.memories[name]]) for name, array in self.memories.items()}
        return Sequences(steps, memories)

    def _masked_steps(self, length: int) -> dict[str, np.ndarray]:
        """The steps with a loss mask, padded to ``length``."""
        steps = self.steps | {LOSS_MASK: self.steps.get(LOSS_MASK, self.steps[ACTING])}
        padding = [(0, 0), (0, length - self.shape[1])]
        return {name: np.pad(array, padding + [(0, 0)] * (array.ndim - 2)) for name, array in steps.items()}

    def flat_steps(self) -> dict[str, np.ndarray]:
        """``[sequences * steps, ...]``"""
        n_sequences, length = self.shape
        return {name: array.reshape(n_sequences * length, *array.shape[2:]) for name, array in self.steps.items()}

    def takes_part(self) -> np.ndarray:
        """``[sequences, agents]``: who acts at any step of each."""
        return np.asarray(self.steps[ACTING].any(axis=1))

    def packed(self, roster: PackedRoster) -> "Sequences":
        """Each agent that acts in a sequence gets a lane for all of it."""
        n_sequences, length = self.shape
        takes_part = self.takes_part()
        places = np.full(takes_part.shape, NOBODY, np.int32)
        roster.give_lanes(places, takes_part)
        moves = roster.moves_into_lanes(places.repeat(length, axis=0))
        steps = moved(self.flat_steps(), roster.full, roster, moves)
        steps[MEMBERS] = roster.members(moves, n_sequences * length)
        return Sequences(
            {name: array.reshape(n_sequences, length, *array.shape[1:]) for name, array in steps.items()},
            moved(self.memories, roster.full, roster, roster.moves_into_lanes(places)),
        )

    def draws(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One pass in random order, as indices of sequences: ``[minibatches, sequences]`` for each draw."""
        n_sequences, length = self.shape
        if not n_sequences:
            return []
        per_minibatch = max(batch_size // length, 1)
        minibatch_bytes = per_minibatch * sum(array[0].nbytes for array in self.steps.values())
        per_draw = max(BYTES_PER_DRAW // minibatch_bytes, 1)

        whole, rest = np.split(rng.permutation(n_sequences), [n_sequences // per_minibatch * per_minibatch])
        minibatches = whole.reshape(-1, per_minibatch)
        draws = [minibatches[first : first + per_draw] for first in range(0, len(minibatches), per_draw)]
        # Where the number of samples varies, the last few would otherwise get a whole update to themselves.
        is_scrap = LOSS_MASK in self.steps and draws and 2 * len(rest) < per_minibatch
        if len(rest) and not is_scrap:
            draws.append(rest[None])
        return draws
