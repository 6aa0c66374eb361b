"""Sequence and Graph spaces with a largest size, which an env's ``metadata`` states."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_marl.utils.validation import check_count

#: The keys that lead to one part of a nested space.
Path = tuple[str | int, ...]

MAX_LENGTH = "max_length"
MAX_NODES = "max_nodes"
MAX_EDGES = "max_edges"
_DEFAULT_SIZE = 64
_EDGES_PER_NODE = 8


class Size(NamedTuple):
    """How many items or nodes a set has, and how many edges."""

    items: int
    edges: int = 0

    def holding(self, other: "Size") -> "Size":
        return Size(max(self.items, other.items), max(self.edges, other.edges))


class SizedSequence(spaces.Sequence):
    """A Sequence of at most ``size`` items."""

    def __init__(self, feature_space: spaces.Space, stack: bool, size: int) -> None:
        super().__init__(feature_space, stack=stack)
        self.size = size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SizedSequence) and self.size == other.size and super().__eq__(other)

    def __repr__(self) -> str:
        return f"Sequence({self.feature_space}, stack={self.stack}, {MAX_LENGTH}={self.size})"


class SizedGraph(spaces.Graph):
    """A Graph of at most ``size`` nodes and ``max_edges`` edges."""

    def __init__(self, node_space: spaces.Space, edge_space: spaces.Space | None, size: int, max_edges: int) -> None:
        super().__init__(node_space, edge_space)
        self.size = size
        self.max_edges = max_edges

    def __eq__(self, other: object) -> bool:
        same_sizes = isinstance(other, SizedGraph) and (self.size, self.max_edges) == (other.size, other.max_edges)
        return same_sizes and super().__eq__(other)

    def __repr__(self) -> str:
        return f"Graph({self.node_space}, {self.edge_space}, {MAX_NODES}={self.size}, {MAX_EDGES}={self.max_edges})"


SizedSet = SizedSequence | SizedGraph


def parts_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each space within ``space`` that is no Dict or Tuple, with its path."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        yield from parts_of(part, (*path, key))


def map_parts(function: Callable[[Path, Any], spaces.Space], space: spaces.Space, path: Path = ()) -> spaces.Space:
    """The space with each of its ``parts_of`` replaced. A Dict keeps the order of its keys."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, map_parts(function, part, (*path, key))) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([map_parts(function, part, (*path, key)) for key, part in enumerate(space.spaces)])
    return function(path, space)


def sets_in(space: spaces.Space) -> dict[Path, Any]:
    """The Sequence and Graph spaces within a space, by path."""
    return {path: part for path, part in parts_of(space) if isinstance(part, spaces.Sequence | spaces.Graph)}


def set_name(path: Path) -> str:
    """What specs, actions and ``metadata`` call this part of an observation."""
    return "/".join(map(str, path)) or "observation"


def picks_from(path: Path, action_space: spaces.Space) -> dict[Path, spaces.Discrete]:
    """The parts of an action that are named ``<anything>_<set>``, and so pick from the set at this path."""
    choices = {own: part for own, part in parts_of(action_space) if own and isinstance(part, spaces.Discrete)}
    return {own: part for own, part in choices.items() if set_name(own).endswith(f"_{set_name(path)}")}


def sized(space: spaces.Sequence | spaces.Graph, size: int, max_edges: int | None = None) -> SizedSet:
    """The same space with this largest size. By default, a small graph may be complete, and a large one is sparse."""
    if isinstance(space, spaces.Sequence):
        return SizedSequence(space.feature_space, space.stack, size)
    default_edges = max(min(size * size, _EDGES_PER_NODE * _DEFAULT_SIZE), _EDGES_PER_NODE * size)
    return SizedGraph(space.node_space, space.edge_space, size, max_edges or default_edges)


def size_of(space: SizedSet) -> Size:
    return Size(space.size, space.max_edges if isinstance(space, SizedGraph) else 0)


def with_other_sizes(space: spaces.Space, sizes: Mapping[Path, Size]) -> spaces.Space:
    """:param sizes: has one for each Sequence and Graph within the space."""
    return map_parts(lambda path, part: sized(part, *sizes[path]) if sets_in(part) else part, space)


def with_sizes(space: spaces.Space, action_space: spaces.Space, metadata: Mapping[str, Any]) -> spaces.Space:
    """An observation space in which each Sequence and Graph has a largest size. One that has it already keeps it."""
    sets = sets_in(space)
    if all(isinstance(part, SizedSet) for part in sets.values()):
        return space

    def with_size(path: Path, part: Any) -> spaces.Space:
        if path not in sets or isinstance(part, SizedSet):
            return part
        setting = MAX_NODES if isinstance(part, spaces.Graph) else MAX_LENGTH
        size = _size(path, setting, _stated(metadata, setting, path), action_space)
        return sized(part, size, _stated(metadata, MAX_EDGES, path))

    return map_parts(with_size, space)


def _stated(metadata: Mapping[str, Any], setting: str, path: Path) -> int | None:
    """A setting is one number for all sets, or a dict of numbers by the sets' names."""
    value = metadata.get(setting)
    if isinstance(value, Mapping):
        value = value.get(set_name(path))
    try:
        return None if value is None else check_count(setting, value)
    except ValueError:
        raise ValueError(
            f"has {value!r} as its {setting}. In the env's metadata, give a whole number of at least 1, or a dict of "
            "those by the observation's keys"
        ) from None


def _size(path: Path, setting: str, stated: int | None, action_space: spaces.Space) -> int:
    """An action that picks from a set has an option for each item, and perhaps a first one for none of them."""
    picks = picks_from(path, action_space)
    implied = [int(pick.n) - int(pick.start == -1) for pick in picks.values()]
    size = stated or max(min(implied, default=_DEFAULT_SIZE), 1)
    for pick_path, pick in picks.items():
        if pick.n not in (size, size + 1):
            raise ValueError(
                f"has {setting}={size} for {set_name(path)!r}, but the action {set_name(pick_path)!r} picks from that "
                f"with {pick}. Give it {size} options, change {setting} in the env's metadata, or rename the action"
            )
    return size
