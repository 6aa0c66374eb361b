"""An optimiser as a team: each parameter of a digit classifier chooses its own learning rate. Internal."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.utils.validation import check_count, check_number, import_extra

_N_CLASSES = 10
_N_PIXELS = 64
_BRIGHTEST = 16
_INITIAL_SPREAD = 0.1
#: A run has diverged once its loss is twenty times that of guessing.
_DIVERGED_ABOVE = 46.0
#: A step costs less than 1 unless the loss jumps. So with a discount of up to 0.99, diverging is always worse.
_COST_OF_DIVERGING = 100.0
#: This is far beyond any rate that converges, and keeps the loss of a diverging step finite in float32.
_HIGHEST_RATE = 1e6


@cache
def _digits(n_pixels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return images and labels. An image is the pixels that vary most, scaled to [0, 1], and a 1 for the bias."""
    digits = import_extra("sklearn.datasets", "digits", "batched/learning_rates").load_digits()
    chosen = np.sort(np.argsort(-digits.data.var(axis=0), kind="stable")[:n_pixels])
    return np.column_stack([digits.data[:, chosen] / _BRIGHTEST, np.ones(len(digits.data))]), digits.target


def _action_space(rate_range: Sequence[float]) -> spaces.Box:
    """An action is the base-10 logarithm of a learning rate."""
    if not (isinstance(rate_range, tuple | list) and len(rate_range) == 2):
        raise ValueError(f"rate_range must be two learning rates, such as (0.1, 100), not {rate_range!r}.")
    low = check_number("The lowest rate of rate_range", rate_range[0], above=True)
    high = check_number("The highest rate of rate_range", rate_range[1], low, _HIGHEST_RATE, above=True)
    return spaces.Box(math.log10(low), math.log10(high), (1,))


class LearningRates(BatchedTask):
    """Softmax regression on scikit-learn's 1,797 digit images, with ``10 * (n_pixels + 1)`` agents.

    :param n_pixels: how many of the 64 pixels the classifier reads.
    :param history: how many of the latest loss ratios and gradient ratios an agent observes.
    :param data_batch_size: images per gradient.
    :param max_cycles: gradient steps per episode.
    :param rate_range: the lowest and the highest learning rate that an agent can choose.
    """

    def __init__(
        self,
        n_envs: int,
        *,
        n_pixels: int = 49,
        history: int = 5,
        data_batch_size: int = 128,
        max_cycles: int = 100,
        rate_range: Sequence[float] = (0.001, 10.0),
    ) -> None:
        if check_count("n_pixels", n_pixels) > _N_PIXELS:
            raise ValueError(f"n_pixels cannot be {n_pixels}: the images have {_N_PIXELS}.")
        history = check_count("history", history)
        self.data_batch_size = check_count("data_batch_size", data_batch_size)
        self._n_pixels = int(n_pixels)
        images, _ = _digits(self._n_pixels)
        size = _N_CLASSES * images.shape[1]
        role = Role(size, spaces.Box(-np.inf, np.inf, (2 * history,)), _action_space(rate_range))
        super().__init__(n_envs, {"parameter": role}, max_cycles)
        self.parameters = np.zeros((self.num_envs, size))
        self.gradient = np.zeros_like(self.parameters)
        self.loss = np.zeros(self.num_envs)
        #: Each agent's loss ratios and gradient ratios, newest first.
        self.ratios = np.zeros((self.num_envs, size, 2, history), np.float32)

    def restart(self, copies: np.ndarray) -> None:
        self.parameters[copies] = self.rng.normal(0, _INITIAL_SPREAD, self.parameters[copies].shape)
        self.loss[copies], self.gradient[copies] = self.on_a_batch(self.parameters[copies])
        self.ratios[copies] = 0

    def observe(self) -> dict[str, np.ndarray]:
        return {"parameter": self.ratios.reshape(*self.parameters.shape, -1)}

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        learning_rates = 10.0 ** actions["parameter"][..., 0]
        self.parameters -= learning_rates * self.gradient
        loss, gradient = self.on_a_batch(self.parameters)
        loss_ratio = (loss / (np.abs(self.loss) + 1))[:, None]
        self.ratios[..., 1:] = self.ratios[..., :-1]
        self.ratios[..., 0, 0] = loss_ratio
        self.ratios[..., 1, 0] = gradient / (np.abs(self.gradient) + 0.001)
        self.loss[:] = loss
        self.gradient[:] = gradient
        return {"parameter": np.where(self.terminated()["parameter"], -_COST_OF_DIVERGING, -loss_ratio)}

    def terminated(self) -> dict[str, np.ndarray]:
        return {"parameter": self.loss[:, None] > _DIVERGED_ABOVE}

    def on_a_batch(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss and gradient of each row of ``parameters``, on images of its own."""
        images, labels = _digits(self._n_pixels)
        chosen = self.rng.integers(len(labels), size=(len(parameters), self.data_batch_size))
        return _cross_entropy(parameters, images[chosen], labels[chosen])

    def loss_on_all_images(self, parameters: np.ndarray) -> np.ndarray:
        images, labels = _digits(self._n_pixels)
        loss, _ = _cross_entropy(parameters, images[None], labels[None])
        return loss


def _cross_entropy(parameters: np.ndarray, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logits = images @ parameters.reshape(len(parameters), -1, _N_CLASSES)
    logits -= logits.max(axis=2, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
    one_hot = np.eye(_N_CLASSES)[labels]
    loss = -(log_probabilities * one_hot).sum(axis=2).mean(axis=1)
    gradient = images.mT @ (np.exp(log_probabilities) - one_hot) / images.shape[1]
    return loss, gradient.reshape(parameters.shape)
