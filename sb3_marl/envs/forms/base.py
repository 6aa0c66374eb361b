"""What the adapters of all forms share."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_marl.envs.forms.masks import EnvMasks
from sb3_marl.envs.layers import get_env_attr, unwrapped
from sb3_marl.spaces.roster import AgentID

#: Observations, rewards, terminations, truncations and infos, each by agent.
StepResult = tuple[dict, dict, dict, dict, dict]


def innermost(env: Any) -> Any:
    """The user's env, without adapters and wrappers."""
    while isinstance(unwrapped(env), FormAdapter):
        env = env.unwrapped.env
    return unwrapped(env)


class FormAdapter(ParallelEnv):
    """An env of another form as a ``ParallelEnv``. A subclass adds ``reset`` and ``step``.

    :param agent_spaces: each agent's observation space and action space.
    :param solo: whether the env has one agent, whose values are not in a list.
    """

    def __init__(
        self, env: Any, agent_spaces: Mapping[AgentID, tuple[spaces.Space, spaces.Space]], solo: bool = False
    ) -> None:
        self.env = env
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self.possible_agents = list(agent_spaces)
        self.agents: list[AgentID] = []
        self.observation_spaces = {agent: pair[0] for agent, pair in agent_spaces.items()}
        self.action_spaces = {agent: pair[1] for agent, pair in agent_spaces.items()}
        self._masks = EnvMasks(env, self.action_spaces, solo)

    def observation_space(self, agent: AgentID) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: AgentID) -> spaces.Space:
        return self.action_spaces[agent]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"The env has no attribute {name!r}.")
        return get_env_attr(self.env, name)

    def _by_agent(self, values: Any) -> dict:
        """From a sequence in the order of ``possible_agents``."""
        if len(values) != len(self.possible_agents):
            raise ValueError(f"The env returned {len(values)} entries for {len(self.possible_agents)} agents.")
        return dict(zip(self.possible_agents, values, strict=True))
