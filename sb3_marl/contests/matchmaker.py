"""Draws who plays in each env copy when its episode starts, and acts for the snapshots among them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_marl.contests.pool import Pool, Snapshot
from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.spaces.roster import ACTING, JointObservation
from sb3_marl.training.collector import Learner, Transition

#: In place of a snapshot's number: the model that learns.
LEARNER = -1
#: Each snapshot in play costs a pass of its own at every step. So for this many steps, all new episodes draw from the
#: same two snapshots of a pool: any one, and a hard one.
_STEPS_PER_DRAW = 32


class Population:
    """A model that learns, its pool, and who sits in each env copy of its view."""

    def __init__(self, side: SideLearner) -> None:
        self.side = side
        self.pool = Pool(side.model)
        self.players = np.full(0, LEARNER)
        self.featured = np.full(2, LEARNER)
        #: The snapshots' LSTM state.
        self.memory = np.zeros((0, 0, 0), np.float32)

    def start_episodes(self, n_envs: int) -> None:
        view = self.side.view
        self.players = np.full(n_envs * len(view.seats), LEARNER)
        self.memory = np.zeros((len(self.players), len(view.roster), self.side.model.policy.rnn_size), np.float32)

    def act_for_snapshots(self, observation: JointObservation, actions: np.ndarray, generator: th.Generator) -> None:
        view = self.side.view
        must_act = (self.players != LEARNER) & view.by_agent(observation[ACTING]).any(axis=1)
        if not must_act.any():
            return
        seen = view.observation(observation, with_state=False)
        for number in np.unique(self.players[must_act]):
            copies = np.flatnonzero(must_act & (self.players == number))
            policy = self.pool.find(number).policy
            memory = None
            if policy.rnn_size:
                memory = policy.recall((self.memory[copies],), None, len(copies), policy.rnn_size)
            own = {key: array[copies] for key, array in seen.items()}
            scaled = policy.scaled_actions(own, True, generator, memory)
            view.write_actions(actions, copies, policy.unscale_action(scaled))
            if memory is not None:
                self.memory[copies] = memory.next_state()


class Matchmaker(Learner):
    """An episode is either self-play, or has a learner on one random side and snapshots on all the others."""

    def __init__(self, sides: Sequence[SideLearner], seed: int | None) -> None:
        self.populations = [Population(side) for side in sides]
        #: The chance that an episode is self-play.
        self.self_play = 1.0
        self.seed(seed)
        self._n_steps = 0
        #: ``[envs, agents]`` in the episodes in progress.
        self._returns = np.zeros((0, 0))

    def seed(self, seed: int | None) -> None:
        seed = np.random.randint(2**31) if seed is None else seed
        numpy_seed, torch_seed = np.random.SeedSequence([seed, 1]).spawn(2)
        self._rng = np.random.default_rng(numpy_seed)
        self._generator = th.Generator().manual_seed(int(torch_seed.generate_state(1)[0]))

    def replace_side(self, old: SideLearner, sides: Sequence[SideLearner]) -> None:
        """Each of the new sides starts with a copy of the old one's pool."""
        index = [population.side for population in self.populations].index(old)
        populations = [Population(side) for side in sides]
        for population in populations:
            population.pool.load_state_dict(self.populations[index].pool.state_dict())
            self.feature_snapshots(population)
        self.populations[index : index + 1] = populations

    def start_episodes(self, n_envs: int) -> None:
        for population in self.populations:
            population.start_episodes(n_envs)
        self._returns = np.zeros((n_envs, sum(p.side.view.agent_indices.size for p in self.populations)))
        self._seat_players(np.arange(n_envs))

    def act(self, observation: JointObservation, actions: np.ndarray) -> None:
        for population in self.populations:
            population.act_for_snapshots(observation, actions, self._generator)

    def observe(self, transition: Transition) -> None:
        step = transition.step
        self._returns += step.rewards
        self._n_steps += 1
        for population in self.populations:
            if population.memory.size:
                view = population.side.view
                population.memory[view.by_agent(step.terminated | step.truncated | step.dones[:, None])] = 0
            if self._n_steps % _STEPS_PER_DRAW == 0:
                self.feature_snapshots(population)
        if len(transition.ended):
            self._add_results(transition.ended)
            self._returns[transition.ended] = 0
            self._seat_players(transition.ended)

    def feature_snapshots(self, population: Population) -> None:
        pool = population.pool
        if pool.snapshots:
            population.featured = np.array([pool.draw_any(self._rng), pool.draw_hard(self._rng)])
            pool.release(population.players)

    def _seat_players(self, env_indices: np.ndarray) -> None:
        n_episodes = len(env_indices)
        n_seats = sum(len(population.side.view.seats) for population in self.populations)
        is_self_play = self._rng.random(n_episodes) < self.self_play
        learners_seat = self._rng.integers(n_seats, size=n_episodes)
        is_hard = self._rng.integers(2, size=n_episodes)
        seat_number = 0
        for population in self.populations:
            for players in population.players.reshape(len(population.side.view.seats), -1):
                is_learner = is_self_play | (learners_seat == seat_number)
                players[env_indices] = np.where(is_learner, LEARNER, population.featured[is_hard])
                seat_number += 1
            population.side.controls = population.players == LEARNER

    def _add_results(self, env_indices: np.ndarray) -> None:
        """Tell each snapshot how the learner has done against it in the episodes that have just ended."""
        seats: list[tuple[Pool, np.ndarray]] = []
        seat_returns = []
        for population in self.populations:
            view = population.side.view
            for agents, players in zip(
                view.agent_indices, population.players.reshape(len(view.seats), -1), strict=True
            ):
                seats.append((population.pool, players[env_indices]))
                seat_returns.append(self._returns[env_indices][:, agents].mean(axis=1))
        learners_seat = np.argmax([players == LEARNER for _, players in seats], axis=0)
        learner_returns = np.array(seat_returns)[learners_seat, np.arange(len(env_indices))]
        for (pool, players), returns in zip(seats, seat_returns, strict=True):
            scores = (np.sign(learner_returns - returns) + 1) / 2
            for number in np.unique(players[players != LEARNER]):
                pool.find(number).add_results(learner_returns[players == number], scores[players == number])

    def tried_snapshots(self, population: Population) -> list[Snapshot]:
        return [snapshot for snapshot in population.pool.snapshots if snapshot.n_episodes]

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state().numpy(),
            "n_steps": self._n_steps,
            "returns": self._returns,
            "populations": [
                {"pool": p.pool.state_dict(), "players": p.players, "featured": p.featured, "memory": p.memory}
                for p in self.populations
            ],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(th.from_numpy(state["generator"]))
        self._n_steps = state["n_steps"]
        self._returns = state["returns"]
        for population, saved in zip(self.populations, state["populations"], strict=True):
            population.pool.load_state_dict(saved["pool"])
            population.players = saved["players"]
            population.featured = saved["featured"]
            population.memory = saved["memory"]
            population.side.controls = population.players == LEARNER
