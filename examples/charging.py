"""A depot of chargers behind one transformer, which must not be overloaded. The reward knows nothing of that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import MAPPO, evaluate_agents, make_vec_env
from sb3_marl.tasks import BatchedTask, Role

STEP_HOURS = 0.5
STEPS_PER_DAY = 48
MOST_KW = 22.0
#: What the transformer carries for each charger. The depot's buildings take some of that, mostly in the evening.
TRANSFORMER_KW = 9.0
ARRIVAL_CHANCE = 0.12
#: The overload that the depot may have in a day, in kWh for each charger.
LIMITS = {"overload": 0.5}


class Depot(BatchedTask):
    """A charger earns the kWh that it delivers. Vans leave on time, however full they are.

    :param n_levels: a charger chooses among this many powers. None lets it choose any.
    """

    def __init__(self, n_envs: int, n_chargers: int = 6, n_levels: int | None = None) -> None:
        power = spaces.Box(0.0, MOST_KW, (1,)) if n_levels is None else spaces.Discrete(n_levels)
        chargers = Role(n_chargers, spaces.Box(-np.inf, np.inf, (5,)), power)
        super().__init__(n_envs, {"charger": chargers}, STEPS_PER_DAY)
        self.n_levels = n_levels
        self.steps = np.zeros((n_envs, 1))
        #: How busy the buildings are today.
        self.business = np.zeros((n_envs, 1))
        #: For each charger's van: the kWh that it lacks, and the steps until it leaves.
        self.needs = np.zeros((n_envs, n_chargers))
        self.stays = np.zeros((n_envs, n_chargers))
        self.overloads = np.zeros((n_envs, n_chargers))

    def restart(self, copies: np.ndarray) -> None:
        self.steps[copies] = 0
        self.business[copies] = self.rng.uniform(0.6, 1.4, (len(copies), 1))
        self.needs[copies] = 0
        self.stays[copies] = 0

    def observe(self) -> dict[str, np.ndarray]:
        """The van's need and hours, the hour, the free kW, and the share of chargers in use."""
        busy_share = (self.needs > 0).mean(axis=1, keepdims=True)
        parts = self.needs, self.stays * STEP_HOURS, self.steps * STEP_HOURS, self.free_kw(), busy_share
        return {"charger": np.stack(np.broadcast_arrays(*parts), axis=-1)}

    def advance(self, actions: Mapping[str, Any]) -> dict[str, np.ndarray]:
        chosen = actions["charger"]
        asked_kw = chosen[..., 0] if self.n_levels is None else MOST_KW * chosen / (self.n_levels - 1)
        delivered = np.minimum(asked_kw * STEP_HOURS, self.needs)
        total = delivered.sum(axis=1, keepdims=True)
        overload = np.maximum(total - self.free_kw() * STEP_HOURS * delivered.shape[1], 0)
        # Each charger has its part in the overload.
        self.overloads = overload * delivered / np.maximum(total, 1e-9)

        self.steps += 1
        self.stays = np.maximum(self.stays - 1, 0)
        self.needs = (self.needs - delivered) * (self.stays > 0)
        arrives = (self.stays == 0) & (self.rng.random(self.stays.shape) < ARRIVAL_CHANCE)
        self.needs[arrives] = self.rng.uniform(20, 70, arrives.sum())
        self.stays[arrives] = self.rng.integers(4, 13, arrives.sum())
        return {"charger": delivered}

    def agent_infos(self) -> dict[str, dict[str, np.ndarray]]:
        return {"charger": {"overload": self.overloads}}

    def free_kw(self) -> np.ndarray:
        """What the buildings leave for each charger."""
        hour = self.steps * STEP_HOURS
        return TRANSFORMER_KW - self.business * (1.5 + 2.5 * np.exp(-(((hour - 18) / 3) ** 2)))


def equal_shares(observations: dict) -> dict:
    """The safe rule: each charger keeps to its own part of the free power."""
    return {charger: 0.999 * observation[3:4] for charger, observation in observations.items()}


def main() -> None:
    env = make_vec_env(Depot, n_envs=64)
    model = MAPPO("MlpPolicy", env, LinearSchedule(2e-3, 0, 1), policy_groups="shared", cost_limits=LIMITS, seed=0)
    model.learn(400_000, progress_bar=True)
    for name, team in (("The safe rule", equal_shares), ("The team", model)):
        print(f"{name}:\n{evaluate_agents(team, env, n_eval_episodes=256, seed=10_000)}\n")


if __name__ == "__main__":
    main()
