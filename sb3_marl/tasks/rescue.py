"""The rescue task of Hao et al. (2019, arXiv 1909.11468): the climbing game, played out in space. Internal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.drawing import draw_discs
from sb3_marl.tasks.particles import Body, Physics, lengths
from sb3_marl.utils.validation import check_keys, keyword_defaults

#: By what each hunter touches: prey A, B or C, or none.
PAYOFFS = np.array([[11, -30, 0, -30], [-30, 7, 6, -20], [0, 6, 5, 0], [-30, -20, 0, 0]], float)

_HUNTER = Body(0.05, (0.25, 0.35, 0.85), movable=True, acceleration=3.0, max_speed=1.0)
_PREY_COLORS = (0.85, 0.25, 0.25), (0.95, 0.7, 0.2), (0.35, 0.8, 0.35)
_BODIES = [_HUNTER] * 2 + [Body(0.075, c, movable=True, acceleration=4.0, max_speed=1.3) for c in _PREY_COLORS]
_HUNTERS, _PREY, _NONE = slice(0, 2), slice(2, 5), 3
_REACH = np.array([1.5] * 2 + [1.0] * 3)[:, None]
_OTHERS = np.array([[1, 2, 3, 4], [0, 2, 3, 4]])
_TOUCHES_WITHIN, _LONGEST_HOLD = 0.1875, 8
#: The prey's script: how near a hunter must be to scare it, and how hard it pushes in random directions.
_SCARED_WITHIN, _WANDERING = 0.5, 0.3


class Rescue(BatchedTask):
    """Two hunters are paid by the pair of prey that they touch. The best pair is the riskiest.

    :param max_cycles: the time limit, which pays 0.
    :param render_mode: ``"rgb_array"`` or ``"human"``.
    """

    def __init__(self, n_envs: int, *, max_cycles: int = 60, render_mode: str | None = None, **unknown: Any) -> None:
        check_keys("This task", unknown, keyword_defaults(type(self)))
        hunters = Role(2, spaces.Box(-np.inf, np.inf, (18,)), spaces.Box(-1.0, 1.0, (2,)))
        super().__init__(n_envs, {"hunter": hunters}, max_cycles, render_mode=render_mode)
        self.physics = Physics(_BODIES)
        self.position, self.velocity = np.zeros((2, self.num_envs, len(_BODIES), 2))
        #: For each hunter, the prey that it touches, and for how many steps in a row it has.
        self.touched, self.held_for = np.zeros((2, self.num_envs, 2), np.int64)

    def restart(self, copies: np.ndarray) -> None:
        self.position[copies] = self.rng.uniform(-1, 1, self.position[copies].shape)
        self.velocity[copies], self.touched[copies], self.held_for[copies] = 0, _NONE, 0

    def observe(self) -> dict[str, np.ndarray]:
        position, velocity = self.position[:, _HUNTERS], self.velocity[:, _HUNTERS]
        others = (self.position[:, _OTHERS] - position[:, :, None]).reshape(self.num_envs, 2, -1)
        prey = self.velocity[:, None, _PREY].repeat(2, axis=1).reshape(self.num_envs, 2, -1)
        return {"hunter": np.concatenate([velocity, position, others, prey], axis=2)}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        free = (self.touched[:, :, None] != np.arange(3)).all(axis=1)[..., None]
        self.physics.step(self.position, self.velocity, np.concatenate([actions["hunter"], self._flee() * free], 1))
        self.velocity *= np.abs(self.position) <= _REACH
        np.clip(self.position, -_REACH, _REACH, out=self.position)

        distances = lengths(self._from_hunters())
        touched = np.where(distances.min(axis=2) < _TOUCHES_WITHIN, distances.argmin(axis=2), _NONE)
        self.held_for[:] = (self.held_for * (touched == self.touched) + 1) * (touched != _NONE)
        self.touched[:] = touched
        self.velocity[:, _PREY] *= (touched[:, :, None] != np.arange(3)).all(axis=1)[..., None]
        return {"hunter": PAYOFFS[touched[:, :1], touched[:, 1:]] * self.terminated()["hunter"]}

    def terminated(self) -> dict[str, np.ndarray]:
        ended = (self.touched != _NONE).all(axis=1) | (self.held_for.max(axis=1) > _LONGEST_HOLD)
        return {"hunter": ended[:, None]}

    def draw(self, copy: int) -> np.ndarray:
        colors = np.array([body.color for body in _BODIES])
        captions = ["red A 11, yellow B 7, green C 5"]
        return draw_discs(self.position[copy, ::-1], self.physics.radius[::-1], colors[::-1], 1.6, captions)

    def _from_hunters(self) -> np.ndarray:
        """``[copies, hunters, prey, 2]``"""
        return self.position[:, None, _PREY] - self.position[:, _HUNTERS, None]

    def _flee(self) -> np.ndarray:
        """Prey wander, and run straight away from hunters that come near."""
        offsets = self._from_hunters()
        distances = lengths(offsets)[..., None]
        away = (offsets / np.maximum(distances, 1e-6) * (distances < _SCARED_WITHIN)).sum(axis=1)
        return np.asarray(np.clip(away + self.rng.normal(0, _WANDERING, away.shape), -1, 1))
