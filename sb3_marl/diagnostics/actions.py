"""Statistics of the actions that each agent took in training, exploration included."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.diagnostics.episodes import record_per_agent
from sb3_marl.spaces.roster import ACTING, Block, JointObservation, Roster
from sb3_marl.spaces.tensors import ActionScale, bounded

#: In units in which the bounds are -1 and 1. The margin takes in a saturated actor that noise pulls off its bound.
NEAR_BOUND = 0.9
_MOST_ENVS = 16
_STEPS_PER_REDUCTION = 64


class ActionStats:
    def __init__(self, roster: Roster) -> None:
        self._blocks = roster.blocks
        self._scale = ActionScale(roster)
        self._keys = [ACTING, *(block.mask_key for block in roster.blocks if block.mask_key)]
        #: For each step, the joint actions and then the arrays of ``_keys``.
        self._waiting: list[list[np.ndarray]] = []
        self._tallies = [_Tally(block) for block in roster.blocks]

    def add(self, observation: JointObservation, actions: np.ndarray) -> None:
        """:param actions: ``[envs, joint action]``, in the env's units."""
        self._waiting.append([actions[:_MOST_ENVS], *(observation[key][:_MOST_ENVS] for key in self._keys)])
        if len(self._waiting) == _STEPS_PER_REDUCTION:
            self._reduce()

    def record(self, logger: Logger, labels: Sequence[str]) -> None:
        """Log the statistics of the steps since the last call."""
        self._reduce()
        for block, tally in zip(self._blocks, self._tallies, strict=True):
            for name, values in tally.statistics().items():
                of_all_agents = np.full(len(labels), np.nan)
                of_all_agents[block.rows] = values
                record_per_agent(logger, f"actions/{name}", labels, of_all_agents)
        self._tallies = [_Tally(block) for block in self._blocks]

    def _reduce(self) -> None:
        if not self._waiting:
            return
        actions, *flags = (np.concatenate(arrays) for arrays in zip(*self._waiting, strict=True))
        self._waiting.clear()
        observation = dict(zip(self._keys, flags, strict=True))
        scaled = self._scale.from_env(actions).astype(np.float64)
        for block, tally in zip(self._blocks, self._tallies, strict=True):
            acting = observation[ACTING][:, block.rows, None]
            own = block.actions_in(scaled)
            tally.add_values(own[..., : block.action.n_continuous], acting)
            if block.mask_key:
                tally.add_choices(own[..., block.action.n_continuous :], acting, observation[block.mask_key])


class _Tally:
    """Sums for one block. Samples are ``[samples, agents, entries]``, and sums ``[agents, entries]``."""

    def __init__(self, block: Block) -> None:
        self._layout = layout = block.action
        self._n_samples = np.zeros((len(block), 1))
        self._sums, self._squares, self._n_near_bound = np.zeros((3, len(block), layout.n_continuous))
        self._n_taken = np.zeros((len(block), layout.n_logits))

    def add_values(self, values: np.ndarray, acting: np.ndarray) -> None:
        values = np.where(acting, values, 0.0)
        self._n_samples += acting.sum(axis=0)
        self._sums += values.sum(axis=0)
        self._squares += np.square(values).sum(axis=0)
        self._n_near_bound += (np.abs(values) >= NEAR_BOUND).sum(axis=0)

    def add_choices(self, indices: np.ndarray, acting: np.ndarray, masks: np.ndarray) -> None:
        layout = self._layout
        # A move that the mask forces says nothing about the policy.
        is_free = acting & (np.add.reduceat(masks, layout.offsets, axis=-1, dtype=np.int32) > 1)
        samples, agents, choices = np.nonzero(is_free)
        options = layout.offsets[choices] + indices[samples, agents, choices].astype(int)
        taken = np.bincount(agents * layout.n_logits + options, minlength=self._n_taken.size)
        self._n_taken += taken.reshape(self._n_taken.shape)

    def statistics(self) -> dict[str, np.ndarray]:
        """Each is a mean over an agent's entries, and NaN for an agent without samples."""
        layout = self._layout
        statistics = {}
        if layout.n_continuous:
            n_samples = _nan_for_zero(self._n_samples)
            variances = self._squares / n_samples - np.square(self._sums / n_samples)
            statistics["std"] = np.sqrt(np.maximum(variances, 0)).mean(axis=1)
            has_bounds = bounded(layout)
            if has_bounds.any():
                statistics["at_bound"] = (self._n_near_bound / n_samples)[:, has_bounds].mean(axis=1)
        if layout.categories:
            n_commonest = np.maximum.reduceat(self._n_taken, layout.offsets, axis=1).sum(axis=1)
            statistics["commonest"] = n_commonest / _nan_for_zero(self._n_taken.sum(axis=1))
        return statistics


def _nan_for_zero(counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, counts, np.nan)
