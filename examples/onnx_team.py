"""Play mpe2's spread on onnxruntime, without torch and without sb3_marl. First export the three agents:

for agent in agent_0 agent_1 agent_2; do sb3-marl export --zoo --env simple_spread --agent $agent; done
"""

import argparse
from pathlib import Path

import onnxruntime
from mpe2 import simple_spread_v4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=".", help="where the .onnx files are")
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()

    env = simple_spread_v4.parallel_env(continuous_actions=True)
    actors = {agent: onnxruntime.InferenceSession(args.folder / f"{agent}.onnx") for agent in env.possible_agents}
    total = 0.0
    for seed in range(args.episodes):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            actions = {}
            for agent in env.agents:
                (batch,) = actors[agent].run(["action"], {"observation": observations[agent][None]})
                actions[agent] = batch[0]
            observations, rewards, *_ = env.step(actions)
            total += sum(rewards.values()) / len(rewards)
    print(f"Return per agent over {args.episodes} episodes: {total / args.episodes:.2f}")


if __name__ == "__main__":
    main()
