"""Tells whether demonstrations call for an ensemble: whether they differ in ways that no agent controls.

A discriminator learns a few episodes by heart. That does no harm if episodes start alike, as a runner's do: the
learner can retrace them, and is rewarded for it. If each has goals of its own, no new episode can look like them.
"""

import numpy as np

from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.networks.pair_discriminators import has_pairs
from sb3_marl.spaces.layouts import VECTOR

#: The share of a feature's variance that must lie between episodes, both in their first steps and in their means.
_BETWEEN_EPISODES = 0.25


def needs_ensemble(experts: ExpertSteps) -> bool:
    """The pairs reward staying where the experts stay, which misleads if experts end an episode by arriving."""
    lengths_differ = np.array([len(set(lengths.tolist())) > 1 for lengths in experts.episode_lengths])
    ends_early = np.any(lengths_differ & (experts.terminations > 0))
    return not ends_early and _has_layout(experts)


def _has_layout(experts: ExpertSteps) -> bool:
    """Whether an agent that can have pairs observes a feature that is drawn anew for each episode, and then stays."""
    for block in filter(has_pairs, experts.roster.blocks):
        vectors = experts.store.arrays[block.keys[VECTOR]]
        for index_in_block, lengths in enumerate(experts.episode_lengths[block.rows]):
            if len(lengths) > 1 and _is_layout(vectors[: lengths.sum(), index_in_block], lengths).any():
                return True
    return False


def _is_layout(features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """One flag for each column of ``[steps, features]``. Episodes of these lengths follow one another."""
    features = features.astype(np.float64)
    first_rows = lengths.cumsum() - lengths
    means = np.add.reduceat(features, first_rows) / lengths[:, None]
    between_episodes = np.minimum(features[first_rows].var(0), means.var(0))
    return np.asarray(between_episodes > _BETWEEN_EPISODES * features.var(0))
