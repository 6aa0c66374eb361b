"""Steps an AEC env that PettingZoo has made parallel, without the work that training has no use for."""

from collections import defaultdict
from typing import Any

from pettingzoo.utils.conversions import aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, ClipOutOfBoundsWrapper, OrderEnforcingWrapper

#: These check what the adapter already ensures: a reset comes first, and actions are within their spaces.
_CHECKS = (OrderEnforcingWrapper, AssertOutOfBoundsWrapper, ClipOutOfBoundsWrapper)


class Cycle:
    """Gives what the env's own ``step`` gives. That one observes each agent twice, and through every check."""

    def __init__(self, env: aec_to_parallel_wrapper) -> None:
        self._outer = env
        self._env: Any = env.aec_env
        while type(self._env) in _CHECKS:
            self._env = self._env.env

    def step(self, actions: dict) -> tuple[dict, ...]:
        env = self._env
        rewards: dict[Any, Any] = defaultdict(int)
        for agent in env.agents:
            if agent != env.agent_selection:
                raise ValueError(
                    f"It is the turn of {env.agent_selection!r}, where {agent!r} should act. An AEC env only converts "
                    "to a parallel one if its agents act in the order of env.agents, and end after a whole cycle."
                )
            env.step(actions[agent])
            for paid in env.agents:
                rewards[paid] += env.rewards[paid]
        outcome = dict(env.terminations), dict(env.truncations), dict(env.infos)
        observations = {agent: env.observe(agent) for agent in env.agents}
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        self._outer.agents = env.agents
        return observations, rewards, *outcome


def stepper_of(env: Any) -> Any:
    """What to call ``step`` on. An env with a wrapper or a ``step`` of its own is left alone."""
    return Cycle(env) if type(env) is aec_to_parallel_wrapper and "step" not in vars(env) else env
