"""OpenSpiel's games (Lanctot et al. 2019, arXiv 1908.09453) as batched tasks. Internal."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import NO_TIME_LIMIT, BatchedTask, Role
from sb3_marl.utils.validation import check_keys, import_extra, suggest

if TYPE_CHECKING:
    from pyspiel import Game, State

#: What OpenSpiel takes from a player that has no move while the others move at once.
_NO_ACTION = -1
#: A game is played from tables if its whole tree is within both limits. Leduc poker has 9,457 states.
_MOST_STATES = 12_000
_MOST_TABLE_ENTRIES = 4_000_000


def make_game(name: str, n_envs: int, /, *, render_mode: str | None = None, **parameters: Any) -> BatchedTask:
    """:param parameters: the game's own, such as ``players``."""
    pyspiel = import_extra("pyspiel", "openspiel", f"The env 'openspiel/{name}'")
    game_types = {game_type.short_name: game_type for game_type in pyspiel.registered_games()}
    if name not in game_types:
        raise ValueError(
            f"OpenSpiel has no game {name!r}. {suggest(name, game_types)} A game's parameters go in env_kwargs."
        )
    if render_mode is not None:
        raise ValueError("OpenSpiel's games have no pictures. Omit render_mode, and print describe(copy) instead.")
    check_keys(f"The game {name!r}", parameters, game_types[name].parameter_specification)
    try:
        return _task_for(pyspiel.load_game(name, parameters), n_envs)
    except (pyspiel.SpielError, TypeError, IndexError) as error:
        raise ValueError(f"OpenSpiel cannot load {name!r} with the parameters {parameters}: {error}") from error


def _task_for(game: "Game", n_envs: int) -> BatchedTask:
    game_type = game.get_type()
    name = game_type.short_name
    if game_type.dynamics.name == "MEAN_FIELD":
        raise ValueError(f"{name!r} is a mean-field game, which has a distribution in place of players. Use another.")
    if not (game_type.provides_information_state_tensor or game_type.provides_observation_tensor):
        raise ValueError(f"OpenSpiel gives no tensors for {name!r}, so networks have nothing to read. Use another.")
    is_sequential = game_type.dynamics.name == "SEQUENTIAL"
    states = _all_states(game) if is_sequential and not _draws_its_own_chance(game) else None
    # The game's text is an argument, so that a run is only resumed in the game that it was saved from.
    return LiveGame(n_envs, str(game), game) if states is None else TabulatedGame(n_envs, str(game), game, states)


class Positions(NamedTuple):
    """The players' observations, masks and returns in some states. The first two axes are ``[states, players]``."""

    tensors: np.ndarray
    masks: np.ndarray
    returns: np.ndarray

    @classmethod
    def blank(cls, game: "Game", n_states: int) -> "Positions":
        shape = (n_states, game.num_players())
        return cls(
            np.zeros((*shape, np.prod(_tensor_shape(game))), np.float32),
            np.zeros((*shape, game.num_distinct_actions()), bool),
            np.zeros(shape),
        )


class OpenSpielTask(BatchedTask):
    """A step is one move, or the moves that players make at once, and then all moves of chance that follow.

    :param name: the game with its parameters.
    """

    def __init__(self, n_envs: int, name: str, game: "Game") -> None:
        self.game = game
        self._has_information_states = game.get_type().provides_information_state_tensor
        self._tensor_shape = _tensor_shape(game)
        observation_space = spaces.Dict(
            {
                "observation": spaces.Box(-np.inf, np.inf, self._tensor_shape),
                "action_mask": spaces.Box(0, 1, (game.num_distinct_actions(),), np.int8),
            }
        )
        players = Role(game.num_players(), observation_space, spaces.Discrete(game.num_distinct_actions()))
        super().__init__(n_envs, {"player": players}, NO_TIME_LIMIT, has_turns=True)
        #: Each player's return so far in this episode.
        self.returns = np.zeros((self.num_envs, game.num_players()))

    @abstractmethod
    def state_of(self, copy: int) -> "State":
        """A clone of one env's OpenSpiel state, for example for a search."""

    def describe(self, copy: int) -> str:
        state = self.state_of(copy)
        game_type = self.game.get_type()
        mover = max(state.current_player(), 0)
        if game_type.information.name == "PERFECT_INFORMATION":
            text = str(state)
        elif game_type.provides_information_state_string:
            text = state.information_state_string(mover)
        else:
            text = state.observation_string(mover)
        moves = [f"{action}: {state.action_to_string(mover, action)}" for action in state.legal_actions(mover)]
        return f"{text.rstrip()}\n{', '.join(moves)}"

    def _write(self, state: "State", positions: Positions, row: int) -> None:
        positions.returns[row] = state.returns()
        positions.masks[row] = False
        if state.is_terminal():
            # Some games fail when asked for a tensor here, and no value is bootstrapped from it.
            positions.tensors[row] = 0
            return
        tensor_of = state.information_state_tensor if self._has_information_states else state.observation_tensor
        for player in range(self.game.num_players()):
            positions.tensors[row, player] = tensor_of(player)
            positions.masks[row, player].put(state.legal_actions(player), True)

    def _observation(self, tensors: np.ndarray, masks: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        tensors = tensors.reshape(*tensors.shape[:2], *self._tensor_shape)
        return {"player": {"observation": tensors, "action_mask": masks}}

    def _rewards_up_to(self, returns: np.ndarray) -> dict[str, np.ndarray]:
        """OpenSpiel's ``rewards()`` only covers the last move, which may be one of chance. Its returns cover all."""
        rewards = returns - self.returns
        self.returns[:] = returns
        return {"player": rewards}


class LiveGame(OpenSpielTask):
    """Holds an OpenSpiel state for each env."""

    def __init__(self, n_envs: int, name: str, game: "Game") -> None:
        super().__init__(n_envs, name, game)
        self._states = [game.new_initial_state() for _ in range(self.num_envs)]
        self._positions = Positions.blank(game, self.num_envs)

    def restart(self, copies: np.ndarray) -> None:
        self.returns[copies] = 0
        for env_index in copies.tolist():
            self._states[env_index] = self.game.new_initial_state()
            self._play_chance(env_index)
            while self._states[env_index].is_terminal():
                # Chance alone can end a game, as in blackjack, and such a game has no step to learn from.
                self._states[env_index] = self.game.new_initial_state()
                self._play_chance(env_index)

    def acting(self) -> dict[str, np.ndarray]:
        return {"player": np.asarray(self._positions.masks.any(axis=2))}

    def observe(self) -> dict[str, dict[str, np.ndarray]]:
        return self._observation(self._positions.tensors, self._positions.masks)

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        acting = self.acting()["player"]
        _refuse_illegal(actions["player"], self._positions.masks, acting)
        for env_index, moves in enumerate(np.where(acting, actions["player"], _NO_ACTION).tolist()):
            state = self._states[env_index]
            if state.is_simultaneous_node():
                state.apply_actions(moves)
            else:
                state.apply_action(moves[state.current_player()])
            self._play_chance(env_index)
        return self._rewards_up_to(self._positions.returns)

    def terminated(self) -> dict[str, np.ndarray]:
        return {"player": np.array([[state.is_terminal()] for state in self._states])}

    def state_of(self, copy: int) -> "State":
        return self._states[copy].clone()

    def _play_chance(self, env_index: int) -> None:
        state = self._states[env_index]
        while state.is_chance_node():
            state.apply_action(_pick(state.chance_outcomes(), self.rng.random()))
        self._write(state, self._positions, env_index)

    def _save_episodes(self) -> dict[str, Any] | None:
        saved = super()._save_episodes()
        if saved is None or _draws_its_own_chance(self.game):
            return None
        return saved | {"histories": [state.history() for state in self._states]}

    def _restore_episodes(self, saved: Mapping[str, Any]) -> bool:
        if not super()._restore_episodes(saved):
            return False
        # The moves are played again, because OpenSpiel's own way to read a saved state may unpickle it.
        for env_index, history in enumerate(saved["histories"]):
            state = self.game.new_initial_state()
            moves = iter(history)
            for move in moves:
                if state.is_simultaneous_node():
                    state.apply_actions([move, *(next(moves) for _ in range(self.game.num_players() - 1))])
                else:
                    state.apply_action(move)
            self._states[env_index] = state
            self._write(state, self._positions, env_index)
        return True


class Tree(NamedTuple):
    """A whole game. The first axis of each array is the state's number, and the root is 0."""

    positions: Positions
    #: ``[states, players]``
    acting: np.ndarray
    is_chance: np.ndarray
    is_terminal: np.ndarray
    #: ``[states, actions]``: the state that each action of a player or of chance leads to.
    children: np.ndarray
    #: ``[states, actions]``: the probability that chance takes this action or an earlier one.
    cumulative_chances: np.ndarray


class TabulatedGame(OpenSpielTask):
    """A small game of turns. OpenSpiel is asked about each state once, and all envs then step by array look-ups.

    :param states: all of the game's states, the root first.
    """

    def __init__(self, n_envs: int, name: str, game: "Game", states: list["State"]) -> None:
        super().__init__(n_envs, name, game)
        self._states = tuple(states)
        self._tree = self._tabulate()
        #: The number of each env's state.
        self.nodes = np.zeros(self.num_envs, np.int64)

    def restart(self, copies: np.ndarray) -> None:
        self.returns[copies] = 0
        while len(copies):
            self.nodes[copies] = 0
            self._play_chance(copies)
            # Chance alone can end a game, and such a game has no step to learn from.
            copies = copies[self._tree.is_terminal[self.nodes[copies]]]

    def acting(self) -> dict[str, np.ndarray]:
        return {"player": self._tree.acting.take(self.nodes, axis=0)}

    def observe(self) -> dict[str, dict[str, np.ndarray]]:
        positions = self._tree.positions
        return self._observation(positions.tensors.take(self.nodes, axis=0), positions.masks.take(self.nodes, axis=0))

    def advance(self, actions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        acting = self.acting()["player"]
        _refuse_illegal(actions["player"], self._tree.positions.masks.take(self.nodes, axis=0), acting)
        self.nodes[:] = self._tree.children[self.nodes, actions["player"][acting]]
        self._play_chance(np.arange(self.num_envs))
        return self._rewards_up_to(self._tree.positions.returns.take(self.nodes, axis=0))

    def terminated(self) -> dict[str, np.ndarray]:
        return {"player": self._tree.is_terminal[self.nodes, None]}

    def state_of(self, copy: int) -> "State":
        return self._states[self.nodes[copy]].clone()

    def _play_chance(self, env_indices: np.ndarray) -> None:
        tree = self._tree
        while True:
            env_indices = env_indices[tree.is_chance[self.nodes[env_indices]]]
            if not len(env_indices):
                return
            nodes = self.nodes[env_indices]
            outcomes = (self.rng.random((len(env_indices), 1)) < tree.cumulative_chances[nodes]).argmax(axis=1)
            self.nodes[env_indices] = tree.children[nodes, outcomes]

    def _tabulate(self) -> Tree:
        states = self._states
        numbers = {tuple(state.history()): number for number, state in enumerate(states)}
        positions = Positions.blank(self.game, len(states))
        n_actions = max(self.game.num_distinct_actions(), self.game.max_chance_outcomes())
        children = np.zeros((len(states), n_actions), np.int64)
        chances = np.zeros((len(states), n_actions))
        for history, number in numbers.items():
            state = states[number]
            if history:
                children[numbers[history[:-1]], history[-1]] = number
            if state.is_chance_node():
                for outcome, probability in state.chance_outcomes():
                    chances[number, outcome] = probability
            else:
                self._write(state, positions, number)
        is_chance = np.asarray(chances.any(axis=1))
        cumulative_chances = chances.cumsum(axis=1)
        # Rounding must not leave a draw above the last outcome.
        cumulative_chances[is_chance] /= cumulative_chances[is_chance, -1:]
        is_terminal = np.array([state.is_terminal() for state in states])
        acting = np.asarray(positions.masks.any(axis=2))
        return Tree(positions, acting, is_chance, is_terminal, children, cumulative_chances)


def _tensor_shape(game: "Game") -> tuple[int, ...]:
    if game.get_type().provides_information_state_tensor:
        return tuple(game.information_state_tensor_shape())
    return tuple(game.observation_tensor_shape())


def _draws_its_own_chance(game: "Game") -> bool:
    """A few games keep a random generator inside, and do not list the outcomes of chance."""
    return bool(game.get_type().chance_mode.name == "SAMPLED_STOCHASTIC")


def _all_states(game: "Game") -> list["State"] | None:
    """Every state of a game of turns, the root first. None if they are too many for tables."""
    entries_per_state = game.num_players() * (np.prod(_tensor_shape(game)) + game.num_distinct_actions())
    most_states = min(_MOST_STATES, _MOST_TABLE_ENTRIES // (entries_per_state + game.max_chance_outcomes()))
    states = [game.new_initial_state()]
    for state in states:  # The list grows as it is read.
        actions = state.legal_actions()
        if len(states) + len(actions) > most_states:
            return None
        states += [state.child(action) for action in actions]
    return states


def _pick(outcomes: list[tuple[int, float]], draw: float) -> int:
    """The outcome that a uniform draw from [0, 1) stands for. ``rng.choice`` takes many times as long."""
    for outcome, probability in outcomes:
        draw -= probability
        if draw < 0:
            return outcome
    return outcomes[-1][0]


def _refuse_illegal(actions: np.ndarray, masks: np.ndarray, acting: np.ndarray) -> None:
    """OpenSpiel does not check moves, and may crash on a forbidden one."""
    env_indices, players = np.nonzero(acting)
    moves = actions[env_indices, players]
    n_actions = masks.shape[-1]
    is_legal = (moves >= 0) & (moves < n_actions) & masks[env_indices, players, moves % n_actions]
    if not is_legal.all():
        first = is_legal.argmin()
        allowed = np.flatnonzero(masks[env_indices[first], players[first]]).tolist()
        raise ValueError(
            f"Agent 'player_{players[first]}' took the action {moves[first]} in env {env_indices[first]}, where its "
            f"action mask only allows {allowed}. Choose among the allowed actions."
        )
