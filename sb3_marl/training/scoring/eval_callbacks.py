"""Fits SB3's ``EvalCallback`` and its subclasses, such as sb3-contrib's and ours, to a model of sb3_marl."""

import os
import warnings
from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, is_vecenv_wrapped

from sb3_marl.envs.as_roster import laid_out_as
from sb3_marl.envs.contract import roster_of, speaks_contract
from sb3_marl.envs.forms.masks import MASK_METHOD
from sb3_marl.envs.vectorize import vectorize
from sb3_marl.envs.with_roster import WithRoster
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.training.fleets.stand_ins import why_not_carried, why_not_joined, why_not_served, why_other_side
from sb3_marl.training.fleets.weights import has_same_outlines
from sb3_marl.training.scoring.eval_envs import AgainstRandom, EndlessEpisodeWarning
from sb3_marl.training.scoring.opposed_sides import OpposedSides, Sides


def init_callback(model: BaseAlgorithm, callback: MaybeCallback, progress_bar: bool) -> BaseCallback:
    """SB3's ``_init_callback``, after which each ``EvalCallback`` has an env that scores the model rightly."""
    given = CallbackList(callback) if isinstance(callback, list) else callback
    if model.env is None and any(_eval_callbacks(given)):
        raise ValueError("SB3's EvalCallback asks for the model's own env. Call set_env first: it is never stepped.")
    with warnings.catch_warnings():
        # SB3 compares the VecEnvs' classes, which also differ for envs that fit, as with and without workers.
        warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
        callback = BaseAlgorithm._init_callback(model, callback, progress_bar)
    evaluators = list(_eval_callbacks(callback))
    for evaluator in evaluators:
        _fit(evaluator)
    folders = [evaluator.best_model_save_path for evaluator in evaluators if evaluator.best_model_save_path is not None]
    model.trainer.best_model_paths = [os.path.join(folder, "best_model") for folder in folders]  # type: ignore[attr-defined]
    return callback


def _eval_callbacks(callback: object) -> Iterator[EvalCallback]:
    if isinstance(callback, EvalCallback):
        yield callback
        yield from _eval_callbacks(callback.callback_on_new_best)
    if isinstance(callback, EventCallback):
        yield from _eval_callbacks(callback.callback)
    if isinstance(callback, CallbackList):
        for member in callback.callbacks:
            yield from _eval_callbacks(member)


def _fit(callback: EvalCallback) -> None:
    chooses_best = callback.best_model_save_path is not None or callback.callback_on_new_best is not None
    has_limits = any(model.cost_limits for model in callback.model.trainer.models)  # type: ignore[attr-defined]
    if chooses_best and has_limits and not getattr(callback, "minds_cost_limits", False):
        raise ValueError(
            "SB3's EvalCallback goes by the return alone, so its best model would be one that breaks cost_limits. "
            "Use sb3_marl.callbacks.EvalCallback, which takes the same arguments."
        )
    env = callback.eval_env
    is_fitted = isinstance(env, EndlessEpisodeWarning)
    if speaks_contract(callback.training_env):
        env = laid_out_as(callback.model.roster, _with_joint_observations(callback))  # type: ignore[attr-defined]
        if _has_other_agents(callback, env) and not is_vecenv_wrapped(env, WithRoster):
            # SB3 hands the observations to ``predict``, which must know whose they are.
            if is_fitted:
                callback.eval_env.venv = WithRoster(callback.eval_env.venv)  # type: ignore[attr-defined]
            env = WithRoster(env)
    if is_fitted:
        return
    if getattr(callback, "use_masking", False):
        # MaskableEvalCallback would ask the env for masks. A joint observation holds them already.
        callback.use_masking = not speaks_contract(env) and env.has_attr(MASK_METHOD)  # type: ignore[attr-defined]
    if speaks_contract(env) and len(roster_of(env)) > 1:
        env = AgainstRandom(env, _SideFinder(callback, env))
    callback.eval_env = EndlessEpisodeWarning(env)


def _has_other_agents(callback: EvalCallback, env: VecEnv) -> bool:
    """Whether the env has other numbers of agents or sizes of sets, which the model can play. Others are refused."""
    trained = roster_of(callback.training_env)
    roster = roster_of(env)
    difference = trained.difference(roster)
    if difference is None:
        return False
    policy = getattr(callback.model, "policy", None)  # A contest has none.
    reason: str | None = "Give it the training env's arguments and wrappers."
    if isinstance(policy, MultiAgentPolicy) and set(trained.agents) != set(roster.agents):
        if policy.channel is None:
            reason = why_not_served(policy, roster)
        else:  # ``predict`` builds the actors anew, so that all of the env's agents hear each other.
            reason = why_other_side(policy, roster.agents) or why_not_carried(policy, roster)
    if isinstance(policy, MultiAgentPolicy) and trained.has_sets and has_same_outlines(trained, roster):
        reason = why_not_joined(policy, roster.agents)  # ``predict`` fits the actors to the sizes.
    if reason is not None:
        raise ValueError(f"eval_env does not fit the model: {difference}. {reason}")
    return True


def _with_joint_observations(callback: EvalCallback) -> VecEnv:
    """SB3 puts a Gymnasium env into a ``DummyVecEnv``, which carries neither several agents nor masks."""
    env = callback.eval_env
    if speaks_contract(env):
        return env
    if type(env) is DummyVecEnv:
        copies = iter(env.envs)
        return vectorize(lambda: next(copies), env.num_envs)
    if getattr(callback, "use_masking", False) and env.has_attr(MASK_METHOD):
        return env
    raise ValueError(
        "eval_env is a VecEnv that does not show the model's agents or action masks. Build it with "
        "sb3_marl.make_vec_env, as the training env was."
    )


class _SideFinder:
    """Gives the opposed sides before each evaluation. In a game of rare rewards, they may only be found late."""

    def __init__(self, callback: EvalCallback, env: VecEnv) -> None:
        self._callback = callback
        self._opposed = OpposedSides(env)
        self._last_sides: Sides | None = None

    def __call__(self) -> Sides:
        sides = self._opposed.for_model(self._callback.model)
        if self._last_sides not in (None, sides):  # The earlier scores were those of self-play.
            self._callback.best_mean_reward = -np.inf
        self._last_sides = sides
        return sides
