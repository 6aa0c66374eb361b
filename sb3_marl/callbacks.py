"""SB3's callbacks, where they need to know about several agents."""

import os
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.diagnostics.episodes import log_labels, record_per_agent
from sb3_marl.diagnostics.infos import Successes
from sb3_marl.envs.contract import REWARDS, roster_of, speaks_contract
from sb3_marl.envs.forms.base import innermost
from sb3_marl.envs.make import as_vec_env
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.evaluation.in_training import NO_BEST_MODEL, EvaluationNumbers, record_infos

__all__ = ["EvalCallback"]


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, for any env that an algorithm takes. It also logs each agent's mean return,
    and the numbers and ``is_success`` in the agents' infos. A model that breaks its ``cost_limits`` is never the best.

    A league, and any model in a zero-sum game, plays each side against random agents, for ``n_eval_episodes`` each.

    :param eval_env: an env, a function that builds one, a name or a ``VecEnv``; not the one that the model trains on.
    :param callback_on_new_best: called when the mean return is the best so far, within any ``cost_limits``.
    :param callback_after_eval: called after each evaluation.
    :param n_eval_episodes: episodes in an evaluation.
    :param eval_freq: steps of the training ``VecEnv`` between evaluations. Each is ``n_envs`` timesteps.
    :param log_path: a folder for ``evaluations.npz``.
    :param best_model_save_path: a folder for ``best_model.zip``.
    :param deterministic: take the likeliest actions and not samples.
    :param render: render the env at each step.
    :param verbose: 0 prints nothing.
    :param warn: warn if a ``VecEnv`` has no monitor.
    """

    minds_cost_limits = True

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
    ) -> None:
        super().__init__(
            as_vec_env(eval_env),
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            n_eval_episodes=n_eval_episodes,
            eval_freq=eval_freq,
            log_path=log_path,
            best_model_save_path=best_model_save_path,
            deterministic=deterministic,
            render=render,
            verbose=verbose,
            warn=warn,
        )
        self._has_broken_limits = False
        self._best_result: Evaluation | None = None
        # A stock single-agent env has only the return that SB3 logs.
        self._labels = log_labels(roster_of(self.eval_env).agents) if speaks_contract(self.eval_env) else []

    def _init_callback(self) -> None:
        if _roots(self.training_env) & _roots(self.eval_env):
            raise ValueError(
                "eval_env is the env that the model trains on, so an evaluation would reset it in the middle of a "
                "training episode. Pass a second env, or the function that builds it."
            )
        super()._init_callback()

    def _on_step(self) -> bool:
        #: Each agent's return in this evaluation: by env copy for running episodes, and for each finished one.
        self._running_returns: dict[int, np.ndarray] = {}
        self._finished_returns: list[np.ndarray] = []
        self._running_successes = Successes()
        self._successes: list[Any] = []
        self._numbers: EvaluationNumbers | None = None
        self._result: Evaluation | None = None
        self._best_before = self.best_mean_reward
        self._is_over_limits = False
        try:
            goes_on = super()._on_step()
        finally:
            self._restore_best()
        is_equal = self._finished_returns and self.last_mean_reward == self._best_before == self.best_mean_reward
        is_tie = is_equal and not self._is_over_limits
        # Many models win every game against random agents, and the latest of them has trained the longest.
        wins_tie = is_tie and getattr(self.eval_env, "opposed_sides", False)
        if wins_tie and self.best_model_save_path is not None:
            self.model.save(os.path.join(self.best_model_save_path, "best_model"))
        if wins_tie or self.best_mean_reward > self._best_before:
            self._best_result = self._result
        return goes_on

    def _on_event(self) -> bool:
        self._restore_best()
        return super()._on_event()

    def _restore_best(self) -> None:
        if self._is_over_limits:
            self.best_mean_reward = self._best_before

    def _on_training_end(self) -> None:
        if self._has_broken_limits and self.best_mean_reward == -np.inf:
            warnings.warn(NO_BEST_MODEL, stacklevel=1)

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """SB3 calls this for each step of each env copy. It is the only hook that runs before the log is written."""
        env_index = locals_["i"]
        info = locals_["info"]
        # Where the model plays each side in turn, only the last of those episodes is reported.
        is_reported = locals_["done"] and ("episode" in info or not locals_["is_monitor_wrapped"])
        if self._labels:
            self._add_rewards(env_index, info[REWARDS], is_reported)
        self._add_numbers(env_index, locals_["observations"], info, is_reported)
        self._running_successes.add(env_index, info)
        if locals_["done"]:
            self._add_success(self._running_successes.end_episode(env_index, info))

    def _add_rewards(self, env_index: int, rewards: np.ndarray, ends_return: bool) -> None:
        self._running_returns[env_index] = self._running_returns.get(env_index, np.zeros(len(rewards))) + rewards
        if ends_return:
            self._finished_returns.append(self._running_returns.pop(env_index))
            record_per_agent(self.logger, "eval/ep_rew", self._labels, np.mean(self._finished_returns, axis=0))

    def _add_numbers(self, env_index: int, observations: Any, info: dict[str, Any], ends_episode: bool) -> None:
        self._numbers = self._numbers or EvaluationNumbers(self.model, self.eval_env, self.n_eval_episodes)
        result = self._numbers.add(env_index, observations, info, ends_episode)
        if result is None:
            return
        self._result = result
        self._review_best(result)
        record_infos(self.logger, result)
        for verdict in result.verdicts() if self.verbose else ():
            print(verdict)
        if not result.keeps_limits:
            self._is_over_limits = True
            self._has_broken_limits = True
            self.best_mean_reward = np.inf  # SB3 is about to compare the return with this.

    def _review_best(self, latest: Evaluation) -> None:
        """A bound may have been lowered since the best model was chosen."""
        if self._best_result is None or replace(self._best_result, limits=latest.limits).keeps_limits:
            return
        self._best_result = None
        self.best_mean_reward = -np.inf
        self._best_before = -np.inf
        warnings.warn(
            "The best model so far does not keep the cost_limits as they are now. The first model that does replaces "
            "it. Until then, any best_model.zip is over the limits.",
            stacklevel=1,
        )

    def _add_success(self, success: object) -> None:
        if success is not None:
            self._successes.append(success)
        if self.log_path is None or len(self._successes) == self.n_eval_episodes:
            self._is_success_buffer = list(self._successes)
        elif self._successes:
            # SB3 saves all evaluations' successes as one array, and fails if their numbers differ.
            self.logger.record("eval/success_rate", np.mean(self._successes))


def _roots(venv: VecEnv) -> set[int]:
    """The identities of the objects that hold the episodes' state. Two ``VecEnv``s that share one are not apart."""
    held = [getattr(env, "env", env) for env in getattr(venv.unwrapped, "envs", ())]
    return {id(venv.unwrapped), *(id(innermost(env)) for env in held)}
