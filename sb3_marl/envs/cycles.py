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
    """Gives what the conversion's own ``step`` gives. That one observes each agent twice, and through every check.

    :param layers: the conversion, the checks inside it, and the AEC env.
    """

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers

    def step(self, actions: dict) -> tuple[dict, ...]:
        # A method can be patched on an object at any time, for example by ``set_attr``.
        if any(not _METHODS.isdisjoint(vars(layer)) for layer in self._layers):
            return self._layers[0].step(actions)
        env = self._layers[-1]
        rewards: dict[Any, Any] = defaultdict(int)
        for agent in env.agents:
            if agent != env.agent_selection:
                raise ValueError(
                    f"It is the turn of {env.agent_selection!r}, where {agent!r} should act. An AEC env only converts "
                    "to a parallel one if its agents act in the order of env.agents, and end after a whole cycle."
                )
            env.step(actions[agent])
            for rewarded in env.agents:
                rewards[rewarded] += env.rewards[rewarded]
        terminations = dict(env.terminations)
        truncations = dict(env.truncations)
        infos = dict(env.infos)
        observations = {agent: env.observe(agent) for agent in env.agents}
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        self._layers[0].agents = env.agents
        return observations, rewards, terminations, truncations, infos


def stepper_of(env: Any) -> Any:
    """What to call ``step`` on. Only a bare conversion, with nothing but checks around its AEC env, gets a ``Cycle``.

    A conversion only arrives bare if its AEC env is written for it, and so has an ``observe`` without side effects.
    """
    if type(env) is not aec_to_parallel_wrapper or type(env.aec_env).last is not AECEnv.last:
        return env
    layers = [env, env.aec_env]
    while type(layers[-1]) in _CHECKS:
        layers.append(layers[-1].env)
    return Cycle(layers) if layers[-1] is layers[-1].unwrapped else env
