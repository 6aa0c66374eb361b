"""What the person who plays one agent of a game is shown, as text."""

import re
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.openspiel import OpenSpielTask
from sb3_marl.spaces.layouts import MASK_KEY
from sb3_marl.spaces.roster import AgentID
from sb3_marl.tasks.board_games import InARow

_PLANE_MARKS = np.array([".", "X", "O"])
#: Leduc's six cards, and its three actions, by OpenSpiel's numbers.
_LEDUC_CARDS = ("jack", "jack", "queen", "queen", "king", "king")
_LEDUC_ACTIONS = ("fold", "call", "raise")


class View:
    """Shows the person's own observation, which any env has. Subclasses ask the env for something better."""

    #: Whether every player sees the whole game, so that the others' moves may be told.
    is_public = False

    def __init__(self, person: AgentID) -> None:
        self.person = person

    def position(self, observation: object) -> str:
        """What the person sees now."""
        return _as_text(observation)

    def final_position(self, observation: object) -> str:
        """What the person saw when the last game ended."""
        return _as_text(observation)

    def move_name(self, agent: AgentID, action: int) -> str:
        """What the game calls a move that ``agent`` can make now. It may be empty."""
        return ""

    def start(self) -> None:
        """Called after the env's first reset."""


class _EnvView(View):
    """Text that the env itself gives.

    A ``VecEnv`` starts the next episode in the step that ends one. So this wraps the method that does so,
    to keep the last position.
    """

    def __init__(self, person: AgentID, describe: Callable[[], str], env: object, restart_method: str) -> None:
        super().__init__(person)
        self._describe = describe
        self._final = ""
        self._has_started = False
        restart = getattr(env, restart_method)

        def keep_and_restart(*args: object, **kwargs: object) -> object:
            if self._has_started:
                self._final = describe()
            return restart(*args, **kwargs)

        setattr(env, restart_method, keep_and_restart)

    def position(self, observation: object) -> str:
        return self._describe()

    def final_position(self, observation: object) -> str:
        return self._final

    def start(self) -> None:
        self._has_started = True


class _OpenSpielView(_EnvView):
    """In a game with hidden information, it shows OpenSpiel's text for what this player knows, and never the state."""

    def __init__(self, person: AgentID, task: OpenSpielTask) -> None:
        super().__init__(person, self._known_to_person, task, "restart")
        self._task = task
        self._numbers = roster_of(task).index
        self._game_type = task.game.get_type()
        self.is_public = self._game_type.information.name == "PERFECT_INFORMATION"

    def move_name(self, agent: AgentID, action: int) -> str:
        return str(self._task.state_of(0).action_to_string(self._numbers[agent], action))

    def _known_to_person(self) -> str:
        state = self._task.state_of(0)
        number = self._numbers[self.person]
        if self.is_public:
            return str(state).rstrip()
        if self._game_type.provides_information_state_string:
            return str(state.information_state_string(number)).rstrip()
        if self._game_type.provides_observation_string:
            return str(state.observation_string(number)).rstrip()
        return _as_text(np.array(state.observation_tensor(number)))


class _LeducView(_OpenSpielView):
    """Puts OpenSpiel's ``[Private: 3][Round 1][Pot: 2]...`` in words, for the usual game of two players."""

    def _known_to_person(self) -> str:
        state = self._task.state_of(0)
        number = self._numbers[self.person]
        known = self._fields(number)
        lines = [f"Your card: {_LEDUC_CARDS[int(known['Private'])]}"]
        if "Public" in known:
            lines.append(f"Public card: {_LEDUC_CARDS[int(known['Public'])]}")
        has_folded = False
        for round_number in (1, 2):
            moves = [_LEDUC_ACTIONS[int(action)] for action in known[f"Round{round_number}"].split()]
            has_folded |= "fold" in moves
            if moves:
                # The first player opens each round.
                told = [f"{'you' if turn % 2 == number else 'they'} {move}" for turn, move in enumerate(moves)]
                lines.append(f"Round {round_number}: {', '.join(told)}")
        if not state.is_terminal():
            lines.append(f"Pot: {known['Pot']}")
        elif not has_folded:
            lines.append(f"Their card: {_LEDUC_CARDS[int(self._fields(1 - number)['Private'])]}")
        return "\n".join(lines)

    def _fields(self, number: int) -> dict[str, str]:
        return dict(re.findall(r"\[(\w+): ?([^]]*)]", self._task.state_of(0).information_state_string(number)))


def view_of(env: VecEnv, person: AgentID) -> View:
    """The best view that this ``VecEnv`` of one env allows."""
    task = env.unwrapped
    if isinstance(task, OpenSpielTask):
        parameters = task.game.get_parameters()
        is_usual_leduc = (
            task.game.get_type().short_name == "leduc_poker"
            and parameters["players"] == 2
            and not parameters.get("suit_isomorphism")
            and not parameters.get("starting_player")
        )
        return _LeducView(person, task) if is_usual_leduc else _OpenSpielView(person, task)
    if isinstance(task, BatchedTask) and type(task).describe is not BatchedTask.describe:
        view = _EnvView(person, lambda: task.describe(0), task, "restart")
        view.is_public = isinstance(task, InARow)
        return view
    if env.render_mode == "ansi":
        adapter = task.envs[0]  # type: ignore[attr-defined]
        return _EnvView(person, lambda: str(adapter.render()).rstrip(), adapter, "reset")
    return View(person)


def _as_text(observation: object) -> str:
    if isinstance(observation, dict):
        parts = {key: _as_text(value) for key, value in observation.items() if key != MASK_KEY}
        if len(parts) == 1:
            return next(iter(parts.values()))
        return "\n".join(f"{key}:\n{text}" for key, text in parts.items())
    if isinstance(observation, tuple):
        return "\n".join(_as_text(part) for part in observation)
    array = np.asarray(observation)
    is_board = array.ndim == 3 and array.shape[2] == 2 and np.isin(array, (0, 1)).all() and array.sum(axis=2).max() <= 1
    if is_board:  # PettingZoo's boards have a plane for the observer's marks, X, and one for the other's.
        marks = _PLANE_MARKS[array.astype(int) @ [1, 2]]
        return "\n".join(" ".join(row) for row in marks)
    return np.array2string(array, precision=3, suppress_small=True)
