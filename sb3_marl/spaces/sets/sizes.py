"""Sequence and Graph spaces with a largest size, which an env's ``metadata`` states."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_marl.utils.validation import check_count

#: The keys that lead to one part of a nested space.
Path = tuple[str | int, ...]

MAX_LENGTH = "max_length"
MAX_NODES = "max_nodes"
MAX_EDGES = "max_edges"
#: The suffixes of the keys that tell which of a Box's entities an agent sees, and which are not padding.
VISIBLE_SUFFIX = "_mask"
EXISTS_SUFFIX = "_exists"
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


def picked_set(action_name: str, set_names: Iterable[str]) -> str | None:
    """An action ``<anything>_<set>`` picks from that set. If several names fit, it means the longest."""
    return max((name for name in set_names if action_name.endswith(f"_{name}")), key=len, default=None)


def picks_of(space: spaces.Space, action_space: spaces.Space) -> dict[Path, dict[Path, spaces.Discrete]]:
    """For each Sequence and Graph of an observation space, the parts of the action that pick from it."""
    picks: dict[Path, dict[Path, spaces.Discrete]] = {path: {} for path in sets_in(space)}
    boxes = [path for path, part in parts_of(space) if isinstance(part, spaces.Box) and len(part.shape) == 2]
    paths = {set_name(path): path for path in (*picks, *boxes)}
    for own, part in parts_of(action_space):
        name = picked_set(set_name(own), paths)
        if name is not None and paths[name] in picks and isinstance(part, spaces.Discrete):
            picks[paths[name]][own] = part
    return picks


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
    _refuse_flags(space)
    picks = picks_of(space, action_space)

    def with_size(path: Path, part: Any) -> spaces.Space:
        if path not in sets or isinstance(part, SizedSet):
            return part
        setting = MAX_NODES if isinstance(part, spaces.Graph) else MAX_LENGTH
        size = _largest_size(path, setting, _stated(metadata, setting, path), picks[path])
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


def _largest_size(path: Path, setting: str, stated: int | None, picks: Mapping[Path, spaces.Discrete]) -> int:
    """An action that picks from a set has an option for each index, and perhaps -1 for none of them."""
    implied = [int(pick.n + pick.start) for pick in picks.values()]
    size = stated or max(min(implied, default=_DEFAULT_SIZE), 1)
    for pick_path, pick in picks.items():
        if (pick.start, pick.n) not in ((0, size), (-1, size + 1)):
            raise ValueError(
                f"has {setting}={size} for {set_name(path)!r}, but the action {set_name(pick_path)!r} picks from that "
                f"with {pick}. Make it Discrete({size}), or Discrete({size + 1}, start=-1) where -1 picks none; or "
                f"change {setting} in the env's metadata, or rename the action"
            )
    return size


def _refuse_flags(space: spaces.Space) -> None:
    """The keys that hide a Box's entities would be plain features here, and hide nothing."""
    names = {set_name(path) for path, _ in parts_of(space)}
    for name in map(set_name, sets_in(space)):
        for key in names & {name + VISIBLE_SUFFIX, name + EXISTS_SUFFIX}:
            raise ValueError(
                f"has {key!r}, but {name!r} is a Sequence or a Graph, which takes no flags. Leave out the items that "
                "an agent cannot see, and forbid picks with an 'action_mask'"
            )
