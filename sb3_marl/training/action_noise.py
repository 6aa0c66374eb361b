"""Random actions and running noise, for every agent of every env copy at once. Internal."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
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
    """Joint actions that are uniform over [-1, 1] and over the allowed choices."""
    actions = rng.uniform(-1.0, 1.0, (n_envs, roster.action_size)).astype(np.float32)
    for block in roster.blocks:
        if block.mask_key:
            mask, layout = observation[block.mask_key], block.action
            scores = np.split((1.0 + rng.random(mask.shape)) * mask, layout.offsets[1:], axis=-1)
            block.actions_in(actions)[..., layout.n_continuous :] = np.stack([s.argmax(-1) for s in scores], -1)
    return actions


class NoiseProcess:
    """The state of the noise, with one column per entry of the joint action. Choices' columns stay 0."""

    def __init__(self, roster: Roster, noise: NoiseSetting, n_envs: int) -> None:
        self._source, self.n_envs = _fingerprint(noise), n_envs
        self._terms = {name: np.zeros(roster.action_size) for name in _TERMS}
        #: Users' own ``ActionNoise`` subclasses: the columns, and an instance per env copy.
        self._custom: list[tuple[slice, list[Any]]] = []
        named = per_agent(roster.agents, noise, "action_noise") if isinstance(noise, Mapping) else {}
        for agent in roster.agents:
            start = roster.columns_of(agent).start
            columns = slice(start, start + roster.locate(agent)[0].action.n_continuous)
            self._add(agent, named.get(agent, DEFAULT_NOISE) if isinstance(noise, Mapping) else noise, columns, n_envs)
        self._limit = np.where(_continuous_columns(roster), 1.0, np.inf)
        self.value = np.tile(self._terms["start"], (n_envs, 1))
        self.sigma = np.tile(self._terms["sigma"], (n_envs, 1))

    def _add(self, agent: AgentID, noise: Any, columns: slice, n_envs: int) -> None:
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
        terms = _terms_of(noise)
        if terms is None:
            self._custom.append((columns, [copy.deepcopy(noise) for _ in range(n_envs)]))
        for name, value in (terms or {"": copy.deepcopy(noise)()}).items():  # type: ignore[operator]
            if np.size(value) not in (1, size):
                raise ValueError(
                    f"action_noise has {np.size(value)} dimensions, but agent {agent!r} has {size} continuous ones. "
                    "Size it for one agent, or pass a dict of noises by agent."
                )
            if terms:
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
        return np.minimum(np.maximum(actions + self.value, -self._limit), self._limit).astype(np.float32)

    def restart(self, copies: np.ndarray) -> None:
        self.value[copies] = self._terms["start"]
        for _, instances in self._custom:
            for index in copies:
                instances[index].reset()

    def end_episodes(self, copies: np.ndarray) -> None:
        self.restart(copies)
        floor = np.minimum(self._terms["sigma_min"], self._terms["sigma"])
        self.sigma[copies] = np.maximum(self.sigma[copies] * self._terms["decay"], floor)

    def get_state(self) -> dict[str, Any]:
        return {"value": self.value, "sigma": self.sigma, "terms": self._terms}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state if it is of the same noise. With other env copies, only the decay carries over."""
        if not all(np.array_equal(state["terms"][name], self._terms[name]) for name in _TERMS):
            return
        if state["value"].shape == self.value.shape:
            self.value, self.sigma = state["value"].copy(), state["sigma"].copy()
        else:
            self.sigma[:] = state["sigma"].mean(axis=0)


def _fingerprint(noise: Any) -> Any:
    if isinstance(noise, Mapping):
        return [(pattern, _fingerprint(item)) for pattern, item in noise.items()]
    if isinstance(noise, VectorizedActionNoise):
        return _fingerprint(noise.base_noise)
    if isinstance(noise, ActionNoise):
        numbers = (value for value in vars(noise).values() if isinstance(value, float | np.ndarray))
        return noise, [np.asarray(value).tobytes() for value in numbers]
    return (noise,)


def _continuous_columns(roster: Roster) -> np.ndarray:
    return np.concatenate([np.tile(np.arange(b.action.size) < b.action.n_continuous, len(b)) for b in roster.blocks])


def _terms_of(noise: Any) -> dict[str, Any] | None:
    """SB3's two noises are read, not called, so that they draw from the model's generator and can resume."""
    if type(noise) is NormalActionNoise:
        return {"drift": noise._mu, "sigma": noise._sigma, "kick": 1.0, "decay": 1.0}
    if type(noise) is OrnsteinUhlenbeckActionNoise:
        start = 0.0 if noise.initial_noise is None else noise.initial_noise
        return {**_drifting(noise._theta, noise._dt, noise._mu), "sigma": noise._sigma, "start": start, "decay": 1.0}
    if isinstance(noise, GaussianNoise | OrnsteinUhlenbeckNoise):
        motion = {"kick": 1.0} if isinstance(noise, GaussianNoise) else _drifting(noise.theta, noise.dt, noise.mu)
        return {**motion, "sigma": noise.sigma, "decay": noise.decay, "sigma_min": noise.sigma_min}
    return None


def _drifting(theta: float, dt: float, mu: Any) -> dict[str, Any]:
    return {"keep": 1 - theta * dt, "drift": theta * dt * np.asarray(mu), "kick": np.sqrt(dt)}
