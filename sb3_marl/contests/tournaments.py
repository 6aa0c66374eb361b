"""Lets every pair of players meet in a game of two sides, and rates them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.contests.ratings import find_circle, fit_ratings
from sb3_marl.contests.sides import Side, like_sides, make_sides
from sb3_marl.contests.tournament_result import Tournament
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.envs.make import make_vec_env
from sb3_marl.evaluation.evaluate import Move, copies_for, moves, opened
from sb3_marl.players.lineup import agents_by_policy, load_policy, make_players
from sb3_marl.spaces.groups import Groups
from sb3_marl.spaces.roster import Roster
from sb3_marl.utils.validation import check_count, check_flag, listing

#: A player's policies for one side, by the agents that each drives.
Lineup = dict[Side, object]


class _Leg(NamedTuple):
    """The episodes of two players, each on one side."""

    #: ``[episodes, sides]``: the mean return of each side's agents.
    returns: np.ndarray
    #: Whether there are several episodes, and all went the same way, step for step.
    is_repeated: bool


class _Match(NamedTuple):
    """Both legs of a pair. ``player`` has the first side at home, and the second away."""

    player: int
    opponent: int
    home: _Leg
    away: _Leg


def tournament(
    players: Mapping[str, Any],
    env: Any,
    n_episodes: int = 200,
    *,
    sides: Groups | None = None,
    paired: bool | None = None,
    deterministic: bool = False,
    seed: int | None = None,
) -> Tournament:
    """Let every pair of players meet on both sides, and rate them. The side with the higher return wins a game.

    :param players: ``{name: player}``. A player is a model, a checkpoint's path, ``"random"``, or a function from
        ``{agent: observation}`` to ``{agent: action}``; or a dict of those by agent or pattern.
    :param env: anything that an algorithm takes as its env, with two sides. Many copies make it faster.
    :param n_episodes: episodes for each pair, half of them with sides swapped. An odd number is rounded up.
    :param sides: written like ``policy_groups``. By default each role is a side, or each agent if there is one role.
    :param paired: a game is two episodes from the same start, with sides swapped, and the higher total return wins.
        That is fair to sides whose rewards have different scales. By default it is on if the sides' spaces differ,
        or if one side would win every game.
    :param deterministic: models take their likeliest actions. Two such players may repeat one game.
    :param seed: makes the results repeat.
    """
    if not (isinstance(players, Mapping) and len(players) >= 2 and all(isinstance(name, str) for name in players)):
        raise ValueError("players must be a dict of at least two names, such as {'new': model, 'random': 'random'}.")
    n_per_leg = math.ceil(check_count("n_episodes", n_episodes) / 2)
    check_flag("deterministic", deterministic)
    if paired is not None:
        check_flag("paired", paired)
    # Even without the user's seed there must be one, for the two legs of paired games to start alike.
    first_seed = int(np.random.default_rng().integers(2**30)) if seed is None else check_count("seed", seed, 0)

    with _opened(env, n_per_leg) as venv:
        referee = _Referee(venv, sides, n_per_leg, deterministic)
        lineups = [referee.lineups_of(name, player) for name, player in players.items()]
        is_paired = not referee.sides_are_alike() if paired is None else paired
        matches = referee.play_all(lineups, first_seed, is_paired)
        if paired is None and not is_paired and _one_side_always_wins(matches):
            is_paired = True
            matches = referee.play_all(lineups, first_seed, is_paired)
    return _result(list(players), matches, referee.sides, is_paired)


class _Referee:
    """Plays the legs of a tournament in one env."""

    def __init__(self, venv: VecEnv, sides: Groups | None, n_episodes: int, deterministic: bool) -> None:
        self._driver = EnvDriver(without_learned_reward(venv))
        self._roster = self._driver.roster
        self._n_episodes = n_episodes
        self._deterministic = deterministic
        self.sides = _two_sides(self._roster, sides)

    def sides_are_alike(self) -> bool:
        """Whether both sides have equally many agents, with equal spaces."""
        return len(like_sides(self._roster, self.sides)) == 1

    def lineups_of(self, name: str, player: object) -> list[Lineup]:
        """The player's lineup for each side. One that cannot play both is refused before any game."""
        policies = player if isinstance(player, Mapping) else {self._roster.agents: player}
        lineups: list[Lineup] = [{}, {}]
        try:
            for policy, agents in agents_by_policy(policies, self._roster, "The player"):
                loaded = load_policy(policy)
                for lineup, side in zip(lineups, self.sides, strict=True):
                    own_agents = tuple(agent for agent in agents if agent in side)
                    if own_agents:
                        lineup[own_agents] = loaded
            make_players(lineups[0] | lineups[1], self._roster, self._deterministic, n_envs=1)
        except ValueError as error:
            error.args = (f"Player {name!r}, who must play both sides: {error}",)
            raise
        return lineups

    def play_all(self, lineups: Sequence[list[Lineup]], first_seed: int, paired: bool) -> list[_Match]:
        """A match for each pair of players."""
        matches = []
        for number, (player, opponent) in enumerate(combinations(range(len(lineups)), 2)):
            # No two games share a seed, so that they are independent, as the intervals assume.
            home_seed = first_seed + 2 * number * self._n_episodes
            away_seed = home_seed if paired else home_seed + self._n_episodes
            home = self.play(lineups[player][0] | lineups[opponent][1], home_seed)
            away = self.play(lineups[opponent][0] | lineups[player][1], away_seed)
            matches.append(_Match(player, opponent, home, away))
        return matches

    def play(self, policies: Lineup, seed: int) -> _Leg:
        returns = np.zeros((self._n_episodes, len(self._roster)))
        repeats = _RepeatDetector(self._n_episodes)
        with closing(moves(policies, self._driver, self._n_episodes, self._deterministic, seed)) as played:
            for move in played:
                returns[move.episodes] += move.step.rewards[move.env_indices]
                repeats.add(move)
        rows_by_side = [[self._roster.index[agent] for agent in side] for side in self.sides]
        side_returns = np.column_stack([returns[:, rows].mean(axis=1) for rows in rows_by_side])
        return _Leg(side_returns, repeats.all_alike())


class _RepeatDetector:
    """Keeps a running hash of each episode's observations, actions and rewards."""

    def __init__(self, n_episodes: int) -> None:
        self._hashes = [0] * n_episodes

    def add(self, move: Move) -> None:
        arrays = [*move.observation.values(), move.actions, move.step.rewards]
        for env_index, episode in zip(move.env_indices, move.episodes, strict=True):
            self._hashes[episode] = hash((self._hashes[episode], *(array[env_index].tobytes() for array in arrays)))

    def all_alike(self) -> bool:
        return len(self._hashes) > 1 and len(set(self._hashes)) == 1


def _opened(env: object, n_episodes: int) -> AbstractContextManager[VecEnv]:
    """A batched task that is given by name gets many copies."""
    if isinstance(env, str):
        return closing(make_vec_env(env, copies_for(env, n_episodes)))
    return opened(env)


def _two_sides(roster: Roster, sides: Groups | None) -> list[Side]:
    if len(roster) == 1:
        raise ValueError("A tournament needs two sides, and this env has one agent. Compare with evaluate_agents.")
    found = make_sides(roster, sides)
    if len(found) != 2:
        raise ValueError(
            f"A tournament needs two sides, and this env has {len(found)}: {listing(found)}. Name two, as in "
            "sides={'red': ['red_*'], 'blue': ['blue_*']}. If all agents play together, use evaluate_agents."
        )
    return found


def _all_returns(matches: Sequence[_Match]) -> np.ndarray:
    """``[episodes, sides]``"""
    return np.concatenate([leg.returns for match in matches for leg in (match.home, match.away)])


def _one_side_always_wins(matches: Sequence[_Match]) -> bool:
    outcomes = _outcomes(*_all_returns(matches).T)
    return bool(abs(outcomes.sum()) == len(outcomes))


def _result(names: list[str], matches: Sequence[_Match], sides: list[Side], paired: bool) -> Tournament:
    all_returns = _all_returns(matches)
    side_outcomes = _outcomes(all_returns[:, 0], all_returns[:, 1])
    if not side_outcomes.any() and np.ptp(all_returns) > 0:
        raise ValueError(
            "Both sides got the same reward in every episode, so they play together and nobody can win. "
            "Compare the players with evaluate_agents."
        )

    shape = (len(names), len(names))
    wins = np.zeros(shape, int)
    draws = np.zeros(shape, int)
    returns = np.zeros(shape)
    points = np.zeros(shape)
    repeating = []
    for match in matches:
        pair = (match.player, match.opponent)
        reverse = (match.opponent, match.player)
        own = np.stack([match.home.returns[:, 0], match.away.returns[:, 1]])
        other = np.stack([match.home.returns[:, 1], match.away.returns[:, 0]])
        returns[pair] = own.mean()
        returns[reverse] = other.mean()
        if paired:
            series = [
                (_outcomes(own.sum(axis=0), other.sum(axis=0)), match.home.is_repeated and match.away.is_repeated)
            ]
        else:
            home, away = _outcomes(own, other)
            series = [(home, match.home.is_repeated), (away, match.away.is_repeated)]
        for outcomes, is_repeated in series:
            wins[pair] += np.sum(outcomes > 0)
            wins[reverse] += np.sum(outcomes < 0)
            draws[pair] += np.sum(outcomes == 0)
            # A game that is played again tells nothing new, so it must not narrow the intervals.
            distinct = outcomes[:1] if is_repeated else outcomes
            points[pair] += np.sum(1 + distinct) / 2
            points[reverse] += np.sum(1 - distinct) / 2
        draws[reverse] = draws[pair]
        if any(is_repeated for _, is_repeated in series):
            repeating.append((names[match.player], names[match.opponent]))

    elo, margins = fit_ratings(points)
    ratings = dict(zip(names, elo.tolist(), strict=True))
    intervals = {
        name: (ratings[name] - margin, ratings[name] + margin)
        for name, margin in zip(names, margins.tolist(), strict=True)
    }
    circle = [names[index] for index in find_circle(wins)]
    notes = _notes(circle, repeating, sides, side_outcomes, paired)
    return Tournament(names, wins, draws, returns, ratings, intervals, circle, notes)


def _outcomes(returns: np.ndarray, other_returns: np.ndarray) -> np.ndarray:
    """1 for a win, -1 for a loss and 0 for a draw. Sums that differ only by rounding are equal."""
    is_draw = np.isclose(returns, other_returns, rtol=1e-6, atol=1e-12)
    return np.where(is_draw, 0, np.sign(returns - other_returns))


def _notes(
    circle: list[str], repeating: list[tuple[str, str]], sides: list[Side], side_outcomes: np.ndarray, paired: bool
) -> list[str]:
    notes = []
    if paired:
        notes.append("A game is two episodes from one start, with sides swapped. The higher total return wins it.")
    elif abs(side_outcomes.sum()) == len(side_outcomes):
        winner = sides[0] if side_outcomes[0] > 0 else sides[1]
        notes.append(
            f"The side of {listing(winner)} won every game, whoever played it. If the sides' rewards have different "
            "scales, pass paired=True (--paired)."
        )
    if repeating:
        notes.append(f"These pairs repeated one game, which counts once in the ratings: {listing(repeating)}.")
    if circle:
        chain = ", which beats ".join(repr(name) for name in [*circle[1:], circle[0]])
        notes.append(f"The results go in a circle, which ratings cannot show: {circle[0]!r} beats {chain}.")
    return notes
