"""GAIL, GASIL, credit and replay: ``python -m benchmarks.imitation NAME [--seeds 0 1 2 3 4]``, then ``draw``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.learning import FIRST_SCORING_SEED, random_team
from benchmarks.runner import Result, draw, learn_with_curve, main, tuned_model
from examples.imitate import steer_to_own_landmark
from sb3_marl import IDQN, MADDPG, evaluate_agents, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from sb3_marl.zoo.catalogue import tuned_settings
from tests.learner.test_counterfactual import Effort, TwoPaths, credits, trained

SPEAKER_LISTENER = "batched/simple_speaker_listener"


def name_and_seek_the_goal(observations: dict) -> dict:
    """The speaker says the goal's number. The listener heads for that landmark, and brakes in time."""
    velocity, landmarks, heard = np.split(observations["listener_0"], [2, 8])
    wanted = (landmarks.reshape(3, 2)[heard.argmax()] - 0.4 * velocity) * heard.any()
    axis = np.abs(wanted).argmax()
    move = 0 if abs(wanted[axis]) < 0.1 else 1 + 2 * axis + (wanted[axis] > 0)
    return {"speaker_0": observations["speaker_0"].argmax(), "listener_0": move}


def gail(task: str, env_kwargs: dict, expert: Callable, n_steps: int, seed: int) -> Result:
    """The wrapper has its default settings. Scores are over 200 episodes that no demonstration shows."""
    make_env = partial(make_vec_env, task, env_kwargs=env_kwargs)

    def score(team: Any) -> float:
        return evaluate_agents(team, make_env(200), 200, seed=FIRST_SCORING_SEED).mean

    demos = record_demonstrations(expert, make_env(100), 100, seed=1000 * (seed + 20))
    result: Result = {"expert": score(expert)}
    for count in (10, 100):
        cloned = behavior_cloning(MADDPG("MlpPolicy", make_env(), seed=seed), demos.episodes[:count])
        result[f"cloning from {count}"] = score(cloned)
    model = MADDPG("MlpPolicy", GAILRewardWrapper(make_env(8), demos), learning_rate=2e-3, gamma=0.95, seed=seed)
    result |= {"random": score(random_team(model)), "curve": learn_with_curve(model, n_steps, score)}
    result["GAIL"] = result["curve"][-1][1]
    return result | {"share of the gap": (result["GAIL"] - result["random"]) / (result["expert"] - result["random"])}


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
    model = IDQN(
        "MlpPolicy", env, learning_rate=1e-3, tau=0.02, gradient_steps=1, replay_buffer_class=buffer, seed=seed
    )
    return {"curve": (curve := learn_with_curve(model, 96_000, score)), "return": curve[-1][1]}


BENCHMARKS = {
    "gail-spread": partial(gail, "batched/simple_spread", {"continuous_actions": True}, steer_to_own_landmark, 100_000),
    "gail-speaker-listener": partial(gail, SPEAKER_LISTENER, {}, name_and_seek_the_goal, 40_000),
    **{f"rescue-{algo}": partial(rescue, algo) for algo in ("gasil", "iddpg", "maddpg")},
    # A round of GASIL holds three updates. These get as many.
    **{f"rescue-{algo}-3": partial(rescue, algo, gradient_steps=3) for algo in ("iddpg", "maddpg")},
    "credit": credit,
    "uniform": partial(replay, ReplayBuffer),
    "prioritized": partial(replay, PrioritizedReplayBuffer),
}


def draw_all() -> None:
    draw("gail.png", {"spread": ["gail-spread"], "speaker-listener": ["gail-speaker-listener"]}, "the env's return")
    draw("rescue.png", {"rescue": ["rescue-gasil", "rescue-iddpg", "rescue-maddpg"]}, "share of episodes that pay 11")
    draw("replay.png", {"IDQN on speaker-listener": ["uniform", "prioritized"]}, "return")
    draw("credit.png", {"three agents, one of them idle": ["credit"]}, "largest error of a credit")


if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 5, draw_all)
