"""PettingZoo's loop over an AEC env, paused at each move.

::

    for agent in env.agent_iter():
        observation, reward, terminated, truncated, info = env.last()
        env.step(None if terminated or truncated else policy(observation))

The env gets exactly these calls, so it may keep its rewards, flags and masks in any way that works in that loop.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pettingzoo import AECEnv

from sb3_marl.envs.api_checks import options_argument
from sb3_marl.envs.forms.aec_rewards import AECRewards
from sb3_marl.spaces.roster import AgentID

#: More than this many ``step(None)`` for one agent, with no move in between, is taken for an endless loop.
_MOST_DEAD_STEPS = 100
_MOST_RESETS = 100


class Turn(NamedTuple):
    """What ``last()`` told an agent, apart from its reward."""

    agent: AgentID
    observation: Any
    terminated: bool
    truncated: bool
    info: Any


class AECLoop:
    """:param before_turn: it is called with each living agent, just before its ``last()``."""

    def __init__(self, game: AECEnv, before_turn: Callable[[AgentID], None]) -> None:
        self.game = game
        self.rewards = AECRewards(game)
        #: The turn of the agent that must move, or None once the episode is over.
        self.turn: Turn | None = None
        self._before_turn = before_turn
        self._selections: Iterator[AgentID] = iter(())
        #: The agents for which ``last()`` has not reported an end yet, in the order in which they came.
        self._living: dict[AgentID, None] = {}
        self._endings: dict[AgentID, Turn] = {}

    def reset(self, seed: int | None, options: dict | None) -> None:
        """An episode that is over before its first move has no step to report, so it is skipped."""
        for attempt in range(_MOST_RESETS):
            self.game.reset(seed=None if attempt else seed, **options_argument(options))
            self._selections = iter(self.game.agent_iter())
            self._living = {}
            self.rewards.reset()
            self._note_arrivals_and_departures()
            self._run_to_next_move()
            self._endings = {}
            if self.turn is not None:
                return

    def move(self, action: Any) -> None:
        self._step(action)
        self._run_to_next_move()

    def take_endings(self) -> dict[AgentID, Turn]:
        """The last turns of the agents that have ended since the previous call."""
        endings = self._endings
        self._endings = {}
        return endings

    def players(self) -> list[AgentID]:
        """The agents that the env lists and has not flagged as ended."""
        return [agent for agent in self.game.agents if agent in self._living and not any(self._flags(agent))]

    def info_of(self, agent: AgentID) -> Any:
        return getattr(self.game, "infos", {}).get(agent, {})

    def _run_to_next_move(self) -> None:
        dead_steps: Counter[AgentID] = Counter()
        for agent in self._selections:
            if any(self._flags(agent)):
                # An env that never removes its dead would select them for ever.
                if dead_steps[agent] and not self.players():
                    break
            else:
                self._before_turn(agent)
            turn = self._last(agent)
            if not (turn.terminated or turn.truncated):
                self._living[agent] = None
                self.turn = turn
                return
            if agent in self._living:
                del self._living[agent]
                # The env may write the next observation into the same arrays.
                self._endings[agent] = copy.deepcopy(turn)
            dead_steps[agent] += 1
            if dead_steps[agent] > _MOST_DEAD_STEPS:
                raise ValueError(
                    f"The env selects agent {agent!r}, which has ended and has had its step(None). Begin step() by "
                    "passing a dead agent's action to self._was_dead_step, which removes the agent."
                )
            self._step(None)
        self.turn = None
        for agent in list(self._living):
            self._end_without_turn(agent)
        self.rewards.end_episode()

    def _last(self, agent: AgentID) -> Turn:
        try:
            observation, reward, terminated, truncated, info = self.game.last()
        except KeyError as error:
            if agent in self.game.agents:
                raise
            raise ValueError(
                f"The env's agent_selection is {agent!r}, which is not in env.agents. Select one that is."
            ) from error
        self.rewards.add_last(agent, reward)
        return Turn(agent, observation, bool(terminated), bool(truncated), info)

    def _step(self, action: Any) -> None:
        self.game.step(action)
        self.rewards.add_step(self._living)
        self._note_arrivals_and_departures()

    def _note_arrivals_and_departures(self) -> None:
        listed = set(self.game.agents)
        for agent in list(self._living):
            if agent not in listed and any(self._flags(agent)) and (not listed or agent != self.game.agent_selection):
                self._end_without_turn(agent)
        for agent in self.game.agents:
            if agent not in self._living and not any(self._flags(agent)):
                self._living[agent] = None

    def _end_without_turn(self, agent: AgentID) -> None:
        """The env has dropped an agent with no ``step(None)``. It gets what its ``last()`` would have told it."""
        del self._living[agent]
        self.rewards.add_unreported(agent)
        terminated, truncated = self._flags(agent)
        observation = None
        if truncated and not terminated:
            with suppress(Exception):  # An env need not be able to observe an agent that it has dropped.
                observation = copy.deepcopy(self.game.observe(agent))
        self._endings[agent] = Turn(agent, observation, terminated, truncated, self.info_of(agent))

    def _flags(self, agent: AgentID) -> tuple[bool, bool]:
        """An env with a ``last()`` of its own need not keep these dicts."""
        terminations = getattr(self.game, "terminations", {})
        truncations = getattr(self.game, "truncations", {})
        return bool(terminations.get(agent)), bool(truncations.get(agent))
