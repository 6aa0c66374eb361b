"""Gives all batches of a run one form, so that one graph takes them whoever has died and whatever is forbidden."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch as th
from torch.utils import _pytree as pytree

from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


def general_form(batch: Any, roster: Roster, leaves: list[th.Tensor], constants: list[Any]) -> Any:
    """The batch without the short cuts that it takes where all agents act or all actions allowed.

    :param leaves: its tensors are appended here. A float becomes one, and a NumPy array is left out.
    :param constants: all else is appended here. A graph is built for these values alone.
    """
    if type(batch) is th.Tensor:
        leaves.append(batch)
        return batch
    if isinstance(batch, (float, np.floating)):
        leaves.append(th.tensor(float(batch), device=leaves[0].device))
        return leaves[-1]
    if type(batch) is Observations:
        batch = _without_short_cuts(batch, roster)
    if type(batch) is dict:
        return {key: general_form(part, roster, leaves, constants) for key, part in batch.items()}
    if isinstance(batch, (list, tuple)):
        parts = [general_form(part, roster, leaves, constants) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if type(batch) is np.ndarray:
        return None
    constants.append(batch)
    return batch


def own_copy(batch: Any) -> tuple[Any, list[th.Tensor]]:
    """A copy whose tensors are contiguous and share no memory, and those tensors."""
    copy = pytree.tree_map_only(th.Tensor, partial(th.clone, memory_format=th.contiguous_format), batch)
    return copy, [leaf for leaf in pytree.tree_leaves(copy) if isinstance(leaf, th.Tensor)]


def batch_sizes(batch: Any) -> set[int]:
    if isinstance(batch, Observations):
        return {batch.acting.shape[1]}
    return set().union(*map(batch_sizes, batch)) if isinstance(batch, tuple) else set()


def _without_short_cuts(observations: Observations, roster: Roster) -> Observations:
    acting = observations.acting
    masks = [
        _all_allowed(len(vectors), block.action.n_logits, acting.shape[1], acting.device)
        if mask is None and block.mask_key
        else mask
        for block, vectors, mask in zip(roster.blocks, observations.vectors, observations.masks, strict=True)
    ]
    return observations._replace(masks=masks, all_acting=False, loss_mask=observations.counted)


@lru_cache(maxsize=16)
def _all_allowed(n_agents: int, n_logits: int, batch_size: int, device: th.device) -> th.Tensor:
    return th.ones(n_agents, n_logits, batch_size, dtype=th.bool, device=device)
