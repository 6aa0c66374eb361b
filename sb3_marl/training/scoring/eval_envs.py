"""The ``VecEnv`` wrappers that evaluations by SB3's ``evaluate_policy`` run in."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_marl.envs.contract import PLAYED, REWARDS, layers_of, roster_of
from sb3_marl.envs.reward_wrappers import ScoreBy
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.envs.watch import EnvWatch
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.training.action_noise import random_actions
from sb3_marl.training.scoring.opposed_sides import Sides

_LONG_EPISODE = 10_000


def warn_if_endless(episode_length: int) -> None:
    """Call this at every step. A long episode may still end, so the evaluation goes on."""
    if episode_length == _LONG_EPISODE:
        warnings.warn(
            f"An evaluation episode has not ended after {_LONG_EPISODE:,} steps, and the evaluation waits for it. A "
            "policy that always takes its likeliest action may never end one. Give the env a time limit, such as "
            "max_cycles or Gymnasium's TimeLimit.",
            stacklevel=2,
        )


class EndlessEpisodeWarning(VecEnvWrapper):
    """Warns of an episode that does not seem to end. Its resets also end those of a model that trains on this env."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._episode_lengths = np.zeros(self.num_envs, int)

    def reset(self) -> VecEnvObs:
        self._episode_lengths[:] = 0
        EnvWatch(self.venv).claim()
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        self._episode_lengths += 1
        self._episode_lengths[dones] = 0
        warn_if_endless(self._episode_lengths.max())
        return observation, rewards, dones, infos


class AgainstRandom(VecEnvWrapper):
    """Lets a model play each of some opposed sides in turn, while the other agents act at random.

    A round has an episode for each side, and only its last reports ``info["episode"]``, as with Atari's lives. So
    ``evaluate_policy`` counts rounds, whose return is the mean over agents of what each got in its side's episode.

    :param find_sides: is called at each reset. If it gives no sides, the model plays all agents.
    """

    def __init__(self, venv: VecEnv, find_sides: Callable[[], Sides]) -> None:
        super().__init__(venv)
        self._find_sides = find_sides
        self._joint_roster = roster_of(venv)
        self._action_scale = ActionScale(self._joint_roster)
        self._scored_rows = _scored_rows(venv)
        self.opposed_sides: Sides = ()

    def reset(self) -> VecEnvObs:
        roster = self._joint_roster
        self.opposed_sides = self._find_sides()
        sides = [side for side in self.opposed_sides if any(roster.index[a] in self._scored_rows for a in side)]
        #: ``[sides, agents]`` and ``[sides, joint action]``: what the model controls.
        self._own_agents = np.array([[agent in side for agent in roster.agents] for side in sides])
        self._own_columns = np.array([np.isin(range(roster.action_size), roster.columns_of_all(s)) for s in sides])
        # Every evaluation meets the same opponent.
        self._opponent_rng = np.random.default_rng(0)
        #: For each env copy: the side that the model plays, and the sums over the round so far.
        self._side_in_play = np.zeros(self.num_envs, int)
        self._round_returns = np.zeros(self.num_envs)
        self._round_lengths = np.zeros(self.num_envs, int)
        self._observation: Any = self.venv.reset()
        return self._observation

    def step_async(self, actions: np.ndarray) -> None:
        if self.opposed_sides:
            roster = self._joint_roster
            drawn = random_actions(roster, roster.latest(self._observation), self.num_envs, self._opponent_rng)
            mixed = np.where(self._own_columns[self._side_in_play], actions, self._action_scale.to_env(drawn))
            actions = roster.cast_actions(mixed)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self._observation, rewards, dones, inner_infos = self.venv.step_wait()
        infos = [dict(info) for info in inner_infos]
        if self.opposed_sides:
            for info, side in zip(infos, self._side_in_play, strict=True):
                info[REWARDS] = info[REWARDS] * self._own_agents[side]
                info[PLAYED] = self._own_agents[side]
                info.pop("episode", None)
            rewards = np.array([info[REWARDS][self._scored_rows].mean() for info in infos])
        self._round_returns += rewards
        self._round_lengths += 1

        n_sides = max(len(self._own_agents), 1)
        self._side_in_play = (self._side_in_play + dones) % n_sides
        for env_index in np.flatnonzero(dones & (self._side_in_play == 0)):
            length = round(self._round_lengths[env_index] / n_sides)
            infos[env_index].setdefault("episode", {"r": float(self._round_returns[env_index]), "l": length})
            self._round_returns[env_index] = 0
            self._round_lengths[env_index] = 0
        return self._observation, rewards, dones, infos

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """``evaluate_policy`` only goes by ``info["episode"]`` if the env has a monitor."""
        return [wrapper_class is Monitor or wrapped for wrapped in self.venv.env_is_wrapped(wrapper_class, indices)]


def _scored_rows(venv: VecEnv) -> list[int]:
    """The agents whose mean is the ``VecEnv``'s reward."""
    outermost = next((layer for layer in layers_of(venv) if isinstance(layer, MultiAgentVecWrapper)), None)
    return outermost._rows if isinstance(outermost, ScoreBy) else list(range(len(roster_of(venv))))
