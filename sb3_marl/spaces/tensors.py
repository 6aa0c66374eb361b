"""Observations and actions in the form that networks work on, and the way there from an env's arrays. Internal.

The batch is always the last axis: ``[agents, features, batch]``. Joining agents' features is then a view and
not a copy, and layers with few outputs (actions, values) run several times faster on a CPU.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_marl.spaces.layouts import VECTOR, ActionLayout
from sb3_marl.spaces.packed import PackedRoster
from sb3_marl.spaces.roster import ACTING, MEMBERS, STATE, WAITING, Block, JointObservation, Roster, all_set
from sb3_marl.utils.rank_totals import RankTotals

#: Small batches are drawn several at a time, which spares most of the calls, but should stay within the cache.
BYTES_PER_DRAW = 2**21
_CPU = th.device("cpu")
#: Envs often write the largest float for "no bound".
_AS_GOOD_AS_INFINITE = 1e30


class RnnSequence(NamedTuple):
    """What an LSTM needs besides its inputs. The steps lie one after another along the batch axis."""

    #: ``[all agents, size, sequences]``: the RNN state before the first step.
    state: th.Tensor
    #: bool ``[all agents, steps, sequences]``: where an episode or an agent's next life starts. None is one step.
    starts: th.Tensor | None = None
    #: The steps, if they are not the batch's own samples, as in replay. The LSTM then reads these.
    observations: "Observations | None" = None
    #: ``[batch]``: where each sample of the batch is among those steps.
    places: th.Tensor | None = None
    #: In replay, how many first steps only refresh the state and pass no gradient (Kapturowski et al. 2019).
    burn_in: int | None = None


class MessageLinks(NamedTuple):
    """What decides whose messages each agent hears, beside who is alive."""

    #: int64 ``[all agents, links, batch]``: each agent's neighbours, padded with itself. None is all agents.
    neighbors: th.Tensor | None = None
    #: ``[all agents, batch]``: uniform random numbers, which decide the messages that are lost. None loses none.
    draws: th.Tensor | None = None
    loss_rate: float = 0.0


class PackedRows:
    """Which group each row of a packed batch belongs to. Lists have one entry per block."""

    def __init__(self, roster: PackedRoster, device: th.device) -> None:
        #: Each block's rows.
        self.blocks = [block.rows for block in roster.blocks]
        #: For each row, a member of its group: as an index into the full roster, and into its block there.
        self.agents = th.tensor([roster.full.index[agent] for agent in roster.agents], device=device)
        by_block = zip(self.blocks, roster.full.blocks, strict=True)
        self.agents_in_block = [self.agents[rows] - block.rows.start for rows, block in by_block]
        #: A block's rows group by group, and the inverse of that order. None where the rows lie so already.
        self.by_group: list[th.Tensor | None] = []
        self.by_row: list[th.Tensor | None] = []
        for rows in self.blocks:
            order = [row - rows.start for group in roster.groups for row in group if rows.start <= row < rows.stop]
            is_sorted = order == sorted(order)
            self.by_group.append(None if is_sorted else th.tensor(order, device=device))
            self.by_row.append(None if is_sorted else th.tensor(order, device=device).argsort())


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
    #: ``[all agents, batch]``: how much each sample counts in the losses, if not once wherever its agent acts
    loss_mask: th.Tensor | None = None
    #: In a packed batch, int64 ``[rows, batch]``: the number that each row's agent has within its group
    members: th.Tensor | None = None
    #: In a packed batch, what its rows are. Every "all agents" axis then has these rows, and not one per agent
    packing: PackedRows | None = None
    #: For networks with LSTMs
    sequence: RnnSequence | None = None
    #: In a distributed run, sums sample counts over all ranks
    ranks: RankTotals | None = None
    #: For actors that exchange messages
    links: MessageLinks | None = None

    @property
    def counted(self) -> th.Tensor:
        """``[all agents, batch]``: how much each sample counts in the losses."""
        return self.acting if self.loss_mask is None else self.loss_mask

    @property
    def all_counted(self) -> bool:
        """Whether ``counted`` is all ones."""
        return self.all_acting and self.loss_mask is None

    def rows_of(self, blocks: Sequence[Block]) -> list[slice]:
        """Where each of the policy's blocks is along an "all agents" axis of this batch."""
        return [block.rows for block in blocks] if self.packing is None else self.packing.blocks

    def for_rows(self, per_agent: th.Tensor) -> th.Tensor:
        """One entry for each row of this batch, from one for each agent. A group's members must have equal entries."""
        if self.packing is None or len(per_agent) == len(self.acting):
            return per_agent
        return per_agent[self.packing.agents]


#: Only still imported by evaluation/conformance/updates.py.
Batch = tuple


def split_batch(value: Any, n_parts: int) -> Sequence[Any]:
    """Equal parts of a batch or of anything within one, as views."""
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
    """A tensor on the device, with the array's first axis as its last.

    :param array: a tensor is one that is on the device already.
    """
    if not isinstance(array, np.ndarray):
        return array.movedim(0, -1).contiguous()
    moved: np.ndarray = np.array(array.transpose(*range(1, array.ndim), 0), dtype, order="C")
    return th.from_numpy(moved) if device == _CPU else to_device(moved, device)


def observation_tensors(
    roster: Roster, observation: JointObservation, device: th.device, state: bool = False
) -> Observations:
    """A joint observation as raw tensors.

    :param roster: the one that it is laid out for, which may be packed.
    :param state: include the env's global state.
    """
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
    all_acting = all_set(acting)
    if all_acting:
        flags, absent = _all_acting(acting.shape, device)
        alive = flags
    else:
        flags = batch_last(acting, device)
        alive = batch_last(acting | observation[WAITING], device) if WAITING in observation else flags
        absent = 1 - alive
    global_state = batch_last(observation[STATE], device)[None] if state else None
    observations = Observations(vectors, images, masks, flags, alive, absent, all_acting, global_state)
    if MEMBERS not in observation:
        return observations
    # In an empty row, any member will do.
    members = batch_last(observation[MEMBERS], device).long().clamp_(min=0)
    return observations._replace(members=members, packing=_packed_rows(roster, device))


@lru_cache(maxsize=16)
def _all_acting(shape: tuple[int, ...], device: th.device) -> tuple[th.Tensor, th.Tensor]:
    with th.inference_mode(False):
        return th.ones(shape[::-1], device=device), th.zeros(shape[::-1], device=device)


@lru_cache(maxsize=16)
def _packed_rows(roster: PackedRoster, device: th.device) -> PackedRows:
    with th.inference_mode(False):
        return PackedRows(roster, device)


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


def bounded(layout: ActionLayout) -> np.ndarray:
    """Which continuous entries have both bounds."""
    return np.asarray(np.all(np.abs([layout.low, layout.high]) < _AS_GOOD_AS_INFINITE, axis=0))


class ActionScale:
    """Converts joint actions between the env's units and the [-1, 1] that networks work in.

    ``action = centre + reach * scaled``. Choices, and values without both bounds, keep their units.
    """

    def __init__(self, roster: Roster) -> None:
        columns = np.concatenate([np.tile(_columns(block.action), len(block)) for block in roster.blocks], axis=1)
        self.low, self.high, self.centre, self.reach = columns
        self._has_only_choices = not any(block.action.n_continuous for block in roster.blocks)

    def to_env(self, scaled: np.ndarray) -> np.ndarray:
        """Joint actions in the env's units, clipped to its bounds."""
        if self._has_only_choices:
            return scaled.astype(np.float32)
        actions = self.centre + self.reach * scaled.astype(np.float64)
        return np.minimum(np.maximum(actions, self.low), self.high).astype(np.float32)

    def to_env_unclipped(self, scaled: np.ndarray, columns: slice) -> np.ndarray:
        """The same for these columns of the joint action, for a caller that clips them itself."""
        return (self.centre[columns] + self.reach[columns] * scaled.astype(np.float64)).astype(np.float32)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return np.asarray((actions - self.centre) / np.where(self.reach > 0, self.reach, 1.0), np.float32)


def _columns(layout: ActionLayout) -> np.ndarray:
    """A column for each entry of one agent's action, with the rows low, high, centre and reach (half the range)."""
    low, high = np.where(bounded(layout), [layout.low, layout.high], [[-1.0], [1.0]])
    choices = np.array([[0, n - 1, 0, 1] for n in layout.categories]).reshape(-1, 4).T
    return np.hstack([[layout.low, layout.high, (high + low) / 2, (high - low) / 2], choices])
