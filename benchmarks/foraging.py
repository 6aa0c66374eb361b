"""A batched twin of lbforaging's ``Foraging-8x8-2p-2f-coop-v3``, to train on. Scores come from the real one."""

import numpy as np
from gymnasium import spaces

from sb3_marl.tasks import BatchedTask, Role

SIDE, LOAD = 8, 5
STEPS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])


class Foraging(BatchedTask):
    """Two players collect two pieces of food, each by loading it together. A cleared field pays 1 in all."""

    def __init__(self, n_envs: int) -> None:
        low, high = np.float32([-1, -1, 0] * 4), np.float32([7, 7, 4] * 2 + [7, 7, 2] * 2)
        super().__init__(n_envs, {"agent": Role(2, spaces.Box(low, high), spaces.Discrete(6))}, max_cycles=50)
        #: The row, column and level of each. Food that is gone is (-1, -1, 0), and comes last.
        self.players, self.food = np.zeros((2, n_envs, 2, 3), int)

    def restart(self, copies: np.ndarray) -> None:
        while len(copies):
            players = self.rng.integers([0, 0, 1], [SIDE, SIDE, 3], (len(copies), 2, 3))
            cells = np.sort(self.rng.integers((SIDE - 2) ** 2, size=(len(copies), 2)))
            places = 1 + np.stack(np.divmod(cells, SIDE - 2), axis=2)
            self.players[copies], self.food[copies, :, :2] = players, places
            self.food[copies, :, 2] = players[..., 2].sum(1, keepdims=True)
            apart, everything = np.abs(places[:, 0] - places[:, 1]), np.hstack([players[..., :2], places])
            crowded = (apart.max(1) <= 1) | (apart.sum(1) <= 2)
            copies = copies[crowded | ((gaps(everything, everything) == 0).sum((1, 2)) > 4)]

    def observe(self) -> dict[str, np.ndarray]:
        views = [np.hstack([self.food, players]) for players in (self.players, self.players[:, ::-1])]
        return {"agent": np.stack(views, axis=1).reshape(self.num_envs, 2, -1)}

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        places = self.players[..., :2]
        wanted = np.clip(places + STEPS[actions["agent"]], 0, SIDE - 1)
        wanted = np.where((gaps(wanted, self.food[..., :2]) == 0).any(2)[..., None], places, wanted)
        apart = (wanted[:, 0] != wanted[:, 1]).any(1)
        places[apart] = wanted[apart]
        loaded = ((gaps(places, self.food[..., :2]) == 1) & (actions["agent"] == LOAD)[..., None]).all(1)
        self.food[loaded] = -1, -1, 0
        self.food[loaded[:, 0]] = self.food[loaded[:, 0], ::-1]
        levels = self.players[..., 2]
        return {"agent": loaded.sum(1, keepdims=True) * levels / (2 * levels.sum(1, keepdims=True))}

    def terminated(self) -> dict[str, np.ndarray]:
        return {"agent": self.food[:, :1, 2] == 0}


def gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The number of steps from each of the first places to each of the second."""
    return np.abs(first[:, :, None] - second[:, None]).sum(3)
