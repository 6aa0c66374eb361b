"""Finds out whether a game is zero-sum. Against itself, a model's mean return is then always 0."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.as_roster import InModelsOrder
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.training.action_noise import random_actions

#: The agents of each side of a game.
Sides: TypeAlias = tuple[tuple[AgentID, ...], ...]

#: Returns cancel if their sum is at most this share of one side's, which leaves room for a small cost of each step.
_LARGEST_SUM = 0.2
#: For the model's play and for random play: the number of episodes, and the most steps that they may take together.
_MODEL_PLAY = (4, 2000)
_RANDOM_PLAY = (40, 10_000)


class OpposedSides:
    """Finds the sides of a zero-sum game, from a few episodes of the model and, if their returns cancel, random ones.

    :param before_step: is called before each step of the env.
    """

    def __init__(self, env: VecEnv, before_step: Callable[[], object] = lambda: None) -> None:
        self._env = without_learned_reward(env)
        self._before_step = before_step
        self._random_returns: np.ndarray | None = None
        #: None until there have been rewards to judge by.
        self._found: Sides | None = None
        #: Whether the model needs the observations of waiting agents, here and in the evaluation that follows.
        self._hears_waiting = False

    def for_model(self, model: Any) -> Sides:
        """The sides that the model must be scored on one at a time, or none. This may reset the env and play in it."""
        league_sides: Sides = getattr(model, "_opposed_sides", ())
        if league_sides:
            return league_sides
        roster = getattr(model, "roster", None)
        if roster is None or len(roster) < 2 or roster.difference(roster_of(self._env)) is not None:
            return ()
        if self._found is None:
            self._hears_waiting = any(not own.policy.actor.decentralized for own in model.trainer.models)
            self._found = self.for_returns(self._play_model(model))
        return self._found or ()

    def for_returns(self, self_play_returns: np.ndarray) -> Sides | None:
        """As ``cancelling_sides``, for a policy that has got these returns against itself."""
        roster = roster_of(self._env)
        in_self_play = cancelling_sides(roster, self_play_returns)
        if in_self_play == () or len(roster) < 2:
            return ()
        # One policy's returns may cancel by chance, so random play decides where it can.
        if self._random_returns is None:
            self._random_returns = self._play_at_random(roster)
        in_random_play = cancelling_sides(roster, self._random_returns)
        return in_self_play if in_random_play is None else in_random_play

    def _play_model(self, model: Any) -> np.ndarray:
        state = None

        def act(observation: JointObservation, starts: np.ndarray) -> np.ndarray:
            nonlocal state
            actions, state = model.predict(InModelsOrder(observation), state, starts, deterministic=True)
            return np.asarray(actions)

        return self._returns(act, *_MODEL_PLAY)

    def _play_at_random(self, roster: Roster) -> np.ndarray:
        scale = ActionScale(roster)
        rng = np.random.default_rng(0)

        def act(observation: JointObservation, starts: np.ndarray) -> np.ndarray:
            scaled = random_actions(roster, roster.latest(observation), len(starts), rng)
            return roster.cast_actions(scale.to_env(scaled))

        return self._returns(act, *_RANDOM_PLAY)

    def _returns(self, act: Callable[[Any, np.ndarray], np.ndarray], n_episodes: int, most_steps: int) -> np.ndarray:
        """``[episodes, agents]``. If no episode ends, those are the unfinished ones."""
        driver = EnvDriver(self._env)
        driver.report_waiting(self._hears_waiting)
        observation = driver.reset()
        starts = np.ones(self._env.num_envs, bool)
        running = np.zeros((self._env.num_envs, len(driver.roster)))
        finished: list[np.ndarray] = []
        for timestep in range(most_steps):
            self._before_step()
            step = driver.step(act(observation, starts), timestep)
            observation = step.new_obs
            starts = step.dones
            running += step.rewards
            finished.extend(running[step.dones])
            running[step.dones] = 0
            if len(finished) >= n_episodes:
                break
        return np.array(finished) if finished else running


def cancelling_sides(roster: Roster, returns: np.ndarray) -> Sides | None:
    """The sides, if their returns add up to 0; none, if they do not; or None, if these episodes cannot tell.

    Another constant sum does not count, since a team that shares out a fixed amount of food has one too.

    :param returns: ``[episodes, agents]``. Agents with equal returns in all episodes are a side.
    """
    members: dict[tuple[float, ...], list[AgentID]] = {}
    for agent, own_returns in zip(roster.agents, returns.T.tolist(), strict=True):
        members.setdefault(tuple(own_returns), []).append(agent)
    by_side = np.array(list(members)).T
    size = np.abs(by_side).mean()
    varies = by_side.std(axis=0).mean() > 1e-6 * size

    # Sides of different sizes may cancel agent by agent, or side by side.
    for sums in (returns.sum(axis=1), by_side.sum(axis=1)):
        if np.abs(sums).mean() < _LARGEST_SUM * size:
            return tuple(tuple(side) for side in members.values())
    return () if varies else None
