"""Envs that worker processes build by name."""

import os
import signal
from pathlib import Path

from tests.games import UNIT, Game, noise, team


def hunt(fault=None):
    """Two hunters are paid for their own actions, and the prey for its distance from the first."""

    def pay(game, agent):
        if fault == "raises":
            raise RuntimeError("the env broke")
        if fault == "crashes":
            os._exit(3)
        if len(game.history) == 30 and (marker := os.environ.get("SIGNAL_ONCE")):
            signal_once(Path(marker), getattr(signal, os.environ["SIGNAL_NAME"]))
        own, first = game.actions[agent][0], game.actions["hunter_0"][0]
        return abs(own - first) if agent == "prey_0" else own + game.rng.random()

    return Game(team("hunter_0", "hunter_1", "prey_0", observed=UNIT), observe=noise, pay=pay)


def signal_once(marker, number):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), number)
