"""How an update's cost grows with the number of agents: ``python -m benchmarks.agents``. Run it on a quiet machine."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.speed import compare, peak_bytes, timer
from sb3_marl import IDDPG, IDQN, IPPO, MADDPG, MAPPO, MASAC, make_vec_env
from sb3_marl.utils.validation import format_bytes

POOLED = {"pooled_critic": True}


class Traffic(ParallelEnv):
    """Noise in the shape of a road. Every fifth step, the oldest car leaves and the next one comes."""

    metadata = {"name": "traffic"}
    render_mode = None

    def __init__(self, n_possible: int, n_present: int, discrete: bool = False) -> None:
        self.possible_agents = [f"car_{number}" for number in range(n_possible)]
        self._n_present = n_present
        self._observation_space = spaces.Box(-np.inf, np.inf, (18,))
        self._action_space = spaces.Discrete(5) if discrete else spaces.Box(-1, 1, (2,))
        self._rng = np.random.default_rng(0)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._time = 0
        self._queue = self._rng.permutation(self.possible_agents).tolist()
        self.agents = [self._queue.pop() for _ in range(self._n_present)]
        return self._observe(self.agents), {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        self._time += 1
        terminated = dict.fromkeys(actions, False)
        truncated = dict.fromkeys(actions, self._time == 100)
        if self._time == 100:
            self.agents = []
        elif self._time % 5 == 0 and self._queue:
            terminated[self.agents[0]] = True
            self.agents = [*self.agents[1:], self._queue.pop()]
        rewards = dict(zip(actions, self._rng.normal(size=len(actions)), strict=True))
        return self._observe([*actions, *self.agents]), rewards, terminated, truncated, {}

    def _observe(self, agents: list[str]) -> dict:
        return dict(zip(agents, self._rng.normal(size=(len(agents), 18)).astype(np.float32), strict=True))


def build(algorithm: Any, n_possible: int, n_present: int, policy_kwargs: dict, **settings: Any) -> Any:
    env = make_vec_env(partial(Traffic, n_possible, n_present, discrete=algorithm is IDQN), 4)
    return algorithm("MlpPolicy", env, policy_groups="shared", policy_kwargs=policy_kwargs, device="cpu", **settings)


def absent() -> None:
    """Off-policy, a round is the one update that four env copies earn in a step, with its sampling."""
    for algorithm, policy_kwargs in [(IDDPG, {}), (MADDPG, POOLED), (MASAC, POOLED), (IDQN, {})]:
        models = [build(algorithm, n_possible, 10, policy_kwargs).learn(400) for n_possible in (10, 1000)]
        timers = {f"{len(model.agents)} possible": timer(partial(model.train, 1, 256), 6) for model in models}
        compare(f"{algorithm.__name__}, 10 present", timers)
        few, many = (model.replay_buffer.n_bytes for model in models)
        print(f"  replay memory: {many / few:.2f}x; {format_bytes(few)}, {format_bytes(many)}")

    for algorithm, policy_kwargs in [(IPPO, {}), (MAPPO, POOLED)]:
        models = [build(algorithm, n_possible, 10, policy_kwargs) for n_possible in (10, 1000)]
        timers = {f"{len(model.agents)} possible": timer(round_of_updates(model), 1) for model in models}
        compare(f"{algorithm.__name__}, 10 present", timers, turns=3)


def round_of_updates(model: Any) -> Any:
    """Trains on the same full rollout at every call."""
    train = model.train
    model.train = lambda: None
    model.learn(4096, lambda locals_, _: not locals_["rollout_buffer"].full)

    def again() -> None:
        model.rollout_buffer.store.size = model.rollout_buffer.store.capacity
        train()

    return again


def pooled() -> None:
    models = [build(MADDPG, n_agents, n_agents, POOLED, buffer_size=40).learn(40) for n_agents in (500, 5000)]
    for batch_size in (256, 32):
        updates = {f"{len(model.agents)} agents": partial(model.train, 1, batch_size) for model in models}
        compare(f"pooled update, batch {batch_size}", {name: timer(call, 1) for name, call in updates.items()}, turns=3)
    few, many = map(peak_bytes, updates.values())
    print(f"  peak memory: {many / few:.2f}x; {format_bytes(few)}, {format_bytes(many)}")


if __name__ == "__main__":
    th.set_num_threads(1)
    absent()
    pooled()
