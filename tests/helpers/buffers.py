"""The insides of the buffers that tests reach, and an env that gets packed."""

import copy

import numpy as np
from gymnasium.spaces import Box

from sb3_marl.buffers.transitions import ReturnOptions
from sb3_marl.buffers.whole_returns import ReplayReturns
from tests.games import UNIT, Game, team

SENSES = Box(-np.inf, np.inf, (2,))


class Road(Game):
    """Cars and buses come and go. More are there late in an episode, so the packing widens while the buffer fills."""

    def __init__(self, action=UNIT, rewards_after_done=False, n_cars=24, late_rush=0, has_turns=False):
        cars = [f"car_{number}" for number in range(n_cars)]
        buses = [f"bus_{number}" for number in range(n_cars)]
        tram = team("tram", observed=Box(-9, 9, (2,)), action=action)
        stays = dict.fromkeys(cars + buses, (99, 99))
        stays |= {car: (turn, turn + 1 + turn // 2) for turn, car in enumerate(cars[::-3])}
        stays |= {bus: (3 * turn, 3 * turn + 4) for turn, bus in enumerate(buses[5:8])}
        stays |= dict.fromkeys(buses[8 : 8 + late_rush] + cars[:late_rush], (8, 99))
        stays |= {"bus_1": (0, 99)} if has_turns else {}
        super().__init__(
            team(*cars, *buses, observed=SENSES, action=action) | tram,
            length=10,
            observe=lambda game, agent: np.float32([game.t, game.rng.normal()]),
            pay=lambda game, agent: game.rng.normal() + float(np.sum(game.actions[agent])),
            inform=lambda game, agent: {"action_mask": np.array([1, game.t % 2, 1])} if action is not UNIT else {},
            stays=stays,
        )
        self.rewards_after_done = rewards_after_done
        self.metadata = {"name": "road", "has_turns": has_turns}

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        self.agents = self._movers()
        return result

    def step(self, actions):
        self.agents = self._present()
        waiting = dict.fromkeys(self.agents, 0)
        observations, rewards, *rest = super().step(waiting | actions)
        self.agents = self._movers()
        if self.rewards_after_done:  # Long after the first deaths, whose packed indices have passed to others by then.
            rewards |= {agent: 1.0 for agent, (_, leaves) in self.stays.items() if leaves < self.t > 6}
        return observations, rewards, *rest

    def _movers(self):
        if not self.metadata["has_turns"]:
            return self.agents
        return [agent for agent in self.agents if self.possible_agents.index(agent) % 2 == self.t % 2]


def read(model, rows, n_steps=1, gamma=None):
    """The transitions that start at these rows of the replay buffer, in the env's units."""
    options = ReturnOptions(n_steps, model.gamma if gamma is None else gamma, None, model.mixed_teams)
    return model.replay_buffer.steps.read(np.asarray(rows), options, np.random.default_rng(0))[0]


def stored(model, n_steps=1):
    """Every transition in the replay buffer, in the order of its rows."""
    return read(model, np.arange(model.replay_buffer.size()), n_steps)


def logged(model, n_steps=1):
    """Every transition of the model's logs, in the order of their rows and in the env's units."""
    logs = model.replay_buffer.logs
    options = ReturnOptions(n_steps, model.gamma, None, model.mixed_teams)
    return logs.steps.read(np.arange(logs.size()), options, np.random.default_rng(0))[0]


def whole_returns(model, batch):
    """``[agents, batch]``: the return that followed each sample, and the steps that were left, or -1."""
    returns = vars(model).setdefault("_replay_returns", [ReplayReturns()])[0]
    return tuple(array.T for array in returns.of(batch, model.replay_buffer.steps, model.gamma, model.relabel))


def sample(model, batch_size):
    """A batch as an update gets it."""
    return model._sample(batch_size)


def batches(model, n_batches, batch_size):
    """Those that ``train`` would learn from."""
    drawn = []
    model._learn_from = drawn.append
    model.train(n_batches, batch_size)
    del model._learn_from
    return drawn


def rollout_sequences(model):
    """An on-policy model's full rollout, left as it is, with advantages of 0."""
    buffer = model.rollout_buffer
    return buffer._sequences(buffer.arrays | {"advantages": np.zeros_like(buffer.arrays["values"])})


def advantages(model):
    """``[steps, envs, agents]``, of an on-policy model's full rollout, which is left as it is."""
    roster = model.roster
    buffer = copy.deepcopy(model.rollout_buffer, {id(roster): roster})
    columns = {}
    cut_into_sequences = buffer._sequences
    buffer._sequences = lambda arrays: columns.update(arrays) or cut_into_sequences(arrays)
    buffer.finish(model._values_of, model.gamma, model.gae_lambda)
    return columns["advantages"]


def episode_buffer(model):
    return model._episode_buffer


def priorities(replay_buffer):
    return replay_buffer._tree.masses


def best_episodes_batch(model, batch_size):
    """What GASIL learns from in the update on its best episodes."""
    selection = model._select(batch_size, *model._episode_buffer.draw_best(model.episodes_per_update, model.rng))
    return model._with_imitation_reward(selection, batch_size)
