"""AEC envs as parallel envs. A step is one move, or a whole cycle if the env's metadata says so."""

from typing import Any

import numpy as np
from pettingzoo import AECEnv

from sb3_marl.envs.contract import HAS_TURNS
from sb3_marl.envs.forms.aec_loop import AECLoop, Turn
from sb3_marl.envs.forms.base import StepResult
from sb3_marl.envs.forms.masks import EnvMasks
from sb3_marl.envs.forms.out_of_turn import OutOfTurnObserver
from sb3_marl.envs.layers import EnvProxy
from sb3_marl.spaces.roster import AgentID


class NotSimultaneousError(ValueError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"The env's metadata sets is_parallelizable, which says that all agents could choose at once, but "
            f"{finding}. Set is_parallelizable to False and pass the AEC env itself, to have it stepped by turns."
        )


class AECAdapter(EnvProxy):
    """Stands in for the env, except that ``agents`` are those that act next."""

    def __init__(self, env: AECEnv, observer: OutOfTurnObserver) -> None:
        super().__init__(env)
        self.agents: list[AgentID] = []
        self.loop = AECLoop(env, self._before_turn)
        self._observer = observer
        #: What the agents other than the mover observe.
        self._others: dict[AgentID, Any] = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.loop.reset(seed, options)
        return self._next_decision()

    def _before_turn(self, mover: AgentID) -> None:
        raise NotImplementedError

    def _next_decision(self) -> tuple[dict, dict]:
        """Set ``agents``, and return observations and infos."""
        raise NotImplementedError

    def _observe_others(self, mover: AgentID) -> None:
        """This comes before the mover's ``last()``, since ``step`` may rely on what ``observe`` has last worked out."""
        self._others = self._observer.observe(agent for agent in self.loop.players() if agent != mover)

    def _observations_and_infos(self) -> tuple[dict, dict]:
        turn = self.loop.turn
        if turn is None:
            return {}, {}
        infos = {agent: self.loop.info_of(agent) for agent in self.loop.players()}
        own = self._observer.give_back(turn.agent, turn.observation)
        return self._others | {turn.agent: own}, infos | {turn.agent: turn.info}

    def _result(self, acted: list[AgentID]) -> StepResult:
        endings = self.loop.take_endings()
        observations, infos = self._next_decision()
        for agent, turn in endings.items():
            if agent not in self.agents:  # Otherwise its next life has begun.
                observations[agent] = self._observer.give_back(agent, turn.observation)
                infos[agent] = turn.info
        rewards = dict.fromkeys(acted, 0.0) | self.loop.rewards.take()
        terminations = {agent: turn.terminated for agent, turn in endings.items()}
        truncations = {agent: turn.truncated for agent, turn in endings.items()}
        return observations, rewards, terminations, truncations, infos


class AECTurns(AECAdapter):
    """A step is one move, with the empty steps of dead agents that follow it."""

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env, OutOfTurnObserver(env, watches_for_changes=True))
        self.metadata = {**getattr(env, "metadata", {}), HAS_TURNS: True}
        #: A driver turns this off if nothing reads the observations of the agents that wait.
        self.observes_waiting = True
        self._masks = EnvMasks(env, solo=True)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._observer.start_episode()
        return super().reset(seed, options)

    def step(self, actions: dict) -> StepResult:
        (mover,) = self.agents
        self.loop.move(actions[mover])
        return self._result([mover])

    def _before_turn(self, mover: AgentID) -> None:
        self._others = {}
        if self.observes_waiting:
            self._observe_others(mover)

    def _next_decision(self) -> tuple[dict, dict]:
        self.agents = [] if self.loop.turn is None else [self.loop.turn.agent]
        observations, infos = self._observations_and_infos()
        return observations, self._masks.add_from_method(infos, {agent: observations[agent] for agent in self.agents})


class AECCycles(AECAdapter):
    """A step is a cycle, for which all agents choose at its start. Each turn checks the order and the mask."""

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env, OutOfTurnObserver(env, watches_for_changes=False))
        self._masks = EnvMasks(env)
        #: The agents whose moves of this cycle are still to come, and the masks that they chose under.
        self._to_move: set[AgentID] = set()
        self._chosen_under: dict[AgentID, np.ndarray | None] = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._to_move = set()
        return super().reset(seed, options)

    def step(self, actions: dict) -> StepResult:
        acted = self.agents
        self._to_move = set(acted)
        while self.loop.turn is not None and self.loop.turn.agent in self._to_move:
            turn = self.loop.turn
            if len(self._to_move) < len(acted):
                self._check_mask(turn)
            self._to_move.remove(turn.agent)
            self.loop.move(actions[turn.agent])
        if self.loop.turn is not None and not self._to_move.isdisjoint(self.loop.players()):
            raise NotSimultaneousError(f"agent {self.loop.turn.agent!r} moves before the others have had their turns")
        for agent in acted:
            if agent in self._to_move:
                raise NotSimultaneousError(f"agent {agent!r} ends before the move that it has chosen")
        return self._result(acted)

    def _before_turn(self, mover: AgentID) -> None:
        if mover not in self._to_move:
            self._observe_others(mover)

    def _next_decision(self) -> tuple[dict, dict]:
        observations, infos = self._observations_and_infos()
        self.agents = list(infos)
        for agent in self.agents:
            if agent not in self._masks.layouts:
                raise ValueError(f"Agent {agent!r} appeared, but is not in possible_agents. Add it there.")
            if agent not in observations:
                raise NotSimultaneousError(f"observe({agent!r}) gives no valid observation before that agent's turn")
        infos = self._with_method_masks(infos, observations)
        self._chosen_under = {}
        for agent in self.agents:
            mask = mask_at_cycle_start(self._masks, agent, observations[agent], infos[agent])
            self._chosen_under[agent] = None if mask is None else mask.copy()
        return observations, infos

    def _check_mask(self, turn: Turn) -> None:
        agent = turn.agent
        info = self._with_method_masks({agent: turn.info}, {agent: turn.observation})[agent]
        mask = self._masks.given(agent, turn.observation, info)
        if not np.array_equal(mask, self._chosen_under[agent]):  # type: ignore[arg-type]
            raise NotSimultaneousError(f"the moves before that of agent {agent!r} change its action mask")

    def _with_method_masks(self, infos: dict, observations: dict) -> dict:
        try:
            return self._masks.add_from_method(infos, observations)
        except Exception as error:
            raise NotSimultaneousError(f"its mask method does not answer for all of them ({error!r})") from error


def mask_at_cycle_start(masks: EnvMasks, agent: AgentID, observation: Any, info: Any) -> np.ndarray | None:
    mask = masks.given(agent, observation, info)
    if mask is not None and not masks.layouts[agent].allows_an_action(mask):
        raise NotSimultaneousError(f"the mask of agent {agent!r} allows no action at the start of a cycle")
    return mask
