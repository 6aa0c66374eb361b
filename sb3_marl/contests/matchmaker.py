"""Draws who plays in each env copy when its episode starts, and keeps the results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.contests.snapshots import SnapshotPool
from sb3_marl.envs.transition import Transition
from sb3_marl.players.player import NOBODY
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.training.collector import Learner

#: Each snapshot in play costs a forward pass at every step. So for this many steps, all new episodes choose from the
#: same two snapshots of a pool.
_STEPS_PER_DRAW = 32


class Matchmaker(Learner):
    """An episode is either self-play, or has a learner on one random side and snapshots on all the others."""

    def __init__(self, learners: Sequence[SideLearner]) -> None:
        self._rng = np.random.default_rng()
        self._generator = th.Generator()
        self.pools = [SnapshotPool(learner, self._generator) for learner in learners]
        #: The chance that an episode is self-play.
        self.self_play = 1.0
        self.n_steps = 0
        #: ``[envs, agents]``, of the episodes in progress.
        self._returns = np.zeros((0, 0))

    def seed(self, seed: int, rank: int) -> None:
        numpy_seed, torch_seed = np.random.SeedSequence([seed, 1], n_children_spawned=2 * rank).spawn(2)
        self._rng = np.random.default_rng(numpy_seed)
        self._generator.manual_seed(int(torch_seed.generate_state(1)[0]))

    def take_snapshots(self, pool_size: int) -> None:
        for pool in self.pools:
            pool.take_snapshot(pool_size)
            pool.draw(self._rng)

    def split_pool(self, index: int, learners: Sequence[SideLearner]) -> None:
        """Replace a pool by a copy for each of these learners. New episodes must start after this."""
        state = self.pools[index].state_dict()
        pools = [SnapshotPool(learner, self._generator) for learner in learners]
        for pool in pools:
            pool.load_state_dict(state)
            pool.draw(self._rng)
        self.pools[index : index + 1] = pools

    def start_episodes(self, n_envs: int) -> None:
        for pool in self.pools:
            pool.start_episodes(n_envs)
        self._returns = np.zeros((n_envs, len(self.pools[0].learner.view.whole)))
        self._draw_matches(np.arange(n_envs))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        for pool in self.pools:
            pool.act(observation, actions)

    def observe(self, transition: Transition) -> None:
        self._returns += transition.step.env_rewards
        self.n_steps += 1
        for pool in self.pools:
            pool.observe(transition)
            if self.n_steps % _STEPS_PER_DRAW == 0:
                pool.draw(self._rng)
        if len(transition.ended):
            self._add_results(transition.ended)
            self._returns[transition.ended] = 0
            self._draw_matches(transition.ended)

    def _sides(self) -> Iterator[tuple[SnapshotPool, np.ndarray, np.ndarray]]:
        """For each side: its pool, its agents' indices, and its ``[envs]`` part of the pool's ``in_charge``."""
        for pool in self.pools:
            agent_indices = pool.learner.view.agent_indices
            for agents, in_charge in zip(agent_indices, pool.in_charge.reshape(len(agent_indices), -1), strict=True):
                yield pool, agents, in_charge

    def _draw_matches(self, env_indices: np.ndarray) -> None:
        sides = list(self._sides())
        is_self_play = self._rng.random(len(env_indices)) < self.self_play
        learners_side = self._rng.integers(len(sides), size=len(env_indices))
        is_hard = self._rng.integers(2, size=len(env_indices))
        for side, (pool, _, in_charge) in enumerate(sides):
            in_charge[env_indices] = np.where(is_self_play | (learners_side == side), NOBODY, pool.drawn[is_hard])
        for pool in self.pools:
            pool.learner.in_charge = pool.in_charge == NOBODY

    def _add_results(self, env_indices: np.ndarray) -> None:
        """Tell each snapshot how the learner has done against it in the episodes that have just ended."""
        sides = list(self._sides())
        # Both are ``[sides, episodes]``.
        numbers = np.array([in_charge[env_indices] for _, _, in_charge in sides])
        returns = np.array([self._returns[env_indices][:, agents].mean(axis=1) for _, agents, _ in sides])
        learner_returns = returns[(numbers == NOBODY).argmax(axis=0), np.arange(len(env_indices))]
        all_scores = (np.sign(learner_returns - returns) + 1) / 2
        for (pool, _, _), played, scores in zip(sides, numbers, all_scores, strict=True):
            for number in np.unique(played[played != NOBODY]):
                pool.find(number).add_results(learner_returns[played == number], scores[played == number])

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state().numpy(),
            "n_steps": self.n_steps,
            "returns": self._returns,
            "pools": [pool.state_dict() for pool in self.pools],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(th.from_numpy(state["generator"]))
        self.n_steps = state["n_steps"]
        self._returns = state["returns"]
        for pool, saved in zip(self.pools, state["pools"], strict=True):
            pool.load_state_dict(saved)
