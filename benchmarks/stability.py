"""Whether each family keeps a tiny game solved, for ten times the steps that it took to solve it.

Every run has the algorithm's defaults and 16 env copies. One command plays all three games:

python -m benchmarks.stability qmix-lstm

``qmix-spread`` follows QMIX's values on spread, where no reward is above 0.
"""

from functools import partial

import numpy as np

from benchmarks.runner import Result, main
from benchmarks.untuned.tasks import Task
from sb3_marl import IDQN, QMIX, make_vec_env
from sb3_marl.algorithms import find_algorithm
from sb3_marl.evaluation.conformance.games import CHOICE, LEVER, Matching, Recall, Survivor
from sb3_marl.evaluation.conformance.stability import Overtraining

#: Timesteps between scores, and before a run that has not solved its game is given up.
INTERVAL = 64
PATIENCE = 100_000


class HiddenRecall(Recall):
    """The signals only show at the first step, so the agents need an LSTM."""

    def observe(self) -> dict[str, np.ndarray]:
        return {"agent": np.stack([self.signals * (self.time == 0), self.time / self.LENGTH], axis=2)}


def overtrain(algo: str, policy: str, seed: int) -> Result:
    algorithm = find_algorithm(algo)
    games = {
        "matching": partial(Matching, CHOICE),
        "survivor": partial(Survivor, CHOICE if issubclass(algorithm, IDQN) else LEVER),
        "recall": partial(HiddenRecall if policy == "MlpLstmPolicy" else Recall, CHOICE),
    }
    result = {}
    for name, make_game in games.items():
        run = Overtraining(make_game(), INTERVAL, PATIENCE)
        algorithm(policy, make_game(), seed=seed, device="cpu").learn(10 * PATIENCE, run, log_interval=None)
        is_solved = run.solved_at is not None
        result[f"{name}: solved at"] = run.solved_at if is_solved else float("nan")
        result[f"{name}: lowest"] = run.lowest if is_solved else float("nan")
    return result


def qmix_on_spread(seed: int) -> Result:
    task = Task("mpe/simple_spread-v4", n_episodes=96)
    model = QMIX("MlpPolicy", make_vec_env(task.env, 8), seed=seed, device="cpu")
    mean_values = []
    while model.num_timesteps < 20_000:
        model.learn(200, log_interval=None, reset_num_timesteps=False)
        if model.updater.n_updates:
            mean_values.append(model.policy.to_reward_units(model.updater.metrics["q"]).mean().item())
    return {
        "score": task.score(model),
        "random": task.score("random"),
        "lowest mean Q": min(mean_values),
        "highest mean Q": max(mean_values),
    }


BENCHMARKS = {"qmix-spread": qmix_on_spread} | {
    algo + suffix: partial(overtrain, algo, policy)
    for algo in ("maddpg", "matd3", "masac", "mappo", "ippo", "happo", "idqn", "vdn", "qmix")
    for suffix, policy in (("", "MlpPolicy"), ("-lstm", "MlpLstmPolicy"))
}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, n_seeds=5)
