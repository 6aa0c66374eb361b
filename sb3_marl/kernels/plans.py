"""Checks the tensors of a chain, and works out once for each layout where the kernel finds everything."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.kernels.chains import (
    ACTIVATIONS,
    ADD,
    ADD_PRODUCT,
    LAYER_NORM,
    LINEAR,
    LOAD,
    N_TENSORS,
    RELU,
    STORE,
    TANH,
    Chain,
)
from sb3_marl.kernels.workspaces import give_back, take_workspace

#: The samples in a tile. Rows whose size is a power of two would compete for a few sets of the CPU's cache.
TILE_WIDTH = 224
#: A multiple of every CPU's strip, so that a workspace has the same size on all.
_WIDEST_STRIP = 32
#: A layer with more weights does not stay in the cache, and torch's blocked products are then as quick.
_MOST_WEIGHTS = 2**18

#: A tensor's shape and strides.
Layout = tuple[Sequence[int], Sequence[int]]


class Step(NamedTuple):
    """A row of the table that the passes read."""

    kind: int
    n_inputs: int
    n_outputs: int
    #: The rows of the workspace at which its inputs and its outputs start.
    source: int
    target: int
    #: The index of its first tensor.
    tensor: int


class Plan:
    """How to run a chain on float32 tensors of these layouts. A ``ValueError`` says if they do not fit it."""

    def __init__(self, chain: Chain, layouts: Sequence[Layout]) -> None:
        if len(layouts) != 1 + sum(N_TENSORS.get(kind, 0) for kind in chain.kinds):
            raise ValueError(f"{len(layouts)} tensors do not fit the steps {chain.kinds}")
        if any(0 in shape for shape, _ in layouts) or min(chain.n_slots, chain.n_members, chain.batch_size) < 1:
            raise ValueError("a tensor is empty")
        self.chain = chain
        self.n_columns = chain.n_members * chain.batch_size
        self.shapes = [tuple(shape) for shape, _ in layouts]
        self._steps, self._n_rows = self._lay_out_steps()
        self.output_shape = chain.n_slots, self._steps[-1].n_inputs, self.n_columns
        n_weights = [step.n_inputs * step.n_outputs for step in self._steps if step.kind in (LINEAR, ADD_PRODUCT)]
        self.most_weights = max(n_weights, default=0)
        self.multiply_adds = chain.n_slots * self.n_columns * sum(n_weights)

        padded_columns = -(-self.n_columns // _WIDEST_STRIP) * _WIDEST_STRIP
        tile_width = min(TILE_WIDTH, padded_columns)
        most_rows = max(2, *(step.n_inputs for step in self._steps))
        #: The floats that a forward pass keeps for the backward one.
        self.kept_size = chain.n_slots * self._n_rows * padded_columns
        self._tile_size = self._n_rows * tile_width
        self._scratch_size = 2 * most_rows * tile_width + 1
        sizes = [chain.n_slots, self.n_columns, chain.batch_size, tile_width, self._n_rows, padded_columns, most_rows]
        self._tables = (
            np.array(self._steps, np.int64),
            np.array(sizes, np.int64),
            chain.coefficient,
            self._layouts_of([*layouts, dense(self.output_shape)]),
        )

    def forward(self, addresses: Sequence[int], outputs: int, kept: int = 0) -> None:
        """Write the results to the dense tensor at the address ``outputs``.

        :param addresses: of the chain's tensors.
        :param kept: the address of ``kept_size`` floats, if a backward pass follows.
        """
        tile = None if kept else take_workspace(self._tile_size)
        workspace = kept if tile is None else tile.address
        self._passes.forward.run(*self._tables, np.array([*addresses, outputs]), workspace, tile is None)
        if tile is not None:
            give_back(tile)

    def backward(self, addresses: Sequence[int], kept: int, gradients: Sequence[int]) -> None:
        """Write the gradients, all of which are dense.

        :param gradients: the address of each tensor's gradient, or 0 if none is wanted, and then that of the outputs'.
        """
        scratch = take_workspace(self._scratch_size)
        tensors = np.array([*addresses, 0]), kept
        self._passes.backward.run(*self._tables, *tensors, self._gradient_layouts, np.array(gradients), scratch.address)
        give_back(scratch)

    @cached_property
    def _passes(self) -> Any:
        from sb3_marl.kernels import passes

        return passes

    @cached_property
    def _gradient_layouts(self) -> np.ndarray:
        return self._layouts_of([dense(shape) for shape in (*self.shapes, self.output_shape)])

    def _lay_out_steps(self) -> tuple[list[Step], int]:
        """Check each step's shapes, and give it its rows. Returns the steps and the rows of the whole workspace."""
        chain = self.chain
        slots = (chain.n_slots,)
        inputs = (*slots, *self.shapes[0]) if len(self.shapes[0]) == 2 else self.shapes[0]
        width = _size(inputs, 1)
        _check(inputs, slots, [width], [self.n_columns, chain.batch_size])
        steps = [Step(LOAD, width, width, 0, 0, 0)]
        n_rows = width
        tensor = 1
        for kind in chain.kinds:
            # Other steps may overwrite their inputs, which the activation needs for its gradient.
            if steps[-1].kind in ACTIVATIONS and kind != LINEAR:
                raise ValueError("only a linear layer may follow an activation")
            shapes = self.shapes[tensor : tensor + N_TENSORS.get(kind, 0)]
            hidden = steps[-1].target
            if kind == ADD:
                _check(shapes[0], slots, [width], [chain.n_members, 1], [chain.batch_size, 1])
                step = Step(kind, width, width, hidden, hidden, tensor)
            elif kind == ADD_PRODUCT:
                step = Step(kind, _size(shapes[0], 2), width, n_rows, hidden, tensor)
                _check(shapes[0], slots, [width], [step.n_inputs])
                _check(shapes[1], slots, [step.n_inputs], [self.n_columns])
            elif kind in (LINEAR, LAYER_NORM):
                step = Step(kind, width, _size(shapes[0], 1) if kind == LINEAR else width, hidden, n_rows, tensor)
                _check(shapes[0], slots, [step.n_outputs], [width if kind == LINEAR else 1])
                _check(shapes[1], slots, [step.n_outputs], [1])
            elif kind in ACTIVATIONS:
                step = Step(kind, width, width, hidden, hidden if kind in (RELU, TANH) else n_rows, tensor)
            else:
                raise ValueError(f"{kind} is no kind of step")
            steps.append(step)
            # LayerNorm keeps one more row, of each sample's scale.
            n_rows = max(n_rows, step.source + step.n_inputs, step.target + step.n_outputs + (kind == LAYER_NORM))
            width = step.n_outputs
            tensor += len(shapes)
        steps.append(Step(STORE, width, 0, steps[-1].target, 0, tensor))
        return steps, n_rows

    def _layouts_of(self, layouts: Sequence[Layout]) -> np.ndarray:
        """For each tensor, the strides of its slots, rows, members and samples, and then its size.

        For a weight, the third is the stride of its inputs. An axis that is missing or has one entry has a stride of 0.
        """
        with_columns = {0, len(layouts) - 1, *(step.tensor + 1 for step in self._steps if step.kind == ADD_PRODUCT)}
        rows = []
        for index, (shape, strides) in enumerate(layouts):
            own = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
            if index in with_columns:
                # The columns of inputs and of outputs hold the members' batches, one after another.
                member_stride = own[-1] * self.chain.batch_size if shape[-1] == self.n_columns else 0
                own = [*[0] * (3 - len(own)), *own[:-1], member_stride, own[-1]]
            rows.append([*[*own, 0][:4], math.prod(shape)])
        return np.array(rows, np.int64)


def plan_for(chain: Chain, tensors: Sequence[th.Tensor]) -> Plan | None:
    """The plan for these tensors, or None if the kernel cannot take them."""
    return _plan_for(chain, tuple([(one.shape, one.stride(), one.dtype, one.is_cpu, type(one)) for one in tensors]))


@lru_cache(maxsize=1024)
def _plan_for(chain: Chain, descriptions: tuple[tuple, ...]) -> Plan | None:
    # A subclass of tensor, such as the fake ones that an export traces with, may have no memory at all.
    for _, _, dtype, is_cpu, tensor_class in descriptions:
        if not (dtype == th.float32 and is_cpu and tensor_class in (th.Tensor, th.nn.Parameter)):
            return None
    try:
        plan = Plan(chain, [description[:2] for description in descriptions])
    except ValueError:
        return None  # torch either broadcasts these shapes, or explains what is wrong with them.
    return plan if plan.most_weights <= _MOST_WEIGHTS else None


def _size(shape: Sequence[int], axis: int) -> int:
    """0 if there is no such axis, which no check lets pass."""
    return shape[axis] if axis < len(shape) else 0


def _check(shape: Sequence[int], *allowed: Sequence[int]) -> None:
    if len(shape) != len(allowed) or any(size not in sizes for size, sizes in zip(shape, allowed, strict=True)):
        raise ValueError(f"a tensor has the shape {list(shape)}, where the sizes {allowed} would fit")


def dense(shape: Sequence[int]) -> Layout:
    """The layout of a contiguous tensor."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return shape, strides
