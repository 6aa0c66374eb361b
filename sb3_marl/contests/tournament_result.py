"""The result of a tournament: as arrays, as printed tables and as a heat map."""

from dataclasses import dataclass
from itertools import combinations, permutations
from pathlib import Path

import numpy as np

from sb3_marl.utils.figures import figure_path, new_figure, save_figure
from sb3_marl.utils.text import format_table, printable

Rows = tuple[list[str], list[list[str | int | float]]]


@dataclass(frozen=True, eq=False, repr=False)
class Tournament:
    """The result of ``tournament``. It prints as tables. Entry ``[i, j]`` of an array is player ``i`` against ``j``."""

    #: The names, in the order in which they were given.
    players: list[str]
    #: The number of games won, and of games drawn.
    wins: np.ndarray
    draws: np.ndarray
    #: The mean return of the player's agents in an episode, over both sides.
    returns: np.ndarray
    #: By name, on the Elo scale, with a mean of 0.
    ratings: dict[str, float]
    #: By name, the bounds of the rating's 95% interval.
    intervals: dict[str, tuple[float, float]]
    #: Players of whom each clearly beats the next, and the last the first. It is empty if there are none.
    circle: list[str]
    #: What to keep in mind when reading these results, in sentences.
    notes: list[str]

    @property
    def losses(self) -> np.ndarray:
        """The number of games lost."""
        return self.wins.T

    def plot(self, path: str | Path) -> Path:
        """Draw each player's share of the points against each other as a heat map.

        :param path: a PNG, SVG or PDF file.
        :return: the file that was written.
        """
        path = figure_path(path)
        order = self._best_first()
        names = [printable(self.players[index]) for index in order]
        shares = np.full((len(order), len(order)), np.nan)
        for row, column in permutations(range(len(order)), 2):
            shares[row, column] = self._share(order[row], order[column])

        side = 2.2 + 0.6 * len(order) + 0.06 * max(len(name) for name in names)
        figure = new_figure(side + 1.6, side)
        axes = figure.add_subplot(xlabel="opponent", ylabel="player (rating)", facecolor="0.85")
        image = axes.imshow(100 * shares, cmap="RdBu", vmin=0, vmax=100)
        figure.colorbar(image, label="the player's share of the points, in %", shrink=0.8)
        rated = [
            f"{name} ({round(self.ratings[self.players[index]])})" for name, index in zip(names, order, strict=True)
        ]
        axes.set_yticks(range(len(order)), rated, parse_math=False)
        axes.set_xticks(range(len(order)), names, parse_math=False, rotation=40, ha="right", rotation_mode="anchor")
        for row, column in permutations(range(len(order)), 2):
            share = shares[row, column]
            color = "white" if abs(share - 0.5) > 0.3 else "black"
            axes.text(column, row, f"{100 * share:.0f}", color=color, ha="center", va="center")
        save_figure(figure, path)
        return path

    def __repr__(self) -> str:
        tables = [format_table(*self._standings()), format_table(*self._pairs())]
        legend = "Ratings are on the Elo scale, with a mean of 0; low and high bound their 95% intervals."
        return "\n\n".join([*tables, "\n".join([legend, *self.notes])])

    def _standings(self) -> Rows:
        rows: list[list[str | int | float]] = []
        for index in self._best_first():
            name = self.players[index]
            low, high = self.intervals[name]
            totals = [int(games[index].sum()) for games in (self.wins, self.draws, self.losses)]
            rows.append([name, round(self.ratings[name]), round(low), round(high), *totals])
        return ["player", "rating", "low", "high", "wins", "draws", "losses"], rows

    def _pairs(self) -> Rows:
        rows: list[list[str | int | float]] = []
        for pair in combinations(self._best_first(), 2):
            names = [self.players[index] for index in pair]
            counts = [int(games[pair]) for games in (self.wins, self.draws, self.losses)]
            rows.append([*names, *counts, float(self.returns[pair]), float(self.returns.T[pair])])
        return ["player", "opponent", "wins", "draws", "losses", "return", "opponent's return"], rows

    def _best_first(self) -> list[int]:
        return sorted(range(len(self.players)), key=lambda index: -round(self.ratings[self.players[index]], 6))

    def _share(self, player: int, opponent: int) -> float:
        wins = self.wins[player, opponent]
        draws = self.draws[player, opponent]
        return float((wins + draws / 2) / (wins + draws + self.losses[player, opponent]))
