"""Tiny games. Except in ``Echo``, all agents get the same reward, which suits algorithms that learn a team's value."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role

CHOICE = spaces.Discrete(2)
LEVER = spaces.Box(-1.0, 1.0, (1,))
N_ENVS = 16
#: For long runs. With tiny networks, a step of this many env copies costs hardly more.
MANY_ENVS = 64


def vector(size: int) -> spaces.Box:
    return spaces.Box(-1.0, 1.0, (size,))


def as_lever(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Actions from ``CHOICE`` or ``LEVER`` as numbers from -1 to 1, so that one game serves both."""
    return 2.0 * actions - 1.0 if space is CHOICE else actions[..., 0]


class Lottery(BatchedTask):
    """Random observations and rewards, for any spaces. There is nothing to learn.

    :param deaths: agents may end before the others.
    """

    def __init__(self, roles: Mapping[str, Role], deaths: bool = False) -> None:
        super().__init__(N_ENVS, roles, max_cycles=4)
        self.roles = roles
        self.deaths = deaths
        #: A uniform draw for each env copy and agent. Observations, rewards and deaths are functions of it.
        self.luck = np.zeros((N_ENVS, max(role.n_agents for role in roles.values())))

    def restart(self, env_indices: np.ndarray) -> None:
        self.luck[env_indices] = self.rng.random(self.luck[env_indices].shape)

    def observe(self) -> dict[str, Any]:
        return {
            name: _element(role.observation_space, self.luck[:, : role.n_agents]) for name, role in self.roles.items()
        }

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        self.luck[:] = self.rng.random(self.luck.shape)
        return dict.fromkeys(self.roles, self.luck.mean(axis=1, keepdims=True))

    def terminated(self) -> dict[str, np.ndarray]:
        chance = 0.2 if self.deaths else 0.0
        return {name: self.luck[:, : role.n_agents] < chance for name, role in self.roles.items()}


def _element(space: Any, luck: np.ndarray) -> Any:
    """For each entry of ``luck``, an element of ``space``."""
    if isinstance(space, spaces.Dict):
        return {key: _element(part, luck) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return (luck * space.n).astype(int)
    shares = np.multiply.outer(luck, np.arange(1, np.prod(space.shape) + 1).reshape(space.shape)) % 1
    return (space.low + shares * (space.high - space.low)).astype(space.dtype)


class MaskedLottery(Lottery):
    """Two of four actions are allowed at each step."""

    def __init__(self) -> None:
        observed = spaces.Dict(observation=vector(2), action_mask=spaces.MultiBinary(4))
        super().__init__({"agent": Role(2, observed, spaces.Discrete(4))})
        self.n_forbidden_actions = 0

    def observe(self) -> dict[str, Any]:
        return {"agent": {"observation": _element(vector(2), self.luck), "action_mask": self._masks()}}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        allowed = np.take_along_axis(self._masks(), actions["agent"][..., None], axis=2)
        self.n_forbidden_actions += int((allowed == 0).sum())
        return super().advance(actions)

    def _masks(self) -> np.ndarray:
        first_allowed = (self.luck * 4).astype(int)
        return ((np.arange(4) - first_allowed[..., None]) % 4 < 2).astype(np.int8)


class Puzzle(BatchedTask):
    """A game with a known best play. Each agent observes a signal of -1 or 1, and the time.

    :param action_space: ``CHOICE`` or ``LEVER``.
    """

    LENGTH = 1
    N_AGENTS = 2
    HAS_TURNS = False

    def __init__(self, action_space: spaces.Space, n_envs: int = N_ENVS) -> None:
        roles = {"agent": Role(self.N_AGENTS, vector(2), action_space)}
        super().__init__(n_envs, roles, self.LENGTH, has_turns=self.HAS_TURNS)
        self.lever_space = action_space
        #: Only a lever's sign counts, so that a return tells how many decisions were right.
        self.rounds_levers = False
        self.signals = np.zeros((n_envs, self.N_AGENTS))
        self.time = np.zeros((n_envs, self.N_AGENTS))
        self.ended = np.zeros((n_envs, self.N_AGENTS), bool)

    def restart(self, env_indices: np.ndarray) -> None:
        self.signals[env_indices] = self.rng.choice([-1.0, 1.0], self.signals[env_indices].shape)
        self.time[env_indices] = 0

    def observe(self) -> dict[str, np.ndarray]:
        return {"agent": np.stack([self.signals, self.time], axis=2)}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        levers = as_lever(actions["agent"], self.lever_space)
        return {"agent": self.play(np.sign(levers) if self.rounds_levers else levers)}

    @abstractmethod
    def play(self, levers: np.ndarray) -> np.ndarray:
        """Take one step, set ``ended``, and return the rewards."""

    def terminated(self) -> dict[str, np.ndarray]:
        return {"agent": self.ended}


class Matching(Puzzle):
    """One step. The team is rewarded for each lever that follows its own agent's signal."""

    def play(self, levers: np.ndarray) -> np.ndarray:
        self.ended[:] = True
        return (levers * self.signals).mean(axis=1, keepdims=True)


class Echo(Puzzle):
    """``Matching`` for eight agents, each with a reward of its own. So one run holds eight independent trials."""

    N_AGENTS = 8

    def play(self, levers: np.ndarray) -> np.ndarray:
        self.ended[:] = True
        return levers * self.signals


class Recall(Puzzle):
    """``Matching`` at the last of six steps, after which a time limit cuts the episode off.

    Targets then bootstrap from a time at which nobody ever acts, so values diverge unless something bounds them.
    """

    LENGTH = 6

    def observe(self) -> dict[str, np.ndarray]:
        return {"agent": np.stack([self.signals, self.time / self.LENGTH], axis=2)}

    def play(self, levers: np.ndarray) -> np.ndarray:
        self.time += 1
        return (levers * self.signals * (self.time == self.LENGTH)).mean(axis=1, keepdims=True)


class Survivor(Puzzle):
    """``agent_0`` dies after the first step. The first lever of ``agent_1`` is only rewarded at the second."""

    LENGTH = 2
    LIFETIMES = (1, 2)

    def play(self, levers: np.ndarray) -> np.ndarray:
        rewards = (self.signals * self.time)[:, 1:]
        # At the second step, both signals show how well the first went.
        self.signals[:] = (self.signals * levers)[:, 1:]
        self.time += 1
        self.ended[:] = self.time >= self.LIFETIMES
        return rewards


class Relay(Survivor):
    """``agent_1`` moves, and then waits while ``agent_0`` does. Only then is its lever rewarded."""

    LIFETIMES = (2, 2)
    HAS_TURNS = True

    def acting(self) -> dict[str, np.ndarray]:
        return {"agent": self.time == [1, 0]}


class Patience(Puzzle):
    """A lever at 1 stays, for a reward of 1, and is then cut off by the time limit. At -1 it quits, for 2.

    ``agent_0`` decides for both. With ``gamma=0.9``, staying is worth 10 if time limits are bootstrapped.
    """

    def play(self, levers: np.ndarray) -> np.ndarray:
        chance_to_stay = (1 + levers[:, :1]) / 2
        stays = self.rng.random(chance_to_stay.shape) < chance_to_stay
        self.ended[:] = ~stays
        return np.where(stays, 1.0, 2.0)
