"""Reads action masks as one flag per logit, under any of the names and in any of the forms that envs use. Internal.

As in ``layouts.py``, an error is the end of a sentence that the caller begins: "The action mask of agent 'a' ...".
"""

import re
from collections.abc import Collection, Hashable, Mapping, Set
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout, Shape, leaves_of
from sb3_marl.utils.validation import listing

MASK_ADVICE = f"Put an {MASK_KEY!r} in the agent's info, with 1 for each allowed action and 0 for the others"


class MaskKind(Enum):
    #: One flag for each action.
    FLAGS = auto()
    #: Either flags, or the allowed actions themselves.
    LIST = auto()
    #: About the forbidden actions. Envs disagree on what a 1 means there, so flags are refused.
    FORBIDDEN = auto()


_ALLOWED = "(legal|valid|avail|available|allowed)"
_MASK = "(action|move)s?_?masks?"
_PATTERNS = {
    MaskKind.FLAGS: f"({_ALLOWED}_?)?{_MASK}|legal_?masks?|avail_?actions",
    MaskKind.LIST: f"{_ALLOWED}_?(actions|moves)",
    MaskKind.FORBIDDEN: f"(illegal|invalid|unavailable|forbidden)_?(actions|moves|{_MASK})",
}
#: Envs use this name for many things. It is an action mask only beside both of Tianshou's other keys.
_TIANSHOU_MASK = "mask"
_TIANSHOU_KEYS = {"agent_id", "obs", _TIANSHOU_MASK}


@lru_cache(maxsize=1024)
def mask_kind(name: object) -> MaskKind | None:
    """What a key of this name holds, or None if it is no mask."""
    matches = (kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, str(name), re.IGNORECASE))
    return next(matches, None)


def is_tianshou_form(observation: Any) -> bool:
    return isinstance(observation, Mapping) and observation.keys() >= _TIANSHOU_KEYS


def other_mask_keys(space: spaces.Space) -> set[str]:
    """The keys that an observation space declares, apart from ``"action_mask"``, whose names may mean a mask."""
    declared = space.spaces if isinstance(space, spaces.Dict) else {}
    return {key for key in declared if key == _TIANSHOU_MASK or mask_kind(key)} - {MASK_KEY}


def allowed_actions(
    layout: ActionLayout, observation: Any, info: Any = None, batch: Shape = (), plain_keys: Collection[str] = ()
) -> np.ndarray | None:
    """One flag per logit, or None if the env gives no mask. An action must be allowed by every mask that is read.

    Other names are only read where there is no ``"action_mask"``.

    :param plain_keys: keys of the observation that are no masks, whatever their names say.
    """
    if not layout.categories:
        return None
    holders = [holder for holder in (observation, info) if isinstance(holder, (dict, Mapping))]
    masks = [pack_mask(layout, holder[MASK_KEY], batch) for holder in holders if holder.get(MASK_KEY) is not None]
    if not masks:
        for holder in holders:
            names = list(filter(mask_kind, holder))
            if holder is observation:
                names += [_TIANSHOU_MASK] if is_tianshou_form(holder) else []
                names = [name for name in names if name not in plain_keys]
            found = (read_mask(layout, name, holder[name], batch) for name in names)
            masks += [flags for flags in found if flags is not None]
    if not masks:
        return None
    return masks[0] if len(masks) == 1 else np.logical_and.reduce(masks)


def read_mask(layout: ActionLayout, name: str, value: Any, batch: Shape = ()) -> np.ndarray | None:
    """The flags that ``value`` stands for under this name, or None if it is no mask after all."""
    is_scalar = not np.iterable(value)
    if is_scalar or (batch and np.shape(value) == batch):
        return None  # A count or a setting.
    kind = mask_kind(name)
    if kind is MaskKind.FORBIDDEN:
        if len(value) == 0 or not _are_flags(layout, value, batch):
            return None  # Such as a record of the illegal actions that were tried.
        raise ValueError(f"is given as {name!r}, in which a 1 may mean either thing. {MASK_ADVICE}")
    try:
        if kind is not MaskKind.LIST or not isinstance(layout.space, spaces.Discrete):
            return pack_mask(layout, value, batch)
        if not batch:
            return _from_flags_or_actions(layout.space, value)
        rows = np.reshape(value, (np.prod(batch), -1))
        return np.reshape([_from_flags_or_actions(layout.space, row) for row in rows], (*batch, -1))
    except ValueError as error:
        raise ValueError(f"is given as {name!r}, which {error}. {MASK_ADVICE}") from None


def pack_mask(layout: ActionLayout, mask: Any, batch: Shape = ()) -> np.ndarray:
    """One flag per logit, from a flat mask, from one mask per choice, or from what ``space.sample`` takes."""
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (*batch, layout.n_logits):
        return mask
    try:
        flags = _mask_flags(layout.space, mask, batch).reshape(*batch, layout.n_logits)
    except _AmbiguousMaskError:
        raise
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"must hold {layout.n_logits} flags, one for each choice of {layout.space}") from None
    if not np.all((flags == 0) | (flags == 1)):
        raise ValueError("must hold only 1 for an allowed action and 0 for a forbidden one")
    return flags != 0


def split_masks(masks: Any, layouts: Mapping[Hashable, ActionLayout], source: str) -> Mapping[Hashable, Any]:
    """Each agent's action mask, from a dict, from one entry per agent, or from all flags joined as in sb3-contrib.

    :param source: what holds the masks, for the error.
    """
    if isinstance(masks, Mapping):
        return masks
    entries = list(masks) if np.iterable(masks) else []
    if len(entries) == len(layouts) and not any(np.isscalar(entry) for entry in entries):
        return dict(zip(layouts, entries, strict=True))
    flags = np.array([flag for entry in entries for flag in np.ravel(entry)])
    sizes = [layout.n_logits for layout in layouts.values()]
    if len(flags) != sum(sizes):
        raise ValueError(
            f"{source} must hold a mask for each of {listing(layouts)}: in a dict, in a list in that order, or joined "
            f"into {sum(sizes)} flags. It holds {len(flags)} flags."
        )
    return dict(zip(layouts, np.split(flags, np.cumsum(sizes)[:-1]), strict=True))


def _are_flags(layout: ActionLayout, value: Any, batch: Shape) -> bool:
    try:
        pack_mask(layout, value, batch)
    except ValueError:
        return False
    return True


def _from_flags_or_actions(space: spaces.Discrete, value: Any) -> np.ndarray:
    """:param value: flags, or the allowed actions, which may be padded with -1. RLCard has them as a dict's keys."""
    has_no_order = isinstance(value, Mapping | Set | range)
    entries = list(value)
    array = np.asarray(entries) if all(np.isscalar(entry) for entry in entries) else np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"holds neither flags nor actions of {space}")
    actions = space.start + np.arange(space.n)
    as_actions = np.isin(actions, array)
    are_actions = as_actions.sum() == np.sum((array != -1) | np.isin(array, actions))
    are_flags = not has_no_order and len(array) == space.n and np.isin(array, (0, 1)).all()
    if are_flags and are_actions and array.any():
        # Only with two actions: [0, 1] allows the second as flags, and both as actions.
        if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
            raise ValueError(f"holds {array.tolist()}, and that could be flags or a list of actions")
        return array != 0
    if are_actions and array.dtype.kind != "b":
        return as_actions
    if are_flags:
        return array != 0
    raise ValueError(f"holds neither flags nor actions of {space}")


class _AmbiguousMaskError(ValueError):
    def __init__(self, space: spaces.Space) -> None:
        super().__init__(
            f"has one flag for each bit of {space}. A 1 could mean that the bit may be set, or, as in Gymnasium's "
            "sample(), that it must be. Give two flags for each bit: whether it may be 0, and whether it may be 1"
        )


def _mask_flags(space: spaces.Space, mask: Any, batch: Shape) -> np.ndarray:
    """A mask's numbers, joined along the last axis. In a Dict or a Tuple, None allows everything."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if not mask.keys() <= space.spaces.keys():
            raise KeyError(mask)
        parts = [_mask_flags(part, mask.get(key), batch) for key, part in space.spaces.items()]
        return np.concatenate(parts, axis=-1)
    if mask is None or isinstance(space, spaces.Box):
        return np.ones((*batch, sum(int(leaf.categories.sum()) for leaf in leaves_of(space))), np.float32)
    is_sequence = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    if isinstance(space, spaces.Tuple) and is_sequence and len(mask) == len(space) and not any(map(np.isscalar, mask)):
        parts = [_mask_flags(part, entry, batch) for part, entry in zip(space.spaces, mask, strict=True)]
        return np.concatenate(parts, axis=-1)
    flags = _joined(mask, batch)
    is_by_bit = isinstance(space, spaces.MultiBinary) and flags.shape[-1] == np.prod(space.shape)
    if is_by_bit and np.isin(flags, (0, 1, 2)).all():
        # Gymnasium's form has one number for each bit: 0 or 1 fixes it, and 2 leaves it free. Only a 2 shows that form.
        if not np.any(flags == 2):
            raise _AmbiguousMaskError(space)
        return np.stack([flags != 1, flags != 0], axis=-1).reshape(*batch, -1).astype(np.float32)
    return flags


def _joined(mask: Any, batch: Shape) -> np.ndarray:
    is_sequence = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    if is_sequence and not all(map(np.isscalar, mask)):
        return np.concatenate([_joined(part, batch) for part in mask], axis=-1)
    return np.asarray(mask, np.float32).reshape(*batch, -1)
