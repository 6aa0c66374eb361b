"""What random play shows of an env: its episodes, its rewards and its speed."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import learned_reward_of, without_learned_reward
from sb3_marl.networks.entities.nodes import hidden_sets
from sb3_marl.spaces.groups import Group, role_of
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import ActionScale, bounded
from sb3_marl.training.action_noise import random_actions
from sb3_marl.training.scoring.opposed_sides import cancelling_sides

#: Play goes on until there are this many episodes and steps, or until one of the two limits is reached.
_ENOUGH_EPISODES = 12
_ENOUGH_STEPS = 500
_MOST_STEPS = 5000
_MOST_SECONDS = 15.0
#: Rewards are sparse if a smaller share of the steps has any.
_SPARSE = 0.25
#: A reward of this many times the typical one is a spike.
_SPIKE = 500
#: Two roles are opposed if the correlation of their rewards is below this.
_OPPOSED = -0.2
#: Rewards come late if the last tenth of a typical episode holds more than this share of them, by size.
_LATE = 1 / 3


class Episode(NamedTuple):
    length: int
    #: Whether a time limit ended it.
    truncated: bool
    #: ``[agents]``
    returns: np.ndarray
    #: The env copy that played it, and the step with which it began.
    env_index: int
    start: int


@dataclass(frozen=True)
class Profile:
    roster: Roster
    episodes: list[Episode]
    #: ``[steps, agents]``, over all envs. A fixed cost for each step tells the agents nothing, and is left out.
    rewards: np.ndarray
    #: Steps that each env took.
    n_steps: int
    #: The median time of a step of the ``VecEnv``, divided by its number of envs.
    seconds_per_step: float
    #: Whether agents learn from a reward such as GAIL's. It is dense and each agent's own, whatever the env's is like.
    has_learned_reward: bool = False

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
    def share_of_rewarded_steps(self) -> float:
        return 1.0 if self.has_learned_reward else float(self.rewards.any(axis=1).mean())

    @property
    def typical_reward(self) -> float:
        """The median size of the rewards that are not 0."""
        sizes = np.abs(self.rewards[self.rewards != 0])
        return float(np.median(sizes)) if len(sizes) else 0.0

    @property
    def largest_reward(self) -> float:
        return float(np.abs(self.rewards).max())

    @property
    def is_sparse(self) -> bool:
        return self.share_of_rewarded_steps < _SPARSE

    @property
    def has_spikes(self) -> bool:
        return not self.has_learned_reward and self.largest_reward > _SPIKE * self.typical_reward

    @property
    def has_late_rewards(self) -> bool:
        """Whether much depends on how an episode ends, as with a deadline. A failure that cuts it short is none."""
        sizes = np.abs(self.rewards).sum(axis=1).reshape(self.n_steps, -1)  # [steps, envs]
        length = self.episode_length
        is_late = []
        for episode in self.episodes:
            if episode.length == length:
                own = sizes[episode.start : episode.start + length, episode.env_index]
                is_late.append(own[length * 9 // 10 :].sum() > _LATE * own.sum())
        return sum(is_late) > len(is_late) / 2

    @property
    def has_team_reward(self) -> bool:
        """Whether all agents always got the same reward. If none has got any, nothing says so."""
        is_shared = self.rewards.any() and (self.rewards == self.rewards[:, :1]).all()
        return bool(is_shared and not self.has_learned_reward)

    @property
    def random_return(self) -> float:
        """The mean over agents and episodes, or 0 if none has ended."""
        return float(np.mean([episode.returns for episode in self.episodes])) if self.episodes else 0.0

    @property
    def has_opposed_roles(self) -> bool:
        """Whether one role's rewards tend to fall as another's rise, as a predator's and its prey's do."""
        returns = np.array([episode.returns for episode in self.episodes]).reshape(-1, len(self.roster))
        by_step = _correlations([self.rewards[:, group].mean(axis=1) for group in self.like_agents])
        # Teammates that get their rewards at different steps do well in the same episodes.
        by_episode = _correlations([returns[:, group].mean(axis=1) for group in self.like_agents])
        return bool(((by_step < _OPPOSED) & (by_episode < 0)).any())

    @property
    def is_zero_sum(self) -> bool:
        returns = np.array([episode.returns for episode in self.episodes])
        return bool(self.episodes and cancelling_sides(self.roster, returns))

    @property
    def is_constant_sum(self) -> bool:
        """Whether the agents' returns vary and their sum does not, as when a win is worth 1 and a loss 0."""
        returns = np.array([episode.returns for episode in self.episodes])
        return bool(self.episodes and returns.sum(axis=1).std() < 1e-4 * returns.std(axis=0).mean())

    @property
    def like_agents(self) -> list[Group]:
        """The agents by role and spaces."""
        members: dict[tuple[int, str], list[int]] = {}
        for block in self.roster.blocks:
            for agent in block.agents:
                members.setdefault((block.index, role_of(agent)), []).append(self.roster.index[agent])
        return [tuple(group) for group in members.values()]

    @property
    def has_discrete_actions(self) -> bool:
        return any(block.action.categories for block in self.roster.blocks)

    @property
    def has_continuous_actions(self) -> bool:
        return any(block.action.n_continuous for block in self.roster.blocks)

    @property
    def has_unbounded_actions(self) -> bool:
        return not all(bounded(block.action).all() for block in self.roster.blocks)

    @property
    def has_entities(self) -> bool:
        return self.roster.has_sets or any(hidden_sets(block.observation) for block in self.roster.blocks)

    @property
    def has_images(self) -> bool:
        return any(block.observation.image_shapes for block in self.roster.blocks)


def profile_of(venv: VecEnv) -> Profile:
    """Play random episodes. A learned reward must not learn from them, nor its updates count as the env's time."""
    driver = EnvDriver(without_learned_reward(venv))
    driver.report_waiting(False)
    roster = driver.roster
    scale = ActionScale(roster)
    rng = np.random.default_rng(0)
    # The length and the returns of the episode in progress in each env.
    lengths = np.zeros(venv.num_envs, int)
    returns = np.zeros((venv.num_envs, len(roster)))
    episodes: list[Episode] = []
    rewards = []
    durations: list[float] = []

    observation = driver.read(driver.reset())
    while len(durations) < _MOST_STEPS and sum(durations[1:]) < _MOST_SECONDS:  # The first step may compile.
        actions = driver.to_env(scale.to_env(random_actions(roster, observation, venv.num_envs, rng)))
        started = time.perf_counter()
        step = driver.step(actions, len(durations) * venv.num_envs)
        durations.append(time.perf_counter() - started)
        observation = driver.read(step.new_obs)
        rewards.append(step.rewards.copy())
        lengths += 1
        returns += step.rewards
        for env_index in np.flatnonzero(step.dones).tolist():
            truncated = bool(step.truncated[env_index].any())
            length = int(lengths[env_index])
            episodes.append(Episode(length, truncated, returns[env_index].copy(), env_index, len(durations) - length))
        lengths[step.dones] = 0
        returns[step.dones] = 0
        # Among many envs the short episodes end first, so each env must have finished one.
        seen_enough = len(episodes) >= _ENOUGH_EPISODES and len(durations) * venv.num_envs >= _ENOUGH_STEPS
        if seen_enough and lengths.max() < len(durations):
            break
    # The median leaves out the steps during which another program had the core.
    seconds_per_step = float(np.median(durations)) / venv.num_envs
    step_rewards = _without_step_cost(np.concatenate(rewards))
    has_learned_reward = learned_reward_of(venv) is not None
    return Profile(roster, episodes, step_rewards, len(durations), seconds_per_step, has_learned_reward)


def _without_step_cost(rewards: np.ndarray) -> np.ndarray:
    """Among steps that cost 1, one that costs nothing has a reward of 1."""
    median = np.median(rewards)  # If most steps have the same reward, it is this.
    is_step_cost = median < 0 and (rewards == median).mean() > 0.5
    return rewards - median if is_step_cost else rewards


def _correlations(series: list[np.ndarray]) -> np.ndarray:
    """``[series, series]``, with 0 for one that does not vary."""
    if len(series[0]) < 2:
        return np.zeros((len(series), len(series)))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(np.atleast_2d(np.corrcoef(series)))
