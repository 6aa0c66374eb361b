"""The env's own numbers and the limits, in the evaluations that callbacks make during training."""

from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.diagnostics.numbers import EpisodeNumbers, NumberReader, record_summaries
from sb3_marl.envs.contract import PLAYED, Info, roster_of, speaks_contract
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.players.limits import limits_of
from sb3_marl.spaces.roster import ACTING, WAITING

NO_BEST_MODEL = "There is no best model, since no evaluation has kept the cost_limits. Train for longer."


def record_infos(logger: Logger, result: Evaluation) -> None:
    record_summaries(logger, "eval_env", result.summaries())
    if result.limits:
        logger.record("eval/keeps_limits", float(result.keeps_limits))


class EvaluationNumbers:
    """Follows SB3's ``evaluate_policy``, which tells a callback of each step of each env copy."""

    def __init__(self, model: object, env: VecEnv, n_episodes: int) -> None:
        self._roster = roster = roster_of(env)
        self._is_joint = speaks_contract(env)
        self._n_episodes = n_episodes
        self._limits = limits = limits_of(model, roster)
        self._reader = NumberReader(roster, [limit.key for limit in limits])
        self._numbers = EpisodeNumbers({}, {})
        #: By env copy, the number of its episode in progress.
        self._episodes: dict[int, int] = {}
        self._n_ended = 0

    def add(self, env_index: int, observations: Any, info: Info, ends_episode: bool) -> Evaluation | None:
        """After the last step of the last episode, this returns an ``Evaluation`` without returns.

        :param observations: those of all env copies, from before the step.
        """
        n_agents = len(self._roster)
        flags = {ACTING: np.ones((1, n_agents), bool)}
        if self._is_joint:  # Under a frame stack, the newest flags come last.
            flags = {
                key: observations[key][[env_index], -n_agents:] > 0 for key in (ACTING, WAITING) if key in observations
            }
        flags = {key: own & info.get(PLAYED, True) for key, own in flags.items()}
        episode = self._episodes.setdefault(env_index, self._n_ended + len(self._episodes))
        self._numbers.add(self._reader.read(flags, [info]), 0, episode, self._n_episodes)
        if ends_episode:
            del self._episodes[env_index]
            self._n_ended += 1
        if self._n_ended < self._n_episodes:
            return None
        sums, maxima = self._numbers.by_agent(self._roster.agents, self._n_episodes)
        return Evaluation({}, np.zeros(0), infos=sums, info_maxima=maxima, limits=self._limits)
