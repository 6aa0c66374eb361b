"""The tasks on which the defaults and ``recommend`` are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from examples.heating import thermostat
from examples.restocking import order_up_to
from sb3_marl import evaluate_agents, make_vec_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED


@dataclass(frozen=True)
class Task:
    env: str
    #: For each algorithm, the timesteps that it trains for.
    timesteps: dict[str, int]
    n_episodes: int
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 8
    #: What a sensible engineer would write in place of learning.
    rule: Callable[[dict], dict] | None = None
    #: It played no part in choosing the defaults.
    held_out: bool = False

    def score(self, team: Any) -> float:
        env = make_vec_env(self.env, min(self.n_envs, self.n_episodes), env_kwargs=self.env_kwargs)
        return evaluate_agents(team, env, self.n_episodes, seed=FIRST_SCORING_SEED).mean


TASKS = {
    "heating": Task(
        "examples.heating:Heating", {"maddpg": 48_000, "masac": 36_000, "mappo": 200_000}, 48, rule=thermostat
    ),
    "restocking": Task(
        "examples.restocking:Restocking",
        {"maddpg": 40_000, "masac": 20_000, "qmix": 24_000, "mappo": 100_000},
        48,
        rule=order_up_to,
    ),
    "multiwalker": Task("sisl/multiwalker-v10", {"mappo": 24_000}, 8),
    "navigation": Task("vmas/navigation", {"maddpg": 16_000, "mappo": 51_200}, 32, n_envs=32),
    "foraging": Task("lbforaging:Foraging-5x5-2p-1f-v3", {"qmix": 24_000, "mappo": 64_000}, 96),
    "spread": Task("mpe/simple_spread-v4", {"maddpg": 20_000, "qmix": 20_000, "mappo": 48_000}, 96),
    "half-cheetah": Task(
        "gymnasium_robotics:mamujoco_v1.parallel_env",
        {"maddpg": 24_000, "masac": 16_000, "mappo": 64_000},
        4,
        {"scenario": "HalfCheetah", "agent_conf": "2x3"},
        held_out=True,
    ),
    "speaker-listener": Task("mpe/simple_speaker_listener-v4", {"qmix": 16_000, "mappo": 48_000}, 96, held_out=True),
}
