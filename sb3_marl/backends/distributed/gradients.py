"""What the ranks of a distributed run share in an update: their gradients, and the number of minibatches."""

from dataclasses import replace

import numpy as np

from sb3_marl.backends.distributed.ranks import Ranks, own_device  # noqa: F401
from sb3_marl.buffers.sequences import LOSS_MASK, Sequences
from sb3_marl.spaces.roster import ACTING


def padded_alike(ranks: Ranks, sequences: Sequences) -> Sequences:
    """Where agents wait or die, rollouts differ in size. Empty steps give every rank as many minibatches."""
    if ranks.is_alone:
        return sequences
    n_sequences = sequences.shape[0]
    n_missing = max(ranks.meet("update", n_sequences)) - n_sequences
    if not ranks.any("update", LOSS_MASK in sequences.steps):
        return sequences
    steps = {LOSS_MASK: sequences.steps[ACTING]} | sequences.steps

    def padded(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: np.pad(a, [(0, n_missing)] + [(0, 0)] * (a.ndim - 1)) for name, a in arrays.items()}

    return Sequences(padded(steps), padded(sequences.memories))


def noting_presence(ranks: Ranks, sequences: Sequences) -> Ranks:
    """One message for a rollout in which nobody is absent spares each minibatch the counts of its live samples."""
    if ranks.is_alone:
        return ranks
    all_acting = LOSS_MASK not in sequences.steps and bool(sequences.steps[ACTING].all())
    return replace(ranks, all_acting=ranks.all("update", all_acting))
