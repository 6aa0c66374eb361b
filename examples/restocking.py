"""Three shops order pallets from one depot, and share the costs: stock, lost sales, waste and the lorry.

The units are raw (items, euros), a season has 140 days, and an order takes three days to arrive.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

#: Items that each shop can sell on an average day, and the factor for each day of the week.
DEMAND = np.array([40.0, 60.0, 90.0])
WEEK = np.array([0.6, 0.6, 0.7, 0.9, 1.4, 1.8, 1.0])
PALLET = 60
MOST_PALLETS = 4
DAYS_ON_THE_ROAD = 3
#: What does not fit on the shelves is thrown away.
SHELVES = 500
#: Euros for an item that stays overnight, a sale that is lost, an item thrown away, and a day with any order.
HOLDING = 0.15
LOST_SALE = 1.5
WASTE = 0.5
LORRY = 20.0


class Restocking(ParallelEnv):
    """An agent sees its stock, its orders on the road and the day of the week, and orders 0 to 4 pallets."""

    metadata = {"name": "restocking"}
    possible_agents = ["shop_0", "shop_1", "shop_2"]

    def observation_space(self, agent):
        return spaces.Box(0.0, np.inf, (1 + DAYS_ON_THE_ROAD + len(WEEK),))

    def action_space(self, agent):
        return spaces.Discrete(MOST_PALLETS + 1)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.day = 0
        self.stock = self.rng.integers(100, 300, 3)
        self.on_the_road = np.zeros((3, DAYS_ON_THE_ROAD), int)
        return self.observe(), {}

    def step(self, actions):
        orders = PALLET * np.array([actions[agent] for agent in self.possible_agents])
        delivered = self.stock + self.on_the_road[:, 0]
        self.on_the_road = np.column_stack([self.on_the_road[:, 1:], orders])
        on_shelves = np.minimum(delivered, SHELVES)
        wanted = self.rng.poisson(DEMAND * WEEK[self.day % 7] * self.rng.gamma(25, 1 / 25, 3))
        sold = np.minimum(wanted, on_shelves)
        self.stock = on_shelves - sold

        costs = HOLDING * self.stock + LOST_SALE * (wanted - sold) + WASTE * (delivered - on_shelves)
        rewards = dict.fromkeys(self.agents, -float(costs.sum() + LORRY * orders.any()))
        infos = {agent: {"lost_sales": lost} for agent, lost in zip(self.agents, (wanted - sold).tolist(), strict=True)}

        self.day += 1
        season_is_over = self.day == 140
        terminated = dict.fromkeys(self.agents, False)
        truncated = dict.fromkeys(self.agents, season_is_over)
        if season_is_over:
            self.agents = []
        return self.observe(), rewards, terminated, truncated, infos

    def observe(self):
        weekday = np.eye(7)[[self.day % 7] * 3]
        rows = np.column_stack([self.stock, self.on_the_road, weekday]).astype(np.float32)
        return dict(zip(self.possible_agents, rows, strict=True))


def order_up_to(observations, days_of_cover=5.125):
    """The rule to beat: fill up stock and orders to some days of average demand. A grid search chose how many."""
    actions = {}
    for agent, observation in observations.items():
        level = days_of_cover * DEMAND[Restocking.possible_agents.index(agent)]
        missing = level - observation[: 1 + DAYS_ON_THE_ROAD].sum()
        actions[agent] = int(np.clip(round(missing / PALLET), 0, MOST_PALLETS))
    return actions
