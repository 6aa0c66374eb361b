"""Trains each family on a small game whose rewards, observations and state are scaled from 1e-9 to 1e9.

It prints the share of right answers for each seed. A random team gets a third.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl import GASIL, IDQN, MADDPG, MAPPO, MASAC, QMIX
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.evaluation.evaluate import evaluate_agents
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from sb3_marl.tasks import BatchedTask, Role

SCALES = (1e-9, 1e-5, 1.0, 1e5, 1e9)
N_AGENTS = 2
N_ENVS = 16
EPISODE_LENGTH = 4
N_STEPS = 4096
#: The readings vary by a thousandth of this.
OFFSET = 1000.0


class Largest(BatchedTask):
    """Each agent sees three readings and a constant, and names the largest reading. The team shares its pay."""

    def __init__(self, n_envs: int, scale: float) -> None:
        observed = spaces.Dict(readings=spaces.Box(-np.inf, np.inf, (3, 1)), own=spaces.Box(-np.inf, np.inf, (1,)))
        # The entity policy picks one of a set if the action is named after it.
        action = spaces.Dict(pick_readings=spaces.Discrete(3))
        super().__init__(n_envs, {"agent": Role(N_AGENTS, observed, action)}, EPISODE_LENGTH, state_size=3 * N_AGENTS)
        self.scale = scale
        self.readings = np.zeros((n_envs, N_AGENTS, 3))

    def restart(self, copies: np.ndarray) -> None:
        self.readings[copies] = self.scale * (OFFSET + self.rng.normal(size=(len(copies), N_AGENTS, 3)))

    def observe(self) -> dict[str, Any]:
        constant = np.full((self.num_envs, N_AGENTS, 1), 0.3 * self.scale)
        return {"agent": {"readings": self.readings[..., None], "own": constant}}

    def state(self) -> np.ndarray:
        return self.readings.reshape(self.num_envs, -1)

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        right = actions["agent"]["pick_readings"] == self.readings.argmax(axis=2)
        self.restart(np.arange(self.num_envs))
        return {"agent": self.scale * right.mean(axis=1, keepdims=True)}


def expert(observations: Mapping[str, Any]) -> dict[str, Any]:
    return {agent: {"pick_readings": int(obs["readings"].argmax())} for agent, obs in observations.items()}


def build(algorithm: Any, env: Any, seed: int, policy: str = "MlpPolicy", **settings: Any) -> Any:
    if algorithm is MAPPO:
        settings |= {"n_steps": 16, "batch_size": 64}
    else:
        settings |= {"learning_starts": 256, "buffer_size": N_STEPS, "batch_size": 128, "gradient_steps": 2}
    return algorithm(policy, env, gamma=0.5, seed=seed, device="cpu", **settings)


def reinforce(algorithm: Any, scale: float, seed: int, **settings: Any) -> Any:
    return build(algorithm, Largest(N_ENVS, scale), seed, **settings).learn(N_STEPS)


def clone(scale: float, seed: int) -> Any:
    demonstrations = record_demonstrations(expert, Largest(N_ENVS, scale), 128, seed=seed)
    return behavior_cloning(build(MAPPO, Largest(N_ENVS, scale), seed), demonstrations, gradient_steps=200)


def gail(scale: float, seed: int) -> Any:
    demonstrations = record_demonstrations(expert, Largest(N_ENVS, scale), 128, seed=seed)
    settings = {"discriminators": "whole", "reward": "logit", "steps_per_update": 16}
    settings |= {"cloning_steps": 0, "cloning_weight": 0}  # Only the discriminators teach.
    env = GAILRewardWrapper(Largest(N_ENVS, scale), demonstrations, seed=seed, device="cpu", **settings)
    return build(MAPPO, env, seed).learn(N_STEPS)


LEARNERS: dict[str, Callable[[float, int], Any]] = {
    "maddpg": partial(reinforce, MADDPG, critic_scope="state"),
    "masac": partial(reinforce, MASAC),
    "mappo": partial(reinforce, MAPPO, critic_scope="state"),
    "qmix": partial(reinforce, QMIX),
    "idqn-prioritized": partial(reinforce, IDQN, replay_buffer_class=PrioritizedReplayBuffer),
    "gasil": partial(reinforce, GASIL, ramp_episodes=200),
    "mappo-entities": partial(reinforce, MAPPO, policy="EntityPolicy"),
    "cloning": clone,
    "gail": gail,
}


def percent_right(model: Any, scale: float) -> float:
    evaluation = evaluate_agents(model, Largest(50, scale), 250, seed=10_000)
    return 100 * float(evaluation.returns["agent_0"].mean()) / (EPISODE_LENGTH * scale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", nargs="+", choices=list(LEARNERS), default=list(LEARNERS))
    parser.add_argument("--scales", type=float, nargs="+", default=SCALES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    print("| Learner |", " | ".join(f"{scale:g}" for scale in args.scales), "|")
    for name in args.learners:
        cells = []
        for scale in args.scales:
            scores = [percent_right(LEARNERS[name](scale, seed), scale) for seed in args.seeds]
            cells.append(", ".join(f"{score:.0f}" for score in scores))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
