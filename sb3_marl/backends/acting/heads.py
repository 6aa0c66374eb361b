"""What the built-in heads do to act, on arrays. The random numbers are those that the heads would draw."""

import numpy as np
import torch as th

from sb3_marl.backends.rollouts import Request
from sb3_marl.kernels.building import kernel
from sb3_marl.networks.heads import HALF_LOG_TAU, LOG_STD_RANGE, GaussianHead, Head, QHead
from sb3_marl.networks.layers import MASKED
from sb3_marl.spaces.layouts import ActionLayout

HEADS = Head, GaussianHead, QHead
_SCORES = "Array(float32, 3, 'A', readonly=True)"


def choose(
    head: Head, layout: ActionLayout, outputs: np.ndarray, mask: np.ndarray | None, request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """The head's ``sample`` or ``mode``, and the ``[agents, batch]`` log probability of its discrete choices."""
    n_agents, _, batch_size = outputs.shape
    n_continuous = layout.n_continuous
    actions = np.empty((n_agents, layout.size, batch_size), np.float32)
    log_probs = np.zeros((n_agents, batch_size), np.float32)
    if n_continuous:
        values = outputs[:, :n_continuous]
        if request.sample and type(head) is GaussianHead:
            noise = th.randn(values.shape, generator=request.generator).numpy()
            values = values + np.exp(_log_stds(layout, outputs)) * noise
        actions[:, :n_continuous] = np.tanh(values) if head.squash else values
    if layout.categories:
        logits = outputs[:, n_continuous : layout.width]
        scores = np.asarray(_with_noise(head, logits, request), np.float32) if request.sample else logits
        if mask is not None:
            logits = np.where(mask, logits, MASKED)
            scores = np.where(mask, scores, MASKED)
        if not logits.shape == scores.shape == (n_agents, layout.n_logits, batch_size):
            raise ValueError(f"Expected {layout.n_logits} logits for each agent and env, not the shape {logits.shape}.")
        for column, options in enumerate(layout.choices, n_continuous):
            _take_best.run(scores, logits, options.start, options.stop, actions, column, log_probs)
    return actions, log_probs


def log_density(layout: ActionLayout, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """``[agents, batch]``: the part of ``GaussianHead.log_prob`` that comes from the continuous values."""
    log_stds = _log_stds(layout, outputs)
    deviations = (actions[:, : layout.n_continuous] - outputs[:, : layout.n_continuous]) * np.exp(-log_stds)
    return (-0.5 * deviations * deviations - log_stds - HALF_LOG_TAU).sum(1)


def _log_stds(layout: ActionLayout, outputs: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(outputs[:, layout.width :], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])


def _with_noise(head: Head, logits: np.ndarray, request: Request) -> np.ndarray:
    """Scores whose largest is a sample: from the softmax, or epsilon-greedy."""
    epsilon, temperature = request.exploration if type(head) is QHead else (0.0, 1.0)
    if temperature:
        uniform = th.rand(logits.shape, generator=request.generator).numpy()
        gumbel_noise = -np.log(-np.log(np.maximum(uniform, 1e-20)))
        return (logits if temperature == 1 else logits / float(temperature)) + gumbel_noise
    n_agents, n_options, batch_size = logits.shape
    draws = th.rand(n_agents, 1 + n_options, batch_size, generator=request.generator).numpy()
    return np.where(draws[:, :1] < epsilon, draws[:, 1:], logits)


@kernel(f"void({_SCORES}, {_SCORES}, int64, int64, float32[:, :, ::1], int64, float32[:, ::1])")
def _take_best(
    scores: np.ndarray,
    logits: np.ndarray,
    start: int,
    stop: int,
    actions: np.ndarray,
    column: int,
    log_probs: np.ndarray,
) -> None:
    """Take the option from ``start`` to ``stop`` that has the best score, and add its log softmax of the logits."""
    for agent in range(scores.shape[0]):
        for sample in range(scores.shape[2]):
            best = start
            largest = logits[agent, start, sample]
            for option in range(start + 1, stop):
                # As in argmax, the first NaN wins. A forbidden option's score is never one.
                best_score = scores[agent, best, sample]
                if not (scores[agent, option, sample] <= best_score or np.isnan(best_score)):
                    best = option
                largest = max(largest, logits[agent, option, sample])
            total = np.float32(0)
            for option in range(start, stop):
                total += np.exp(logits[agent, option, sample] - largest)
            actions[agent, column, sample] = best - start
            log_probs[agent, sample] += logits[agent, best, sample] - largest - np.log(total)
