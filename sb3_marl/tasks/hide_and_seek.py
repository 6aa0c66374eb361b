"""A small hide-and-seek in the particle world, after Baker et al. (2019, arXiv 1909.07528). Internal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.drawing import draw_discs
from sb3_marl.tasks.particles import MOVES, Body, Physics, lengths
from sb3_marl.utils.validation import check_count, check_keys, keyword_defaults

_HIDER = Body(0.06, (0.25, 0.5, 0.9), movable=True, collides=True, acceleration=3.0)
_SEEKER = Body(0.06, (0.9, 0.3, 0.25), movable=True, collides=True, acceleration=3.0)
_BOX = Body(0.22, (0.9, 0.75, 0.25), movable=True, collides=True, acceleration=2.0)
_SIGHT, _GRAB_REACH, _N_RAYS = 1.2, 0.5, 8
_RAYS = np.stack([f(np.arange(_N_RAYS) * 2 * np.pi / _N_RAYS) for f in (np.cos, np.sin)], axis=1)
#: Where a box waits in an episode that it is no part of.
_FAR_AWAY = 100.0


class HideAndSeek(BatchedTask):
    """A hider gets -1 for each step in which a seeker sees it, and +1 otherwise. Seekers get minus the hiders' mean.

    Boxes block sight and lidar, and can be pushed, or grabbed and pulled along. In half of the episodes the last box
    is missing.

    :param n_hiders: the number of hiders.
    :param n_seekers: the number of seekers.
    :param n_boxes: the number of boxes.
    :param preparation: steps at the start in which the seekers cannot move, and nobody is paid.
    :param max_cycles: the time limit.
    :param render_mode: ``"rgb_array"`` or ``"human"``.
    """

    def __init__(
        self,
        n_envs: int,
        *,
        n_hiders: int = 2,
        n_seekers: int = 1,
        n_boxes: int = 3,
        preparation: int = 10,
        max_cycles: int = 40,
        render_mode: str | None = None,
        **unknown: Any,
    ) -> None:
        check_keys("This task", unknown, keyword_defaults(type(self)))
        n_hiders, n_seekers = check_count("n_hiders", n_hiders), check_count("n_seekers", n_seekers)
        n_agents, n_boxes = n_hiders + n_seekers, check_count("n_boxes", n_boxes)
        self.preparation = check_count("preparation", preparation, 0)
        observed = spaces.Dict(
            own=spaces.Box(-np.inf, np.inf, (6,)),
            lidar=spaces.Box(0, _SIGHT, (_N_RAYS, 1)),
            others=spaces.Box(-np.inf, np.inf, (n_agents - 1, 5)),
            others_mask=spaces.MultiBinary(n_agents - 1),
            boxes=spaces.Box(-np.inf, np.inf, (n_boxes, 4)),
            boxes_mask=spaces.MultiBinary(n_boxes),
            boxes_exists=spaces.MultiBinary(n_boxes),
        )
        action = spaces.Dict(move=spaces.Discrete(len(MOVES)), grab_boxes=spaces.Discrete(1 + n_boxes))
        roles = {"hider": Role(n_hiders, observed, action), "seeker": Role(n_seekers, observed, action)}
        super().__init__(n_envs, roles, max_cycles, render_mode=render_mode)

        self._bodies = [_HIDER] * n_hiders + [_SEEKER] * n_seekers + [_BOX] * n_boxes
        self.hiders, self.seekers = slice(0, n_hiders), slice(n_hiders, n_agents)
        self.agents, self.boxes = slice(0, n_agents), slice(n_agents, None)
        self._others = np.array([np.delete(np.arange(n_agents), index) for index in range(n_agents)])
        self.physics = Physics(self._bodies)
        self.position, self.velocity = np.zeros((2, self.num_envs, len(self._bodies), 2))
        self.exists = np.ones((self.num_envs, len(self._bodies)), bool)
        #: ``[copies, agents, bodies]``
        self.sees = np.zeros((self.num_envs, n_agents, len(self._bodies)), bool)
        self.time = np.zeros(self.num_envs, np.int64)

    def restart(self, copies: np.ndarray) -> None:
        self.position[copies] = self.rng.uniform(-0.8, 0.8, self.position[copies].shape)
        self.exists[copies, -1] = self.rng.random(len(copies)) < 0.5
        self.position[~self.exists] = _FAR_AWAY
        self.velocity[copies] = self.time[copies] = 0
        self._look(copies)

    def observe(self) -> dict[str, Any]:
        agents, observers = self.agents, np.arange(len(self._others))[:, None]
        bodies = np.concatenate([self._offsets(), self.velocity[:, None].repeat(len(observers), 1)], axis=3)
        is_seeker = np.broadcast_to(observers >= self.seekers.start, (self.num_envs, len(observers), 1))
        waiting = np.maximum(1 - self.time / max(self.preparation, 1), 0)[:, None, None].repeat(len(observers), 1)
        exists = self.exists[:, None, self.boxes].repeat(len(observers), 1)
        everyone = {
            "own": np.concatenate([self.position[:, agents], self.velocity[:, agents], is_seeker, waiting], axis=2),
            "lidar": self._lidar()[..., None],
            "others": np.concatenate([bodies[:, observers, self._others], is_seeker[:, self._others]], axis=3),
            "others_mask": self.sees[:, observers, self._others],
            "boxes": bodies[:, :, self.boxes] * exists[..., None],
            "boxes_mask": self.sees[:, :, self.boxes],
            "boxes_exists": exists,
        }
        sides = {"hider": self.hiders, "seeker": self.seekers}
        return {role: {key: array[:, side] for key, array in everyone.items()} for role, side in sides.items()}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        move, grab = (np.hstack([actions["hider"][key], actions["seeker"][key]]) for key in ("move", "grab_boxes"))
        playing = self.time >= self.preparation
        for choices in (move, grab):
            choices[:, self.seekers] *= playing[:, None]
        offsets = self._offsets()[:, :, self.boxes]
        held = (grab[..., None] == 1 + np.arange(offsets.shape[2])) & self.sees[:, :, self.boxes]
        held &= lengths(offsets) < _GRAB_REACH
        self.physics.step(self.position, self.velocity, np.concatenate([MOVES[move], held.mT @ MOVES[move]], axis=1))
        inside = np.where(self.exists[..., None], np.clip(self.position, -1, 1), self.position)
        self.velocity *= inside == self.position
        self.position[:] = inside
        self.time += 1
        self._look(slice(None))
        paid = (1 - 2.0 * self.sees[:, self.seekers, self.hiders].any(axis=1)) * playing[:, None]
        return {"hider": paid, "seeker": -paid.mean(axis=1, keepdims=True)}

    def draw(self, copy: int) -> np.ndarray:
        position, shown = self.position[copy], np.flatnonzero(self.exists[copy])[::-1]
        spotted = np.argwhere(self.sees[copy, self.seekers, self.hiders])
        lines = [(position[self.seekers.start + seeker], position[hider]) for seeker, hider in spotted]
        colors = np.array([body.color for body in self._bodies])
        captions = ["the seekers wait"] if self.time[copy] < self.preparation else []
        return draw_discs(position[shown], self.physics.radius[shown], colors[shown], 1.25, captions, lines)

    def _offsets(self, copies: Any = slice(None)) -> np.ndarray:
        """From each agent to each body."""
        return self.position[copies, None] - self.position[copies, self.agents, None]

    def _look(self, copies: Any) -> None:
        offsets = self._offsets(copies)
        distances = lengths(offsets)
        hits = _distances_to_boxes(offsets / np.maximum(distances, 1e-9)[..., None], offsets[:, :, self.boxes])
        # A box does not hide itself.
        hits[:, :, self.boxes] += np.diag(np.full(hits.shape[3], np.inf))
        self.sees[copies] = distances < np.minimum(hits.min(axis=3), _SIGHT)

    def _lidar(self) -> np.ndarray:
        """How far each ray gets before it meets a box or a wall."""
        to_boxes = _distances_to_boxes(_RAYS, self._offsets()[:, :, self.boxes]).min(axis=3)
        to_walls = (1 - np.sign(_RAYS) * self.position[:, self.agents, None]) / np.maximum(np.abs(_RAYS), 1e-9)
        to_walls[..., np.abs(_RAYS) < 1e-9] = np.inf
        return np.asarray(np.minimum(np.minimum(to_boxes, to_walls.min(axis=3)), _SIGHT))


def _distances_to_boxes(directions: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """``[copies, agents, directions, boxes]``: how far along a direction a box begins, or infinity."""
    along = directions @ boxes.mT
    half_chords = _BOX.radius**2 - (np.square(lengths(boxes))[:, :, None] - along * along)
    hit = (half_chords > 0) & (along > 0)
    return np.where(hit, np.maximum(along - np.sqrt(np.maximum(half_chords, 0)), 0), np.inf)
