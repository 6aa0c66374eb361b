"""Train a team on the batched spread task, then score and film it on the real mpe2."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from mpe2 import simple_spread_v4

from sb3_marl import evaluate_agents, load
from sb3_marl.cli import main as sb3_marl


def run(*arguments: str) -> None:
    """Do what typing ``sb3-marl`` with these arguments does in a shell, and stop if it fails."""
    status = sb3_marl(list(arguments))
    if status != 0:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="logs/demo", help="where the run and the GIF go")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to score each team on")
    parser.add_argument("--steps", default="-1", help="steps to train for (default: the tuned number)")
    args = parser.parse_args()

    started = time.process_time()
    flags = ["--algo", "maddpg", "--env", "batched/simple_spread", "--seed", "0", "-n", args.steps]
    run("train", *flags, "-f", args.folder)
    seconds = time.process_time() - started
    path = max(Path(args.folder).glob("maddpg/*/batched-simple_spread.zip"), key=lambda file: file.stat().st_mtime)

    env = simple_spread_v4.parallel_env(continuous_actions=True)
    rng = np.random.default_rng(0)
    teams = {
        "random": lambda observations: {agent: rng.random(5) for agent in observations},
        "do nothing": lambda observations: {agent: np.zeros(5) for agent in observations},
        f"MADDPG ({seconds:.0f} s of CPU)": load(path),
    }
    print(f"\nReturn per agent on mpe2's simple_spread_v4, over {args.episodes} episodes:")
    for name, team in teams.items():
        result = evaluate_agents(team, env, args.episodes, seed=10_000)
        print(f"  {name:<24}{result.mean:7.1f}", flush=True)

    print("\nFilming it on mpe2:")
    film = ["--episodes", str(min(args.episodes, 4)), "--gif", f"{args.folder}/spread.gif"]
    run("enjoy", str(path), "--env", "mpe/simple_spread-v4", *film)


if __name__ == "__main__":
    main()
