"""What the kernel runs: a chain of steps, with the same chain in torch's operators as its definition."""

from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch.nn import functional

# The kinds of step. The first two are only in plans, where they read the inputs and write the outputs.
LOAD, STORE, LINEAR, ADD, ADD_PRODUCT, LAYER_NORM, RELU, TANH, LEAKY_RELU, ELU, SILU, GELU = range(12)
ACTIVATIONS = RELU, TANH, LEAKY_RELU, ELU, SILU, GELU
#: How many tensors a step takes, if any.
N_TENSORS = {LINEAR: 2, ADD: 1, ADD_PRODUCT: 2, LAYER_NORM: 2}
#: What LayerNorm adds to the variance.
EPSILON = 1e-5


class Chain(NamedTuple):
    """An MLP for each slot, from ``[slots, inputs, members * batch]`` to ``[slots, outputs, members * batch]``.

    Its tensors are the inputs, and then those of each step in turn:

    =============== ============================================================================================
    the inputs      may lack the axis of slots, and may have one batch for all members
    ``LINEAR``      a ``[slots, outputs, inputs]`` weight, and a ``[slots, outputs, 1]`` bias
    ``ADD``         ``[slots, width, members or 1, batch or 1]``
    ``ADD_PRODUCT`` a ``[slots, width, inputs]`` weight, and the ``[slots, inputs, members * batch]`` that it reads
    ``LAYER_NORM``  a weight and a bias, each ``[slots, width, 1]``
    =============== ============================================================================================
    """

    kinds: tuple[int, ...]
    #: LeakyReLU's negative slope, or ELU's alpha.
    coefficient: float
    n_slots: int
    n_members: int
    batch_size: int


def run_in_torch(chain: Chain, tensors: Sequence[th.Tensor]) -> th.Tensor:
    """What the kernel computes. Unlike the kernel, this can be differentiated any number of times."""
    hidden, *others = tensors
    remaining = iter(others)
    if hidden.shape[-1] != chain.n_members * chain.batch_size:
        hidden = hidden.tile(chain.n_members)
    hidden = hidden.expand(chain.n_slots, -1, -1)
    for kind in chain.kinds:
        if kind == LINEAR:
            hidden = next(remaining) @ hidden + next(remaining)
        elif kind == ADD:
            hidden = (hidden.unflatten(2, (chain.n_members, chain.batch_size)) + next(remaining)).flatten(2)
        elif kind == ADD_PRODUCT:
            hidden = hidden + next(remaining) @ next(remaining)
        elif kind == LAYER_NORM:
            normalized = functional.layer_norm(hidden.mT, hidden.shape[1:2], eps=EPSILON).mT
            hidden = normalized * next(remaining) + next(remaining)
        elif kind in (LEAKY_RELU, ELU):
            hidden = {LEAKY_RELU: functional.leaky_relu, ELU: functional.elu}[kind](hidden, chain.coefficient)
        else:
            hidden = {RELU: th.relu, TANH: th.tanh, SILU: functional.silu, GELU: functional.gelu}[kind](hidden)
    return hidden
