"""``sb3-marl play``"""

import argparse
import secrets
import textwrap
from collections.abc import Mapping
from contextlib import closing

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.cli.arguments import add_compute_flags, count, optional_count
from sb3_marl.cli.models import Saved, add_model_flags, find_model
from sb3_marl.cli.views import View, view_of
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.players.lineup import players_for
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster
from sb3_marl.training.collector import Collector, Learner
from sb3_marl.utils.seeds import sampling_from
from sb3_marl.utils.text import printable, shortened
from sb3_marl.utils.validation import listing

_ORDINALS = ("first", "second")
_QUIT_WORDS = ("q", "quit", "exit")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, default_algo="league")
    parser.add_argument("--seat", default="first", help="your agent: first, second or its id (default: first)")
    parser.add_argument("--episodes", type=count, default=1, help="games to play (default: 1)")
    parser.add_argument("--seed", type=optional_count, help="makes the deals and the opponent repeat")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--stochastic", action="store_true", help="the opponent samples its moves")
    choice.add_argument("--deterministic", action="store_true", help="it takes its likeliest (default on open boards)")
    add_compute_flags(parser, "cpu")


def main(args: argparse.Namespace) -> int:
    if not (args.model or args.env):
        raise ValueError("Name a game, such as --env connect_four, or a run's folder.")
    saved = find_model(args)
    with closing(_make_env(saved)) as env:
        roster = roster_of(env)
        person = _find_agent(roster, args.seat)
        view = view_of(env, person)
        # Where something is hidden, a player that always takes its likeliest move is easy to read.
        deterministic = args.deterministic or (view.is_public and not args.stochastic)
        others = [agent for agent in roster.agents if agent != person]
        opponents = players_for(saved.load(env), roster, others, deterministic, n_envs=1)
        driver = EnvDriver(env)
        driver.report_waiting(any(player.policy.hears_others for player in opponents))
        collector = Collector([_Person(roster, view), *opponents, _Announcer(roster, view)], driver)

        print(f"You are {printable(person)}. Type a move and Enter, or q to quit.")
        seed = secrets.randbelow(2**31) if args.seed is None else args.seed
        env.seed(seed)
        collector.reset()
        view.start()
        results = []
        try:
            with sampling_from(seed):
                for _ in range(args.episodes):
                    results.append(_play_game(collector, roster, view))
        except EOFError:
            print("\nThe game is left unfinished.")
        except KeyboardInterrupt:
            print()
            raise
    if len(results) > 1:
        print(f"Your return over {len(results)} games: {sum(results):g}")
    return 0


def _play_game(collector: Collector, roster: Roster, view: View) -> float:
    """Play until the episode ends, tell the result, and return the person's return."""
    returns = np.zeros(len(roster))
    while True:
        step = collector.step().step
        returns += step.rewards[0]
        if step.dones[0]:
            break
    print(f"\n{view.final_position(roster.unpack(step.outcome, view.person, 0))}")
    own = returns[roster.index[view.person]]
    best_other = np.delete(returns, roster.index[view.person]).max()
    if own != best_other:
        verdict = "You win." if own > best_other else "You lose."
    else:  # Equal returns other than 0 are a team's score, as in Hanabi.
        verdict = "It is a draw." if own == 0 else "The game is over."
    print(f"{verdict} Your return is {own:g}.")
    return float(own)


class _Person(Learner):
    """Asks the terminal for the person's moves."""

    def __init__(self, roster: Roster, view: View) -> None:
        self._roster = roster
        self._view = view

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        roster = self._roster
        person = self._view.person
        if not observation[ACTING][0, roster.index[person]]:
            return
        block, index_in_block = roster.locate(person)
        assert block.mask_key is not None  # The person's actions are Discrete.
        mask = observation[block.mask_key][0, index_in_block]
        legal = block.action.unpack(np.flatnonzero(mask)[:, None]).tolist()
        print(f"\n{self._view.position(roster.unpack(observation, person, 0))}")
        action = _ask({action: self._view.move_name(person, action) for action in legal})
        actions[0, roster.columns_of(person)] = block.action.pack(action)


class _Announcer(Learner):
    """Tells the others' moves, in a game that hides nothing. It comes last among the learners, when all have chosen."""

    def __init__(self, roster: Roster, view: View) -> None:
        self._roster = roster
        self._view = view

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        if not self._view.is_public:
            return
        chosen = self._roster.split_actions(actions[0])
        for agent, index in self._roster.index.items():
            if agent != self._view.person and observation[ACTING][0, index]:
                print(f"{printable(agent)} plays {self._view.move_name(agent, chosen[index]) or chosen[index]}.")


def _ask(names: Mapping[int, str]) -> int:
    """Read lines until one is the number or the name of a legal move.

    :param names: for each legal move, its name, which may be empty.
    """
    by_text = {name.strip().lower(): action for action, name in names.items() if name.strip() and not name.isdigit()}
    by_text |= {str(action): action for action in names}
    choices = ", ".join(f"{action}={name}" if name else str(action) for action, name in names.items())
    menu = textwrap.fill(f"Legal moves: {choices}", 100)
    print(menu)
    while True:
        text = input("Your move: ").strip()
        if text.lower() in by_text:
            return by_text[text.lower()]
        if text.lower() in _QUIT_WORDS:
            raise EOFError
        print(f"{shortened(repr(text), 40)} is not a legal move.\n{menu}")


def _make_env(saved: Saved) -> VecEnv:
    """One env, which renders as text if it can."""
    env = saved.make_env()
    if env.render_mode == "ansi" or "ansi" not in env.unwrapped.metadata.get("render_modes", ()):
        return env
    env.close()
    return saved.make_env(render_mode="ansi")


def _find_agent(roster: Roster, text: str) -> AgentID:
    if len(roster) == 1:
        raise ValueError("This env has one agent, so there is nobody to play against. To watch a model, use enjoy.")
    agents = dict(zip(_ORDINALS, roster.agent_spaces, strict=False)) | {str(agent): agent for agent in roster.agents}
    if text not in agents:
        raise ValueError(f"--seat cannot be {text!r}. Choose from {listing(agents)}.")
    _, action_space = roster.agent_spaces[agents[text]]
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"A person can only type Discrete actions, and {agents[text]!r} has {action_space}.")
    return agents[text]
