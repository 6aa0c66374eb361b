"""Demonstrations as users hold them, and their file."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from sb3_marl.spaces.roster import SOLO_AGENT, AgentID, plain_id
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.utils.validation import listing

_KIND = "demonstration set"
_FORM = "Pass a list of episodes, each {agent: (observations, actions)}, with a row for each step in both."


class Demonstrations:
    """What experts saw and did. It is checked against an env when it is used.

    :param episodes: each is ``{agent: (observations, actions)}``, or the bare pair for a Gymnasium env. Both have a
        row for each step that the agent took, in the env's units; for a Dict or Tuple space they are a dict or tuple
        of such arrays, or a list of the steps. A final observation without an action is dropped. Episodes may differ
        in their agents and lengths.
    """

    def __init__(self, episodes: Iterable[Any]) -> None:
        if isinstance(episodes, Mapping | str | os.PathLike) or not isinstance(episodes, Iterable):
            raise ValueError(f"Got a {type(episodes).__name__}. {_FORM} To open a file, use Demonstrations.load.")
        #: The episodes in the constructor's form, as arrays.
        self.episodes = [_checked_episode(episode, number) for number, episode in enumerate(episodes)]
        if not self.agents:
            raise ValueError(f"The demonstrations hold no step. {_FORM}")
        for agent in self.agents:
            forms = [map_arrays(lambda a: a.shape[1:], episode[agent]) for episode in self.episodes if agent in episode]
            if odd := [form for form in forms if form != forms[0]]:
                raise ValueError(
                    f"A step of agent {agent!r} has the observation and action shapes {forms[0]} in one episode, and "
                    f"{odd[0]} in another. Make them equal."
                )

    @property
    def agents(self) -> list[AgentID]:
        """The agents that have any steps."""
        return list(dict.fromkeys(agent for episode in self.episodes for agent in episode))

    def __len__(self) -> int:
        return len(self.episodes)

    def __repr__(self) -> str:
        return f"Demonstrations({len(self)} episodes of {listing(self.agents)})"

    def save(self, path: File) -> None:
        """Write a file of plain arrays. ``.npz`` is added to a bare name."""
        encoder = Encoder()
        write_archive(path, _KIND, encoder.encode({"agents": self._by_agent()}), encoder.arrays, {})

    @classmethod
    def load(cls, path: File) -> Self:
        """Open a file from ``save``. Nothing in it is run."""
        with read_archive(path, _KIND) as archive:
            return cls._from_agents(Decoder(archive.array).decode(archive.data["agents"]))

    def _by_agent(self) -> list[dict[str, Any]]:
        """Each agent's episodes end to end. Where it took no part, the length is 0."""
        entries = []
        for agent in self.agents:
            pairs = [episode[agent] for episode in self.episodes if agent in episode]
            observations, actions = map_arrays(lambda *arrays: np.concatenate(arrays), *pairs)
            lengths = np.array([_n_steps(episode[agent]) if agent in episode else 0 for episode in self.episodes])
            entries.append({"agent": agent, "observations": observations, "actions": actions, "lengths": lengths})
        return entries

    @classmethod
    def _from_agents(cls, entries: list[dict[str, Any]]) -> Self:
        episodes: list[dict] = [{} for _ in entries[0]["lengths"]]
        for entry in entries:
            pair, lengths = (entry["observations"], entry["actions"]), entry["lengths"]
            if lengths.min() < 0 or lengths.sum() != _n_steps(pair):
                raise CheckpointError(f"the episode lengths of agent {entry['agent']!r} do not add up to its steps")
            for episode, stop, length in zip(episodes, lengths.cumsum(), lengths, strict=True):
                episode[entry["agent"]] = _rows(pair, slice(stop - length, stop))
        return cls(episodes)


def as_demonstrations(source: Any) -> Demonstrations:
    if isinstance(source, Demonstrations):
        return source
    is_file = isinstance(source, str | os.PathLike) or hasattr(source, "read")
    return Demonstrations.load(source) if is_file else Demonstrations(source)


def map_arrays(function: Callable[..., Any], *values: Any) -> Any:
    """Apply ``function`` across equally nested dicts and tuples."""
    if isinstance(values[0], Mapping):
        return {key: map_arrays(function, *(value[key] for value in values)) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*values, strict=True))
    return function(*values)


def _rows(value: Any, rows: slice) -> Any:
    return map_arrays(lambda array: array[rows], value)


def _n_steps(value: Any) -> int:
    counts: set[int] = set()
    map_arrays(lambda array: counts.add(len(array)), value)
    if len(counts) != 1:
        raise ValueError(f"its parts have {sorted(counts)} rows")
    return counts.pop()


def _numbers(value: Any) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError("it is not an array of numbers with a row for each step")
    if not np.isfinite(array).all():
        raise ValueError(f"row {np.argwhere(~np.isfinite(array))[0, 0]} holds NaN or infinity")
    return array


def _arrays(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
        value = map_arrays(lambda *steps: list(steps), *value)
    return map_arrays(_numbers, value)


def _checked_episode(episode: Any, number: int) -> dict[AgentID, tuple[Any, Any]]:
    checked = {}
    for agent, pair in episode.items() if isinstance(episode, Mapping) else [(SOLO_AGENT, episode)]:
        where = f"agent {agent!r} in episode {number}"
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ValueError(f"The entry of {where} is not a pair. {_FORM}")
        parts = []
        for name, part in zip(("observations", "actions"), pair, strict=True):
            try:
                parts.append((arrays := _arrays(part), _n_steps(arrays)))
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"Cannot read the {name} of {where}: {error}. {_FORM}") from None
        (observations, n_seen), (actions, n_steps) = parts
        if n_seen not in (n_steps, n_steps + 1):
            raise ValueError(f"There are {n_seen} observations and {n_steps} actions of {where}. {_FORM}")
        if n_steps:
            checked[plain_id(agent)] = _rows(observations, slice(n_steps)), actions
    return checked
