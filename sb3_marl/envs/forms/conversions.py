"""AEC envs that the user has made parallel with one of PettingZoo's conversions.

A conversion does not follow the env's own loop. It reads ``env.rewards``, skips what happens during ``step(None)``,
and may observe an agent before its turn. Wrappers around it rely on its results, so those are kept, and the env is
refused where they lose a reward or miss a mask.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from sb3_marl.envs.api_checks import checked_reset, checked_step
from sb3_marl.envs.contract import HAS_TURNS
from sb3_marl.envs.forms.aec import NotSimultaneousError, mask_at_cycle_start
from sb3_marl.envs.forms.base import StepResult
from sb3_marl.envs.forms.masks import EnvMasks
from sb3_marl.envs.layers import EnvProxy, env_layers
from sb3_marl.spaces.roster import AgentID

_PASS_THE_AEC_ENV = "Pass the AEC env itself, with any wrappers around that, and not its conversion."
#: The packages whose envs and wrappers are written for these conversions.
_CONVERTIBLE_PACKAGES = ("pettingzoo", "mpe2", "supersuit")


def is_made_for_conversion(env: AECEnv) -> bool:
    """Whether all AEC layers are PettingZoo's own. They may wrap anyone's parallel env."""
    for layer in env_layers(env):
        if isinstance(layer, ParallelEnv):
            break
        if type(layer).__module__.partition(".")[0] not in _CONVERTIBLE_PACKAGES:
            return False
    return True


class _WatchedGame(EnvProxy):
    """Stands in for the AEC env while its conversion runs, and refuses a lost reward or an illegal action."""

    def __init__(self, game: AECEnv, by_turns: bool) -> None:
        super().__init__(game)
        self._by_turns = by_turns
        self._masks = EnvMasks(game, solo=True)
        #: The observations that the conversion has made since the last step.
        self._observations: dict[AgentID, Any] = {}
        self._has_seen_rewards = False

    def last(self, observe: bool = True) -> tuple:
        result = self.env.last(observe)
        if observe:
            self._observations[self.env.agent_selection] = result[0]
        return result

    def observe(self, agent: AgentID) -> Any:
        observation = self._observations[agent] = self.env.observe(agent)
        if not self._by_turns and not (self.env.terminations[agent] or self.env.truncations[agent]):
            mask_at_cycle_start(self._masks, agent, observation, self.env.infos.get(agent))
        return observation

    def step(self, action: Any) -> None:
        if action is not None:
            self._refuse_if_illegal(self.env.agent_selection, action)
        before = dict(getattr(self.env, "_cumulative_rewards", {}))
        self.env.step(action)
        self._observations = {}
        after = getattr(self.env, "_cumulative_rewards", {})
        is_rewarded = any(np.any(total) and np.any(total != before.get(agent, 0)) for agent, total in after.items())
        if action is not None:
            self._has_seen_rewards = self._has_seen_rewards or any(map(np.any, self.env.rewards.values()))
        if is_rewarded and (action is None or not self._has_seen_rewards):
            raise ValueError(
                "The env gives a reward during step(None), or only through last(), and PettingZoo's conversion to a "
                f"parallel env loses those. {_PASS_THE_AEC_ENV}"
            )

    def _refuse_if_illegal(self, agent: AgentID, action: Any) -> None:
        layout = self._masks.layouts[agent]
        if not layout.categories:
            return
        observation = self._observations[agent] if agent in self._observations else self.env.observe(agent)
        infos = self._masks.add_from_method({agent: self.env.infos.get(agent)}, {agent: observation})
        mask = self._masks.given(agent, observation, infos[agent])
        if mask is None or mask[layout.offsets + layout.pack(action)[layout.n_continuous :].astype(int)].all():
            return
        if self._by_turns:
            raise ValueError(f"The conversion gave agent {agent!r} a mask from before its turn. {_PASS_THE_AEC_ENV}")
        raise NotSimultaneousError(f"the moves before that of agent {agent!r} have made its action illegal")


class WatchedConversion(EnvProxy):
    """Stands in for a parallel env that has ``conversion`` among its layers."""

    def __init__(self, env: ParallelEnv, conversion: Any) -> None:
        super().__init__(env)
        self._conversion = conversion
        self._watched = _WatchedGame(conversion.aec_env, isinstance(conversion, turn_based_aec_to_parallel_wrapper))

    def reset(self, **kwargs: Any) -> tuple[dict, dict]:
        with self._watching():
            return checked_reset(self.env, **kwargs)

    def step(self, actions: dict) -> Any:
        with self._watching():
            return checked_step(self.env, actions)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._conversion.aec_env = self._watched
        try:
            yield
        finally:
            self._conversion.aec_env = self._watched.env


class ConvertedTurns(WatchedConversion):
    """Wrappers around ``turn_based_aec_to_parallel``, which lists all agents but only uses the mover's action."""

    def __init__(self, env: ParallelEnv, conversion: turn_based_aec_to_parallel_wrapper) -> None:
        super().__init__(env, conversion)
        self.metadata = {**getattr(env, "metadata", {}), HAS_TURNS: True}
        self._masks = EnvMasks(env, solo=True)

    @property
    def agents(self) -> list[AgentID]:
        game = self._watched.env
        is_over = all(game.terminations[agent] or game.truncations[agent] for agent in game.agents)
        return [] if is_over else [game.agent_selection]

    def reset(self, **kwargs: Any) -> tuple[dict, dict]:
        observations, infos = super().reset(**kwargs)
        return observations, self._with_movers_mask(infos, observations)

    def step(self, actions: dict) -> StepResult:
        # A wrapper may look up an action for everyone in ``env.agents``.
        unused = {agent: self._masks.legal_action(agent) for agent in self.env.agents}
        observations, rewards, terminations, truncations, infos = super().step(unused | actions)
        return observations, rewards, terminations, truncations, self._with_movers_mask(infos, observations)

    def _with_movers_mask(self, infos: dict, observations: dict) -> dict:
        return self._masks.add_from_method(infos, {agent: observations[agent] for agent in self.agents})
