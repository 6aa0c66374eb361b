"""The env's own numbers, such as costs: those in its agents' infos, step by step and summed over episodes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.diagnostics.infos import as_number, is_mapping
from sb3_marl.envs.batched import LazyInfos
from sb3_marl.envs.contract import INFOS, PLAYED, REWARDS, STALE, SUCCESS, TERMINATED, TIMED_OUT, TRUNCATED, Info
from sb3_marl.envs.learned_reward import ENV_REWARDS
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.roster import ACTING, WAITING, AgentID, JointObservation, Roster
from sb3_marl.utils.text import log_label

#: An env that puts a counter into its keys would otherwise grow the logs without end.
MOST_KEYS = 32
#: SB3's console table cuts keys at 36 characters, and fails if two become equal.
_LONGEST_LABEL = 28
_NOT_THE_ENVS = {SUCCESS, TIMED_OUT, "terminal_observation", REWARDS, TERMINATED, TRUNCATED, ENV_REWARDS, PLAYED}

SUMMARY_HEADER = ("sum per episode", "largest", "episodes not 0")

#: By the infos' key, ``[envs or episodes, agents]``, with NaN where an agent has reported nothing.
Numbers = dict[Any, np.ndarray]


class NumberReader:
    """Reads each step's numbers. Those of an agent that had ended before the step do not count.

    :param costs: keys that are always read, and whose values must be finite numbers.
    :param only_costs: skip all other keys.
    """

    def __init__(self, roster: Roster, costs: Collection[Any] = (), only_costs: bool = False) -> None:
        self._roster = roster
        self._costs = set(costs)
        self._room = 0 if only_costs else MOST_KEYS
        self._keys = set(costs)

    def read(self, observation: JointObservation, infos: Sequence[Info]) -> Numbers:
        """:param observation: the one before the step."""
        is_alive = observation[ACTING] | observation.get(WAITING, False)
        if isinstance(infos, LazyInfos):
            numbers = {key: values for key, values in infos.numbers.items() if self._admits(key)}
        else:
            numbers = self._gather(infos)
        return {key: np.where(is_alive, values, np.nan) for key, values in numbers.items()}

    def _gather(self, infos: Sequence[Info]) -> Numbers:
        numbers: Numbers = {}
        for env_index, info in enumerate(infos):
            for agent, key, number in self._entries(info):
                if key not in numbers:
                    numbers[key] = np.full((len(infos), len(self._roster)), np.nan)
                numbers[key][env_index, self._roster.index[agent]] = number
        return numbers

    def _entries(self, info: Info) -> Iterator[tuple[AgentID, Any, float]]:
        by_agent = {self._roster.agents[0]: info} if self._roster.solo else info.get(INFOS, {})
        for agent, own in by_agent.items():
            if agent not in self._roster.index or agent in info.get(STALE, ()) or not is_mapping(own):
                continue
            for key, value in own.items():
                if key in self._costs:
                    yield agent, key, _checked_cost(agent, key, value)
                elif (number := as_number(value)) is not None and self._admits(key):
                    yield agent, key, number

    def _admits(self, key: Any) -> bool:
        if key not in self._keys and self._room and key not in _NOT_THE_ENVS:
            self._keys.add(key)
            self._room -= 1
        return key in self._keys


def _checked_cost(agent: AgentID, key: Any, value: Any) -> float:
    number = as_number(np.reshape(value, ()) if np.size(value) == 1 else None)
    if number is None:
        raise ValueError(f"The {key!r} in the info of agent {agent!r} is {value!r}. Give one finite number.")
    return number


class EpisodeNumbers(NamedTuple):
    """Each number's sum and its largest value in some episodes."""

    sums: Numbers
    maxima: Numbers

    def add(self, numbers: Numbers, env_indices: Any, episodes: Any, n_episodes: int) -> None:
        """Add one step of these env copies to those episodes."""
        for key, values in numbers.items():
            if key not in self.sums:
                self.sums[key] = np.full((n_episodes, values.shape[1]), np.nan)
                self.maxima[key] = self.sums[key].copy()
            new = values[env_indices]
            old = self.sums[key][episodes]
            self.sums[key][episodes] = np.where(np.isnan(old), new, old + np.nan_to_num(new))
            self.maxima[key][episodes] = np.fmax(self.maxima[key][episodes], new)

    def by_agent(self, agents: Sequence[AgentID], n_episodes: int) -> Iterator[dict[Any, dict[AgentID, np.ndarray]]]:
        """The sums and the maxima of the first episodes, for the agents that have reported each number in those."""
        for numbers in self:
            by_key = {}
            for key, values in numbers.items():
                columns = zip(agents, values[:n_episodes].T, strict=True)
                by_key[key] = {agent: np.nan_to_num(own) for agent, own in columns if not np.isnan(own).all()}
            yield {key: by_agent for key, by_agent in by_key.items() if by_agent}


class NumberSummary(NamedTuple):
    """One number over some episodes."""

    #: An agent's sum in an episode, on the mean over episodes and over the agents that report the number.
    per_episode: float
    largest: float
    #: The share of the episodes in which it was not 0, for any agent at any step.
    nonzero_share: float

    @classmethod
    def of(cls, sums: np.ndarray, maxima: np.ndarray) -> "NumberSummary":
        """:param sums: ``[episodes, agents]``, as are the ``maxima``. NaN counts as 0 if the agent has others."""
        reports = ~np.isnan(sums).all(axis=0)
        is_nonzero = (np.nan_to_num(sums) != 0) | (np.nan_to_num(maxima) != 0)
        per_episode = np.nan_to_num(sums[:, reports]).mean()
        return cls(float(per_episode), float(np.nanmax(maxima)), float(is_nonzero.any(axis=1).mean()))

    def cells(self) -> list[str | float]:
        """Under ``SUMMARY_HEADER``. Two decimals would hide a small cost."""
        return [f"{self.per_episode:.4g}", f"{self.largest:.4g}", f"{self.nonzero_share:.1%}"]


class NumberLog:
    """Logs the numbers of the training episodes that have ended since the last log."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._labels: dict[Any, str] = {}
        self._ended: list[tuple[int, EpisodeNumbers]] = []
        self._reader = NumberReader(roster)
        self.forget_episodes(are_new=False)

    def forget_episodes(self, are_new: bool) -> None:
        """:param are_new: whether all envs are about to be reset. If not, their episodes are partly unseen."""
        self._running = EpisodeNumbers({}, {})
        self._is_seen_whole: Any = are_new

    def add(self, transition: Transition) -> None:
        dones = transition.step.dones
        self._running.add(
            self._reader.read(transition.observation, transition.step.infos), slice(None), slice(None), len(dones)
        )
        if not len(transition.ended):
            return
        counted = dones & self._is_seen_whole
        self._is_seen_whole = self._is_seen_whole | dones
        ended = [{key: values[counted] for key, values in numbers.items()} for numbers in self._running]
        self._ended.append((int(counted.sum()), EpisodeNumbers(*ended)))
        for values in (*self._running.sums.values(), *self._running.maxima.values()):
            values[dones] = np.nan

    def record(self, logger: Logger) -> None:
        ended, self._ended = self._ended, []
        for key in self._running.sums if ended else ():
            blanks = [np.full((count, len(self.roster)), np.nan) for count, _ in ended]
            sums = np.concatenate([own.sums.get(key, blank) for (_, own), blank in zip(ended, blanks, strict=True)])
            maxima = np.concatenate([own.maxima.get(key, blank) for (_, own), blank in zip(ended, blanks, strict=True)])
            if not np.isnan(sums).all():
                record_summary(logger, "env", label_for(key, self._labels), NumberSummary.of(sums, maxima))


def record_summary(logger: Logger, prefix: str, label: str, summary: NumberSummary) -> None:
    logger.record(f"{prefix}/{label}", summary.per_episode)
    logger.record(f"{prefix}_max/{label}", summary.largest)
    logger.record(f"{prefix}_nonzero/{label}", summary.nonzero_share)


def record_summaries(logger: Logger, prefix: str, summaries: Mapping[Any, NumberSummary]) -> None:
    labels: dict[Any, str] = {}
    for key, summary in summaries.items():
        record_summary(logger, prefix, label_for(key, labels), summary)


def label_for(key: Any, labels: dict[Any, str]) -> str:
    """Safe in a CSV header, a console table and a TensorBoard tag, and unlike the ``labels`` so far, which it joins."""
    if key not in labels:
        label = log_label(key, _LONGEST_LABEL)
        labels[key] = label if label and label not in labels.values() else f"{label}#{len(labels)}"
    return labels[key]
