"""Describes spread by its distances, so that a small network need not learn that the order of things is arbitrary."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class SpreadDistances(BaseFeaturesExtractor):
    """A features extractor for simple_spread. It has no weights, and assigns nobody to a landmark.

    It gives the agent's velocity, the landmarks and the other agents from the nearest to the farthest, and every
    agent's distance to every landmark. It reads raw observations, so pass ``normalize_observations=False``.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 1 or shape[0] % 6 or shape[0] < 12:
            raise ValueError(
                f"SpreadDistances reads 6 numbers for each of two or more agents, but got {observation_space}."
            )
        n_landmarks = shape[0] // 6
        n_others = n_landmarks - 1
        super().__init__(observation_space, 2 + 3 * (n_landmarks + n_others) + n_landmarks * n_others)
        # Velocity, position, landmarks, other agents, and the words that they never say.
        self._widths = [2, 2, 2 * n_landmarks, 2 * n_others, 2 * n_others]

    def forward(self, observations: th.Tensor) -> th.Tensor:
        # With the batch last, every step below works on long rows.
        velocity, _, landmarks, others, _ = observations.T.contiguous().split(self._widths)
        landmarks = _nearest_first(landmarks.unflatten(0, (-1, 2)))
        others = _nearest_first(others.unflatten(0, (-1, 2)))
        between = _lengths(landmarks[:, None] - others[None])
        # Distances are about 1. Networks learn faster from inputs around 0.
        distances = th.cat([_lengths(landmarks), _lengths(others), between.flatten(0, 1)]) - 1
        return th.cat([velocity, landmarks.flatten(0, 1), others.flatten(0, 1), distances]).T


def _lengths(offsets: th.Tensor) -> th.Tensor:
    x, y = offsets.unbind(-2)
    return (x * x + y * y).sqrt()


def _nearest_first(offsets: th.Tensor) -> th.Tensor:
    """Sort ``[things, 2, batch]`` by length."""
    order = _lengths(offsets).argsort(dim=0)
    return offsets.gather(0, order[:, None].expand_as(offsets))
