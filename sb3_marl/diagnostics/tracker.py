"""The listener of a trainer that gathers the metrics of its steps, and warns of runs that go wrong."""

import math
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_marl.diagnostics.actions import ActionStats
from sb3_marl.diagnostics.diagnoses import GRAVEST
from sb3_marl.diagnostics.episodes import log_labels, record_per_agent
from sb3_marl.diagnostics.history import LARGEST_RETURN, PREDICTED, REALIZED, RETURN, RETURNS, History
from sb3_marl.diagnostics.numbers import NumberLog
from sb3_marl.diagnostics.returns import RecentReturns
from sb3_marl.diagnostics.side_logger import SideLogger
from sb3_marl.diagnostics.values import Probe, RecentValues
from sb3_marl.envs.transition import Transition
from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.roster import Roster

#: The shares of the steps whose actions count, and at which a probe starts if none is under way.
_ACTION_SHARE = 1 / 4
_PROBE_SHARE = 1 / 32
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

#: The history gets a row at each hundredth of a run, within these numbers of timesteps.
_ROWS_PER_RUN = 100
_CLOSEST_ROWS = 200
_FARTHEST_FIRST_ROWS = 50_000
_MOST_ROWS = 1000


class ValuedModel(Protocol):
    """A model whose values the tracker compares with the returns that follow."""

    gamma: float

    @property
    def mixed_teams(self) -> Sequence[Group]:
        """The teams whose value is that of their mean reward."""

    def step_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray: ...

    def final_values(self, transition: Transition, asked: np.ndarray) -> np.ndarray: ...


class Tracker:
    """Gives the logs what has happened since the last one, and keeps a coarse history to warn from.

    The history has a pace of its own, since a run may log after every few episodes, or never. No random number is
    drawn, so a run learns the same whether or not it is watched.

    :param owner: the model or contest whose run this is.
    :param model: whose actions and values are watched. A contest has none, since each side has a tracker for those.
    :param is_self_play: the agents play against themselves, so their returns do not measure their skill.
    """

    _env_numbers: NumberLog

    def __init__(self, owner: Any, model: ValuedModel | None = None, is_self_play: bool = False) -> None:
        self._owner = owner
        self._model = model
        self._is_self_play = is_self_play

    @property
    def is_logged(self) -> bool:
        """Whether anything reads the logs. By default nothing does, and then only the history is kept."""
        logger = self._owner.logger
        if type(logger) is SideLogger:
            logger = logger.contest_logger
        return bool(logger.output_formats) or type(logger) is not Logger

    def restart(self) -> None:
        roster: Roster = self._owner.roster
        self._labels = labels = log_labels(roster.agents)
        # Episodes go on from run to run, and so must their sums.
        if not hasattr(self, "_env_numbers") or self._env_numbers.roster is not roster:
            self._env_numbers = NumberLog(roster)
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

    def observe(self, transition: Transition) -> None:
        """Take in a step, before the model does."""
        # Multiples of the golden ratio spread evenly over [0, 1), so the sample favours no turn or step of an episode.
        self._phase = (self._phase + _GOLDEN_RATIO) % 1
        if transition.episodes:
            self._returns_to_keep.add(transition.episodes)
        if not self.is_logged:
            self._env_numbers.forget_episodes(are_new=False)
        else:
            self._env_numbers.add(transition)
            self._returns_to_log.add(transition.episodes)
            if self._model is not None and self._phase < _ACTION_SHARE:
                self._actions.add(transition.observation, transition.actions)
        is_probed = self._probe is not None or self._phase < _PROBE_SHARE
        if is_probed and self._model is not None and self._owner._n_updates:
            self._follow_probe(transition, self._model)

        # A run that a callback will end may have any total, so rows also come as its length so far grows by 5%.
        timestep = self._owner.num_timesteps
        spacing = min(self._owner._total_timesteps // _ROWS_PER_RUN, max(timestep // 20, _FARTHEST_FIRST_ROWS))
        if timestep >= self._last_row_at + max(spacing, _CLOSEST_ROWS):
            self._add_row(timestep)

    def _follow_probe(self, transition: Transition, model: ValuedModel) -> None:
        if self._probe is None:
            self._probe = Probe(transition, partial(model.step_values, transition), model.gamma, model.mixed_teams)
        self._probe.follow(transition, partial(model.final_values, transition))
        if self._probe.is_over:
            self._values_to_log.add(self._probe)
            self._values_to_keep.add(self._probe)
            self._probe = None

    def break_episodes(self) -> None:
        self._env_numbers.forget_episodes(are_new=True)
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
        for key, value in wholes.items():
            if not math.isnan(value):
                logger.record(key, value)
        record_per_agent(logger, RETURNS, self._labels, returns.by_agent)
        record_per_agent(logger, PREDICTED, self._labels, values.predicted)
        record_per_agent(logger, REALIZED, self._labels, values.realized)
        self._actions.record(logger, self._labels)
        self._env_numbers.record(logger)

    def _add_row(self, timestep: int) -> None:
        """Add to the history, and warn of the gravest diagnoses, once each."""
        self._last_row_at = timestep
        returns = self._returns_to_keep.take()
        values = self._values_to_keep.take()
        self._rows.append(
            np.hstack([timestep, returns.mean, returns.by_agent, values.predicted, values.largest_return])
        )
        if any(model.cost_limits for model in self._owner.trainer.models):
            return  # Such a team may give up return, and its values include the costs.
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
        saved = state["history"]
        self._rows.extend(np.array(saved["rows"], float).reshape(-1, len(self._columns)))
        self._warned_of = set(saved["warned_of"])
        self._last_row_at = state["num_timesteps"]
