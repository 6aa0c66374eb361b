"""The form of SMAC, PyMARL and EPyMARL: lists by agent, and methods for observations, masks and the state."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.api_checks import options_argument
from sb3_marl.envs.forms.base import FormAdapter, StepResult
from sb3_marl.spaces.layouts import MASK_KEY
from sb3_marl.spaces.roster import numbered_agents

SMAC_METHODS = ("get_obs", "get_avail_actions", "get_env_info")


class SmacAdapter(FormAdapter):
    """An env in SMAC's form. All agents stay until the episode ends, as in PyMARL.

    So a dead unit, which may only do nothing, shares the rewards that its death has earned the team.
    """

    #: The size of the state is read from ``get_state()``.
    state_space = None

    def __init__(self, env: Any) -> None:
        env_info = env.get_env_info()
        if any(hasattr(space, "low") for space in env_info.get("action_spaces", ())):
            raise ValueError(
                "This env has SMAC's form but continuous actions, and only discrete ones are read from that form. "
                "Write it as a PettingZoo ParallelEnv. For multi-agent MuJoCo, Gymnasium-Robotics has one."
            )
        shape = tuple(int(size) for size in np.ravel(env_info["obs_shape"]))
        self._n_actions = int(env_info["n_actions"])
        pair = spaces.Box(-np.inf, np.inf, shape, np.float32), spaces.Discrete(self._n_actions)
        super().__init__(env, dict.fromkeys(numbered_agents(env_info["n_agents"]), pair))
        self._episode_limit = env_info.get("episode_limit") or np.inf
        self._steps = 0

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if "seed" in inspect.signature(self.env.reset).parameters:
            self.env.reset(seed=seed, **options_argument(options))
        else:
            # SMAC's own seed() takes no argument: it only tells the constructor's seed.
            if seed is not None and hasattr(self.env, "seed") and inspect.signature(self.env.seed).parameters:
                with suppress(NotImplementedError):
                    self.env.seed(seed)
            self.env.reset()
        self.agents = list(self.possible_agents)
        self._steps = 0
        return self._by_agent(self.env.get_obs()), self._infos({})

    def step(self, actions: dict) -> StepResult:
        result = self.env.step([actions[agent] for agent in self.possible_agents])
        self._steps += 1
        if len(result) == 3:
            reward, done, info = result
            timed_out = False
        elif len(result) == 5:
            _, reward, done, timed_out, info = result
        else:
            raise ValueError(
                f"The env's step() returned {len(result)} values. Return (reward, terminated, info) as in SMAC, or "
                "(observations, reward, terminated, truncated, info) as in EPyMARL."
            )
        # The three-value step ends at the time limit too, and tells the two ends apart in its info.
        terminated = bool(np.all(done)) and not info.get("episode_limit")
        truncated = not terminated and bool(np.all(done) or np.all(timed_out) or self._steps >= self._episode_limit)
        if terminated or truncated:
            self.agents = []
        rewards = np.ravel(reward)
        return (
            self._by_agent(self.env.get_obs()),
            self._by_agent(rewards.repeat(len(self.possible_agents)) if len(rewards) == 1 else rewards),
            dict.fromkeys(self.possible_agents, terminated),
            dict.fromkeys(self.possible_agents, truncated),
            self._infos(info),
        )

    def state(self) -> np.ndarray:
        if not hasattr(self.env, "get_state"):
            raise NotImplementedError
        return np.asarray(self.env.get_state())

    def close(self) -> None:
        # PyMARL's base class raises this, and many envs leave it so.
        with suppress(NotImplementedError):
            super().close()

    def _infos(self, info: dict) -> dict:
        infos = {}
        for agent, mask in self._by_agent(self.env.get_avail_actions()).items():
            if mask is not None and not np.any(mask):
                # Some envs allow a dead unit nothing. In SMAC, its action is the no-op, 0.
                mask = np.arange(self._n_actions) == 0
            infos[agent] = {**info, MASK_KEY: mask}
        return infos
