"""The interquartile mean over runs, with its bootstrap interval (Agarwal et al. 2021, arXiv 2108.13264)."""

import numpy as np

_RESAMPLES = 2000
_INTERVAL = 0.025, 0.975


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the first axis, without its lowest and highest quarter, rounded down."""
    cut = len(values) // 4
    return np.asarray(np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0))


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """``[2, ...]``: the 95% percentile interval of that mean, from resampled runs. It is the same at every call."""
    picks = np.random.default_rng(0).integers(len(values), size=(len(values), _RESAMPLES))
    return np.quantile(interquartile_mean(np.sort(values, axis=0)[picks]), _INTERVAL, axis=0)
