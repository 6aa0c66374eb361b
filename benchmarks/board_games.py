"""Exact or standard measures of a player of tic-tac-toe, connect four and poker."""

from typing import Any

import numpy as np
import pyspiel
import torch as th
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability as spiel_exploitability

from sb3_marl.networks.heads import distributions_of


def action_probabilities(league: Any, observations: dict[str, np.ndarray]) -> np.ndarray:
    """``[batch, actions]``: what ``predict`` samples from, for a league of PPO."""
    policy = league.model_for("player_0")[0].policy
    tensors = policy.normalized(policy.tensors(policy.roster.pack({"player_0": observations})[0]))
    with th.no_grad():
        (distribution,) = distributions_of(policy.roster, policy.actor(tensors), tensors)
    return distribution.log_probabilities[0].double().exp().T.numpy()


def exploitability(league: Any, game_name: str) -> float:
    """By OpenSpiel's own function: NashConv / 2 of the sampled policy."""
    game = pyspiel.load_game(game_name)
    table = spiel_policy.TabularPolicy(game)
    observations = {
        "observation": np.array([state.information_state_tensor() for state in table.states], np.float32),
        "action_mask": table.legal_actions_mask.astype(np.int8),
    }
    probabilities = action_probabilities(league, observations)
    table.action_probability_array[:] = probabilities / probabilities.sum(axis=1, keepdims=True)
    return float(spiel_exploitability.exploitability(game, table))


_LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


def losing_lines(player: Any) -> int:
    """How many ways of playing tic-tac-toe beat the greedy policy, over both seats. All are searched."""
    n_lost = 0
    for seat, agent in enumerate(player.agents):
        boards = np.zeros((1, 9), np.int8)  # 1 is the policy's mark, and -1 the searcher's.
        for move in range(9):
            if not len(boards):
                break
            if move % 2 == seat:
                planes = np.stack([boards == 1, boards == -1], axis=-1).reshape(-1, 3, 3, 2).astype(np.int8)
                observation = {"observation": planes, "action_mask": (boards == 0).astype(np.int8)}
                cells = player.predict({agent: observation}, deterministic=True)[0][agent]
                boards[np.arange(len(boards)), cells] = 1
            else:
                parents, cells = np.nonzero(boards == 0)
                boards = boards[parents]
                boards[np.arange(len(boards)), cells] = -1
            sums = boards[:, _LINES].sum(axis=2)
            n_lost += int((sums == -3).any(axis=1).sum())
            boards = boards[(np.abs(sums) < 3).all(axis=1)]
    return n_lost


def points_against_search(player: Any, n_simulations: int, n_games: int = 200, first_seed: int = 0) -> float:
    """The greedy policy's share of the points in connect four against OpenSpiel's tree search, in both seats."""
    game = pyspiel.load_game("connect_four")
    points = 0.0
    for number in range(n_games):
        seat = number % 2
        seed = first_seed + number
        evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
        search = pyspiel.MCTSBot(game, evaluator, 2.0, n_simulations, 1000, True, seed, False)
        state = game.new_initial_state()
        planes = np.zeros((6, 7, 2), np.int8)  # The policy's discs and the search's. Row 0 is the top.
        while not state.is_terminal():
            is_ours = state.current_player() == seat
            if is_ours:
                agent = player.agents[seat]
                observation = {"observation": planes, "action_mask": np.array(state.legal_actions_mask(), np.int8)}
                column = int(player.predict({agent: observation}, deterministic=True)[0][agent])
            else:
                column = search.step(state)
            planes[5 - planes[:, column].sum(), column, 0 if is_ours else 1] = 1
            state.apply_action(column)
        points += (state.returns()[seat] + 1) / 2
    return points / n_games
