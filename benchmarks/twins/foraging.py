"""A batched twin of level-based foraging, and the real env under the food rule of Papoudakis et al. (2021)."""

import gymnasium
import numba
import numpy as np
from gymnasium import spaces

from sb3_marl.tasks import BatchedTask, Role

#: The change of row and column for each action: none, north, south, west, east and load.
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])
LOAD = 5
#: The columns of a player or a piece of food.
ROW, COLUMN, LEVEL = range(3)
HIGHEST_PLAYER_LEVEL = 2


def real_foraging(side: int, n_players: int, n_food: int, cooperative: bool = False) -> gymnasium.Env:
    """lbforaging's env, with food levels that stop one below the sum of the three lowest players' levels.

    That was the rule when the published scores were measured. Since lbforaging 2.0.0, levels reach that sum.
    """
    env = gymnasium.make(f"lbforaging:Foraging-{side}x{side}-{n_players}p-{n_food}f{'-coop' * cooperative}-v3")
    if not cooperative:
        game = env.unwrapped
        spawn = game.spawn_food  # type: ignore[attr-defined]
        game.spawn_food = lambda count, min_levels, max_levels: spawn(count, min_levels, max_levels - 1)  # type: ignore[attr-defined]
    return env


class Foraging(BatchedTask):
    """Players collect food by loading it together, if their levels add up to its level. A cleared field gives 1 in all.

    :param cooperative: whether all food needs the three lowest players, or both of two.
    """

    def __init__(self, n_envs: int, side: int, n_players: int, n_food: int, cooperative: bool = False) -> None:
        highest_food = [side - 1, side - 1, HIGHEST_PLAYER_LEVEL * min(n_players, 3)]
        highest_player = [side - 1, side - 1, HIGHEST_PLAYER_LEVEL]
        low = np.array([-1, -1, 0] * (n_food + n_players), np.float32)
        high = np.array(highest_food * n_food + highest_player * n_players, np.float32)
        super().__init__(n_envs, {"agent": Role(n_players, spaces.Box(low, high), spaces.Discrete(6))}, max_cycles=50)
        self.side = side
        self.cooperative = cooperative
        self.players = np.zeros((n_envs, n_players, 3), int)
        #: In reading order. Food that is gone is (-1, -1, 0), and comes last.
        self.food = np.zeros((n_envs, n_food, 3), int)
        #: The sum of the food's levels at the start.
        self.total_food = np.zeros(n_envs, int)
        #: Whom each player sees, in order: itself first.
        self._seen = [[own, *(other for other in range(n_players) if other != own)] for own in range(n_players)]

    def restart(self, copies: np.ndarray) -> None:
        players = self.players[copies]
        food = self.food[copies]
        _place(players, food, self.side, self.rng.integers(2**32))
        players[..., LEVEL] = self.rng.integers(1, HIGHEST_PLAYER_LEVEL + 1, players.shape[:2])
        strength = np.sort(players[..., LEVEL])[:, :3].sum(axis=1, keepdims=True)
        food[..., LEVEL] = strength if self.cooperative else self.rng.integers(1, strength, food.shape[:2])
        reading_order = np.argsort(food[..., ROW] * self.side + food[..., COLUMN])
        self.players[copies] = players
        self.food[copies] = np.take_along_axis(food, reading_order[..., None], axis=1)
        self.total_food[copies] = food[..., LEVEL].sum(axis=1)

    def observe(self) -> dict[str, np.ndarray]:
        n_envs, n_players, _ = self.players.shape
        food = np.repeat(self.food.reshape(n_envs, 1, -1), n_players, axis=1)
        players = self.players[:, self._seen].reshape(n_envs, n_players, -1)
        return {"agent": np.concatenate([food, players], axis=2, dtype=np.float32)}

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:  # type: ignore[override]
        _move(self.players, self.food, actions["agent"], self.side)
        return {"agent": self._load(actions["agent"] == LOAD) / self.total_food[:, None]}

    def _load(self, is_loading: np.ndarray) -> np.ndarray:
        """Remove the food that is loaded. Returns each player's share of its level."""
        offsets = np.abs(self.food[:, :, None] - self.players[:, None])
        is_beside = offsets[..., ROW] + offsets[..., COLUMN] == 1
        efforts = is_beside * (is_loading * self.players[..., LEVEL])[:, None]  # [envs, food, players]
        total_efforts = np.maximum(efforts.sum(axis=2), 1)
        loaded_levels = np.where(efforts.sum(axis=2) >= self.food[..., LEVEL], self.food[..., LEVEL], 0)
        for env_index in np.flatnonzero(loaded_levels.any(axis=1)):
            food = self.food[env_index]
            food[loaded_levels[env_index] > 0] = -1, -1, 0
            food[:] = food[np.argsort(food[:, LEVEL] == 0, kind="stable")]
        return (efforts * (loaded_levels / total_efforts)[..., None]).sum(axis=1)

    def terminated(self) -> dict[str, np.ndarray]:
        return {"agent": self.food[:, :1, LEVEL] == 0}


class TeamForaging(Foraging):
    """All players get one reward, as in the paper. The team's return is the same."""

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:  # type: ignore[override]
        return {"agent": super().advance(actions)["agent"].mean(axis=1, keepdims=True)}


@numba.njit(cache=True)
def _is_within(things: np.ndarray, row: int, column: int, distance: int) -> bool:
    """Whether any of the players or pieces of food is at most so many steps from a cell."""
    for thing in things:  # noqa: SIM110 (Numba has no generator expressions)
        if abs(thing[ROW] - row) + abs(thing[COLUMN] - column) <= distance:
            return True
    return False


@numba.njit(cache=True)
def _place(players: np.ndarray, food: np.ndarray, side: int, seed: int) -> None:
    """Give each player and each piece of food a random cell."""
    np.random.seed(seed)  # This is Numba's own generator.
    for env in range(len(players)):
        placed = 0
        while placed < players.shape[1]:
            row = players[env, placed, ROW] = np.random.randint(0, side)
            column = players[env, placed, COLUMN] = np.random.randint(0, side)
            if not _is_within(players[env, :placed], row, column, 0):
                placed += 1
        placed = 0
        while placed < food.shape[1]:
            # Food is never at the edge, and no cell touches two pieces.
            row = food[env, placed, ROW] = np.random.randint(1, side - 1)
            column = food[env, placed, COLUMN] = np.random.randint(1, side - 1)
            if not (_is_within(food[env, :placed], row, column, 2) or _is_within(players[env], row, column, 0)):
                placed += 1


@numba.njit(cache=True)
def _move(players: np.ndarray, food: np.ndarray, actions: np.ndarray, side: int) -> None:
    """Players that want the same cell all stay where they are."""
    n_envs, n_players, _ = players.shape
    wanted = np.empty(n_players, np.int64)
    for env in range(n_envs):
        for index, player in enumerate(players[env]):
            row = player[ROW] + MOVES[actions[env, index], ROW]
            column = player[COLUMN] + MOVES[actions[env, index], COLUMN]
            is_free = 0 <= row < side and 0 <= column < side and not _is_within(food[env], row, column, 0)
            wanted[index] = row * side + column if is_free else player[ROW] * side + player[COLUMN]
        for index, player in enumerate(players[env]):
            n_claims = 0
            for cell in wanted:
                n_claims += cell == wanted[index]
            if n_claims == 1:
                player[ROW], player[COLUMN] = divmod(wanted[index], side)
