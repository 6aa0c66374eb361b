"""Train 500 agents with one shared policy to set a classifier's learning rates, and race them against SGD and Adam."""

import argparse
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise

from sb3_marl import MADDPG, make_vec_env
from sb3_marl.tasks.learning_rates import LearningRates

N_STEPS = 100
#: Rates are chosen on the first set of initialisations, and everything is scored on the second.
TUNING_SEED = 1_000
SCORING_SEED = 2_000


class CommonNoise(ActionNoise):
    """Noise that is the same for all agents, because each gets a copy of this object, generator included.

    Independent noise would cancel out over 500 agents, and the critic would never see what a rate does to the loss.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def __call__(self) -> np.ndarray:
        return self.rng.normal(0, 0.3, 1)


def train(n_steps: int, seed: int) -> MADDPG:
    model = MADDPG(
        "MlpPolicy",
        make_vec_env("batched/learning_rates", 2),
        learning_rate=3e-3,
        actor_learning_rate=3e-4,
        policy_groups="shared",
        policy_kwargs={"pooled_critic": True, "net_arch": [32, 32]},
        action_noise=CommonNoise(seed),
        buffer_size=5000,
        batch_size=16,  # Each joint step holds a sample from every agent.
        gamma=0.8,
        preactivation_penalty=1e-3,
        learning_starts=20,
        gradient_steps=1,
        seed=seed,
    )
    return model.learn(n_steps)


def start(n_runs: int, seed: int) -> tuple[LearningRates, dict]:
    task = LearningRates(n_runs, max_cycles=N_STEPS + 1)
    task.seed(seed)
    return task, task.reset()


def run_team(model: MADDPG, n_runs: int) -> np.ndarray:
    task, observation = start(n_runs, SCORING_SEED)
    diverged = np.zeros(n_runs, bool)
    for _ in range(N_STEPS):
        actions, _ = model.predict(observation, deterministic=True)
        observation, _, dones, _ = task.step(actions)
        diverged |= dones
    return np.where(diverged, np.inf, task.loss_on_all_images(task.parameters))


def run_optimizer(optimizer_class: Callable, rate: float, n_runs: int, seed: int) -> np.ndarray:
    task, _ = start(n_runs, seed)
    # The tensor shares its memory with the task's array, so the optimiser's steps change the task.
    parameters = th.from_numpy(task.parameters)
    optimizer = optimizer_class([parameters], lr=rate)
    for _ in range(N_STEPS):
        _, gradient = task.on_a_batch(task.parameters)
        parameters.grad = th.from_numpy(gradient)
        optimizer.step()
    return task.loss_on_all_images(task.parameters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="steps to train the team for")
    parser.add_argument("--runs", type=int, default=20, help="initialisations to score on")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    th.set_num_threads(1)

    losses = {"learned": run_team(train(args.steps, args.seed), args.runs)}
    for optimizer in (th.optim.SGD, th.optim.Adam):
        rates = np.logspace(-2, 2, 17)
        best = min(rates, key=lambda rate: run_optimizer(optimizer, rate, min(args.runs, 4), TUNING_SEED).mean())
        losses[f"{optimizer.__name__} at {best:.2g}"] = run_optimizer(optimizer, best, args.runs, SCORING_SEED)

    print(f"Loss on all images after {N_STEPS} steps, from {args.runs} unseen initialisations:")
    for name, values in losses.items():
        print(f"  {name:<14}{values.mean():.3f} (from {values.min():.3f} to {values.max():.3f})")
    print(f"The winner is {min(losses, key=lambda name: losses[name].mean())}.")


if __name__ == "__main__":
    main()
