"""Teams on Graph observations: ``python -m benchmarks.graphs roadworks`` or ``cost``, with ``[--seeds 0 1 2]``."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.runner import Result, main
from examples.roadworks import Roadworks, most_valuable, most_valuable_per_clash
from sb3_marl import MAPPO, evaluate_agents, make_vec_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

N_STEPS = 20_480
N_EPISODES = 300
SIZES = {"6 to 10 jobs": (6, 10), "40 jobs": (40, 40)}
RULES = {"random": "random", "most valuable": most_valuable, "per clash": most_valuable_per_clash}


def returns(team: Any, jobs: tuple[int, int]) -> np.ndarray:
    env = make_vec_env(partial(Roadworks, jobs), 50)
    return evaluate_agents(team, env, N_EPISODES, seed=FIRST_SCORING_SEED).returns["crew_0"]


def roadworks(seed: int) -> Result:
    """A team that has met 10 jobs at most, beside the rules on the same episodes. Returns are in thousands of euros."""
    model = MAPPO("EntityPolicy", make_vec_env(Roadworks, 32), policy_groups="shared", seed=seed, device="cpu")
    started = time.process_time()
    model.learn(N_STEPS, log_interval=None)
    result = {"seconds of training": time.process_time() - started}
    for size, jobs in SIZES.items():
        scores = {name: returns(team, jobs) / 1000 for name, team in {"team": model, **RULES}.items()}
        result |= {f"{size}: {name}": own.mean() for name, own in scores.items()}
        leads = scores["team"] - scores["per clash"]
        result[f"{size}: lead over per clash"] = leads.mean()
        result[f"{size}: its standard error"] = leads.std(ddof=1) / np.sqrt(N_EPISODES)
    return result


class UnstatedRoadworks(Roadworks):
    """No action picks a job, so the graph is padded to the default size."""

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Dict(book_any=super().action_space(agent)["book_jobs"])


def seconds_per_pass(make_env: Callable[[], Roadworks], seed: int, n_graphs: int = 250) -> float:
    """The actors' forward and backward pass on a batch of first observations, as the least of several."""
    venv = make_vec_env(make_env, n_graphs, seed=seed)
    policy = MAPPO("EntityPolicy", venv, policy_groups="shared", seed=seed, device="cpu").policy
    observations = policy.tensors(venv.reset())
    durations = []
    for _ in range(7):
        started = time.process_time()
        (outputs,) = policy.actor(policy.normalized(observations), training=True)
        outputs.sum().backward()
        durations.append(time.process_time() - started)
    return min(durations)


def cost(seed: int) -> Result:
    """Each job clashes with three others on average, so the edges grow as the nodes do."""
    small = seconds_per_pass(partial(Roadworks, (10, 10)), seed)
    return {
        "100 nodes against 10": seconds_per_pass(partial(Roadworks, (100, 100)), seed) / small,
        "a tenth as many graphs of 100 nodes": seconds_per_pass(partial(Roadworks, (100, 100)), seed, 25) / small,
        "10 nodes padded to 64 against 10": seconds_per_pass(partial(UnstatedRoadworks, (10, 10)), seed) / small,
    }


if __name__ == "__main__":
    main(__doc__, {"roadworks": roadworks, "cost": cost}, n_seeds=3)
