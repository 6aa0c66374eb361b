"""Seeded draws from torch's global generator, which leave that generator as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th


@contextmanager
def sampling_from(seed: int | None) -> Iterator[None]:
    """New weights, ``predict`` and random play all draw from that generator. With a seed of None, it just goes on."""
    if seed is None:
        yield
        return
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield
