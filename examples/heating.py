"""Three flats with heat pumps share one grid connection. Each wants to stay warm on little money.

The units are raw (watts, degrees, euros), a day has 144 steps, and a warm floor takes an hour to warm its room.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

STEP_HOURS = 1 / 6
MOST_WATTS = 2000.0
#: A heat pump gives three watts of heat for each one that it draws.
EFFICIENCY = 3.0
#: Heat capacities, in Wh per degree.
FLOOR_CAPACITY = 1000.0
ROOM_CAPACITY = 1500.0
#: Heat flows, in watts per degree of difference.
FLOOR_TO_ROOM = 600.0
ROOM_TO_ROOM = 60.0
ROOM_TO_OUTSIDE = np.array([120.0, 150.0, 180.0])
#: What the flats draw beyond this, together, costs a surcharge in euros per kWh.
GRID_WATTS = 4000.0
SURCHARGE = 0.5
#: Euros for each hour and each degree too cold or too warm.
DISCOMFORT = 0.5
WARMEST = 24.0


def price(hour: float) -> float:
    """Euros per kWh."""
    if 17 <= hour < 20:
        return 0.8
    return 0.2 if hour < 6 else 0.3


def coldest(hour: float) -> float:
    """The lowest temperature that is comfortable."""
    return 20.0 if 7 <= hour < 23 else 17.0


class Heating(ParallelEnv):
    """An agent sees its room, its floor, the weather, the hour and the price, and sets its pump's power."""

    metadata = {"name": "heating"}
    possible_agents = ["flat_0", "flat_1", "flat_2"]

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (5,))

    def action_space(self, agent):
        return spaces.Box(0.0, MOST_WATTS, (1,))

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.steps = 0
        self.weather = self.rng.uniform(-2, 10)
        self.rooms = self.rng.uniform(18, 21, 3)
        self.floors = self.rooms + self.rng.uniform(0, 4, 3)
        return self.observe(), {}

    def step(self, actions):
        watts = np.concatenate([actions[agent] for agent in self.possible_agents]).astype(float)
        from_floor = FLOOR_TO_ROOM * (self.floors - self.rooms)
        from_neighbours = ROOM_TO_ROOM * (self.rooms.sum() - 3 * self.rooms)
        lost = ROOM_TO_OUTSIDE * (self.rooms - self.outside())
        self.floors += STEP_HOURS * (EFFICIENCY * watts - from_floor) / FLOOR_CAPACITY
        self.rooms += STEP_HOURS * (from_floor + from_neighbours - lost) / ROOM_CAPACITY
        self.weather += self.rng.normal(0, 0.1)

        hour = self.steps * STEP_HOURS
        share_over_limit = 1 - GRID_WATTS / max(watts.sum(), GRID_WATTS)
        bills = STEP_HOURS * watts / 1000 * (price(hour) + SURCHARGE * share_over_limit)
        degrees_off = np.maximum(coldest(hour) - self.rooms, 0) + np.maximum(self.rooms - WARMEST, 0)
        costs = bills + STEP_HOURS * DISCOMFORT * degrees_off
        rewards = dict(zip(self.agents, (-costs).tolist(), strict=True))
        infos = {agent: {"degrees_off": off} for agent, off in zip(self.agents, degrees_off.tolist(), strict=True)}

        self.steps += 1
        day_is_over = self.steps == 144
        terminated = dict.fromkeys(self.agents, False)
        truncated = dict.fromkeys(self.agents, day_is_over)  # A time limit is no termination.
        if day_is_over:
            self.agents = []
        return self.observe(), rewards, terminated, truncated, infos

    def outside(self):
        return self.weather - 4 * np.cos(2 * np.pi * (self.steps * STEP_HOURS - 3) / 24)

    def observe(self):
        hour = self.steps * STEP_HOURS % 24
        shared = [self.outside(), hour, price(hour)]
        by_flat = zip(self.possible_agents, self.rooms, self.floors, strict=True)
        return {agent: np.array([room, floor, *shared], np.float32) for agent, room, floor in by_flat}


def thermostat(observations, margin=2.5, watts_per_degree=600.0, hours_ahead=2.0):
    """The rule to beat: a proportional thermostat with a timer. A grid search chose its three numbers."""
    actions = {}
    for agent, (room, _, _, hour, _) in observations.items():
        wanted = coldest((hour + hours_ahead) % 24) + margin
        actions[agent] = np.clip([watts_per_degree * (wanted - room)], 0, MOST_WATTS).astype(np.float32)
    return actions
