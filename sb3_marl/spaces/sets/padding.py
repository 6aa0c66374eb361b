"""Pads the values of Sequence and Graph spaces to arrays of fixed shapes, and back.

The padded forms are dicts. ``"padded"`` has the items as ``Sequence(stack=True)`` stacks them, and then filler::

    a Sequence    {"padded": [size, ...], "exists": [size]}
    a Graph       {"nodes": like a Sequence, "edges": like a Sequence, "edge_links": [max_edges, 2]}

Edges without features have only ``"exists"``. A batch has the steps or envs as the first axis of each array.
"""

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.sets.sizes import (
    MAX_EDGES,
    MAX_LENGTH,
    MAX_NODES,
    Path,
    Size,
    SizedGraph,
    SizedSequence,
    SizedSet,
    map_parts,
    parts_of,
    sets_in,
)

PADDED = "padded"
EXISTS = "exists"
NODES = "nodes"
EDGES = "edges"
LINKS = "edge_links"


class Links(spaces.Box):
    """For each edge, the indices of the node that it leaves and of the node that it reaches."""

    def __init__(self, n_nodes: int, n_edges: int) -> None:
        super().__init__(0, n_nodes - 1, (n_edges, 2), np.int64)
        self.n_nodes = n_nodes


class Padding:
    """Converts the observations of one space. Their parts of fixed size pass as they are."""

    def __init__(self, space: spaces.Space) -> None:
        #: The Sequence and Graph spaces that have a largest size, by path.
        self.sets: dict[Path, SizedSet] = {
            path: part for path, part in sets_in(space).items() if isinstance(part, SizedSet)
        }
        self._padders = {
            path: _GraphPadder(part, path) if isinstance(part, SizedGraph) else _SequencePadder(part, path)
            for path, part in self.sets.items()
        }
        #: The space of padded observations.
        self.space = map_parts(self._padded_space, space) if self.sets else space

    def pad(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:
        """Each set may come as its env gives it, or padded to any size. In a batch, it may be a list of those."""
        for path, padder in self._padders.items():
            observation = _with_part(observation, path, _pad_batch(padder, _part(observation, path), batch))
        return observation

    def unpad(self, observation: Any) -> Any:
        """One observation as its env gave it. A batch stays padded, since only then is it made of arrays."""
        for path, padder in self._padders.items():
            padded = _part(observation, path)
            if not _padded_batch(padded):
                observation = _with_part(observation, path, padder.unpad(padded))
        return observation

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """``()`` for one observation and ``(n,)`` for a batch, as its first set tells."""
        path, padder = next(iter(self._padders.items()))
        value = _part(observation, path)
        if _is_padded(value):
            return _padded_batch(value)
        return (len(value),) if isinstance(value, list | tuple) and padder.is_batch(value) else ()

    def count_steps(self, observations: Any) -> tuple[int, ...]:
        """The same for what is known to be a batch, or ``()`` if the space has no sets."""
        for path in self.sets:
            value = _part(observations, path)
            return _padded_batch(value) if _is_padded(value) else (len(value) if isinstance(value, Collection) else 1,)
        return ()

    def largest_sizes(self, observation: Any, batch: tuple[int, ...]) -> dict[Path, Size]:
        """For each set, the most items or nodes, and the most edges, that the observation or the batch holds."""
        largest = {}
        for path, padder in self._padders.items():
            value = _part(observation, path)
            sizes = [padder.sizes(_as_given(padder, one)) for one in (_entries(value, batch[0]) if batch else [value])]
            largest[path] = reduce(Size.holding, sizes, Size(0))
        return largest

    def _padded_space(self, path: Path, part: spaces.Space) -> spaces.Space:
        return self._padders[path].space if path in self._padders else part


class _Rows:
    """Pads the items of a Sequence, or a Graph's nodes or edges.

    :param item_space: None for edges without features.
    :param noun: what the items are, and ``setting`` what limits them, for errors.
    """

    def __init__(self, item_space: spaces.Space | None, size: int, noun: str, setting: str, path: Path) -> None:
        self._item_space = spaces.Tuple([]) if item_space is None else item_space
        self._item_parts = dict(parts_of(self._item_space))
        self._has_features = item_space is not None
        self._size = size
        self._noun = noun + _at(path)
        self._setting = setting
        stacked = map_parts(self._stacked_space, self._item_space)
        self._fillers = {own: _filler(part) for own, part in parts_of(stacked)}
        features = [(PADDED, stacked)] if self._has_features else []
        self.space = spaces.Dict([*features, (EXISTS, spaces.MultiBinary(size))])

    def read(self, items: Any, is_stacked: bool = True) -> tuple[dict[Path, np.ndarray], int]:
        """An array for each part of the items' space, with a row for each item, and the number of items."""
        if isinstance(items, list | tuple) and not items:
            return {}, 0
        is_list = not isinstance(items, Mapping) and (isinstance(self._item_space, spaces.Dict) or not is_stacked)
        arrays = {}
        for path in self._fillers:
            try:
                array = np.asarray([_part(item, path) for item in items] if is_list else _part(items, path))
            except (ValueError, TypeError):
                array = np.asarray(None)
            arrays[path] = self._checked(array, path)
        counts = {len(array) for array in arrays.values()}
        if len(counts) > 1:
            raise ValueError(f"has {self._noun} whose parts have {sorted(counts)} rows. Give each part a row for each")
        return arrays, max(counts, default=0)

    def pad(self, arrays: Mapping[Path, np.ndarray], count: int) -> dict[str, Any]:
        if count > self._size:
            raise ValueError(
                f"has {count} {self._noun}, and {self._setting} is {self._size}. State the largest size in the env's "
                f"metadata, as in metadata = {{{self._setting!r}: {count}}}. If an action picks from them, give it "
                "as many options"
            )
        exists = np.arange(self._size) < count
        if not self._has_features:
            return {EXISTS: exists}
        padded = self._fillers
        if count:
            padded = {path: np.concatenate([arrays[path], filler[count:]]) for path, filler in padded.items()}
        return {PADDED: _nested(self._item_space, lambda path, _: padded[path]), EXISTS: exists}

    def unpad(self, padded: Mapping[str, Any], is_stacked: bool = True) -> Any:
        exists = np.asarray(padded[EXISTS], bool)
        if not np.array_equal(exists, np.arange(exists.size) < exists.sum()):
            raise ValueError(f"has padding between its {self._noun}. Put it last")
        kept = _nested(
            self._item_space, lambda path, part: np.asarray(_part(padded, (PADDED, *path)))[exists].astype(part.dtype)
        )
        return kept if is_stacked else tuple(_row(kept, index) for index in range(exists.sum()))

    def _checked(self, array: np.ndarray, path: Path) -> np.ndarray:
        shape = self._fillers[path].shape[1:]
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise ValueError(f"has {self._noun} that are not rows of numbers from {self._item_space}")
        # An empty array may have any shape, and a lone number may come with or without an axis of its own.
        are_lone_numbers = shape in ((), (1,)) and array.shape[1:] in ((), (1,))
        if array.shape[1:] != shape and len(array) and not are_lone_numbers:
            raise ValueError(f"has {self._noun} of shape {array.shape[1:]}{_at(path)} where its space declares {shape}")
        space = self._item_parts[path]
        if isinstance(space, spaces.Discrete):
            outside = array[(array < space.start) | (array >= space.start + space.n)]
            if outside.size:
                raise ValueError(f"holds {outside[0]} among its {self._noun}, which is outside {space}")
        return array.reshape(len(array), *shape)

    def _stacked_space(self, _: Path, part: spaces.Space) -> spaces.Space:
        def repeated(value: Any) -> np.ndarray:
            return np.repeat(np.asarray(value)[None], self._size, axis=0)

        if isinstance(part, spaces.Box):
            # Rows of bytes would be taken for an image.
            dtype: Any = np.int16 if part.dtype == np.uint8 else part.dtype
            return spaces.Box(repeated(part.low).astype(dtype), repeated(part.high).astype(dtype), dtype=dtype)
        if isinstance(part, spaces.Discrete):
            return spaces.MultiDiscrete(repeated(part.n), start=repeated(part.start))
        if isinstance(part, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(repeated(part.nvec), start=repeated(part.start))
        if isinstance(part, spaces.MultiBinary):
            return spaces.MultiBinary([self._size, *part.shape])
        raise ValueError(
            f"has {self._noun} that hold {type(part).__name__}. Give each a fixed size: Box, Discrete, MultiDiscrete "
            "or MultiBinary, alone or inside Dict and Tuple"
        )


class _SequencePadder:
    def __init__(self, space: SizedSequence, path: Path) -> None:
        self._rows = _Rows(space.feature_space, space.size, "items", MAX_LENGTH, path)
        self._is_stacked = space.stack
        self._has_scalar_items = space.feature_space.shape == ()
        self.space = self._rows.space

    def pad(self, items: Any) -> dict[str, Any]:
        return self._rows.pad(*self._rows.read(items, self._is_stacked))

    def unpad(self, padded: Mapping[str, Any]) -> Any:
        return self._rows.unpad(padded, self._is_stacked)

    def sizes(self, items: Any) -> Size:
        return Size(self._rows.read(items, self._is_stacked)[1])

    def is_batch(self, value: list | tuple) -> bool:
        # A list of 1-tuples could pass for one sequence of numbers, but an env gives that as a tuple or an array.
        is_list_of_tuples = isinstance(value, list) and bool(value) and all(isinstance(one, tuple) for one in value)
        if is_list_of_tuples and self._has_scalar_items:
            return True
        return not self._is_sequence(value) and all(map(self._is_sequence, value))

    def _is_sequence(self, value: Any) -> bool:
        try:
            self.sizes(value)
        except ValueError:
            return False
        return True


class _GraphPadder:
    def __init__(self, space: SizedGraph, path: Path) -> None:
        self._nodes = _Rows(space.node_space, space.size, "nodes", MAX_NODES, path)
        self._edges = _Rows(space.edge_space, space.max_edges, "edges", MAX_EDGES, path)
        self._graph_space = space
        self._at = _at(path)
        links = Links(space.size, space.max_edges)
        self.space = spaces.Dict([(NODES, self._nodes.space), (EDGES, self._edges.space), (LINKS, links)])

    def pad(self, graph: Any) -> dict[str, Any]:
        links = self._links(graph)
        nodes, n_nodes = self._nodes.read(graph.nodes)
        edges, n_edges = self._edges.read(() if graph.edges is None else graph.edges)
        if self._graph_space.edge_space is None:
            if graph.edges is not None and len(graph.edges):
                raise ValueError(f"has edge features{self._at}, but its edge_space is None. Declare their space")
        elif n_edges != len(links):
            raise ValueError(f"has {n_edges} edges and {len(links)} edge_links{self._at}. Give one link for each edge")
        is_inside = (links >= 0) & (links < n_nodes) & (links == np.floor(links))
        if not is_inside.all():
            raise ValueError(
                f"has the link {links[~is_inside.all(1)][0].tolist()}{self._at}, but {n_nodes} nodes. Each end of a "
                "link must be the index of a node, from 0"
            )
        padded: dict[str, Any] = {NODES: self._nodes.pad(nodes, n_nodes), EDGES: self._edges.pad(edges, len(links))}
        padded[LINKS] = np.zeros((self._graph_space.max_edges, 2), np.int64)
        padded[LINKS][: len(links)] = links
        return padded

    def unpad(self, padded: Mapping[str, Any]) -> spaces.GraphInstance:
        """Without edges, ``edges`` and ``edge_links`` are None, as in Gymnasium's samples."""
        nodes = self._nodes.unpad(_part(padded, (NODES,)))
        edges = self._edges.unpad(_part(padded, (EDGES,)))
        links = np.asarray(padded[LINKS])[np.asarray(padded[EDGES][EXISTS], bool)]
        if not len(links):
            return spaces.GraphInstance(nodes, None, None)
        return spaces.GraphInstance(nodes, None if self._graph_space.edge_space is None else edges, links)

    def sizes(self, graph: Any) -> Size:
        links = self._links(graph)
        return Size(self._nodes.read(graph.nodes)[1], len(links))

    def is_batch(self, value: list | tuple) -> bool:
        return bool(value) and all(isinstance(entry, spaces.GraphInstance) for entry in value)

    def _links(self, graph: Any) -> np.ndarray:
        if not isinstance(graph, spaces.GraphInstance):
            raise ValueError(
                f"holds {type(graph).__name__}{self._at} where its space declares a Graph. Return a "
                "gymnasium.spaces.GraphInstance(nodes, edges, edge_links)"
            )
        try:
            links = np.asarray([] if graph.edge_links is None else graph.edge_links)
        except ValueError:
            raise ValueError(
                f"has edge_links of unequal lengths{self._at}. Give two node indices for each edge"
            ) from None
        if links.size and (links.dtype.kind not in "iuf" or links.shape[1:] != (2,)):
            raise ValueError(
                f"has edge_links of shape {links.shape} and type {links.dtype}{self._at}. Give a row of two node "
                "indices for each edge"
            )
        return links.reshape(-1, 2)


_Padder = _SequencePadder | _GraphPadder


def _pad_batch(padder: _Padder, value: Any, batch: tuple[int, ...]) -> Any:
    if not batch:
        return padder.pad(_as_given(padder, value))
    if not batch[0]:
        return value
    return _stacked([_pad_batch(padder, entry, batch[1:]) for entry in _entries(value, batch[0])])


def _as_given(padder: _Padder, value: Any) -> Any:
    """One value as an env gives it. Padded ones come from logs, whose largest size may be another."""
    return padder.unpad(value) if _is_padded(value) else value


def _entries(value: Any, count: int) -> list[Any]:
    """The values of a batch, which is padded or a list."""
    if _is_padded(value) and _padded_batch(value)[:1] == (count,):
        return [_row(value, index) for index in range(count)]
    if isinstance(value, Mapping | spaces.GraphInstance) or not isinstance(value, Collection) or len(value) != count:
        raise ValueError(f"is in a batch of {count}, so each Sequence or Graph in it must be a list of {count} of them")
    return list(value)


def _is_padded(value: Any) -> bool:
    return (
        isinstance(value, Mapping) and value.keys() in ({PADDED, EXISTS}, {NODES, EDGES, LINKS}) and _has_flags(value)
    )


def _has_flags(value: Mapping[str, Any]) -> bool:
    rows = value.get(NODES, value)
    return isinstance(rows, Mapping) and EXISTS in rows


def _padded_batch(padded: Mapping[str, Any]) -> tuple[int, ...]:
    return np.shape(padded.get(NODES, padded)[EXISTS])[:-1]


def _filler(space: spaces.Space) -> np.ndarray:
    """The value of a stacked space that is nearest to 0, or each entry's first option."""
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    return space.start if isinstance(space, spaces.MultiDiscrete) else np.zeros(space.shape or (), np.int8)


# Nested dicts and tuples.


def _at(path: Path) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""


def _part(value: Any, path: Path) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"has no entry{_at(path)}, which its space declares") from None
    return value


def _with_part(value: Any, path: Path, part: Any) -> Any:
    """A copy of ``value`` with another part at this path."""
    if not path:
        return part
    entries = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    entries[path[0]] = _with_part(entries[path[0]], path[1:], part)
    return entries if isinstance(value, Mapping) else tuple(entries.values())


def _nested(space: spaces.Space, value_of: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A value with the structure of ``space``, from one for each of its parts."""
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, value_of, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, value_of, (*path, key)) for key, part in enumerate(space.spaces))
    return value_of(path, space)


def _row(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _row(part, index) for key, part in value.items()}
    return tuple(_row(part, index) for part in value) if isinstance(value, tuple) else value[index]


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(_stacked(list(parts)) for parts in zip(*values, strict=True))
    return np.stack(values)
