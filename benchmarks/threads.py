"""Times ``learn`` and ``predict`` with torch's default threads, on an idle machine and with one core busy.

Every timing runs in a new process, and the sides take turns. A ratio is the median over the turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def readme_snippet() -> None:
    from mpe2 import simple_spread_v4

    from sb3_marl import MADDPG

    env = simple_spread_v4.parallel_env(continuous_actions=True)
    model = MADDPG("MlpPolicy", env, seed=0, device="cpu")
    started = time.perf_counter()
    model.learn(5000)
    observations, _ = env.reset()
    for _ in range(1000):
        model.predict(observations, deterministic=True)
    print(time.perf_counter() - started)


def cnn() -> None:
    from gymnasium import spaces

    from sb3_marl import MAPPO
    from tests.games import Game, team

    picture = np.zeros((84, 84, 3), np.uint8)
    agents = team("a", "b", observed=spaces.Box(0, 255, picture.shape, np.uint8))
    model = MAPPO("CnnPolicy", Game(agents, observe=lambda game, agent: picture), n_steps=256, seed=0, device="cpu")
    started = time.perf_counter()
    model.learn(512)
    print(time.perf_counter() - started)


WORK = {"snippet": readme_snippet, "cnn": cnn}


def seconds(work: str, n_threads: int | None) -> float:
    """:param n_threads: None leaves the choice to sb3_marl."""
    variables = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    if n_threads is not None:
        variables["OMP_NUM_THREADS"] = str(n_threads)
    command = [sys.executable, "-m", "benchmarks.threads", "--time", work]
    return float(subprocess.check_output(command, env=variables, text=True).split()[-1])


@contextmanager
def one_core_busy() -> Iterator[None]:
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        spinner.kill()
        spinner.wait()


def compare(title: str, work: str, n_threads: int, n_turns: int) -> None:
    ratios = [seconds(work, None) / seconds(work, n_threads) for _ in range(n_turns)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {statistics.median(ratios):.2f} times the time with {n_threads} thread(s) ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--time", choices=WORK, help="print the seconds of one piece of work in this process")
    args = parser.parse_args()
    if args.time:
        WORK[args.time]()
        return
    compare("The README's snippet, idle machine", "snippet", 1, args.turns)
    with one_core_busy():
        compare("The README's snippet, one core busy", "snippet", 1, args.turns)
    compare("A CNN, idle machine", "cnn", os.cpu_count() or 1, args.turns)


if __name__ == "__main__":
    main()
