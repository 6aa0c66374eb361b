"""PettingZoo's turn-based games, as parallel envs in which only the mover is in ``agents``."""

from typing import Any

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from sb3_marl.envs.contract import HAS_TURNS
from sb3_marl.envs.forms.base import StepResult, env_layers
from sb3_marl.envs.forms.masks import MaskMethod, legal_action
from sb3_marl.envs.parallel import checked_reset, checked_step
from sb3_marl.spaces.roster import AgentID


class _Turns:
    """Stands in for ``env``, except that ``agents`` is whoever must move in ``game``."""

    def __init__(self, env: AECEnv | ParallelEnv, game: AECEnv) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self.metadata = {**getattr(env, "metadata", {}), HAS_TURNS: True}
        self._game = game
        self._action_spaces = {agent: env.action_space(agent) for agent in env.possible_agents}
        self._mask_method = MaskMethod(env, self._action_spaces, solo=True)

    @property
    def agents(self) -> list[AgentID]:
        is_over = all(map(self._has_ended, self._game.agents))
        return [] if is_over else [self._game.agent_selection]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def _has_ended(self, agent: AgentID) -> bool:
        return bool(self._game.terminations[agent] or self._game.truncations[agent])

    def _with_movers_mask(self, infos: dict, observations: dict) -> dict:
        if not self._mask_method.exists:
            return infos
        return self._mask_method.add_to(infos, {agent: observations[agent] for agent in self.agents})


class AECTurns(_Turns):
    """An AEC env. A step is one move, with the empty steps of dead agents that follow it."""

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env, env)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._game.reset(seed=seed, **({"options": options} if options else {}))
        observations, terminations, truncations, infos = self._run_to_next_move()
        living = {agent: observations[agent] for agent in observations if not terminations[agent] | truncations[agent]}
        return living, infos

    def step(self, actions: dict) -> StepResult:
        self._game.step(actions[self._game.agent_selection])
        # These are the rewards of this move alone. What ``last()`` returns is their sum since an agent's own move.
        rewards = dict(self._game.rewards)
        observations, terminations, truncations, infos = self._run_to_next_move()
        return observations, rewards, terminations, truncations, infos

    def _run_to_next_move(self) -> tuple[dict, dict, dict, dict]:
        """Returns observations, terminations, truncations and infos, also of the agents that are removed on the way."""
        game = self._game
        observations = {}
        terminations = {}
        truncations = {}
        infos = {}

        def record(agent: AgentID) -> None:
            observations[agent] = game.observe(agent)
            terminations[agent] = bool(game.terminations[agent])
            truncations[agent] = bool(game.truncations[agent])
            infos[agent] = game.infos.get(agent, {})

        # An env that does not remove its dead would select one of them for ever, so each gets one empty step.
        while game.agents and game.agent_selection not in observations and self._is_dead_step():
            record(game.agent_selection)
            game.step(None)
        for agent in game.agents:
            if agent not in observations or not self._has_ended(agent):
                record(agent)
        if self.agents and self._is_dead_step():
            raise ValueError(
                f"The env selects agent {game.agent_selection!r}, which has ended and has had its step(None). Begin "
                "step() by passing a dead agent's action to self._was_dead_step, which removes the agent."
            )
        return observations, terminations, truncations, self._with_movers_mask(infos, observations)

    def _is_dead_step(self) -> bool:
        agent = self._game.agent_selection
        if agent not in self._game.agents:
            raise ValueError(f"The env's agent_selection is {agent!r}, which is not in env.agents. Select one that is.")
        return self._has_ended(agent)


class ConvertedTurns(_Turns):
    """Wrappers around ``turn_based_aec_to_parallel``, which lists all agents but only uses the mover's action."""

    def reset(self, **kwargs: Any) -> tuple[dict, dict]:
        observations, infos = checked_reset(self.env, **kwargs)
        return observations, self._with_movers_mask(infos, observations)

    def step(self, actions: dict) -> StepResult:
        # A wrapper may look up an action for everyone in ``env.agents``.
        unused = {agent: legal_action(self._action_spaces[agent], None, agent) for agent in self.env.agents}
        observations, rewards, terminations, truncations, infos = checked_step(self.env, unused | actions)
        return observations, rewards, terminations, truncations, self._with_movers_mask(infos, observations)


def conversion_with_turns(env: ParallelEnv) -> turn_based_aec_to_parallel_wrapper | None:
    """The layer of ``env`` that ``turn_based_aec_to_parallel`` made, if there is one."""
    return next((layer for layer in env_layers(env) if isinstance(layer, turn_based_aec_to_parallel_wrapper)), None)
