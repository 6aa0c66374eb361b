"""Logs as joint steps, in which each row holds all agents that acted at one time."""

from collections.abc import Sequence

import numpy as np

from sb3_marl.buffers.links import CONTINUES, DONES, N_ENVS, NEXT_STEP, TERMINATED, TRUNCATED, observation_to_bootstrap
from sb3_marl.buffers.store import Arrays
from sb3_marl.buffers.transitions import NEXT, NOW
from sb3_marl.datasets.agent_steps import AgentSteps, episode_of_each_row, has_rewards, step_of_each_row
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.packing import write_observations, write_steps
from sb3_marl.spaces.roster import ACTING, STATE, Roster
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.utils.validation import listing

NEEDS_REWARDS = (
    "Name the reward's column in from_table, or give each Trajectory its rewards. Without any, use behavior_cloning."
)


class JointSteps:
    """The episodes end to end, in a roster's arrays. An agent that does not act at a step is absent from its row.

    :param for_cloning: the logs need no rewards, and may lack some agents.
    """

    def __init__(
        self, logs: Demonstrations, roster: Roster, minds_bounds: bool = True, for_cloning: bool = False
    ) -> None:
        self._entries = entries = logs.by_agent()
        self.roster = roster
        self._rows_of_agents, episode_of_row = _rows_of_agents(entries)
        n_rows = len(episode_of_row)
        #: Each episode's number of rows, and its first row.
        self.lengths = np.unique(episode_of_row, return_counts=True)[1]
        self.first_rows = self.lengths.cumsum() - self.lengths
        self.observation = roster.blank((n_rows,))
        self.observation.pop(STATE, None)
        #: ``[rows, agents]``
        self.rewards = np.zeros((n_rows, len(roster)), np.float32)
        self.terminated = np.zeros((n_rows, len(roster)), bool)

        scale = ActionScale(roster)
        actions = np.tile(scale.centre.astype(np.float32), (n_rows, 1))
        for entry, rows in zip(entries, self._rows_of_agents, strict=True):
            write_steps(roster, entry, self.observation, actions, rows, minds_bounds)
            if not (has_rewards(entry) or for_cloning):
                raise ValueError(f"The logs lack the rewards of agent {entry['agent']!r}. {NEEDS_REWARDS}")
            index = roster.index[entry["agent"]]
            self.observation[ACTING][rows, index] = True
            self.rewards[rows, index] = entry.get("rewards", 0.0)
            self.terminated[rows, index] = entry.get("terminated", False)
        #: Joint actions, with continuous values in [-1, 1].
        self.actions = scale.from_env(actions)

        roster.check_values(self.observation, " in the logs", masks=not for_cloning)
        logged_agents = {entry["agent"] for entry in entries}
        missing = [agent for agent in roster.agents if agent not in logged_agents]
        if missing and not for_cloning:
            raise ValueError(f"The logs have no step of {listing(missing)}. Log every agent of the model.")

    @property
    def last_rows(self) -> np.ndarray:
        return self.first_rows + self.lengths - 1

    def times(self) -> np.ndarray:
        """Each row's number within its episode."""
        return np.arange(len(self.rewards)) - np.repeat(self.first_rows, self.lengths)

    def unfinished_rewards(self, with_terminations: bool) -> np.ndarray:
        """Those of the agents' last steps in an episode, where neither a termination nor an observation follows."""
        rewards = []
        for entry, rows in zip(self._entries, self._rows_of_agents, strict=True):
            has_open_end = entry["lengths"] > 0
            if "final_episodes" in entry:
                has_open_end[entry["final_episodes"]] = False
            last_rows = rows[entry["lengths"].cumsum()[has_open_end] - 1]
            index = self.roster.index[entry["agent"]]
            is_terminated = self.terminated[last_rows, index] & with_terminations
            rewards.append(self.rewards[last_rows[~is_terminated], index])
        return np.concatenate(rewards)

    def returns(self) -> np.ndarray:
        """``[episodes, agents]``"""
        return np.add.reduceat(self.rewards, self.first_rows, dtype=np.float64)

    def all_terminate(self) -> np.ndarray:
        """For each episode, whether the last step of every agent in it is a termination."""
        row_numbers = np.arange(len(self.rewards), dtype=np.int32)[:, None]
        last_rows = np.maximum.reduceat(np.where(self.observation[ACTING], row_numbers, -1), self.first_rows)
        has_ended = np.take_along_axis(self.terminated, last_rows, axis=0) | (last_rows < 0)
        return np.asarray(has_ended.all(axis=1))

    def replay_columns(self, with_terminations: bool = True) -> Arrays:
        """The steps as a replay buffer holds those of one env.

        Where no observation follows an action that does not terminate, its transition is not complete, and so is not
        learned from. A last row with only such actions just supplies the next observation of the row before it.

        :param with_terminations: False takes a termination for the place where an agent's log stops.
        """
        terminated = self.terminated & with_terminations
        continues = np.ones(len(terminated), bool)
        continues[self.last_rows] = False
        next_observation = {key: np.roll(array, -1, axis=0) for key, array in self.observation.items()}
        for key, array in next_observation.items():
            array[self.last_rows] = self.roster.blank()[key]
        truncated = np.zeros_like(terminated)
        for entry, rows in zip(self._entries, self._rows_of_agents, strict=True):
            if "final_episodes" not in entry:
                continue
            last_steps = entry["lengths"].cumsum()[entry["final_episodes"]] - 1
            last_rows = rows[last_steps]
            index = self.roster.index[entry["agent"]]
            # Without a mask of its own, a final observation has that of the step before.
            masks = entry["action_masks"][last_steps] if "action_masks" in entry else None
            write_observations(
                self.roster, entry["agent"], entry["final_observations"], next_observation, last_rows, masks
            )
            truncated[last_rows, index] = ~terminated[last_rows, index]
        next_observation = observation_to_bootstrap(self.roster, self.observation, next_observation, truncated)

        is_kept = continues | (terminated | truncated).any(axis=1)
        continues &= np.roll(is_kept, -1)
        dones = np.zeros_like(continues)
        dones[self.last_rows] = self.all_terminate() & with_terminations
        columns = {
            **{NOW + key: array for key, array in self.observation.items()},
            **{NEXT + key: array for key, array in next_observation.items()},
            "actions": self.actions,
            "rewards": self.rewards,
            TERMINATED: terminated,
            TRUNCATED: truncated,
            DONES: dones,
            CONTINUES: continues,
            N_ENVS: np.ones(len(dones), np.int32),
            NEXT_STEP: (continues & ~truncated.any(axis=1)).astype(np.int32),
        }
        return {name: array[is_kept] for name, array in columns.items()}


def _rows_of_agents(entries: Sequence[AgentSteps]) -> tuple[list[np.ndarray], np.ndarray]:
    """The joint row of each agent's steps, and each joint row's episode. A step at which nobody acts has no row."""
    times = [(episode_of_each_row(entry) << 32) + step_of_each_row(entry) for entry in entries]
    distinct_times = np.unique(np.concatenate(times))
    return [distinct_times.searchsorted(own) for own in times], distinct_times >> 32
