"""A small hide-and-seek in the particle world, after Baker et al. (2019, arXiv 1909.07528). Internal."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.drawing import draw_discs
from sb3_marl.tasks.particles import MOVES, Body, Physics, lengths
from sb3_marl.utils.validation import check_count

_HIDER = Body(0.06, (0.25, 0.5, 0.9), movable=True, collides=True, acceleration=3.0)
_SEEKER = Body(0.06, (0.9, 0.3, 0.25), movable=True, collides=True, acceleration=3.0)
_BOX = Body(0.22, (0.9, 0.75, 0.25), movable=True, collides=True, acceleration=2.0)
#: How far an agent can see, and from how far it can grab a box.
_SIGHT = 1.2
_GRAB_RANGE = 0.5
_N_RAYS = 8
_RAY_ANGLES = np.arange(_N_RAYS) * 2 * np.pi / _N_RAYS
_RAYS = np.column_stack([np.cos(_RAY_ANGLES), np.sin(_RAY_ANGLES)])
_ALL = slice(None)
#: Where a box waits in an episode that it is no part of.
_FAR_AWAY = 100.0


class HideAndSeek(BatchedTask):
    """A hider gets -1 for each step in which a seeker sees it, and +1 otherwise. Seekers get minus the hiders' mean.

    Boxes block sight and lidar, and can be pushed, or grabbed and pulled along. In half of the episodes the last box
    is missing.

    :param n_hiders: the number of hiders.
    :param n_seekers: the number of seekers.
    :param n_boxes: the number of boxes.
    :param preparation: steps at the start in which the seekers cannot move, and all rewards are 0.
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
    ) -> None:
        n_hiders = check_count("n_hiders", n_hiders)
        n_seekers = check_count("n_seekers", n_seekers)
        n_boxes = check_count("n_boxes", n_boxes)
        n_agents = n_hiders + n_seekers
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
        # These slices pick from the axis of bodies.
        self.hiders = slice(0, n_hiders)
        self.seekers = slice(n_hiders, n_agents)
        self.agents = slice(0, n_agents)
        self.boxes = slice(n_agents, None)
        #: For each agent, the indices of the others.
        self._others = np.array([np.delete(np.arange(n_agents), index) for index in range(n_agents)])
        self.physics = Physics(self._bodies)
        self.position = np.zeros((self.num_envs, len(self._bodies), 2))
        self.velocity = np.zeros_like(self.position)
        self.exists = np.ones((self.num_envs, len(self._bodies)), bool)
        #: ``[envs, agents, bodies]``: whether the agent sees the body.
        self.sees = np.zeros((self.num_envs, n_agents, len(self._bodies)), bool)
        self.time = np.zeros(self.num_envs, np.int64)

    def restart(self, copies: np.ndarray) -> None:
        self.position[copies] = self.rng.uniform(-0.8, 0.8, self.position[copies].shape)
        self.exists[copies, -1] = self.rng.random(len(copies)) < 0.5
        self.position[~self.exists] = _FAR_AWAY
        self.velocity[copies] = 0
        self.time[copies] = 0
        self._update_sight(copies)

    def observe(self) -> dict[str, dict[str, np.ndarray]]:
        n_agents = len(self._others)
        observers = np.arange(n_agents)[:, None]

        def for_each_agent(array: np.ndarray) -> np.ndarray:
            return array[:, None].repeat(n_agents, axis=1)

        # An agent sees a body as its offset and its velocity.
        bodies = np.concatenate([self._offsets(), for_each_agent(self.velocity)], axis=3)
        is_seeker = np.broadcast_to(observers >= self.seekers.start, (self.num_envs, n_agents, 1))
        preparation_left = np.maximum(1 - self.time / max(self.preparation, 1), 0)
        box_exists = for_each_agent(self.exists[:, self.boxes])
        own = [
            self.position[:, self.agents],
            self.velocity[:, self.agents],
            is_seeker,
            for_each_agent(preparation_left[:, None]),
        ]
        everyone = {
            "own": np.concatenate(own, axis=2),
            "lidar": self._lidar()[..., None],
            "others": np.concatenate([bodies[:, observers, self._others], is_seeker[:, self._others]], axis=3),
            "others_mask": self.sees[:, observers, self._others],
            "boxes": np.where(box_exists[..., None], bodies[:, :, self.boxes], 0.0),
            "boxes_mask": self.sees[:, :, self.boxes],
            "boxes_exists": box_exists,
        }
        return {
            "hider": {key: array[:, self.hiders] for key, array in everyone.items()},
            "seeker": {key: array[:, self.seekers] for key, array in everyone.items()},
        }

    def advance(self, actions: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        move = np.hstack([actions["hider"]["move"], actions["seeker"]["move"]])
        grab = np.hstack([actions["hider"]["grab_boxes"], actions["seeker"]["grab_boxes"]])
        preparing = self.time < self.preparation
        move[preparing, self.seekers] = 0
        grab[preparing, self.seekers] = 0

        agent_thrust = MOVES[move]
        # A box is pulled by the sum of its holders' moves.
        box_thrust = self._held_boxes(grab).mT @ agent_thrust
        self.physics.step(self.position, self.velocity, np.concatenate([agent_thrust, box_thrust], axis=1))
        self._stop_at_walls()
        self.time += 1
        self._update_sight(_ALL)

        is_seen = self.sees[:, self.seekers, self.hiders].any(axis=1)
        hider_rewards = np.where(is_seen, -1.0, 1.0)
        hider_rewards[preparing] = 0.0
        return {"hider": hider_rewards, "seeker": -hider_rewards.mean(axis=1, keepdims=True)}

    def draw(self, copy: int) -> np.ndarray:
        position = self.position[copy]
        # In reverse order, agents are drawn on top of boxes.
        shown = np.flatnonzero(self.exists[copy])[::-1]
        spotted = np.argwhere(self.sees[copy, self.seekers, self.hiders])
        lines = [(position[self.seekers.start + seeker], position[hider]) for seeker, hider in spotted]
        colors = np.array([body.color for body in self._bodies])
        captions = ["the seekers wait"] if self.time[copy] < self.preparation else []
        return draw_discs(position[shown], self.physics.radius[shown], colors[shown], 1.25, captions, lines)

    def _offsets(self, env_indices: np.ndarray | slice = _ALL) -> np.ndarray:
        """Return the ``[envs, agents, bodies, 2]`` vectors from each agent to each body."""
        return self.position[env_indices, None] - self.position[env_indices, self.agents, None]

    def _held_boxes(self, grab: np.ndarray) -> np.ndarray:
        """Return ``[envs, agents, boxes]`` flags. The choice 0 grabs nothing, and ``1 + i`` grabs box ``i``."""
        distances = lengths(self._offsets()[:, :, self.boxes])
        is_chosen = grab[..., None] == 1 + np.arange(distances.shape[2])
        return is_chosen & self.sees[:, :, self.boxes] & (distances < _GRAB_RANGE)

    def _stop_at_walls(self) -> None:
        inside = np.where(self.exists[..., None], np.clip(self.position, -1, 1), self.position)
        self.velocity[inside != self.position] = 0.0
        self.position[:] = inside

    def _update_sight(self, env_indices: np.ndarray | slice) -> None:
        """An agent sees a body that is within range, unless a box begins sooner along the line to it."""
        offsets = self._offsets(env_indices)
        distances = lengths(offsets)
        directions = offsets / np.maximum(distances, 1e-9)[..., None]
        hits = _distances_to_boxes(directions, offsets[:, :, self.boxes])
        # A box does not hide itself.
        hits[:, :, self.boxes] += np.diag(np.full(hits.shape[3], np.inf))
        self.sees[env_indices] = distances < np.minimum(hits.min(axis=3), _SIGHT)

    def _lidar(self) -> np.ndarray:
        """Return how far each ray gets before it meets a box or a wall."""
        to_boxes = _distances_to_boxes(_RAYS, self._offsets()[:, :, self.boxes]).min(axis=3)
        to_walls = (1 - np.sign(_RAYS) * self.position[:, self.agents, None]) / np.maximum(np.abs(_RAYS), 1e-9)
        to_walls[..., np.abs(_RAYS) < 1e-9] = np.inf
        return np.asarray(np.minimum(np.minimum(to_boxes, to_walls.min(axis=3)), _SIGHT))


def _distances_to_boxes(directions: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return how far along each direction each box begins, or infinity, as ``[envs, agents, directions, boxes]``.

    A ray passes closest to a box's centre at the distance ``along``, and enters the box half a chord before that.
    """
    along = directions @ boxes.mT
    squared_miss = np.square(lengths(boxes))[:, :, None] - along * along
    squared_half_chord = _BOX.radius**2 - squared_miss
    is_hit = (squared_half_chord > 0) & (along > 0)
    entry = along - np.sqrt(np.maximum(squared_half_chord, 0))
    return np.where(is_hit, np.maximum(entry, 0), np.inf)
