"""The traffic junction of Sukhbaatar et al. (arXiv 1605.07736), at the levels of Singh et al. (arXiv 1812.09755)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.utils.validation import check_choice, check_number

GO, BRAKE = 0, 1
#: The position of a car that is not on the road.
OFF_ROAD = -1
_COLLISION_REWARD = -10.0
#: For each step that a car has been on the road so far.
_DELAY_REWARD = -0.01
_PICTURE_SIDE = 420
_SUPERSAMPLING = 2

#: ``(row, column)``, from the top left.
Cell = tuple[int, int]
#: For each entry, the routes that start there.
Routes = list[list[list[Cell]]]


def one_way_routes(side: int) -> Routes:
    """Two one-way roads that cross in the middle. Cars go straight on."""
    middle = side // 2
    return [[[(row, middle) for row in range(side)]], [[(middle, column) for column in range(side)]]]


def two_way_routes(side: int) -> Routes:
    """Two two-way roads, on which cars keep to the right. They go straight on, turn right or turn left."""
    near = side // 2 - 1
    far = side // 2
    straight = [(row, near) for row in range(side)]
    right = straight[: near + 1] + [(near, column) for column in reversed(range(near))]
    left = straight[: far + 1] + [(far, column) for column in range(far, side)]
    entries = [[straight, right, left]]
    for _ in range(3):  # The other entries are quarter turns of the one at the top.
        entries.append([[(column, side - 1 - row) for row, column in route] for route in entries[-1]])
    return entries


class Level(NamedTuple):
    side: int
    routes: Routes
    n_cars: int
    n_steps: int
    arrival_rate: float


LEVELS = {"easy": Level(7, one_way_routes(7), 5, 20, 0.3), "medium": Level(14, two_way_routes(14), 10, 40, 0.2)}


class TrafficJunction(BatchedTask):
    """Cars follow fixed routes through a junction, and can only go or brake. Each sees nothing but its own cell.

    An agent drives one car after another. In between it observes zeros, and has no choice. An episode is a success if
    no two cars were ever in one cell.

    :param level: ``"easy"`` or ``"medium"``.
    :param arrival_rate: the probability that a car arrives at an entry in a step. By default, the level's.
    :param render_mode: ``"rgb_array"`` or ``"human"``.
    """

    frames_per_second = 3

    def __init__(
        self, n_envs: int, *, level: str = "easy", arrival_rate: float | None = None, render_mode: str | None = None
    ) -> None:
        check_choice("level", level, LEVELS)
        self._side, by_entry, n_cars, n_steps, default_rate = LEVELS[level]
        self.arrival_rate = check_number("arrival_rate", default_rate if arrival_rate is None else arrival_rate, high=1)
        routes = [route for own in by_entry for route in own]
        self._n_entries = len(by_entry)
        self._cells = sorted({cell for route in routes for cell in route})
        #: ``[routes, positions]``: the number of each cell along a route, and ``OFF_ROAD`` after its last.
        self._paths = np.full((len(routes), max(map(len, routes)) + 1), OFF_ROAD)
        for path, route in zip(self._paths, routes, strict=True):
            path[: len(route)] = [self._cells.index(cell) for cell in route]

        observed: dict[str, spaces.Space] = {
            "cell": spaces.MultiBinary(len(self._cells)),
            "route": spaces.MultiBinary(len(routes)),
            "braked": spaces.MultiBinary(1),
            "collides": spaces.MultiBinary(1),
            "action_mask": spaces.MultiBinary(2),
        }
        cars = Role(n_cars, spaces.Dict(observed), spaces.Discrete(2))
        super().__init__(n_envs, {"car": cars}, n_steps, render_mode=render_mode)
        self.route = np.zeros((self.num_envs, n_cars), np.int64)
        #: How far along its route each car is.
        self.position = np.full_like(self.route, OFF_ROAD)
        self.steps_on_road = np.zeros_like(self.route)
        self.braked = np.zeros(self.route.shape, bool)
        self.collides = np.zeros(self.route.shape, bool)
        #: Whether an agent's car has left the road in the last step.
        self.has_passed = np.zeros(self.route.shape, bool)
        self.had_collision = np.zeros(self.num_envs, bool)

    def restart(self, copies: np.ndarray) -> None:
        self.position[copies] = OFF_ROAD
        for array in (self.route, self.steps_on_road, self.braked, self.collides, self.had_collision):
            array[copies] = 0

    def observe(self) -> dict[str, dict[str, np.ndarray]]:
        on_road = (self.position != OFF_ROAD)[..., None]
        observation = {
            "cell": self._cell_numbers()[..., None] == np.arange(len(self._cells)),
            "route": (self.route[..., None] == np.arange(len(self._paths))) & on_road,
            "braked": self.braked[..., None],
            "collides": self.collides[..., None],
            "action_mask": on_road | (np.arange(2) == GO),
        }
        return {"car": observation}

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        on_road = self.position != OFF_ROAD
        self.braked[:] = on_road & (actions["car"] == BRAKE)
        self.position += on_road & ~self.braked
        self.has_passed[:] = on_road & (self._cell_numbers() == OFF_ROAD)
        on_road &= ~self.has_passed
        self.position[~on_road] = OFF_ROAD
        self.steps_on_road[:] = (self.steps_on_road + 1) * on_road
        self._add_arrivals()

        cells = self._cell_numbers()
        n_in_same_cell = (cells[:, :, None] == cells[:, None, :]).sum(axis=2)
        self.collides[:] = (n_in_same_cell > 1) & (cells != OFF_ROAD)
        self.had_collision |= self.collides.any(axis=1)
        return {"car": _DELAY_REWARD * self.steps_on_road + _COLLISION_REWARD * self.collides}

    def agent_infos(self) -> dict[str, dict[str, np.ndarray]]:
        """Cars that stand still cannot collide either, so the successes need this count beside them."""
        return {"car": {"passed": self.has_passed}}

    def episode_successes(self) -> np.ndarray:
        return ~self.had_collision

    def _cell_numbers(self) -> np.ndarray:
        """``[envs, cars]``. A position of ``OFF_ROAD`` reads a path's last entry, which is that too."""
        return np.asarray(self._paths[self.route, self.position])

    def _add_arrivals(self) -> None:
        """A car arrives whether or not its entry is clear, as long as an agent is free to drive it."""
        routes_per_entry = len(self._paths) // self._n_entries
        for entry in range(self._n_entries):
            is_free = self.position == OFF_ROAD
            envs = np.flatnonzero((self.rng.random(self.num_envs) < self.arrival_rate) & is_free.any(axis=1))
            # The driver is drawn at random, so that an agent's id tells nothing about its car.
            drivers = (self.rng.random(is_free.shape) + is_free).argmax(axis=1)[envs]
            self.route[envs, drivers] = entry * routes_per_entry + self.rng.integers(routes_per_entry, size=len(envs))
            self.position[envs, drivers] = 0

    def draw(self, copy: int, attention: np.ndarray | None = None) -> np.ndarray:
        """:param attention: ``[listeners, speakers]`` weights. A line shows whom each car listens to most."""
        side = _PICTURE_SIDE * _SUPERSAMPLING
        cell_size = side / self._side
        image = Image.new("RGB", (side, side), "white")
        pen = ImageDraw.Draw(image, "RGBA")
        centres = (np.array(self._cells)[:, ::-1] + 0.5) * cell_size
        for centre in centres:
            pen.rectangle((*(centre - cell_size / 2), *(centre + cell_size / 2)), "gainsboro", "white", _SUPERSAMPLING)

        cars = np.flatnonzero(self.position[copy] != OFF_ROAD)
        places = centres[self._cell_numbers()[copy]]
        if attention is not None:
            for listener in cars if len(cars) > 1 else ():
                speaker = cars[attention[listener, cars].argmax()]
                _draw_wedge(pen, places[speaker], places[listener], cell_size / 5)
        for car in cars:
            color = "crimson" if self.collides[copy, car] else "orange" if self.braked[copy, car] else "seagreen"
            pen.circle(tuple(places[car]), cell_size / 3, color, "black", _SUPERSAMPLING)
        legend = ["green: goes", "orange: brakes", "red: collides"]
        if attention is not None:
            legend += ["blue: wide at a car, and", "pointing at the one", "that it listens to most"]
        pen.multiline_text((16, 16), "\n".join(legend), fill="black", font_size=28)
        return np.array(image.reduce(_SUPERSAMPLING))


def _draw_wedge(pen: ImageDraw.ImageDraw, tip: np.ndarray, base: np.ndarray, half_width: float) -> None:
    along = base - tip
    if along.any():
        across = half_width * np.array([-along[1], along[0]]) / np.linalg.norm(along)
        pen.polygon([tuple(tip), tuple(base + across), tuple(base - across)], fill=(30, 80, 220, 170))
