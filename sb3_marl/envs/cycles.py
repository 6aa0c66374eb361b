"""Steps an AEC env that PettingZoo has made parallel, without the work that training has no use for."""

from collections import defaultdict
from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, ClipOutOfBoundsWrapper, OrderEnforcingWrapper

#: These check what the adapter already ensures: a reset comes first, and actions are within their spaces.
_CHECKS = (OrderEnforcingWrapper, AssertOutOfBoundsWrapper, ClipOutOfBoundsWrapper)
#: The methods that PettingZoo's conversion calls during a step.
_METHODS = frozenset({"step", "observe", "last"})


class Cycle:
    """Gives what the env's own ``step`` gives. That one observes each agent twice, and through every check."""

    def __init__(self, env: aec_to_parallel_wrapper) -> None:
        self._outer = env
        #: From the conversion down to the first layer that is no check.
        self._layers: list[Any] = [env, env.aec_env]
        while type(self._layers[-1]) in _CHECKS:
            self._layers.append(self._layers[-1].env)
        self._env = self._layers[-1]
        # Any other ``observe`` may draw noise or empty an inbox, so it is called as often as PettingZoo calls it.
        package = type(self._env).__module__.partition(".")[0]
        self._observing_changes_nothing = package in ("mpe2", "pettingzoo") and self._env is self._env.unwrapped

    def step(self, actions: dict) -> tuple[dict, ...]:
        # A method can be patched on an object at any time, for example by ``set_attr``.
        if any(not _METHODS.isdisjoint(vars(layer)) for layer in self._layers):
            return self._outer.step(actions)
        env = self._env
        rewards: dict[Any, Any] = defaultdict(int)
        for agent in env.agents:
            if agent != env.agent_selection:
                raise ValueError(
                    f"It is the turn of {env.agent_selection!r}, where {agent!r} should act. An AEC env only converts "
                    "to a parallel one if its agents act in the order of env.agents, and end after a whole cycle."
                )
            if not self._observing_changes_nothing:
                env.observe(agent)
            env.step(actions[agent])
            for rewarded in env.agents:
                rewards[rewarded] += env.rewards[rewarded]
        terminations = dict(env.terminations)
        truncations = dict(env.truncations)
        infos = dict(env.infos)
        observations = {agent: env.observe(agent) for agent in env.agents}
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        self._outer.agents = env.agents
        return observations, rewards, terminations, truncations, infos


def stepper_of(env: Any) -> Any:
    """What to call ``step`` on. A wrapped conversion is left alone, as is an env with its own ``last``."""
    is_plain_conversion = type(env) is aec_to_parallel_wrapper and type(env.aec_env).last is AECEnv.last
    return Cycle(env) if is_plain_conversion else env
