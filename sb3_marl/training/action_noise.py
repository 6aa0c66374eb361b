"""Random actions and running noise, for every agent of every env copy at once. Internal."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)

from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.spaces.groups import per_agent
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster

Noise = GaussianNoise | OrnsteinUhlenbeckNoise | ActionNoise | None
NoiseSetting = Noise | Mapping[Any, Noise]

DEFAULT_NOISE = GaussianNoise(0.3)

#: Every built-in noise is ``x = keep * x + drift + sigma * kick * N(0, 1)``, restarted from ``start``.
_TERMS = ("keep", "drift", "sigma", "kick", "start", "decay", "sigma_min")


def random_actions(roster: Roster, observation: JointObservation, n_envs: int, rng: np.random.Generator) -> np.ndarray:
    """Draw joint actions that are uniform over [-1, 1] and over the allowed choices."""
    actions = rng.uniform(-1.0, 1.0, (n_envs, roster.action_size)).astype(np.float32)
    for block in roster.blocks:
        if block.mask_key:
            mask = observation[block.mask_key]
            layout = block.action
            # The best of some random scores is a uniform choice. Forbidden choices score lowest.
            scores = np.where(mask, 1.0 + rng.random(mask.shape), 0.0)
            choices = [part.argmax(axis=-1) for part in np.split(scores, layout.offsets[1:], axis=-1)]
            block.actions_in(actions)[..., layout.n_continuous :] = np.stack(choices, axis=-1)
    return actions


class NoiseProcess:
    """The state of the noise, with one column per entry of the joint action. Those of discrete actions stay 0."""

    def __init__(self, roster: Roster, noise: NoiseSetting, n_envs: int) -> None:
        self.n_envs = n_envs
        self._source = _fingerprint(noise)
        self._terms = {name: np.zeros(roster.action_size) for name in _TERMS}
        #: Users' own ``ActionNoise`` subclasses: the columns, and an instance per env copy.
        self._custom: list[tuple[slice, list[ActionNoise]]] = []
        if isinstance(noise, Mapping):
            by_agent = per_agent(roster.agents, noise, "action_noise")
        else:
            by_agent = dict.fromkeys(roster.agents, noise)
        for agent in roster.agents:
            block, _ = roster.locate(agent)
            start = roster.columns_of(agent).start
            self._add(agent, by_agent.get(agent, DEFAULT_NOISE), slice(start, start + block.action.n_continuous))
        self._limit = np.where(_continuous_columns(roster), 1.0, np.inf)
        self.value = np.tile(self._terms["start"], (n_envs, 1))
        self.sigma = np.tile(self._terms["sigma"], (n_envs, 1))

    def _add(self, agent: AgentID, noise: Noise, columns: slice) -> None:
        """Give ``noise`` to the columns of one agent's continuous actions."""
        if isinstance(noise, VectorizedActionNoise):
            noise = noise.base_noise
        if not isinstance(noise, Noise):
            raise ValueError(
                f"action_noise for agent {agent!r} is {noise!r}. Pass GaussianNoise(...), "
                "OrnsteinUhlenbeckNoise(...), one of SB3's ActionNoise objects, None, or a dict of those by agent."
            )
        size = columns.stop - columns.start
        if noise is None or not size:
            return
        if isinstance(noise, ActionNoise) and type(noise) not in (NormalActionNoise, OrnsteinUhlenbeckActionNoise):
            self._custom.append((columns, [copy.deepcopy(noise) for _ in range(self.n_envs)]))
            # The trial draw comes from a copy, so that the instances start from where the user's noise is.
            _check_size(copy.deepcopy(noise)(), size, agent)
            return
        for name, value in _terms_of(noise).items():
            _check_size(value, size, agent)
            self._terms[name][columns] = np.ravel(value)

    def follows(self, noise: NoiseSetting) -> bool:
        """False once the user has replaced or edited the noise that this was built from."""
        return bool(_fingerprint(noise) == self._source)

    def perturb(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Advance the noise by a step, and return the noisy actions."""
        terms = self._terms
        kicks = self.sigma * terms["kick"] * rng.standard_normal(self.value.shape)
        self.value = terms["keep"] * self.value + terms["drift"] + kicks
        for columns, instances in self._custom:
            self.value[:, columns] = [np.ravel(instance()) for instance in instances]
        return np.minimum(np.maximum(actions.astype(np.float64) + self.value, -self._limit), self._limit).astype(
            np.float32
        )

    def restart(self, env_indices: np.ndarray) -> None:
        self.value[env_indices] = self._terms["start"]
        for _, instances in self._custom:
            for env_index in env_indices:
                instances[env_index].reset()

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """Restart the noise of these envs, and decay their sigma."""
        self.restart(env_indices)
        floor = np.minimum(self._terms["sigma_min"], self._terms["sigma"])
        self.sigma[env_indices] = np.maximum(self.sigma[env_indices] * self._terms["decay"], floor)

    def get_state(self) -> dict[str, Any]:
        return {"value": self.value, "sigma": self.sigma, "terms": self._terms}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state if it is of the same noise. With other env copies, only the decay carries over."""
        if not all(np.array_equal(state["terms"][name], self._terms[name]) for name in _TERMS):
            return
        if state["value"].shape == self.value.shape:
            self.value = state["value"].copy()
            self.sigma = state["sigma"].copy()
        else:
            self.sigma[:] = state["sigma"].mean(axis=0)


def _check_size(value: ArrayLike, size: int, agent: AgentID) -> None:
    if np.size(value) not in (1, size):
        raise ValueError(
            f"action_noise has {np.size(value)} dimensions, but agent {agent!r} has {size} continuous ones. "
            "Size it for one agent, or pass a dict of noises by agent."
        )


def _fingerprint(noise: NoiseSetting) -> object:
    """Return a value that changes when the noise is replaced, or one of its numbers is edited."""
    if isinstance(noise, Mapping):
        return [(pattern, _fingerprint(item)) for pattern, item in noise.items()]
    if isinstance(noise, VectorizedActionNoise):
        return _fingerprint(noise.base_noise)
    if isinstance(noise, ActionNoise):
        numbers = (value for value in vars(noise).values() if isinstance(value, float | np.ndarray))
        return noise, [np.asarray(value).tobytes() for value in numbers]
    return (noise,)


def _continuous_columns(roster: Roster) -> np.ndarray:
    """Return, for each column of the joint action, whether it is continuous."""
    columns = []
    for block in roster.blocks:
        is_continuous = np.arange(block.action.size) < block.action.n_continuous
        columns.append(np.tile(is_continuous, len(block)))
    return np.concatenate(columns)


def _terms_of(noise: Noise) -> dict[str, ArrayLike]:
    """Return a built-in noise's ``_TERMS``, leaving out those that are 0.

    SB3's two noises are read, not called, so that they draw from the model's generator and can resume.
    """
    if isinstance(noise, NormalActionNoise):
        return {"drift": noise._mu, "sigma": noise._sigma, "kick": 1.0, "decay": 1.0}
    if isinstance(noise, OrnsteinUhlenbeckActionNoise):
        start = 0.0 if noise.initial_noise is None else noise.initial_noise
        return {**_ou_terms(noise._theta, noise._dt, noise._mu), "sigma": noise._sigma, "start": start, "decay": 1.0}
    assert isinstance(noise, GaussianNoise | OrnsteinUhlenbeckNoise)
    spread: dict[str, ArrayLike] = {"sigma": noise.sigma, "decay": noise.decay, "sigma_min": noise.sigma_min}
    if isinstance(noise, GaussianNoise):
        return {"kick": 1.0, **spread}
    return {**_ou_terms(noise.theta, noise.dt, noise.mu), **spread}


def _ou_terms(theta: float, dt: float, mu: ArrayLike) -> dict[str, ArrayLike]:
    return {"keep": 1 - theta * dt, "drift": theta * dt * np.asarray(mu), "kick": np.sqrt(dt)}
