"""Play mpe2's spread with an exported team, without torch. First export it:

sb3-marl export --zoo --env simple_spread --team
"""

import argparse

from mpe2 import simple_spread_v4

# Where sb3_marl is not installed, the folder's own copy serves: from team.runtime import load
from sb3_marl.runtime import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", default="team", help="what the export wrote")
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()

    team = load(args.folder)
    env = simple_spread_v4.parallel_env(continuous_actions=True)
    total = 0.0
    for seed in range(args.episodes):
        observations, _ = env.reset(seed=seed)
        state = None
        while env.agents:
            actions, state = team.predict(observations, state, deterministic=True)
            observations, rewards, *_ = env.step(actions)
            total += sum(rewards.values()) / len(rewards)
    print(f"Return per agent over {args.episodes} episodes: {total / args.episodes:.2f}")


if __name__ == "__main__":
    main()
