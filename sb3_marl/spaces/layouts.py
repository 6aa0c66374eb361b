"""How one agent's observations and actions map to plain arrays, for any fixed-size space. Internal.

An error here is the end of a sentence ("has shape ..."). The caller knows whose value it was, and begins the sentence.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.sets.padding import Links, Padding

MASK_KEY = "action_mask"
VECTOR = "vector"
#: Where an env puts the observation itself, when it returns a dict that also holds a mask.
_OBSERVATION_KEYS = ("observation", "observations", "obs")

Shape = tuple[int, ...]
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Leaf:
    """A Box or a discrete space, somewhere inside a nested space."""

    path: Path
    space: Any
    #: The number of choices in each entry, and the first choice. Both are empty for a Box.
    categories: np.ndarray
    first: np.ndarray

    @cached_property
    def shape(self) -> Shape:
        return self.space.shape

    @cached_property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @cached_property
    def is_one_hot(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def unit(self) -> int:
        """The vector holds this leaf divided by this. A graph's links so stay below 1, where nothing clips them."""
        return self.space.n_nodes if isinstance(self.space, Links) else 1

    @property
    def where(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path)

    def find(self, value: Any) -> np.ndarray:
        """This leaf's part of ``value``, in whatever shape it has."""
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"has no entry {self.where}, which its space declares") from None
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"holds {type(value).__name__}{self._at} where its space declares numbers")
        return array

    def take(self, value: Any, batch: Shape) -> np.ndarray:
        """This leaf's part of ``value``, with the shape ``batch + shape``."""
        array = self.find(value)
        shape = batch + self.shape
        if array.shape == shape:
            return array
        # A lone number may come with or without an axis of its own.
        if array.size == 1 == np.prod(shape) or (np.prod(self.shape) == 1 and array.shape in (batch, (*batch, 1))):
            return array.reshape(shape)
        found = array.shape[len(batch) :] if array.shape[: len(batch)] == batch else array.shape
        raise ValueError(f"has shape {found}{self._at} where its space declares {self.shape}")

    def indices(self, array: np.ndarray, batch: Shape) -> np.ndarray:
        """Discrete values as zero-based indices."""
        indices = array.reshape(*batch, -1) - self.first
        valid = (indices >= 0) & (indices < self.categories) & (indices == np.floor(indices))
        if not valid.all():
            first = array[tuple(np.argwhere(~valid.all(-1))[0])]
            raise ValueError(f"holds {first.tolist()}{self._at}, which is outside {self.space}")
        return indices.astype(np.int64)

    def from_indices(self, indices: np.ndarray) -> Any:
        values = (indices + self.first).astype(self.space.dtype).reshape(indices.shape[:-1] + self.shape)
        # mpe2 changes 0-d arrays in place, so a lone choice is a Python int.
        return values if values.ndim else int(values)

    @property
    def _at(self) -> str:
        return f" at {self.where}" if self.path else ""


def leaves_of(space: spaces.Space, path: Path = ()) -> list[Leaf]:
    if isinstance(space, spaces.Dict):
        return [leaf for key, part in space.spaces.items() for leaf in leaves_of(part, (*path, key))]
    if isinstance(space, spaces.Tuple):
        return [leaf for key, part in enumerate(space.spaces) for leaf in leaves_of(part, (*path, key))]
    if isinstance(space, spaces.Box):
        return [Leaf(path, space, np.zeros(0, int), np.zeros(0, int))]
    if isinstance(space, spaces.Discrete):
        return [Leaf(path, space, np.array([space.n], int), np.array([space.start], int))]
    if isinstance(space, spaces.MultiDiscrete):
        return [Leaf(path, space, space.nvec.ravel().astype(int), space.start.ravel().astype(int))]
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return [Leaf(path, space, np.full(size, 2), np.zeros(size, int))]
    if type(space).__module__.startswith("gym."):
        raise ValueError("comes from the old gym package. Build it with 'from gymnasium import spaces'")
    if isinstance(space, list | tuple):
        raise ValueError("is a list of spaces. For one agent per entry, put them in a spaces.Tuple")
    raise ValueError(
        f"holds {type(space).__name__}, which is not a fixed-size Gymnasium space. Encode it as "
        "Box, Discrete, MultiDiscrete or MultiBinary, alone or inside Dict and Tuple"
    )


def nest(space: spaces.Space, values: Iterator[Any]) -> Any:
    """Put one value per leaf back into the structure of ``space``."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space.spaces)
    return next(values)


def is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) not in (2, 3):
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))


class ObservationLayout:
    """Splits an observation into one float32 vector and uint8 images with their channels last.

    A Sequence or a Graph is padded first, so the leaves are those of ``padding.space``.

    :param channels_last: say so when it is known; otherwise the smallest axis is taken for the channels.
    """

    def __init__(self, space: spaces.Space, channels_last: bool = False) -> None:
        self.space = space
        self.channels_last = channels_last
        #: Under ``VecFrameStack``, how many frames there are, and the layout of one.
        self.n_frames = 1
        self.frame = self
        self.padding = Padding(space)
        self.leaves = leaves_of(self.padding.space)
        #: Where each leaf is kept: the name of its image, or its part of the vector.
        self.places: list[str | slice] = []
        self.image_shapes: dict[str, Shape] = {}
        measured: list[bool] = []
        for leaf in self.leaves:
            if is_image(leaf.space):
                name = f"image{len(self.image_shapes)}"
                self.image_shapes[name] = self._to_image(leaf, np.empty(leaf.shape, np.uint8)).shape
                self.places.append(name)
            else:
                size = int(leaf.categories.sum() if leaf.is_one_hot else np.prod(leaf.shape))
                self.places.append(slice(len(measured), len(measured) + size))
                measured += [leaf.is_box and leaf.path != (MASK_KEY,) and not isinstance(leaf.space, Links)] * size
        #: Which entries of the vector are measurements, as opposed to flags, one-hot codes and links.
        self.measured = np.array(measured, bool)
        self.size = len(measured)
        if not self.size and not self.image_shapes:
            raise ValueError("is empty. Give it at least one number, even a constant")
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        #: The shape of an observation that is a vector already, and needs no packing. None for other spaces.
        self.flat_shape = space.shape if isinstance(space, spaces.Box) and space.shape == (self.size,) else None

    def is_packed(self, observation: Any) -> bool:
        """Whether this is one observation that is its own vector, as most are."""
        return (
            type(observation) is np.ndarray and observation.shape == self.flat_shape and observation.dtype.kind == "f"
        )

    def declared_part(self, observation: Any) -> Any:
        """PettingZoo's tutorial returns ``{"observation", "action_mask"}``, but its space only covers the first."""
        if not isinstance(observation, dict):
            return observation
        declared = self.space.spaces if isinstance(self.space, spaces.Dict) else {}
        if not observation.keys().isdisjoint(declared):
            return observation
        return next((observation[key] for key in _OBSERVATION_KEYS if key in observation), observation)

    def batch_shape(self, observation: Any) -> Shape:
        """``()`` for one observation, ``(n,)`` for a batch."""
        observation = self.declared_part(observation)
        if self.padding.sets:
            return self.padding.batch_shape(observation)
        shape = self.leaves[0].find(observation).shape
        return shape[:1] if len(shape) == len(self.leaves[0].shape) + 1 else ()

    def pack(self, observation: Any, batch: Shape = ()) -> dict[str, np.ndarray]:
        """The observation's vector and images, by name. They may share memory with ``observation``."""
        observation = self.padding.pad(self.declared_part(observation), batch)
        fields = {}
        parts = []
        for leaf, place in zip(self.leaves, self.places, strict=True):
            array = leaf.take(observation, batch)
            if isinstance(place, str):
                if array.dtype.kind == "f" and not np.all((array == np.floor(array)) & (array >= 0) & (array <= 255)):
                    raise ValueError(f"holds fractions, NaN or values outside 0 to 255 in the uint8 image{leaf._at}")
                fields[place] = self._to_image(leaf, array)
            elif leaf.is_one_hot:
                one_hot = np.zeros((*batch, int(leaf.categories.sum())), np.float32)
                offsets = np.cumsum(leaf.categories) - leaf.categories
                np.put_along_axis(one_hot, leaf.indices(array, batch) + offsets, 1.0, axis=-1)
                parts.append(one_hot)
            else:
                parts.append((array if leaf.unit == 1 else array / leaf.unit).reshape(*batch, -1))
        if parts:
            fields[VECTOR] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        return fields

    def unpack(self, fields: Mapping[str, np.ndarray]) -> Any:
        """The inverse of ``pack``, up to float32 precision. In a batch, a Sequence or a Graph stays padded."""
        values = []
        for leaf, place in zip(self.leaves, self.places, strict=True):
            if isinstance(place, str):
                image = np.moveaxis(fields[place], -1, -3) if self.channels_first(leaf) else fields[place]
                values.append(image.reshape(image.shape[:-3] + leaf.shape).copy())
                continue
            part = fields[VECTOR][..., place]
            if leaf.unit != 1:
                part = np.rint(part * leaf.unit)
            if leaf.is_one_hot:
                codes = np.split(part, np.cumsum(leaf.categories)[:-1], axis=-1)
                values.append(leaf.from_indices(np.stack([code.argmax(-1) for code in codes], axis=-1)))
            else:
                values.append(part.reshape(part.shape[:-1] + leaf.shape).astype(leaf.space.dtype))
        return self.padding.unpad(nest(self.padding.space, iter(values)))

    def frame_stacked(self, n_frames: int) -> "ObservationLayout":
        """The layout after ``VecFrameStack``, which repeats each array along its last axis."""
        parts: dict[str, spaces.Space] = {
            name: spaces.Box(0, 255, (*shape[:2], shape[2] * n_frames), np.uint8)
            for name, shape in self.image_shapes.items()
        }
        if self.size:
            parts[VECTOR] = spaces.Box(-np.inf, np.inf, (self.size * n_frames,), np.float32)
        space = spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
        stacked = ObservationLayout(space, channels_last=True)
        stacked.n_frames = n_frames
        stacked.frame = self
        return stacked

    def channels_first(self, leaf: Leaf) -> bool:
        return not self.channels_last and len(leaf.shape) == 3 and leaf.shape[0] < min(leaf.shape[1:])

    def _to_image(self, leaf: Leaf, array: np.ndarray) -> np.ndarray:
        if len(leaf.shape) == 2:
            return array[..., None]
        return np.moveaxis(array, -3, -1) if self.channels_first(leaf) else array


class ActionLayout:
    """Packs an action as its continuous values, then one zero-based index per discrete choice."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves = leaves_of(space)
        boxes = [leaf.space for leaf in self.leaves if leaf.is_box]
        self.low = np.concatenate([np.zeros(0), *(box.low.ravel() for box in boxes)])
        self.high = np.concatenate([np.zeros(0), *(box.high.ravel() for box in boxes)])
        self.categories = [int(n) for leaf in self.leaves for n in leaf.categories]
        self.n_continuous = len(self.low)
        self.n_logits = sum(self.categories)
        #: The number of entries in a packed action.
        self.size = self.n_continuous + len(self.categories)
        #: The number of entries once its choices are one-hot.
        self.width = self.n_continuous + self.n_logits
        #: Where each choice starts among the logits, and in a mask.
        self.offsets = np.cumsum(self.categories, dtype=int) - np.array(self.categories, int)
        #: Each choice's logits.
        self.choices = [slice(start, end) for start, end in pairwise([*self.offsets.tolist(), self.n_logits])]
        #: The index of each logit within its own choice.
        self.options = np.arange(self.n_logits) - self.offsets.repeat(self.categories)
        #: The space, if it is a vector of floats. Unpacking such an action only clips it.
        self.flat_box: spaces.Box | None = None
        if isinstance(space, spaces.Box) and space.low.ndim == 1 and space.low.dtype.kind == "f":
            self.flat_box = space
        if not self.size:
            raise ValueError("is empty. An agent with nothing to choose can have Discrete(1)")

    def pack(self, action: Any, batch: Shape = ()) -> np.ndarray:
        continuous = [leaf.take(action, batch).reshape(*batch, -1) for leaf in self.leaves if leaf.is_box]
        choices = [leaf.indices(leaf.take(action, batch), batch) for leaf in self.leaves if not leaf.is_box]
        return np.concatenate(continuous + choices, axis=-1, dtype=np.float32)

    def unpack(self, packed: np.ndarray) -> Any:
        """An action that the space contains, in fresh arrays. Leading axes are kept as batch axes."""
        values = []
        next_value = 0
        next_choice = self.n_continuous
        for leaf in self.leaves:
            if leaf.is_box:
                box = leaf.space
                part = packed[..., next_value : next_value + box.low.size].reshape(packed.shape[:-1] + box.shape)
                if box.dtype.kind != "f":
                    part = np.rint(part)
                values.append(np.asarray(np.minimum(np.maximum(part, box.low), box.high), box.dtype))
                next_value += box.low.size
            else:
                part = packed[..., next_choice : next_choice + len(leaf.categories)]
                values.append(leaf.from_indices(np.rint(part).astype(np.int64)))
                next_choice += len(leaf.categories)
        return nest(self.space, iter(values)) if self.leaves[0].path else values[0]

    def unpack_each(self, packed: np.ndarray) -> list[Any]:
        """``unpack`` for each entry of the first axis, in one pass where the space is not nested."""
        if self.leaves[0].path:
            return [self.unpack(row) for row in packed]
        actions = self.unpack(packed)
        if actions.ndim == 1 and self.categories:
            return actions.tolist()
        return [actions[index, ...] for index in range(len(actions))]

    def allows_an_action(self, mask: np.ndarray) -> np.ndarray:
        """Whether every choice has an option left, along the last axis."""
        return np.asarray(np.logical_or.reduceat(mask, self.offsets, axis=-1).all(axis=-1))
