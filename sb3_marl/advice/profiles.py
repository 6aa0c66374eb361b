"""What random play shows of an env: its episodes, its rewards, its agents and its speed."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.driver import EnvDriver
from sb3_marl.spaces.action_scale import ActionScale
from sb3_marl.spaces.groups import Group
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import PRESENT, JointObservation, Roster
from sb3_marl.training.action_noise import random_actions

#: Play goes on until there are this many episodes and steps, or until one of the two limits is reached.
_ENOUGH_EPISODES = 12
_ENOUGH_STEPS = 500
_MOST_STEPS = 5000
_MOST_SECONDS = 15.0
#: Agents differ if a feature's mean does by this many standard errors. Chance gives that once in 100,000 features.
_CLEAR_DIFFERENCE = 8.0
_FEWEST_EPISODES_TO_COMPARE = 8


class Episode(NamedTuple):
    length: int
    #: Whether a time limit ended it.
    truncated: bool
    #: ``[agents]``
    returns: np.ndarray
    #: For each block, ``[agents, features]``: each agent's mean observation.
    observations: list[np.ndarray]


@dataclass(frozen=True)
class Profile:
    roster: Roster
    episodes: list[Episode]
    #: ``[steps, agents]``, over all copies.
    rewards: np.ndarray
    #: Steps that each copy took.
    n_steps: int
    #: For one step of one copy.
    seconds_per_step: float
    #: Whether every value outside of images was 0 or 1.
    observes_only_flags: bool

    @property
    def episode_length(self) -> int:
        """The longest episode, or the steps that were played if none has ended."""
        return max((episode.length for episode in self.episodes), default=self.n_steps)

    @property
    def episodes_end_early(self) -> bool:
        """Whether random play never came to a time limit. A better team's episodes may then be far longer."""
        lengths = {episode.length for episode in self.episodes}
        return len(lengths) > 1 and not any(episode.truncated for episode in self.episodes)

    @property
    def share_of_steps_paid(self) -> float:
        return float(self.rewards.any(axis=1).mean())

    @property
    def typical_reward(self) -> float:
        """The median size of the rewards that are not 0."""
        sizes = np.abs(self.rewards[self.rewards != 0])
        return float(np.median(sizes)) if len(sizes) else 0.0

    @property
    def largest_reward(self) -> float:
        return float(np.abs(self.rewards).max())

    @property
    def is_zero_sum(self) -> bool:
        returns = np.array([episode.returns for episode in self.episodes]).reshape(-1, len(self.roster))
        return bool(returns.any() and np.abs(returns.sum(axis=1)).max() <= 1e-5 * np.abs(returns).max())

    def look_interchangeable(self, group: Group) -> bool:
        """Whether these agents of one block see different things, and yet the same on average, and earn the same."""
        if len(self.episodes) < _FEWEST_EPISODES_TO_COMPARE:
            return False
        block, _ = self.roster.locate(self.roster.agents[group[0]])
        rows = np.array(group) - block.rows.start
        observations = np.array([episode.observations[block.index][rows] for episode in self.episodes])
        if (observations == observations[:, :1]).all():
            return False  # Nothing but an index could make them act apart.
        returns = np.array([episode.returns[list(group), None] for episode in self.episodes])
        return not (_differ_on_average(observations) or _differ_on_average(returns))


def _differ_on_average(values: np.ndarray) -> bool:
    """A paired t-test of each agent against the first, for ``[episodes, agents, features]``."""
    differences = values[:, 1:] - values[:, :1]
    standard_errors = differences.std(axis=0, ddof=1) / np.sqrt(len(values))
    return bool((np.abs(differences.mean(axis=0)) > _CLEAR_DIFFERENCE * standard_errors).any())


def profile_of(venv: VecEnv) -> Profile:
    """Play random episodes."""
    driver = EnvDriver(venv)
    roster = driver.roster
    scale = ActionScale(roster)
    rng = np.random.default_rng(0)
    running = _RunningEpisodes(roster, venv.num_envs)
    episodes: list[Episode] = []
    rewards = []
    durations: list[float] = []
    vector_keys = [block.keys[VECTOR] for block in roster.blocks if VECTOR in block.keys]
    only_flags = bool(vector_keys)

    observation = driver.read(driver.reset())
    while len(durations) < _MOST_STEPS and sum(durations) < _MOST_SECONDS:
        running.add_observation(observation)
        only_flags = only_flags and all(np.isin(observation[key], (0, 1)).all() for key in vector_keys)
        actions = driver.to_env(scale.to_env(random_actions(roster, observation, venv.num_envs, rng)))
        started = time.perf_counter()
        step = driver.step(actions, len(durations) * venv.num_envs)
        durations.append(time.perf_counter() - started)
        observation = driver.read(step.new_obs)
        rewards.append(step.rewards.copy())
        running.returns += step.rewards
        for copy in np.flatnonzero(step.dones).tolist():
            episodes.append(running.finish(copy, step.truncated[copy].any()))
        # Among many copies the short episodes end first, so each copy must have finished one.
        seen_enough = len(episodes) >= _ENOUGH_EPISODES and len(durations) * venv.num_envs >= _ENOUGH_STEPS
        if seen_enough and running.lengths.max() < len(durations):
            break
    # The median leaves out the steps during which another program had the core.
    seconds_per_step = float(np.median(durations)) / venv.num_envs
    return Profile(roster, episodes, np.concatenate(rewards), len(durations), seconds_per_step, only_flags)


class _RunningEpisodes:
    """Sums over the episode in progress in each env copy."""

    def __init__(self, roster: Roster, n_envs: int) -> None:
        self._blocks = roster.blocks
        self.lengths = np.zeros(n_envs, int)
        self.returns = np.zeros((n_envs, len(roster)))
        self._n_decisions = np.zeros((n_envs, len(roster), 1))
        self._observations = [np.zeros((n_envs, len(block), block.observation.size)) for block in roster.blocks]

    def add_observation(self, observation: JointObservation) -> None:
        present = observation[PRESENT][..., None]
        self.lengths += 1
        self._n_decisions += present
        for block, sums in zip(self._blocks, self._observations, strict=True):
            if VECTOR in block.keys:
                sums += observation[block.keys[VECTOR]] * present[:, block.rows]

    def finish(self, copy: int, truncated: bool) -> Episode:
        n_decisions = np.maximum(self._n_decisions[copy], 1)
        by_block = zip(self._blocks, self._observations, strict=True)
        means = [sums[copy] / n_decisions[block.rows] for block, sums in by_block]
        episode = Episode(int(self.lengths[copy]), bool(truncated), self.returns[copy].copy(), means)
        for sums in (self.lengths, self.returns, self._n_decisions, *self._observations):
            sums[copy] = 0
        return episode
