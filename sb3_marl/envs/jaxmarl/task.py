"""Steps many instances of a JaxMARL env in one compiled call, and keeps their states in NumPy.

JaxMARL's ``step`` resets an env that is done, and so loses the last observation. Only ``step_env`` is called here.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.spaces.layouts import MASK_KEY


class View(NamedTuple):
    """What the learners are shown of one env."""

    #: ``[agents, ...]``
    observations: Any
    #: ``[agents, actions]``, or None if every action is always allowed.
    masks: Any
    state: Any


class Episode(NamedTuple):
    """All that changes in one env. With a random key of its own, its episode depends on its seed alone."""

    key: Any
    env_state: Any
    view: View


#: Makes the view from the env, its state and its dict of observations. JAX traces it.
Viewer = Callable[[Any, Any, Mapping[str, Any]], View]


@partial(jax.jit, static_argnames=("env", "viewer"))
def _reset_one(env: Any, viewer: Viewer, key: Any) -> Episode:
    key, reset_key = jax.random.split(key)
    observations, env_state = env.reset(reset_key)
    return Episode(key, env_state, viewer(env, env_state, observations))


@partial(jax.jit, static_argnames=("env", "viewer"))
def _step_all(env: Any, viewer: Viewer, keys: Any, env_states: Any, actions: Any) -> tuple[Episode, Any, Any]:
    def step(key: Any, env_state: Any, actions: Any) -> tuple[Episode, Any, Any]:
        key, step_key = jax.random.split(key)
        by_agent = dict(zip(env.agents, actions, strict=True))
        observations, env_state, rewards, _, infos = env.step_env(step_key, env_state, by_agent)
        episode = Episode(key, env_state, viewer(env, env_state, observations))
        return episode, stacked(env, rewards), infos

    return jax.vmap(step)(keys, env_states, actions)


def stacked(env: Any, by_agent: Mapping[str, Any]) -> Any:
    return jnp.stack([by_agent[agent] for agent in env.agents])


def make_env(env_id: str, kwargs: Mapping[str, Any], build: Callable[..., Any] = jaxmarl.make) -> Any:
    """JAX compiles for seconds for each env object. An env holds no state, so equal arguments can share one."""
    is_plain = all(isinstance(value, str | int | float | None) for value in kwargs.values())
    return _shared_env(build, env_id, **kwargs) if is_plain else build(env_id, **kwargs)


@lru_cache(maxsize=16)
def _shared_env(build: Callable[..., Any], env_id: str, /, **kwargs: Any) -> Any:
    return build(env_id, **kwargs)


class JaxMarlTask(BatchedTask):
    """A JaxMARL env whose agents have one role, and end together.

    :param role: JaxMARL's name for the agents, without their numbers.
    """

    def __init__(
        self, n_envs: int, env: Any, viewer: Viewer, role: str, max_cycles: int, render_mode: str | None
    ) -> None:
        self.env = env
        self._viewer = viewer
        self._role = role
        # The spaces come from a real observation, since Overcooked declares its height and width the wrong way round.
        example = _reset_one(env, viewer, np.zeros(2, np.uint32))
        agents = Role(len(env.agents), _observation_space(example.view), _action_space(env))
        state_size = example.view.state.size
        super().__init__(n_envs, {role: agents}, max_cycles, state_size=state_size, render_mode=render_mode)
        self._episodes: Episode = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], n_envs, 0), example)
        #: What ``step_env`` returned as its infos at the last step, with the envs as the first axis.
        self._infos: dict[str, Any] = {}

    def restart(self, copies: np.ndarray) -> None:
        # One env at a time: few end at once, and JAX would compile again for every new number of them.
        arrays = jax.tree.leaves(self._episodes)
        for env_index in copies.tolist():
            episode = _reset_one(self.env, self._viewer, self.rng.integers(2**32, size=2, dtype=np.uint32))
            for array, leaf in zip(arrays, jax.tree.leaves(episode), strict=True):
                array[env_index] = leaf

    def observe(self) -> dict[str, Any]:
        view = self._episodes.view
        if view.masks is None:
            return {self._role: view.observations}
        return {self._role: {"observation": view.observations, MASK_KEY: view.masks}}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        result = _step_all(self.env, self._viewer, self._episodes.key, self._episodes.env_state, actions[self._role])
        self._episodes, rewards, self._infos = jax.tree.map(np.array, result)
        return {self._role: rewards}

    def state(self) -> np.ndarray:
        return self._episodes.view.state

    def _env_state_of(self, env_index: int) -> Any:
        return jax.tree.map(lambda array: array[env_index], self._episodes.env_state)

    def _save_episodes(self) -> dict[str, Any] | None:
        saved = super()._save_episodes()
        return saved and saved | {"jaxmarl": self._named_arrays()}

    def _restore_episodes(self, saved: Mapping[str, Any]) -> bool:
        arrays = self._named_arrays()
        saved_shapes = {name: array.shape for name, array in saved.get("jaxmarl", {}).items()}
        if saved_shapes != {name: array.shape for name, array in arrays.items()}:
            return False
        if not super()._restore_episodes(saved):
            return False
        for name, array in arrays.items():
            array[...] = saved["jaxmarl"][name]
        return True

    def _named_arrays(self) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves_with_path(self._episodes)
        return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in leaves}


def _observation_space(view: View) -> spaces.Space:
    """Floats, because a grid of bytes would pass for an image, and be divided by 255."""
    features = spaces.Box(-np.inf, np.inf, view.observations.shape[1:])
    if view.masks is None:
        return features
    return spaces.Dict({"observation": features, MASK_KEY: spaces.Box(0, 1, view.masks.shape[1:], np.int8)})


def _action_space(env: Any) -> spaces.Space:
    space = env.action_space(env.agents[0])
    return spaces.Discrete(int(space.n)) if hasattr(space, "n") else spaces.Box(space.low, space.high, space.shape)
