"""From the outputs of ``ArrayActors`` to actions. These draw the same noise as ``heads`` and ``distributions`` do."""

import numpy as np
import torch as th

from sb3_marl.backends.arrays.networks import join
from sb3_marl.networks.distributions import HALF_LOG_TAU, LOG_STD_RANGE
from sb3_marl.networks.layers import MASKED
from sb3_marl.spaces.layouts import ActionLayout


class ArrayOutputs:
    """The ``[agents, outputs, batch]`` outputs of some actors of one block.

    :param mask: ``[agents, logits, batch]``, or None if nothing is forbidden.
    """

    def __init__(self, layout: ActionLayout, outputs: np.ndarray, mask: np.ndarray | None) -> None:
        self.layout = layout
        self.mask = mask
        self.means = outputs[:, : layout.n_continuous]
        self.logits = outputs[:, layout.n_continuous : layout.width]
        self._log_stds = outputs[:, layout.width :]
        if self._log_stds.size:
            self._log_stds = np.minimum(np.maximum(self._log_stds, LOG_STD_RANGE[0]), LOG_STD_RANGE[1])

    def packed(self, sample: bool, generator: th.Generator | None, squash: bool) -> np.ndarray:
        """Actions to take, ``[agents, size, batch]``: the continuous values, then the index of each choice.

        Continuous values are only sampled if the actor gives their standard deviations.
        """
        parts = []
        if self.layout.n_continuous:
            values = self.means
            if sample and self._log_stds.size:
                values = values + np.exp(self._log_stds) * th.randn(values.shape, generator=generator).numpy()
            parts.append(np.tanh(values) if squash else values)
        if self.layout.categories:
            scores = self.logits
            if sample:
                uniform = th.rand(scores.shape, generator=generator).numpy()
                scores = scores - np.log(-np.log(np.maximum(uniform, 1e-20)))
            parts += [part.argmax(1, keepdims=True).astype(np.float32) for part in self._by_choice(scores)]
        return join(parts, axis=1)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """``[agents, batch]``, for ``packed`` actions that are not squashed."""
        n_continuous = self.layout.n_continuous
        terms = []
        if n_continuous:
            deviations = (actions[:, :n_continuous] - self.means) * np.exp(-self._log_stds)
            terms.append((-0.5 * deviations * deviations - self._log_stds - HALF_LOG_TAU).sum(1))
        for column, logits in enumerate(self._by_choice(self.logits), n_continuous):
            logits = logits - logits.max(1, keepdims=True)
            agents = np.arange(len(logits))[:, None]
            chosen = logits[agents, actions[:, column].astype(np.intp), np.arange(logits.shape[2])]
            terms.append(chosen - np.log(np.exp(logits).sum(1)))
        return sum(terms[1:], terms[0])

    def _by_choice(self, scores: np.ndarray) -> list[np.ndarray]:
        """The scores of each choice's options, with the forbidden ones at the bottom."""
        if self.mask is not None:
            scores = np.where(self.mask, scores, MASKED)
        return [scores[:, options] for options in self.layout.choices]
