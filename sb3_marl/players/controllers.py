"""The former names, until the commands import ``lineup``."""

from sb3_marl.players.lineup import RANDOM, players_for
from sb3_marl.players.lineup import make_players as make_controllers
from sb3_marl.players.player import Pool
from sb3_marl.players.policies import sampling_from

__all__ = ["RANDOM", "Controller", "make_controllers", "sampling_from"]


def Controller(policy, roster, agents, deterministic, n_envs):
    pool = Pool({0: players_for(policy, roster, agents, deterministic, n_envs)}, n_envs)
    pool.in_charge[:] = 0
    return pool
