"""The tasks on which ``recommend`` and the defaults are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from benchmarks.twins.foraging import Foraging, TeamForaging, real_foraging
from benchmarks.twins.overcooked import Overcooked
from benchmarks.twins.smax import Smax
from benchmarks.twins.warehouse import Warehouse
from examples.heating import thermostat
from examples.restocking import order_up_to
from sb3_marl import evaluate_agents, make_vec_env
from sb3_marl.envs.make import is_batched, make_env
from sb3_marl.experiments.scores import FIRST_SCORING_SEED

MAMUJOCO = "gymnasium_robotics:mamujoco_v1.parallel_env"


@dataclass(frozen=True)
class Task:
    #: The real env, on which all scores are taken.
    env: Any
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    #: The time of one run, on one core.
    minutes: float = 3
    n_episodes: int = 200
    #: A faster env to train on, which takes the same arguments.
    twin: Any = None
    #: ``"return"`` for each agent, ``"team return"``, ``"win rate"``, or the ``"distance"`` that a package is carried.
    measure: str = "return"
    #: Whether the published figure is for sampled actions, and not for deterministic ones.
    is_sampled: bool = False
    #: What a sensible engineer would write in place of learning.
    rule: Callable[[dict], dict] | None = None
    #: The algorithms whose pure defaults run on it, and for how long.
    minutes_of_defaults: dict[str, float] = field(default_factory=dict)
    #: Whether some agents die while the others go on.
    has_deaths: bool = False
    #: It played no part in choosing any default or rule.
    is_held_out: bool = False

    @property
    def training_env(self) -> Any:
        return self.twin or self.env

    @property
    def is_pettingzoo(self) -> bool:
        """Only then can SuperSuit take it."""
        return self.twin not in (Foraging, TeamForaging, Overcooked, Smax, Warehouse)

    def score(self, team: Any, deterministic: bool | None = None, seed: int = FIRST_SCORING_SEED) -> float:
        """:param deterministic: None follows the published figure."""
        if self.measure == "distance":
            return self._distance(team, seed)
        deterministic = not self.is_sampled if deterministic is None else deterministic
        env = make_vec_env(self.env, self.n_episodes if is_batched(self.env) else 8, env_kwargs=self.env_kwargs)
        result = evaluate_agents(team, env, self.n_episodes, deterministic, seed)
        if self.measure == "win rate":
            return float(result.successes.mean())
        return result.mean * len(result.returns) if self.measure == "team return" else result.mean

    def _distance(self, team: Any, seed: int) -> float:
        """How far multiwalker's package moves. A team that stands still never falls, so the return hides this."""
        env = make_env(self.env, self.env_kwargs)
        distances = []
        for episode in range(self.n_episodes):
            observations, _ = env.reset(seed=seed + episode)
            package = env.unwrapped.env.package
            start = package.position.x
            state = None
            while env.agents:
                if team == "random":
                    actions = {agent: env.action_space(agent).sample() for agent in env.agents}
                elif callable(team):
                    actions = team(observations)
                else:
                    actions, state = team.predict(observations, state, deterministic=True)
                observations, *_ = env.step(actions)
            distances.append(package.position.x - start)
        return float(np.mean(distances))


def _foraging(minutes: float, twin: type[Foraging] = Foraging, **env_kwargs: Any) -> Task:
    return Task(real_foraging, env_kwargs, minutes, 500, twin, "team return", is_sampled=True)


def _overcooked(minutes: float, layout: str) -> Task:
    return Task("jaxmarl/overcooked", {"layout": layout}, minutes, 100, Overcooked, is_sampled=True)


TASKS = {
    "lbf-8x8-2p-2f-coop": replace(
        _foraging(2, side=8, n_players=2, n_food=2, cooperative=True), minutes_of_defaults={"qmix": 20}
    ),
    "lbf-10x10-3p-3f": _foraging(4, side=10, n_players=3, n_food=3),
    "lbf-15x15-4p-3f": _foraging(6, side=15, n_players=4, n_food=3),
    "lbf-10x10-3p-3f-one-reward": _foraging(4, TeamForaging, side=10, n_players=3, n_food=3),
    "overcooked-cramped-room": _overcooked(3, "cramped_room"),
    "overcooked-coordination-ring": _overcooked(20, "coord_ring"),
    "smax-6h-vs-8z": Task("jaxmarl/6h_vs_8z", {}, 4, 500, Smax, "win rate"),
    "rware-tiny-4ag": Task("rware:rware-tiny-4ag-v2", {}, 5, 40, Warehouse, "team return", is_sampled=True),
    "half-cheetah-2x3": Task(MAMUJOCO, {"scenario": "HalfCheetah", "agent_conf": "2x3"}, 8, 16),
    "multiwalker": Task("sisl/multiwalker-v10", {}, 20, 20, measure="distance"),
    "spread": Task("mpe/simple_spread-v4", {"continuous_actions": True}, 20, twin="batched/simple_spread"),
    "heating": Task(
        "examples.heating:Heating",
        n_episodes=48,
        rule=thermostat,
        minutes_of_defaults=dict.fromkeys(("maddpg", "masac", "mappo"), 1.5),
    ),
    "restocking": Task(
        "examples.restocking:Restocking",
        n_episodes=48,
        rule=order_up_to,
        minutes_of_defaults=dict.fromkeys(("maddpg", "masac", "qmix", "mappo"), 1),
    ),
    "formation": Task("mpe2.simple_formation_v2:parallel_env", n_episodes=96, is_held_out=True),
    "hopper-3x1": Task(MAMUJOCO, {"scenario": "Hopper", "agent_conf": "3x1"}, n_episodes=24, is_held_out=True),
    "knights-archers-zombies": Task(
        "pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env",
        n_episodes=24,
        has_deaths=True,
        is_held_out=True,
    ),
}
