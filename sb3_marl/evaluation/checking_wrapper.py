"""Watches a PettingZoo env's raw results, so that every agent's faults are found and not only the first."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from sb3_marl.envs.adapter import spaces_of
from sb3_marl.envs.api_checks import checked_reset, checked_step, is_placeholder, reward_number
from sb3_marl.envs.forms.aec import AECAdapter
from sb3_marl.envs.forms.aec_rewards import DISAGREEMENT
from sb3_marl.envs.layers import EnvProxy, find_layer
from sb3_marl.spaces.roster import ACTING, AgentID, Roster


class Findings:
    """The first message of each kind."""

    def __init__(self) -> None:
        self.errors: dict[Hashable, str] = {}
        self.warnings: dict[Hashable, str] = {}
        #: Whether the adapter is about to raise one of ``errors`` again.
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


class CheckingWrapper(EnvProxy):
    """Notes the faults in the env's results, and passes them on unchanged."""

    def __init__(self, env: ParallelEnv, findings: Findings) -> None:
        super().__init__(env)
        self._findings = findings
        self._aec = find_layer(env, AECAdapter)
        self._roster = Roster({agent: spaces_of(env, agent) for agent in env.possible_agents})
        self._steps = 0
        #: The agents that have acted in this episode, and have not been reported as ended since.
        self._unreported: dict[AgentID, None] = {}
        #: The step and the agent of the first missing reward. It is no fault where agents wait, and get it later.
        self._first_unrewarded: tuple[int, AgentID] | None = None
        self._agents_wait = False

    def reset(self, seed: int | None = None, **options: Any) -> tuple[Any, Any]:
        observations, infos = checked_reset(self.env, seed=seed, **options)
        self._steps = 0
        self._unreported = {}
        if isinstance(observations, Mapping):
            self._check_observations(observations, infos, getattr(self.env, "agents", ()))
        return observations, infos

    def step(self, actions: dict) -> tuple[Any, ...]:
        results = checked_step(self.env, actions)
        self._steps += 1
        if not all(isinstance(result, Mapping) for result in results):
            return results
        observations, rewards, terminations, truncations, infos = results
        self._unreported |= dict.fromkeys(actions)
        ended = {agent for agent in self._roster.agents if terminations.get(agent) or truncations.get(agent)}
        self._check_observations(observations, infos, [*self._unreported, *self.env.agents], ended)
        for agent, reward in rewards.items():
            if agent in actions or (agent in self._roster.index and not is_placeholder(reward)):
                self._check_reward(agent, reward)

        is_over = ended.issuperset(self.env.agents) if self._aec is None else not self.env.agents
        for agent in actions:
            if agent not in rewards and self._first_unrewarded is None:
                self._first_unrewarded = (self._steps, agent)
            if agent not in ended and agent not in self.env.agents and not is_over:
                self._agents_wait = True
            if agent in ended and agent in self.env.agents and not is_over and self._aec is None:
                self._warn(
                    "lingers", agent, "has ended but is still in env.agents, so it may respawn. If not, remove it"
                )
        for agent in self._unreported:
            if truncations.get(agent) and not terminations.get(agent) and observations.get(agent) is None:
                self._warn(
                    "unseen", agent, "was truncated with no last observation, so the one before is used. Return it"
                )
        self._unreported = {agent: None for agent in self._unreported if agent not in ended}
        if is_over:
            self._check_episode()
        return results

    def _check_episode(self) -> None:
        if self._aec is not None and self._aec.loop.rewards.have_disagreed:
            self._findings.warn("last", DISAGREEMENT)
        if self._first_unrewarded is not None and not self._agents_wait:
            step, agent = self._first_unrewarded
            self._warn("unrewarded", agent, "acted but got no reward, which counts as 0. Return one for it", step)
        for agent in self._unreported:
            self._warn(
                "unreported",
                agent,
                "had neither a termination nor a truncation when the episode ended, and counted as alive until then. "
                "Set one of the two at the step where its life ends",
            )

    @property
    def _when(self) -> str:
        return f" at step {self._steps} of an episode"

    def _check_observations(
        self, observations: Mapping, infos: Mapping, agents: Iterable[AgentID], ended: Collection[AgentID] = ()
    ) -> None:
        roster = self._roster
        for agent in dict.fromkeys(agents):
            if agent not in roster.index or observations.get(agent) is None:
                continue
            block = roster.locate(agent)[0]
            packed = roster.blank()
            acts = agent in self.env.agents and agent not in ended
            packed[ACTING][roster.index[agent]] = acts
            try:
                roster.write(packed, agent, observations[agent], when=self._when, with_mask=acts, info=infos.get(agent))
                roster.check_values({key: array[None] for key, array in packed.items()}, self._when)
            except ValueError as error:
                self._refuse("observation", agent, str(error))
                continue
            padded = block.observation.padding.pad(block.observation.declared_part(observations[agent]))
            for leaf in block.observation.leaves:
                value = leaf.take(padded, ())
                if leaf.is_box and np.any((value < leaf.space.low - 1e-6) | (value > leaf.space.high + 1e-6)):
                    self._warn("bounds", agent, f"observed values outside its Box{leaf.where}. Widen the bounds")

    def _check_reward(self, agent: AgentID, reward: object) -> None:
        try:
            number = reward_number(reward, agent, self._when)
        except ValueError as error:
            self._refuse("reward", agent, str(error))
            return
        if not np.isfinite(number):
            self._refuse(
                "reward", agent, f"The reward of agent {agent!r}{self._when} is {number}. Return finite numbers."
            )

    def _refuse(self, kind: str, agent: AgentID, message: str) -> None:
        self._findings.error((kind, agent), message)
        self._findings.refusal_expected = True

    def _warn(self, kind: str, agent: AgentID, complaint: str, step: int | None = None) -> None:
        self._findings.warn(kind, f"At step {step or self._steps} of an episode, agent {agent!r} {complaint}.")
