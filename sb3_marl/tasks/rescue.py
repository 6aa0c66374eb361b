"""The rescue task of Hao et al. (2019, arXiv 1909.11468): the climbing game, played out in space. Internal."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.drawing import draw_discs
from sb3_marl.tasks.particles import Body, Physics, lengths

#: The shared reward, indexed by what each hunter touches: prey A, B or C, or none.
PAYOFFS = np.array([[11, -30, 0, -30], [-30, 7, 6, -20], [0, 6, 5, 0], [-30, -20, 0, 0]], float)

_HUNTER = Body(0.05, (0.25, 0.35, 0.85), movable=True, acceleration=3.0, max_speed=1.0)
_PREY_COLORS = (0.85, 0.25, 0.25), (0.95, 0.7, 0.2), (0.35, 0.8, 0.35)
_BODIES = [_HUNTER] * 2 + [Body(0.075, c, movable=True, acceleration=4.0, max_speed=1.3) for c in _PREY_COLORS]
_HUNTERS = slice(0, 2)
_PREY = slice(2, 5)
#: What a hunter touches when it touches no prey.
_NONE = 3
#: How far from the centre each body can go.
_WALLS = np.array([1.5] * 2 + [1.0] * 3)[:, None]
#: For each hunter, the indices of the other bodies.
_OTHERS = np.array([[1, 2, 3, 4], [0, 2, 3, 4]])
_TOUCHES_WITHIN = 0.1875
#: The episode ends when a hunter has held a prey alone for more steps than this.
_LONGEST_HOLD = 8
#: How near a hunter must be to scare a prey.
_SCARED_WITHIN = 0.5
#: The standard deviation of a prey's random thrust.
_WANDERING = 0.3


class Rescue(BatchedTask):
    """Two hunters share a reward that depends on the pair of prey that they touch. The best pair is the riskiest.

    :param max_cycles: the time limit, where the reward is 0.
    :param render_mode: ``"rgb_array"`` or ``"human"``.
    """

    def __init__(self, n_envs: int, *, max_cycles: int = 60, render_mode: str | None = None) -> None:
        hunters = Role(2, spaces.Box(-np.inf, np.inf, (18,)), spaces.Box(-1.0, 1.0, (2,)))
        super().__init__(n_envs, {"hunter": hunters}, max_cycles, render_mode=render_mode)
        self.physics = Physics(_BODIES)
        self.position = np.zeros((self.num_envs, len(_BODIES), 2))
        self.velocity = np.zeros_like(self.position)
        #: For each hunter, the prey that it touches, and for how many steps in a row it has.
        self.touched = np.zeros((self.num_envs, 2), np.int64)
        self.held_for = np.zeros_like(self.touched)

    def restart(self, copies: np.ndarray) -> None:
        self.position[copies] = self.rng.uniform(-1, 1, self.position[copies].shape)
        self.velocity[copies] = 0
        self.touched[copies] = _NONE
        self.held_for[copies] = 0

    def observe(self) -> dict[str, np.ndarray]:
        position = self.position[:, _HUNTERS]
        velocity = self.velocity[:, _HUNTERS]
        offsets = (self.position[:, _OTHERS] - position[:, :, None]).reshape(self.num_envs, 2, -1)
        prey_velocities = self.velocity[:, None, _PREY].repeat(2, axis=1).reshape(self.num_envs, 2, -1)
        return {"hunter": np.concatenate([velocity, position, offsets, prey_velocities], axis=2)}

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        prey_thrust = self._prey_thrust()
        prey_thrust[self._is_held()] = 0.0
        self.physics.step(self.position, self.velocity, np.concatenate([actions["hunter"], prey_thrust], axis=1))
        self.velocity[np.abs(self.position) > _WALLS] = 0.0
        np.clip(self.position, -_WALLS, _WALLS, out=self.position)

        distances = lengths(self._offsets_to_prey())
        touched = np.where(distances.min(axis=2) < _TOUCHES_WITHIN, distances.argmin(axis=2), _NONE)
        self.held_for[touched != self.touched] = 0
        self.held_for[touched != _NONE] += 1
        self.touched[:] = touched
        self.velocity[:, _PREY][self._is_held()] = 0.0

        payoffs = PAYOFFS[touched[:, :1], touched[:, 1:]]
        return {"hunter": np.where(self.terminated()["hunter"], payoffs, 0.0)}

    def terminated(self) -> dict[str, np.ndarray]:
        ended = (self.touched != _NONE).all(axis=1) | (self.held_for.max(axis=1) > _LONGEST_HOLD)
        return {"hunter": ended[:, None]}

    def draw(self, copy: int) -> np.ndarray:
        colors = np.array([body.color for body in _BODIES])
        captions = ["red A 11, yellow B 7, green C 5"]
        return draw_discs(self.position[copy, ::-1], self.physics.radius[::-1], colors[::-1], 1.6, captions)

    def _is_held(self) -> np.ndarray:
        """Return ``[envs, prey]`` flags. A prey cannot move while a hunter touches it."""
        return np.asarray((self.touched[:, :, None] == np.arange(len(_PREY_COLORS))).any(axis=1))

    def _offsets_to_prey(self) -> np.ndarray:
        """Return the ``[envs, hunters, prey, 2]`` vectors from each hunter to each prey."""
        return self.position[:, None, _PREY] - self.position[:, _HUNTERS, None]

    def _prey_thrust(self) -> np.ndarray:
        """Prey wander, and run straight away from hunters that come near."""
        offsets = self._offsets_to_prey()
        distances = lengths(offsets)[..., None]
        directions = offsets / np.maximum(distances, 1e-6)
        away = np.where(distances < _SCARED_WITHIN, directions, 0.0).sum(axis=1)
        return np.asarray(np.clip(away + self.rng.normal(0, _WANDERING, away.shape), -1, 1))
