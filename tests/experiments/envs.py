"""Envs that worker processes build by name."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.games import UNIT, Game, noise, team

#: What ``sticking`` has built in this process.
games = []


def hunt(fault=None):
    """Two hunters are rewarded for their own actions, and the prey for its distance from the first."""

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


def sticking(trainer, folder, at_step, only_in_evaluation=False, number=signal.SIGTERM):
    """Starts a simulator, and blocks as native code does. The simulator then signals the process ``trainer``.

    The ids of its process and the simulator's are left in ``folder``.
    """

    def pay(game, agent):
        is_evaluating = game is not games[0]
        if len(game.history) == at_step and is_evaluating == only_in_evaluation:
            script = f"import os, time; time.sleep(0.2); os.kill({trainer}, {int(number)}); time.sleep(120)"
            simulator = subprocess.Popen([sys.executable, "-S", "-c", script])
            Path(folder, "processes").write_text(f"{os.getpid()} {simulator.pid}")
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            time.sleep(120)
        return 1.0

    games.append(Game(pay=pay))
    return games[-1]


def signal_once(marker, number):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), number)


def alone():
    """Stands for a simulator that allows one copy per process."""
    if games:
        raise RuntimeError("this process has a copy already")
    games.append(Game())
    return games[-1]
