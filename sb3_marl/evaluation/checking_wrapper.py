"""Watches a PettingZoo env's raw results, so that every agent's faults are found and not only the first."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from sb3_marl.envs.adapter import reward_number, spaces_of
from sb3_marl.envs.parallel import checked_reset, checked_step
from sb3_marl.spaces.layouts import MASK_KEY
from sb3_marl.spaces.roster import PRESENT, AgentID, Roster


class Findings:
    """The first message of each kind."""

    def __init__(self) -> None:
        self.errors: dict[Hashable, str] = {}
        self.warnings: dict[Hashable, str] = {}
        self.refusal_expected = False

    def error(self, kind: Hashable, message: str) -> None:
        self.errors.setdefault(kind, message)

    def warn(self, kind: Hashable, message: str) -> None:
        self.warnings.setdefault(kind, message)


def check_spaces(env: ParallelEnv, findings: Findings) -> bool:
    for agent in env.possible_agents:
        try:
            Roster({agent: spaces_of(env, agent)})
        except ValueError as error:
            findings.error(("space", agent), str(error))
    return not findings.errors


class CheckingWrapper:
    """Stands in for the env, and passes everything on unchanged."""

    def __init__(self, env: ParallelEnv, findings: Findings) -> None:
        self.env, self._findings = env, findings
        self.unwrapped = getattr(env, "unwrapped", env)
        self._roster = Roster({agent: spaces_of(env, agent) for agent in env.possible_agents})
        self._steps = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, Any]:
        observations, infos = checked_reset(self.env, seed=seed, **options)
        self._steps = 0
        if isinstance(observations, Mapping):
            self._check_observations(observations, infos, getattr(self.env, "agents", ()))
        return observations, infos

    def step(self, actions: dict) -> tuple[Any, ...]:
        observations, rewards, terminations, truncations, infos = results = checked_step(self.env, actions)
        self._steps += 1
        if not all(isinstance(result, Mapping) for result in results):
            return results
        ended = {agent for agent in actions if terminations.get(agent) or truncations.get(agent)}
        self._check_observations(observations, infos, [*actions, *self.env.agents], ended)
        for agent, reward in rewards.items():
            self._check_reward(agent, reward, acted=agent in actions)
        for agent in actions:
            if agent not in rewards:
                self._warn("unpaid", agent, "acted but got no reward, which counts as 0. Return one for it")
            if agent in ended and agent in self.env.agents and not ended.issuperset(self.env.agents):
                self._warn(
                    "lingers", agent, "has ended but is still in env.agents, so it may respawn. If not, remove it"
                )
            if agent not in ended and agent not in self.env.agents:
                self._warn("vanishes", agent, "left with neither a termination nor a truncation. Set one of the two")
            if truncations.get(agent) and not terminations.get(agent) and agent not in observations:
                self._warn(
                    "unseen", agent, "was truncated with no last observation, so the one before is used. Return it"
                )
        return results

    @property
    def _when(self) -> str:
        return f" at step {self._steps} of an episode"

    def _check_observations(self, observations: Mapping, infos: Mapping, agents: Any, ended: Any = ()) -> None:
        roster = self._roster
        for agent in dict.fromkeys(agents):
            if agent not in roster.index or observations.get(agent) is None:
                continue
            block, packed = roster.locate(agent)[0], roster.blank()
            packed[PRESENT][roster.index[agent]] = agent in self.env.agents and agent not in ended
            try:
                roster.write(packed, agent, observations[agent], (infos.get(agent) or {}).get(MASK_KEY), self._when)
                roster.check_values({key: array[None] for key, array in packed.items()}, self._when)
            except ValueError as error:
                self._refuse("observation", agent, str(error))
                continue
            for leaf in block.observation.leaves:
                value = leaf.take(observations[agent], ())
                if leaf.is_box and np.any((value < leaf.space.low - 1e-6) | (value > leaf.space.high + 1e-6)):
                    self._warn("bounds", agent, f"observed values outside its Box{leaf.where}. Widen the bounds")

    def _check_reward(self, agent: AgentID, reward: Any, acted: bool) -> None:
        try:
            number = reward_number(reward, agent, self._when)
        except ValueError as error:
            if acted:
                self._refuse("reward", agent, str(error))
            return
        if acted and not np.isfinite(number):
            self._refuse(
                "reward", agent, f"The reward of agent {agent!r}{self._when} is {number}. Return finite numbers."
            )
        if not acted and number:
            self._warn(
                "dropped", agent, "was paid for a step that it did not act in, which is ignored. Pay it as it ends"
            )

    def _refuse(self, kind: str, agent: AgentID, message: str) -> None:
        self._findings.error((kind, agent), message)
        self._findings.refusal_expected = True

    def _warn(self, kind: str, agent: AgentID, complaint: str) -> None:
        self._findings.warn(kind, f"At step {self._steps} of an episode, agent {agent!r} {complaint}.")
