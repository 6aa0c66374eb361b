"""Random actions, and ``action_noise`` as numbers for each column of the joint action. Internal."""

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
from sb3_marl.spaces.sets.picks import mask_without_padding

Noise = GaussianNoise | OrnsteinUhlenbeckNoise | ActionNoise | None
NoiseSetting = Noise | Mapping[Any, Noise]

DEFAULT_NOISE = GaussianNoise(0.3)

#: Every built-in noise is ``x = keep * x + drift + sigma * kick * N(0, 1)``, restarted from ``start``.
TERMS = ("keep", "drift", "sigma", "kick", "start", "decay", "sigma_min")


def random_actions(roster: Roster, observation: JointObservation, n_envs: int, rng: np.random.Generator) -> np.ndarray:
    """Draw joint actions that are uniform over [-1, 1] and over the allowed choices."""
    actions = rng.uniform(-1.0, 1.0, (n_envs, roster.action_size)).astype(np.float32)
    for block in roster.blocks:
        if block.mask_key:
            mask = mask_without_padding(block, observation)
            layout = block.action
            # The best of some random scores is a uniform choice. Forbidden choices score lowest.
            scores = np.where(mask, 1.0 + rng.random(mask.shape), 0.0)
            choices = [part.argmax(axis=-1) for part in np.split(scores, layout.offsets[1:], axis=-1)]
            block.actions_in(actions)[..., layout.n_continuous :] = np.stack(choices, axis=-1)
    return actions


def read_noise(roster: Roster, noise: NoiseSetting) -> tuple[dict[str, np.ndarray], list[tuple[slice, ActionNoise]]]:
    """The ``TERMS`` of each column of the joint action, and the columns of users' own ``ActionNoise`` subclasses.

    The terms of discrete actions are 0.
    """
    terms = {name: np.zeros(roster.action_size) for name in TERMS}
    custom = []
    by_agent = per_agent(roster.agents, noise, "action_noise") if isinstance(noise, Mapping) else None
    for agent in roster.agents:
        own = noise if by_agent is None else by_agent.get(agent, DEFAULT_NOISE)
        if isinstance(own, VectorizedActionNoise):
            own = own.base_noise
        if not isinstance(own, Noise):
            raise ValueError(
                f"action_noise for agent {agent!r} is {own!r}. Pass GaussianNoise(...), "
                "OrnsteinUhlenbeckNoise(...), one of SB3's ActionNoise objects, None, or a dict of those by agent."
            )
        start = roster.columns_of(agent).start
        size = roster.locate(agent)[0].action.n_continuous
        if own is None or not size:
            continue
        if isinstance(own, ActionNoise) and type(own) not in (NormalActionNoise, OrnsteinUhlenbeckActionNoise):
            # The trial draw comes from a copy, so that the user's noise stays where it is.
            _check_size(copy.deepcopy(own)(), size, agent)
            custom.append((slice(start, start + size), own))
            continue
        for name, value in _terms_of(own).items():
            _check_size(value, size, agent)
            terms[name][start : start + size] = np.ravel(value)
    return terms, custom


def _check_size(value: ArrayLike, size: int, agent: AgentID) -> None:
    if np.size(value) not in (1, size):
        raise ValueError(
            f"action_noise has {np.size(value)} dimensions, but agent {agent!r} has {size} continuous ones. "
            "Size it for one agent, or pass a dict of noises by agent."
        )


def fingerprint(noise: NoiseSetting) -> object:
    """Return a value that changes when the noise is replaced, or one of its numbers is edited."""
    if isinstance(noise, Mapping):
        return [(pattern, fingerprint(item)) for pattern, item in noise.items()]
    if isinstance(noise, VectorizedActionNoise):
        return fingerprint(noise.base_noise)
    if isinstance(noise, ActionNoise):
        numbers = (value for value in vars(noise).values() if isinstance(value, float | np.ndarray))
        return noise, [np.asarray(value).tobytes() for value in numbers]
    return (noise,)


def _terms_of(noise: Noise) -> dict[str, ArrayLike]:
    """Return a built-in noise's ``TERMS``, leaving out those that are 0.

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
