"""On-policy decisions that are still open when their rollout ends. Each joins the rollout that completes it.

Without this, an agent that waits for longer than a rollout lasts would never learn. A dead agent's last decision stays
open too, because rewards may still follow. Until the env has given such a reward, that decision is learned from at
once, and again if one comes.
"""

from typing import NamedTuple

import numpy as np

from sb3_marl.buffers.sequences import LOSS_MASK, Sequences

#: Sequences that are only kept in case a reward follows a death may take a rollout's memory, or this if it is more.
SPARE_BYTES = 32 * 2**20


class Decisions(NamedTuple):
    """Each array has one entry for each decision."""

    #: The index of the sequence that holds it, and its step within that.
    sequences: np.ndarray
    steps: np.ndarray
    envs: np.ndarray
    agents: np.ndarray
    #: The env steps since, and their ``[decisions, steps, kinds]`` rewards, up to the last that is not 0.
    ages: np.ndarray
    rewards: np.ndarray
    has_died: np.ndarray
    #: Whether an update has had it with all of those rewards.
    is_learned: np.ndarray

    def take(self, chosen: np.ndarray) -> "Decisions":
        return Decisions(*(column[chosen] for column in self))

    def joined(self, other: "Decisions") -> "Decisions":
        width = max(self.rewards.shape[1], other.rewards.shape[1])
        parts = [part._replace(rewards=_widened(part.rewards, width)) for part in (self, other)]
        return Decisions(*map(np.concatenate, zip(*parts, strict=True)))

    def with_rewards(self, owners: np.ndarray, delays: np.ndarray, rewards: np.ndarray) -> "Decisions":
        """:param rewards: ``[n, kinds]``, which came ``delays`` steps after the decisions ``owners``."""
        own = _widened(self.rewards, delays.max(initial=-1) + 1)
        own[owners, delays] = rewards
        width = np.flatnonzero(own.any(axis=(0, 2))).max(initial=-1) + 1
        return self._replace(rewards=own[:, :width])


class CarriedDecisions(NamedTuple):
    decisions: Decisions
    #: Copies of the sequences that hold them, oldest first.
    sequences: Sequences

    @classmethod
    def of(cls, decisions: Decisions, earlier: Sequences | None, latest: Sequences) -> "CarriedDecisions":
        """Keep the sequences that these decisions need, whose indices count ``earlier`` and then ``latest``."""
        sequence_bytes = sum(array[:1].nbytes for array in latest.steps.values())
        newest = np.unique(decisions.sequences)[-max(latest.shape[0], SPARE_BYTES // sequence_bytes) :]
        decisions = decisions.take(~decisions.is_learned | (decisions.sequences >= newest[0]))
        kept, indices = np.unique(decisions.sequences, return_inverse=True)
        n_earlier = 0 if earlier is None else earlier.shape[0]
        sequences = latest.take(kept[kept >= n_earlier] - n_earlier)
        if earlier is not None:
            sequences = earlier.take(kept[kept < n_earlier]).joined(sequences)
        return cls(decisions._replace(sequences=indices), sequences)

    def entries(self, name: str) -> np.ndarray:
        """What each decision has in a column of its sequence."""
        decisions = self.decisions
        return np.asarray(self.sequences.steps[name][decisions.sequences, decisions.steps, decisions.agents])

    def completed(self, chosen: np.ndarray, advantages: dict[str, np.ndarray]) -> Sequences:
        """A sequence for each of the ``chosen`` decisions, in which only that one counts."""
        decisions = self.decisions.take(chosen)
        sequences = self.sequences.take(decisions.sequences)
        place = np.arange(len(decisions.steps)), decisions.steps, decisions.agents
        for name, values in {**advantages, LOSS_MASK: chosen}.items():
            sequences.steps[name][:] = 0
            sequences.steps[name][place] = values[chosen]
        return sequences


def _widened(rewards: np.ndarray, width: int) -> np.ndarray:
    return np.pad(rewards, [(0, 0), (0, max(width - rewards.shape[1], 0)), (0, 0)])
