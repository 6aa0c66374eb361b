"""GAIL beside cloning, on shuffled features: ``python -m benchmarks.gail NAME [--seeds 0 1 2]``, then ``draw``.

A task's name alone runs the wrapper's defaults. Each ending of ``ABLATIONS`` changes what it names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.learning import FIRST_SCORING_SEED
from benchmarks.runner import FOLDER, Result, draw, learn_with_curve, main, results_of
from benchmarks.shuffled import ShuffledFeatures
from benchmarks.untuned.tasks import MAMUJOCO
from examples.heating import thermostat
from examples.imitate import steer_to_own_landmark
from examples.restocking import order_up_to
from sb3_marl import IDDPG, MADDPG, MAPPO, evaluate_agents, load, make_vec_env, zoo
from sb3_marl.envs.make import is_batched
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations

#: Seeds from this one on are for choosing settings, and are scored on other episodes.
FIRST_TUNING_SEED = 100
FIRST_TUNING_EPISODE = 5500


def make_learner(env: Any, seed: int) -> IDDPG:
    """The same for all tasks. It has fewer and smaller updates than by default, so that a run takes a minute or two."""
    return IDDPG("MlpPolicy", env, gamma=0.9, batch_size=128, gradient_steps=max(env.num_envs // 16, 1), seed=seed)


@dataclass(frozen=True)
class Task:
    env: str
    env_kwargs: dict[str, Any]
    make_expert: Callable[[], Any]
    n_demonstrations: int
    n_steps: int = 80_000
    n_envs: int = 64
    n_scored: int = 200


SPREAD = {"continuous_actions": True}
NAVIGATION = {"n_agents": 3}
CHEETAH = {"scenario": "HalfCheetah", "agent_conf": "2x3"}
HOPPER = {"scenario": "Hopper", "agent_conf": "3x1"}


def name_and_seek_the_goal(observations: dict) -> dict:
    """The speaker says the goal's number. The listener heads for that landmark, and brakes in time."""
    velocity, landmarks, heard = np.split(observations["listener_0"], [2, 8])
    wanted = (landmarks.reshape(3, 2)[heard.argmax()] - 0.4 * velocity) * heard.any()
    axis = np.abs(wanted).argmax()
    move = 0 if abs(wanted[axis]) < 0.1 else 1 + 2 * axis + (wanted[axis] > 0)
    return {"speaker_0": observations["speaker_0"].argmax(), "listener_0": move}


def kept(name: str, train: Callable[[], Any]) -> Any:
    """An expert that is trained only once."""
    path = FOLDER / f"{name}-expert.zip"
    if not path.is_file():
        train().save(path, exclude=["critic"])
    return load(path)


def navigation_expert() -> MAPPO:
    env = make_vec_env("vmas/navigation", 128, env_kwargs=NAVIGATION)
    settings = {"n_steps": 16, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.9}
    return MAPPO("MlpPolicy", env, policy_groups="shared", seed=0, **settings).learn(51_200)


def robot_expert(env_kwargs: dict[str, Any]) -> MADDPG:
    return MADDPG("MlpPolicy", make_vec_env(MAMUJOCO, 8, env_kwargs=env_kwargs), seed=0).learn(48_000)


def _robot(name: str, env_kwargs: dict[str, Any]) -> Task:
    return Task(MAMUJOCO, env_kwargs, partial(kept, name, partial(robot_expert, env_kwargs)), 2, n_envs=16, n_scored=10)


TASKS = {
    "script-10": Task("batched/simple_spread", SPREAD, lambda: steer_to_own_landmark, 10),
    "zoo-100": Task("batched/simple_spread", SPREAD, partial(zoo.load, "maddpg", "simple_spread"), 100, 320_000),
    "cheetah-2": _robot("cheetah", CHEETAH),
    "speaker-listener-100": Task("batched/simple_speaker_listener", {}, lambda: name_and_seek_the_goal, 100),
    # An episode terminates once every agent is at its goal.
    "navigation-10": Task("vmas/navigation", NAVIGATION, partial(kept, "navigation", navigation_expert), 10),
    # These three played no part in choosing any default.
    "hopper-2": _robot("hopper", HOPPER),
    "heating-2": Task("examples.heating:Heating", {}, lambda: thermostat, 2, n_envs=16, n_scored=48),
    "restocking-2": Task("examples.restocking:Restocking", {}, lambda: order_up_to, 2, n_envs=16, n_scored=48),
}
ABLATIONS = {
    "": {},
    "-whole": {"discriminators": "whole"},
    "-no-cloning": {"cloning_steps": 0, "cloning_weight": 0},
    "-no-range": {"range_penalty": 0},
}


def gail(task: Task, changes: dict[str, Any], seed: int) -> Result:
    """Each seed has its own demonstrations and order of features. Scores are over episodes that none of them shows."""

    def make_env(n_envs: int) -> ShuffledFeatures:
        return ShuffledFeatures(make_vec_env(task.env, n_envs, env_kwargs=task.env_kwargs), seed)

    scored_env = make_env(task.n_scored if is_batched(task.env) else 8)
    first_episode = FIRST_SCORING_SEED if seed < FIRST_TUNING_SEED else FIRST_TUNING_EPISODE

    def score(team: Any, env: Any = scored_env) -> float:
        return evaluate_agents(team, env, task.n_scored, seed=first_episode).mean

    expert = task.make_expert()
    recorded_env = make_env(task.n_demonstrations)
    shown = recorded_env.policy_for(expert)
    demos = record_demonstrations(shown, recorded_env, task.n_demonstrations, seed=1000 * (seed + 20))
    model = make_learner(GAILRewardWrapper(make_env(task.n_envs), demos, **changes), seed)
    curve = learn_with_curve(model, task.n_steps, score, n_points=6)
    clone = behavior_cloning(make_learner(make_env(1), seed), demos)

    random, best = score("random"), score(expert, scored_env.venv)
    result: Result = {"curve": curve, "random": random, "expert": best}
    for name, team_score in (("GAIL", curve[-1][1]), ("cloning", score(clone))):
        result[f"{name}'s share of the gap"] = 100 * (team_score - random) / (best - random)
    return result


BENCHMARKS = {
    name + ending: partial(gail, task, changes) for name, task in TASKS.items() for ending, changes in ABLATIONS.items()
}


def draw_all() -> None:
    """Also prints the table."""
    shares = []
    for name in TASKS:
        results = results_of(name)
        cells = [[result[f"{team}'s share of the gap"] for result in results] for team in ("GAIL", "cloning")]
        print(f"| `{name}` |", " | ".join("; ".join(f"{share:.0f}" for share in cell) for cell in cells), "|")
        shares += cells[0]
    middle = np.sort(shares)[len(shares) // 4 : len(shares) - len(shares) // 4]
    print(f"GAIL's interquartile mean: {middle.mean():.0f}")
    panels = {name: [name] for name in ("script-10", "navigation-10", "cheetah-2")}
    draw("gail.png", panels, "the env's return")


if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 3, draw_all)
