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
        _spawn(self.players, self.food, copies, self.side, self.cooperative, self.rng.integers(2**32))
        self.total_food[copies] = self.food[copies, :, LEVEL].sum(axis=1)

    def observe(self) -> dict[str, np.ndarray]:
        n_envs, n_players, _ = self.players.shape
        food = np.repeat(self.food.reshape(n_envs, 1, -1), n_players, axis=1)
        players = self.players[:, self._seen].reshape(n_envs, n_players, -1)
        return {"agent": np.concatenate([food, players], axis=2, dtype=np.float32)}

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:  # type: ignore[override]
        _move(self.players, self.food, actions["agent"], self.side)
        return {"agent": _load(self.players, self.food, actions["agent"]) / self.total_food[:, None]}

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
def _spawn(players: np.ndarray, food: np.ndarray, envs: np.ndarray, side: int, cooperative: bool, seed: int) -> None:
    np.random.seed(seed)  # This is Numba's own generator.
    draw = np.random.randint
    for env in envs:
        placed = 0
        while placed < players.shape[1]:
            row, column = draw(0, side), draw(0, side)
            if not _is_within(players[env, :placed], row, column, 0):
                players[env, placed] = row, column, draw(1, HIGHEST_PLAYER_LEVEL + 1)
                placed += 1

        strength = np.sort(players[env, :, LEVEL])[:3].sum()
        placed = 0
        while placed < food.shape[1]:
            # Food is never at the edge, and no cell touches two pieces.
            row, column = draw(1, side - 1), draw(1, side - 1)
            if not (_is_within(food[env, :placed], row, column, 2) or _is_within(players[env], row, column, 0)):
                food[env, placed] = row, column, strength if cooperative else draw(1, strength)
                placed += 1
        food[env] = food[env][np.argsort(food[env, :, ROW] * side + food[env, :, COLUMN])]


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
            if np.count_nonzero(wanted == wanted[index]) == 1:
                player[ROW], player[COLUMN] = divmod(wanted[index], side)


@numba.njit(cache=True)
def _load(players: np.ndarray, food: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Remove the food that is loaded. Returns each player's share of its level."""
    n_envs, n_players, _ = players.shape
    shares = np.zeros((n_envs, n_players))
    efforts = np.zeros(n_players)
    for env in range(n_envs):
        for piece in range(food.shape[1] - 1, -1, -1):
            row, column, level = food[env, piece]
            for index, player in enumerate(players[env]):
                is_beside = abs(player[ROW] - row) + abs(player[COLUMN] - column) == 1
                efforts[index] = player[LEVEL] if is_beside and actions[env, index] == LOAD else 0
            if 0 < level <= efforts.sum():
                shares[env] += level * efforts / efforts.sum()
                food[env, piece:-1] = food[env, piece + 1 :].copy()
                food[env, -1] = -1, -1, 0
    return shares
