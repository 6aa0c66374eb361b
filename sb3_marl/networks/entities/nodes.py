"""The named parts of an observation and of an action, as the nodes that layers read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout, Leaf, ObservationLayout, Path
from sb3_marl.spaces.sets import padding
from sb3_marl.spaces.sets.sizes import EXISTS_SUFFIX, VISIBLE_SUFFIX, SizedGraph, set_name

#: The suffix of a Graph's edges. Its nodes go by the Graph's own name.
EDGES_SUFFIX = "/edges"
#: A column that stands for a flag that is always 1.
ALWAYS = -1


class Ends(NamedTuple):
    """Which entities the edges of a Graph connect."""

    #: The columns of the observation with two links for each edge, as indices divided by ``max_nodes``.
    columns: slice
    #: The ``exists`` column of each of those entities.
    entity_flags: np.ndarray


@dataclass(frozen=True, eq=False)
class Node:
    """A vector, as ``[slots, width, batch]``, or a set of entities, as ``[slots, width, entities, batch]``."""

    width: int
    n_entities: int | None = None
    #: ``[entities, flags]``: columns of the observation. An entity is visible where all of its flags are set.
    flags: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int))
    #: ``[entities, features]``: the columns that each entity came from, padded with ``ALWAYS``.
    columns: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int))

    #: Set if the entities are a Graph's edges.
    ends: Ends | None = None

    @cached_property
    def is_masked(self) -> bool:
        return bool(np.any(self.flags != ALWAYS))

    def with_width(self, width: int) -> "Node":
        return replace(self, width=width)


@dataclass(frozen=True, eq=False)
class Input:
    """A node that comes straight from these columns of the observation."""

    node: Node
    columns: slice | np.ndarray
    #: The flags that leave out padding, whoever looks.
    padding: np.ndarray
    #: For a Sequence or a Graph, whose padding comes last: the columns of those flags.
    exists: slice | None = None


def entities(width: int, n_entities: int) -> Node:
    """A set of entities that are always visible."""
    return Node(width, n_entities, np.full((n_entities, 1), ALWAYS), np.zeros((n_entities, 0), int))


def name_of(leaf: Leaf, whole: str) -> str:
    return "/".join(map(str, leaf.path)) or whole


def input_nodes(layout: ObservationLayout, omniscient: bool = False) -> dict[str, Input]:
    """The parts of an observation, by name.

    A Box with two axes is a set of entities. ``<name>_mask`` and ``<name>_exists`` are its flags, and are no nodes.
    A Sequence is a set too, and a Graph is two: ``<name>`` and ``<name>/edges``.

    :param omniscient: ignore the ``_mask`` flags.
    """
    if layout.image_shapes:
        raise ValueError("holds an image, which the entity policies do not read. Use MultiInputPolicy")
    leaves = {
        name_of(leaf, "observation"): (leaf, place)
        for leaf, place in zip(layout.leaves, layout.places, strict=True)
        if not any(_lies_within(leaf, path) for path in layout.padding.sets)
    }
    inputs = {}
    flag_names = {MASK_KEY}
    for name, (leaf, columns) in leaves.items():
        assert isinstance(columns, slice)
        if not (leaf.is_box and len(leaf.shape) == 2):
            inputs[name] = Input(Node(columns.stop - columns.start), columns, np.zeros((0, 0), int))
            continue
        count, width = leaf.shape
        flags = np.full((count, 2), ALWAYS)
        for place, key in enumerate((name + EXISTS_SUFFIX, name + VISIBLE_SUFFIX)):
            if key in leaves:
                flag, flag_columns = leaves[key]
                if flag.is_one_hot or flag.shape != (count,):
                    raise ValueError(f"has {flag.space} as {key!r}, for {count} entities. Use MultiBinary({count})")
                flags[:, place] = np.r_[flag_columns]
                flag_names.add(key)
        node = Node(width, count, flags[:, :1] if omniscient else flags, np.r_[columns].reshape(count, width))
        inputs[name] = Input(node, columns, flags[:, :1])
    kept = {name: entry for name, entry in inputs.items() if name not in flag_names and np.r_[entry.columns].size}
    return kept | _padded_inputs(layout)


def _padded_inputs(layout: ObservationLayout) -> dict[str, Input]:
    inputs = {}
    for path, space in layout.padding.sets.items():
        name = set_name(path)
        if not isinstance(space, SizedGraph):
            inputs[name] = _padded_input(layout, path)
            continue
        inputs[name] = _padded_input(layout, (*path, padding.NODES))
        (links,) = _places_within(layout, (*path, padding.LINKS))
        inputs[name + EDGES_SUFFIX] = _padded_input(
            layout, (*path, padding.EDGES), Ends(links, inputs[name].padding[:, 0])
        )
    return inputs


def _padded_input(layout: ObservationLayout, path: Path, ends: Ends | None = None) -> Input:
    """The items of a Sequence, or the nodes or edges of a Graph. An edge without features has its flag as one."""
    (exists,) = _places_within(layout, (*path, padding.EXISTS))
    count = exists.stop - exists.start
    places = _places_within(layout, (*path, padding.PADDED)) or [exists]
    columns = np.hstack([np.r_[place].reshape(count, -1) for place in places])
    flags = np.column_stack([np.r_[exists], np.full(count, ALWAYS)])
    node = Node(columns.shape[1], count, flags, columns, ends)
    return Input(node, places[0] if len(places) == 1 else columns.ravel(), flags[:, :1], exists)


def _places_within(layout: ObservationLayout, path: Path) -> list[slice]:
    by_leaf = zip(layout.leaves, layout.places, strict=True)
    return [place for leaf, place in by_leaf if _lies_within(leaf, path) and isinstance(place, slice)]


def _lies_within(leaf: Leaf, path: Path) -> bool:
    return leaf.path[: len(path)] == path


def hidden_sets(layout: ObservationLayout) -> list[str]:
    """The sets of entities that have a visibility mask."""
    shapes = {name_of(leaf, ""): leaf.shape for leaf in layout.leaves}
    return [
        name for name, shape in shapes.items() if len(shape) == 2 and shapes.get(name + VISIBLE_SUFFIX) == shape[:1]
    ]


def action_parts(layout: ActionLayout) -> dict[str, tuple[Leaf, np.ndarray]]:
    """Each part of an action, with its places among an actor's outputs."""
    parts = {}
    next_value = 0
    next_logit = layout.n_continuous
    for leaf in layout.leaves:
        if leaf.is_box:
            places = next_value + np.arange(leaf.space.low.size)
            next_value += len(places)
        else:
            places = next_logit + np.arange(leaf.categories.sum())
            next_logit += len(places)
        parts[name_of(leaf, "action")] = leaf, places
    return parts
