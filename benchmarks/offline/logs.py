"""The logs that the benchmark learns from. They are made once, and kept in ``logs/offline``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback

from benchmarks.twins.foraging import TeamForaging
from benchmarks.untuned.tasks import MAMUJOCO
from examples.heating import thermostat
from examples.restocking import order_up_to
from sb3_marl import MAPPO, MASAC, evaluate_agents, make_vec_env
from sb3_marl.envs.make import is_batched, make_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.imitation import Demonstrations, record_demonstrations

FOLDER = Path("logs/offline")
KINDS = ("random", "mixed", "medium", "expert")
N_SNAPSHOTS = 40
#: Episodes for choosing the medium team, and for recording. Neither are the scoring episodes.
FIRST_CHOOSING_SEED = 5000
FIRST_RECORDING_SEED = 100_000


@dataclass(frozen=True)
class Task:
    env: Any
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    n_logged_episodes: int = 100
    n_scoring_episodes: int = 48
    #: What acts in the logs: a rule with noise, or the snapshots of a model that is trained for so many steps.
    rule: Callable[[dict], dict] | None = None
    make_expert: Callable[["Task"], Any] | None = None
    n_expert_steps: int = 0
    #: Whether teams are scored with sampled actions. In LBF, the likeliest ones run in circles.
    is_sampled: bool = False

    def make_env(self) -> Any:
        return make_vec_env(self.env, 128 if is_batched(self.env) else 8, env_kwargs=self.env_kwargs)

    def score(self, team: Any, deterministic: bool = True, seed: int = FIRST_SCORING_SEED) -> float:
        deterministic = deterministic and not self.is_sampled
        return evaluate_agents(team, self.make_env(), self.n_scoring_episodes, deterministic, seed).mean


def _ppo_expert(task: Task) -> MAPPO:
    settings = {"n_steps": 64, "batch_size": 1024, "n_epochs": 2, "gamma": 0.95, "policy_groups": "shared"}
    policy_kwargs = {"layer_norm": True, "agent_index": True}
    return MAPPO("MlpPolicy", task.make_env(), 2e-3, seed=0, policy_kwargs=policy_kwargs, **settings)


def _sac_expert(task: Task) -> MASAC:
    return MASAC("MlpPolicy", task.make_env(), seed=0, policy_kwargs={"layer_norm": True})


RULED_TASKS = {
    "heating": Task("examples.heating:Heating", n_logged_episodes=200, rule=thermostat),
    "restocking": Task("examples.restocking:Restocking", n_logged_episodes=200, rule=order_up_to),
}
GRADED_TASKS = {
    "spread": Task("batched/simple_spread", {"continuous_actions": True}, 4000, 512, None, _ppo_expert, 6_000_000),
    "lbf": Task(TeamForaging, {"side": 10, "n_players": 3, "n_food": 3}, 3000, 512, None, _ppo_expert, 6_000_000, True),
    "half-cheetah": Task(
        MAMUJOCO, {"scenario": "HalfCheetah", "agent_conf": "2x3"}, 100, 8, None, _sac_expert, 160_000
    ),
}
TASKS = RULED_TASKS | GRADED_TASKS


def noisy(task: Task, noise: float, seed: int) -> Callable[[dict], dict]:
    """The task's rule. ``noise`` is the chance of a random choice, or a deviation as a share of half the range."""
    env = make_env(task.env)
    rng = np.random.default_rng(seed)

    def disturbed(action: Any, space: spaces.Space) -> Any:
        if isinstance(space, spaces.Discrete):
            return rng.integers(space.n) if rng.random() < noise else action
        return np.clip(action + rng.normal(0, noise * (space.high - space.low) / 2), space.low, space.high)

    return lambda seen: {agent: disturbed(own, env.action_space(agent)) for agent, own in task.rule(seen).items()}


@cache
def snapshots(name: str) -> list[Path]:
    """The expert's checkpoints through its training. The last is the expert."""
    task = TASKS[name]
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "expert.lock"):
        if not (folder / "expert.zip").is_file():
            model = task.make_expert(task)
            every = task.n_expert_steps // N_SNAPSHOTS // model.n_envs
            model.learn(task.n_expert_steps, CheckpointCallback(every, str(folder), "snapshot"))
            model.save(folder / "expert.zip", exclude=["critic"])
    paths = sorted(folder.glob("snapshot_*_steps.zip"), key=lambda path: int(path.stem.split("_")[1]))
    return [*paths, folder / "expert.zip"]


def medium_team(name: str) -> Path:
    """The snapshot whose sampled actions are nearest to half way from a random team to the expert."""
    task = TASKS[name]
    half_way = np.mean([task.score(team, False, FIRST_CHOOSING_SEED) for team in ("random", snapshots(name)[-1])])
    distances = []
    for path in snapshots(name):
        distances.append(task.score(path, False, FIRST_CHOOSING_SEED) - half_way)
        if distances[-1] > 0:
            break
    return snapshots(name)[np.abs(distances).argmin()]


def logs_of(name: str, kind: str) -> Demonstrations:
    """:param kind: one of ``KINDS``, or ``"rule"``. A mixed log has equally many episodes of the other three."""
    task = TASKS[name]
    path = FOLDER / name / f"{kind}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file() and kind == "mixed":
            parts = [logs_of(name, other).episodes[: task.n_logged_episodes // 3] for other in KINDS if other != kind]
            action_spaces = {agent: pair[1] for agent, pair in logs_of(name, "random").roster.agent_spaces.items()}
            Demonstrations(sum(parts, []), action_space=action_spaces).save(path)
        elif not path.is_file():
            teams = {
                "rule": lambda: noisy(task, 0.3, seed=0),
                "random": lambda: "random",
                "medium": lambda: medium_team(name),
                "expert": lambda: snapshots(name)[-1],
            }
            n_episodes = task.n_logged_episodes
            seed = FIRST_RECORDING_SEED
            record_demonstrations(teams[kind](), task.make_env(), n_episodes, deterministic=False, seed=seed).save(path)
    return Demonstrations.load(path)
