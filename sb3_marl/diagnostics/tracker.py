"""The part of a model that watches its run."""

import math
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.diagnostics.actions import ActionStats
from sb3_marl.diagnostics.diagnoses import GRAVEST
from sb3_marl.diagnostics.episodes import log_labels, record_per_agent
from sb3_marl.diagnostics.history import LARGEST_RETURN, PREDICTED, REALIZED, RETURN, RETURNS, History
from sb3_marl.diagnostics.infos import EnvNumbers
from sb3_marl.diagnostics.returns import RecentReturns
from sb3_marl.diagnostics.values import Probe, RecentValues, Values
from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.roster import Roster
from sb3_marl.training.collector import Transition

#: The shares of the steps whose actions count, and at which a probe starts if none is under way.
_ACTION_SHARE = 1 / 4
_PROBE_SHARE = 1 / 32
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

#: The history gets a row at each hundredth of a run, within these numbers of timesteps.
_ROWS_PER_RUN = 100
_CLOSEST_ROWS = 200
_FARTHEST_FIRST_ROWS = 50_000
_MOST_ROWS = 1000


class Tracker:
    """Gives the logs what has happened since the last one, and keeps a coarse history to warn from.

    The history has a pace of its own, since a run may log after every few episodes, or never.

    :param is_self_play: the agents play against themselves, so their returns do not measure their skill.
    """

    def __init__(self, roster: Roster, is_self_play: bool = False) -> None:
        self._labels = labels = log_labels(roster.agents)
        self._is_self_play = is_self_play
        self._env_numbers = EnvNumbers(roster.solo)
        self._actions = ActionStats(roster)
        self._returns_to_log = RecentReturns(len(roster))
        self._returns_to_keep = RecentReturns(len(roster))
        self._values_to_log = RecentValues(len(roster))
        self._values_to_keep = RecentValues(len(roster))
        self._probe: Probe | None = None
        self._phase = 0.0
        self._columns = ["timesteps", RETURN, *(f"{RETURNS}/{label}" for label in labels)]
        self._columns += [*(f"{PREDICTED}/{label}" for label in labels), LARGEST_RETURN]
        self._rows: deque[np.ndarray] = deque(maxlen=_MOST_ROWS)
        self._last_row_at = 0
        self._warned_of: set[str] = set()

    def add_results(self, transition: Transition) -> None:
        """Take in a step's finished episodes and its infos."""
        self._env_numbers.add(transition.step.infos)
        if transition.episodes:
            self._returns_to_log.add(transition.episodes)
            self._returns_to_keep.add(transition.episodes)

    def add_actions(self, transition: Transition) -> None:
        # Multiples of the golden ratio spread evenly over [0, 1), so the sample favours no turn or step of an episode.
        self._phase = (self._phase + _GOLDEN_RATIO) % 1
        if self._phase < _ACTION_SHARE:
            self._actions.add(transition.observation, transition.actions)

    def add_values(
        self, transition: Transition, values: Values, final_values: Values, gamma: float, teams: Sequence[Group] = ()
    ) -> None:
        """Start a probe or go on with it.

        :param values: those of this step's decisions. Like ``final_values``, it is only called for a few steps.
        :param final_values: those of the last observations before a time limit.
        """
        if self._probe is None:
            if self._phase >= _PROBE_SHARE:
                return
            self._probe = Probe(transition, values, gamma, teams)
        self._probe.follow(transition, final_values)
        if self._probe.is_over:
            self._values_to_log.add(self._probe)
            self._values_to_keep.add(self._probe)
            self._probe = None

    def break_episodes(self) -> None:
        self._probe = None

    def forget_history(self) -> None:
        """The returns of another env say nothing about those to come."""
        self._rows.clear()

    def record(self, logger: Logger) -> None:
        """Log what has happened since the last call."""
        returns = self._returns_to_log.take()
        values = self._values_to_log.take()
        wholes = {
            RETURN: returns.mean,
            "recent/success_rate": returns.success_rate,
            LARGEST_RETURN: values.largest_return,
        }
        for key, figure in wholes.items():
            if not math.isnan(figure):
                logger.record(key, figure)
        record_per_agent(logger, RETURNS, self._labels, returns.by_agent)
        record_per_agent(logger, PREDICTED, self._labels, values.predicted)
        record_per_agent(logger, REALIZED, self._labels, values.realized)
        self._actions.record(logger, self._labels)
        self._env_numbers.record(logger)

    def warn_if_due(self, timestep: int, total_timesteps: int) -> None:
        """Add a row to the history if it is time, and warn of the gravest diagnoses, once each."""
        # A run that a callback will end may have any total, so rows also come as its length so far grows by 5%.
        spacing = min(total_timesteps // _ROWS_PER_RUN, max(timestep // 20, _FARTHEST_FIRST_ROWS))
        if timestep < self._last_row_at + max(spacing, _CLOSEST_ROWS):
            return
        self._last_row_at = timestep
        returns = self._returns_to_keep.take()
        values = self._values_to_keep.take()
        self._rows.append(
            np.hstack([timestep, returns.mean, returns.by_agent, values.predicted, values.largest_return])
        )
        columns = dict(zip(self._columns, np.array(self._rows).T, strict=True))
        history = History(columns, is_self_play=self._is_self_play)
        for diagnose in GRAVEST:
            diagnosis = diagnose(history)
            if diagnosis is not None and diagnosis.name not in self._warned_of:
                self._warned_of.add(diagnosis.name)
                warnings.warn(str(diagnosis), stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        return {"history": {"rows": np.array(self._rows), "warned_of": sorted(self._warned_of)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("history", {"rows": [], "warned_of": []})
        self._rows.extend(np.array(saved["rows"], float).reshape(-1, len(self._columns)))
        self._warned_of = set(saved["warned_of"])
        self._last_row_at = state["num_timesteps"]
