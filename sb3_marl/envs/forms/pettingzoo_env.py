"""PettingZoo's form, which is the one that training reads."""

import inspect
from collections.abc import Mapping
from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel, aec_to_parallel_wrapper, turn_based_aec_to_parallel_wrapper

from sb3_marl.envs.api_checks import RESET_API, checked_reset, checked_step
from sb3_marl.envs.forms.aec import AECCycles, AECTurns
from sb3_marl.envs.forms.conversions import ConvertedTurns, WatchedConversion, is_made_for_conversion
from sb3_marl.envs.forms.masks import EnvMasks, find_mask_method
from sb3_marl.envs.forms.rllib import ALL, RLlibEpisode
from sb3_marl.envs.layers import EnvProxy, find_layer, unwrapped
from sb3_marl.spaces.masks import mask_kind
from sb3_marl.spaces.roster import AgentID


class PettingZooAdapter(EnvProxy):
    """Passes a parallel env's results on, with the masks that it gives in other places.

    An env that was ported from RLlib may keep its conventions. They hold from the first ``"__all__"`` on.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._masks = EnvMasks(env)
        self._episode = RLlibEpisode()
        self._follows_rllib = False
        self._lists_agents = True

    @property
    def agents(self) -> list[AgentID]:
        return self._episode.agents if self._follows_rllib else self.env.agents

    def reset(self, **kwargs: Any) -> tuple[dict, dict]:
        observations, infos = checked_reset(self.env, **kwargs)
        self._lists_agents = len(getattr(self.env, "agents", ())) > 0
        if not self._lists_agents and isinstance(observations, Mapping):
            self._follows_rllib = True
        if self._follows_rllib:
            self._episode.start(observations, self._candidates())
        return observations, self._masks.add_from_method(self._with_shared_masks(infos), observations)

    def step(self, actions: dict) -> tuple[Any, ...]:
        result = checked_step(self.env, actions)
        if not all(isinstance(part, Mapping) for part in result[:4]):
            return result  # The caller reports which part is wrong.
        if ALL in result[2] or ALL in result[3]:
            self._follows_rllib = True
        if self._follows_rllib:
            result = self._episode.advance(actions, result, self._candidates())
        observations, rewards, terminations, truncations, infos = result
        infos = self._with_shared_masks(infos)
        infos = self._masks.add_from_method(infos, observations, self._gone_for_good(terminations, truncations))
        return observations, rewards, terminations, truncations, infos

    def _with_shared_masks(self, infos: Any) -> Any:
        """Some envs put all agents' masks beside their infos, as in ``{"action_mask": {agent: mask}}``."""
        if not isinstance(infos, Mapping) or not any(map(mask_kind, infos)):
            return infos
        return self._masks.add_shared(infos, infos)

    def _gone_for_good(self, terminations: Mapping, truncations: Mapping) -> set[AgentID]:
        """The terminated agents, except those that stay listed while the episode goes on: they may respawn at once."""
        terminated = {agent for agent, flag in terminations.items() if flag}
        if not terminated:
            return terminated
        listed = getattr(self, "agents", ())
        goes_on = any(agent not in terminated and not truncations.get(agent) for agent in listed)
        return terminated.difference(listed) if goes_on else terminated

    def _candidates(self) -> list[AgentID]:
        return self.env.agents if self._lists_agents else self.env.possible_agents


def as_parallel(env: Any) -> Any:
    """A PettingZoo env of either API as a parallel one."""
    _check_agents_and_reset(env)
    if type(env) is turn_based_aec_to_parallel_wrapper:
        return AECTurns(env.aec_env)
    if isinstance(env, AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable", False):
            return AECTurns(env)
        if not is_made_for_conversion(env):
            return AECCycles(env)
        env = aec_to_parallel(env)
    conversion = find_layer(env, aec_to_parallel_wrapper | turn_based_aec_to_parallel_wrapper)
    if isinstance(conversion, turn_based_aec_to_parallel_wrapper):
        return ConvertedTurns(env, conversion)
    if conversion is not None and not is_made_for_conversion(conversion.aec_env):
        return PettingZooAdapter(WatchedConversion(env, conversion))
    # An AEC env cannot come from RLlib, and it steps faster without a wrapper: see cycles.py.
    if isinstance(unwrapped(env), AECEnv) and find_mask_method(env) is None:
        return env
    return PettingZooAdapter(env)


def _check_agents_and_reset(env: Any) -> None:
    if not len(getattr(env, "possible_agents", ())):
        raise ValueError(
            "The env has no possible_agents. Networks are built before training, so list every agent that can "
            "ever appear in env.possible_agents."
        )
    if len(set(env.possible_agents)) != len(env.possible_agents):
        raise ValueError(f"The env's possible_agents lists an agent twice: {env.possible_agents}. Make the ids unique.")
    parameters = inspect.signature(env.reset).parameters
    if "seed" not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        raise ValueError(f"The env's reset() takes no seed. {RESET_API}")
