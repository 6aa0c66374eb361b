"""VMAS scenarios (Bettini et al. 2022) as batched tasks. Internal."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_marl.envs.batched import NO_TIME_LIMIT, BatchedTask, Role
from sb3_marl.envs.generators import global_generators_kept
from sb3_marl.utils.validation import check_choice, import_extra


def is_vmas(env: Any) -> bool:
    return any(cls.__module__ == "vmas.simulator.environment.environment" for cls in type(env).__mro__)


def make_scenario(
    name: str, n_envs: int, *, max_steps: int = 100, render_mode: str | None = None, **kwargs: Any
) -> BatchedTask:
    """:param kwargs: for ``vmas.make_env``, which passes the rest on to the scenario."""
    vmas = import_extra("vmas", "vmas", f"The env 'vmas/{name}'")
    # VMAS takes any other name for the path of a file to run.
    known = sorted(file.stem for file in Path(vmas.__file__).parent.glob("scenarios/**/[!_]*.py"))
    check_choice("The VMAS scenario", name, known)
    # VMAS swaps its own states into the global generators, and leaves them there if the scenario raises an error.
    with global_generators_kept():
        return VmasTask(vmas.make_env(name, n_envs, max_steps=max_steps, **kwargs), render_mode)


class VmasTask(BatchedTask):
    """One call steps all envs. Each agent is a role of its own, so that it keeps VMAS's name."""

    def __init__(self, env: Any, render_mode: str | None = None) -> None:
        self.env = env
        self._names = [agent.name for agent in env.agents]
        if len(set(self._names)) < len(self._names):
            raise ValueError(f"The VMAS scenario gives two agents the same name: {self._names}. Make them unique.")
        observation_spaces = _in_order(env.observation_space.spaces, self._names)
        action_spaces = _in_order(env.action_space.spaces, self._names)
        roles = {
            name: Role(1, _gymnasium_space(observation), _gymnasium_space(action))
            for name, observation, action in zip(self._names, observation_spaces, action_spaces, strict=True)
        }
        super().__init__(env.num_envs, roles, env.max_steps or NO_TIME_LIMIT, render_mode=render_mode)
        self._observed: Any = None

    def restart(self, copies: np.ndarray) -> None:
        # All VMAS envs share one generator, so another env's use of it must not reach ours.
        seed = int(self.rng.integers(2**32))
        if self.env.device.type == "cuda":
            with th.random.fork_rng(range(th.cuda.device_count())):
                self.env.seed(seed)
                self._reset_envs(copies)
        else:
            # ``env.seed`` would set these three states too, but also reseed every GPU for good.
            self.env.vmas_random_state[:] = [
                th.Generator().manual_seed(seed).get_state(),
                np.random.RandomState(seed).get_state(),
                random.Random(seed).getstate(),
            ]
            self._reset_envs(copies)

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        if len(env_indices) == self.num_envs:
            self.env.reset(return_observations=False)
        else:
            for env_index in env_indices.tolist():
                self.env.reset_at(env_index, return_observations=False)
        self._observed = None

    def observe(self) -> dict[str, Any]:
        if self._observed is None:
            (self._observed,) = self.env.get_from_scenario(True, False, False, False)
        return self._by_role(self._observed)

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        tensors = [th.as_tensor(actions[name], device=self.env.device).view(self.num_envs, -1) for name in self._names]
        self._observed, rewards, *_ = self.env.step(tensors)
        return {name: reward.reshape(-1, 1) for name, reward in self._by_role(rewards).items()}

    def terminated(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(self._names, _with_agent_axis(self.env.scenario.done()))

    def draw(self, copy: int) -> np.ndarray:
        return np.asarray(self.env.render(mode="rgb_array", env_index=copy))

    def _save_episodes(self) -> None:
        """A scenario keeps its state where it likes, so a resumed run starts new episodes."""

    def _agent_id(self, role: str, number: int) -> str:
        return role

    def _by_role(self, values: Any) -> dict[str, Any]:
        return dict(zip(self._names, map(_with_agent_axis, _in_order(values, self._names)), strict=True))


def _in_order(values: Any, names: list[str]) -> list[Any]:
    """VMAS returns lists, or dicts under ``dict_spaces=True``."""
    return [values[name] for name in names] if isinstance(values, Mapping) else list(values)


def _with_agent_axis(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_agent_axis(part) for key, part in value.items()}
    return value.detach().cpu().numpy()[:, None]


def _gymnasium_space(space: Any) -> spaces.Space:
    """VMAS describes itself with the spaces of the old ``gym``."""
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _gymnasium_space(part) for key, part in space.spaces.items()})
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
