"""The tensors that networks and losses work on. Internal.

The batch is always the last axis: ``[agents, features, batch]``. Joining agents' features is then a view and
not a copy, and layers with few outputs (actions, values) run several times faster on a CPU.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, WAITING, JointObservation, Roster
from sb3_marl.utils.flags import all_set

#: Small batches are drawn several at a time, which spares most of the calls, but should stay within the cache.
BYTES_PER_DRAW = 2**21
_CPU = th.device("cpu")


class Memory:
    """The LSTMs' state for a batch that holds sequences, step after step.

    :param state: ``[all agents, size, sequences]``, from before the first step.
    :param starts: bool ``[all agents, steps, sequences]``: where an agent's episode, or its next life, starts.
    """

    def __init__(self, state: th.Tensor, starts: th.Tensor) -> None:
        self.state = state
        self.starts = starts
        #: The networks write their state from after the last step here.
        self.after = th.zeros_like(state)

    def next_state(self) -> np.ndarray:
        """``[sequences, all agents, size]``"""
        return self.after.permute(2, 0, 1).cpu().numpy()


class ObservationSequence(NamedTuple):
    """The replayed sequences that a batch's observations are taken from. An LSTM reads these in their place."""

    #: Step after step. An LSTM's state only moves on where its agent is present.
    observations: "Observations"
    #: As in ``Memory``.
    state: th.Tensor
    starts: th.Tensor
    #: How many first steps only refresh the state, and pass no gradient.
    burn_in: int
    #: ``[batch]``: where each sample is among ``observations``.
    places: th.Tensor


class Observations(NamedTuple):
    """A batch of joint observations. Lists have one entry per block."""

    #: ``[agents, features, batch]``
    vectors: list[th.Tensor]
    #: uint8 ``[agents, batch, channels, height, width]``, by name
    images: list[dict[str, th.Tensor]]
    #: bool ``[agents, logits, batch]``; None where nothing is forbidden
    masks: list[th.Tensor | None]
    #: 1.0 or 0.0, ``[all agents, batch]``: who acts now, who acts or waits for its turn, and who does neither
    acting: th.Tensor
    alive: th.Tensor
    absent: th.Tensor
    #: Whether ``acting`` is all ones, so that masking by it can be skipped
    all_acting: bool
    #: ``[1, features, batch]``
    state: th.Tensor | None
    memory: Memory | ObservationSequence | None = None
    #: ``[all agents, batch]``: how much each sample counts in the losses, if not once wherever its agent is present
    loss_mask: th.Tensor | None = None
    #: For a packed roster, int64 ``[all lanes, batch]``: the number that each lane's agent has within its group
    members: th.Tensor | None = None

    @property
    def counted(self) -> th.Tensor:
        """``[all agents, batch]``: how much each sample counts in the losses."""
        return self.acting if self.loss_mask is None else self.loss_mask


class ReturnBound(NamedTuple):
    """Lower bounds for the values of a batch, from the returns that followed."""

    #: ``[all agents, batch]``: the bounds in the critics' units, and whether each is known yet.
    values: th.Tensor
    known: th.Tensor
    weight: float


class Trace(NamedTuple):
    """How the samples of a batch follow one another, for TD(λ)."""

    #: ``[batch]``: the sample that starts where each one ends.
    successors: th.Tensor
    #: ``[all agents, batch]``: λ, or 0 where the batch holds no such sample.
    weights: th.Tensor
    #: The most samples in a row.
    length: int


class Batch(NamedTuple):
    """Transitions of one or more steps."""

    observations: Observations
    #: Per block, ``[agents, width, batch]``: continuous values in [-1, 1], then one-hot choices
    actions: list[th.Tensor]
    #: Discounted sums, ``[all agents, batch]``. An update gets them in the critics' units
    rewards: th.Tensor
    next_observations: Observations
    #: The weight of the value at ``next_observations``: gamma to the number of steps, or 0 after a termination
    discounts: th.Tensor
    #: Each agent's discounted env return to the end of its episode, and the steps to go; -1 while that is unknown
    returns: th.Tensor | None = None
    steps_left: th.Tensor | None = None
    #: From prioritized replay: where the steps are kept, and their ``[batch]`` weights in the critics' losses
    rows: np.ndarray | None = None
    importance: th.Tensor | None = None
    return_bound: ReturnBound | None = None
    trace: Trace | None = None
    #: ``[2]``: the lowest and the highest value that the rewards so far allow
    value_bounds: th.Tensor | None = None


def split_batch(value: Any, n_parts: int) -> Sequence[Any]:
    """Equal parts of a ``Batch`` or of anything within one, as views."""
    if isinstance(value, th.Tensor):
        return value.chunk(n_parts, dim=1 if value.dtype == th.uint8 else -1)
    if not (isinstance(value, list | tuple | dict) and value):
        return [value] * n_parts
    items = value.values() if isinstance(value, dict) else value
    parts = zip(*(split_batch(item, n_parts) for item in items), strict=True)
    if isinstance(value, dict):
        return [dict(zip(value, part, strict=True)) for part in parts]
    return [list(part) if isinstance(value, list) else type(value)(*part) for part in parts]


def take_samples(value: Any, indices: th.Tensor) -> Any:
    """These samples of a batch, or of anything within one."""
    if isinstance(value, th.Tensor) and value.dtype == th.uint8:
        return value.index_select(1, indices)
    if isinstance(value, th.Tensor):
        # torch picks columns quickest from a matrix.
        matrix = value.reshape(math.prod(value.shape[:-1]), value.shape[-1])
        return matrix.index_select(1, indices).view(*value.shape[:-1], len(indices))
    if isinstance(value, dict):
        return {key: take_samples(part, indices) for key, part in value.items()}
    if not isinstance(value, list | tuple):
        return value
    parts = [take_samples(part, indices) for part in value]
    return parts if isinstance(value, list) else type(value)(*parts)


def to_device(array: np.ndarray, device: th.device) -> th.Tensor:
    """CUDA takes its copy at once, so there is no need to wait for the work that it has queued."""
    tensor = th.from_numpy(array)
    return tensor if device == _CPU else tensor.to(device, non_blocking=device.type == "cuda")


def batch_last(array: np.ndarray | th.Tensor, device: th.device, dtype: type = np.float32) -> th.Tensor:
    """:param array: a tensor is one that is on the device already."""
    if isinstance(array, np.ndarray):
        return to_device(np.array(array.transpose(*range(1, array.ndim), 0), dtype, order="C"), device)
    return array.movedim(0, -1).contiguous()


def observation_tensors(
    roster: Roster, observation: JointObservation, device: th.device, state: bool = False, memory: Memory | None = None
) -> Observations:
    acting = observation[ACTING]
    vectors = []
    images = []
    masks = []
    for block in roster.blocks:
        if block.observation.size:
            vectors.append(batch_last(observation[block.keys[VECTOR]], device))
        else:
            vectors.append(th.zeros(len(block), 0, len(acting), device=device))
        images.append(
            {
                name: th.as_tensor(observation[block.keys[name]], device=device).permute(1, 0, 4, 2, 3)
                for name in block.observation.image_shapes
            }
        )
        mask = observation[block.mask_key] if block.mask_key else None
        masks.append(None if mask is None or all_set(mask) else batch_last(mask, device, np.bool_))
    state_tensor = batch_last(observation[STATE], device)[None] if state else None
    # In an empty lane, any member will do.
    members = batch_last(observation[MEMBERS], device).long().clamp_(min=0) if MEMBERS in observation else None
    if all_set(acting):
        ones, zeros = _all_acting(acting.shape, device)
        return Observations(vectors, images, masks, ones, ones, zeros, True, state_tensor, memory, members=members)
    flags = batch_last(acting, device)
    alive = batch_last(acting | observation[WAITING], device) if WAITING in observation else flags
    return Observations(vectors, images, masks, flags, alive, 1 - alive, False, state_tensor, memory, members=members)


@lru_cache(maxsize=16)
def _all_acting(shape: tuple[int, ...], device: th.device) -> tuple[th.Tensor, th.Tensor]:
    with th.inference_mode(False):
        return th.ones(shape[::-1], device=device), th.zeros(shape[::-1], device=device)


def action_tensors(roster: Roster, actions: np.ndarray, device: th.device) -> list[th.Tensor]:
    """Split joint actions by block, with their choices made one-hot."""
    tensors = []
    for block in roster.blocks:
        layout = block.action
        packed = block.actions_in(actions)
        if layout.categories:
            values = packed[..., : layout.n_continuous]
            choices = packed[..., layout.n_continuous :]
            one_hot = choices.repeat(layout.categories, axis=-1) == layout.options
            packed = np.concatenate([values, one_hot], axis=-1) if layout.n_continuous else one_hot
        tensors.append(batch_last(packed, device))
    return tensors
