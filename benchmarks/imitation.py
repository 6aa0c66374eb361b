"""GASIL, credit and replay: ``python -m benchmarks.imitation NAME [--seeds 0 1 2 3 4]``, then ``draw``."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.learning import FIRST_SCORING_SEED
from benchmarks.runner import Result, draw, learn_with_curve, main, tuned_model
from sb3_marl import IDQN, evaluate_agents, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from sb3_marl.zoo.catalogue import tuned_settings
from tests.learner.test_counterfactual import Effort, TwoPaths, credits, trained

SPEAKER_LISTENER = "batched/simple_speaker_listener"


def rescue(algo: str, seed: int, gradient_steps: int = 1) -> Result:
    def share(team: Any, payoff: int = 11) -> float:
        returns = evaluate_agents(team, make_vec_env("batched/rescue", 500), 500, seed=FIRST_SCORING_SEED).returns
        return float(np.mean(returns["hunter_0"] == payoff))

    # The others get GASIL's settings.
    shared = {key: value for key, value in tuned_settings("gasil", "batched/rescue").items() if key != "ramp_episodes"}
    changes = {} if algo == "gasil" else shared | {"gradient_steps": gradient_steps}
    model, n_steps = tuned_model(algo, "batched/rescue", seed, **changes)
    curve = learn_with_curve(model, n_steps, share)
    return {
        "curve": curve,
        "paid 11": curve[-1][1],
        **{f"paid {payoff}": share(model, payoff) for payoff in (7, 0, -30)},
    }


def credit(seed: int) -> Result:
    """The games of the tests. At full effort the true credits are 6, 2 and 0."""
    curve = [(2048 + 4 * updates, credits(trained(Effort, seed, updates), 1.0)) for updates in (0, 10, 30, 100, 300)]
    first_move = trained(TwoPaths, seed, 150).predict({"agent_0": 0}, deterministic=True)[0]["agent_0"]
    errors = [(steps, float(np.abs(np.subtract(found, [6, 2, 0])).max())) for steps, found in curve]
    return {"curve": errors, **{f"agent {i}": value for i, value in enumerate(curve[-1][1])}, "takes +10": first_move}


def replay(buffer: type[ReplayBuffer], seed: int) -> Result:
    def score(team: Any) -> float:
        return evaluate_agents(team, make_vec_env(SPEAKER_LISTENER, 200), 200, seed=FIRST_SCORING_SEED).mean

    env = make_vec_env(SPEAKER_LISTENER, 32)
    settings = {"learning_rate": 1e-3, "tau": 0.02, "gradient_steps": 1, "exploration_fraction": 0.1}
    settings |= {"gamma": 0.95, "policy_kwargs": {"layer_norm": False}}
    model = IDQN("MlpPolicy", env, replay_buffer_class=buffer, seed=seed, **settings)
    return {"curve": (curve := learn_with_curve(model, 96_000, score)), "return": curve[-1][1]}


BENCHMARKS = {
    **{f"rescue-{algo}": partial(rescue, algo) for algo in ("gasil", "iddpg", "maddpg")},
    # A round of GASIL holds three updates. These get as many.
    **{f"rescue-{algo}-3": partial(rescue, algo, gradient_steps=3) for algo in ("iddpg", "maddpg")},
    "credit": credit,
    "uniform": partial(replay, ReplayBuffer),
    "prioritized": partial(replay, PrioritizedReplayBuffer),
}


def draw_all() -> None:
    draw("rescue.png", {"rescue": ["rescue-gasil", "rescue-iddpg", "rescue-maddpg"]}, "share of episodes that pay 11")
    draw("replay.png", {"IDQN on speaker-listener": ["uniform", "prioritized"]}, "return")
    draw("credit.png", {"three agents, one of them idle": ["credit"]}, "largest error of a credit")


if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 5, draw_all)
