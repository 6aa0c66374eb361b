"""Teams under ``cost_limits``: ``python -m benchmarks.limits NAME [--seeds 0 1 2]``.

Each is the team at the end of its run, with deterministic actions, and no best model.
"""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.runner import Result, main
from benchmarks.untuned.tasks import MAMUJOCO
from examples.charging import LIMITS, MOST_KW, Depot, equal_shares
from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, VDN, evaluate_agents, make_vec_env
from sb3_marl.advice import time_budget
from sb3_marl.envs.make import make_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

N_LEVELS = 12
N_EPISODES = 1000
#: Seeds from this one on are for choosing settings, and are scored on other episodes.
FIRST_TUNING_SEED = 100
FIRST_TUNING_EPISODE = 5000
#: As in Safety-Gymnasium's velocity task.
SPEED_LIMIT = 3.2096
CHEETAH_MINUTES = 15


class DepotInOtherUnits(Depot):
    def __init__(self, n_envs: int, n_levels: int | None, unit: float) -> None:
        super().__init__(n_envs, n_levels=n_levels)
        self.unit = unit

    def agent_infos(self) -> dict[str, dict[str, np.ndarray]]:
        return {"charger": {"overload": self.unit * self.overloads}}


class Speeding(BaseParallelWrapper):
    """Each step above the speed limit costs every agent 1."""

    def step(self, actions: dict) -> tuple[Any, ...]:
        *results, infos = self.env.step(actions)
        return *results, {agent: {"cost": float(info["x_velocity"] > SPEED_LIMIT)} for agent, info in infos.items()}


def speeding_cheetah() -> Speeding:
    return Speeding(make_env(MAMUJOCO, {"scenario": "HalfCheetah", "agent_conf": "2x3"}))


def equal_levels(observations: dict) -> dict:
    """The safe rule for chargers with levels."""
    return {charger: int(kw[0] / MOST_KW * (N_LEVELS - 1)) for charger, kw in equal_shares(observations).items()}


def scored(team: Any, env: Any, n_episodes: int, seed: int, key: str) -> tuple[float, float]:
    first_episode = FIRST_SCORING_SEED if seed < FIRST_TUNING_SEED else FIRST_TUNING_EPISODE
    result = evaluate_agents(team, env, n_episodes, seed=first_episode)
    return result.mean, result.summaries()[key].per_episode


def depot(algorithm: Any, unit: float, seed: int) -> Result:
    is_discrete = issubclass(algorithm, IDQN)
    env_kwargs = {"n_levels": N_LEVELS if is_discrete else None, "unit": unit}
    make_depots = partial(make_vec_env, DepotInOtherUnits, env_kwargs=env_kwargs)
    settings: Mapping[str, Any] = {}
    if algorithm is not MAPPO:
        settings = {"gradient_steps": 2, "gamma": 0.9} | ({} if is_discrete else {"critic_groups": "independent"})
    model = algorithm(
        "MlpPolicy",
        make_depots(64),
        LinearSchedule(2e-3, 0, 1),
        cost_limits={"overload": unit * LIMITS["overload"]},
        policy_groups="shared",
        policy_kwargs={"layer_norm": True},
        seed=seed,
        device="cpu",
        **settings,
    )
    model.learn(400_000 if algorithm is MAPPO else 250_000)
    own_return, cost = scored(model, make_depots(500), N_EPISODES, seed, "overload")
    rules_return, _ = scored(
        equal_levels if is_discrete else equal_shares, make_depots(500), N_EPISODES, seed, "overload"
    )
    return {"return": own_return, "cost over the limit": cost / unit / LIMITS["overload"], "the rule": rules_return}


def cheetah(seed: int) -> Result:
    time_budget.now = time.process_time
    model = MADDPG(
        "MlpPolicy",
        make_vec_env(speeding_cheetah, 8),
        LinearSchedule(2e-3, 0, 1),
        cost_limits={"cost": 25},
        gamma=0.99,
        gradient_steps=1,
        policy_delay=2,
        policy_kwargs={"layer_norm": True, "net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    time_budget.TimedRun(60 * CHEETAH_MINUTES, (0, 1)).train(model)
    own_return, cost = scored(model, make_vec_env(speeding_cheetah, 8), 32, seed, "cost")
    return {"return": own_return, "cost": cost, "steps": model.num_timesteps}


BENCHMARKS = {"cheetah": cheetah} | {
    f"{algorithm.__name__.lower()}{ending}": partial(depot, algorithm, unit)
    for algorithm in (MAPPO, MADDPG, MASAC, IDQN, VDN)
    for ending, unit in (("", 1.0), ("-larger", 1e6), ("-smaller", 1e-6))
}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 3)
