"""``recommend`` and its result."""

import textwrap
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.advice.choices import Choice, Situation, choices_for
from sb3_marl.advice.profiles import profile_of
from sb3_marl.algorithms import find_algorithm
from sb3_marl.contests.league import League
from sb3_marl.envs.make import as_vec_env, is_batched, is_factory, make_vec_env
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import check_count
from sb3_marl.zoo.settings import algorithm_arguments, overlaid

#: A batched task's speed is measured with this many envs, since a step of one says little.
_ENVS_TO_MEASURE = 64
_LINE_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Recommendation:
    """The result of ``recommend``. It prints as a list of choices, each with its reason."""

    #: The name that ``sb3-marl train --algo`` takes, such as ``"mappo"`` or ``"league"``.
    algo: str
    #: As in a settings file: the algorithm's arguments, with ``policy``, ``n_envs`` and ``n_workers``.
    settings: dict[str, Any]
    _choices: list[Choice]
    _env: Any
    _env_kwargs: Mapping[str, Any] | None

    def build(self, seed: int | None = None, **changes: Any) -> Any:
        """A new model with these settings, on the recommended copies of the env.

        :param seed: seeds the model and its env.
        :param changes: other settings, or further arguments such as ``verbose``. ``policy_kwargs`` are merged.
        """
        settings = overlaid(self.settings, changes)
        env = self._env
        if not isinstance(env, VecEnv):
            env = make_vec_env(env, settings["n_envs"], seed, self._env_kwargs, settings["n_workers"])
        elif (settings["n_envs"], settings["n_workers"]) != (env.num_envs, 0):
            raise ValueError(
                "recommend got an env that is already built, so n_envs and n_workers cannot change. "
                "Pass it a function that builds the env."
            )
        # The changes are Python's values already, and not a settings file's.
        own = {key: value for key, value in self.settings.items() if key not in changes}
        arguments = algorithm_arguments(own) | {key: settings[key] for key in changes}
        for key in ("policy", "n_envs", "n_workers", "algorithm"):
            arguments.pop(key, None)
        if self.algo == "league":
            return League(find_algorithm(settings["algorithm"]), env, seed=seed, policy=settings["policy"], **arguments)
        return find_algorithm(self.algo)(settings["policy"], env, seed=seed, **arguments)

    def __repr__(self) -> str:
        lines = []
        for choice in self._choices:
            lines.append(", ".join(f"{key}: {printable(value)}" for key, value in choice.settings.items()))
            lines += textwrap.wrap(choice.reason, _LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(lines)


def recommend(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, total_timesteps: int | None = None
) -> Recommendation:
    """Choose an algorithm and its settings, from a few seconds of random play.

    It goes by the spaces, the episodes, the rewards and the env's speed on this machine.

    :param env: anything that an algorithm takes. For copies and workers, pass a name or a function that builds it.
    :param env_kwargs: arguments for the env's constructor.
    :param total_timesteps: how long the model is going to learn, if that is known. It decides on ``compile``, and on
        whether the learning rate falls over that run.
    """
    if total_timesteps is not None:
        total_timesteps = check_count("total_timesteps", total_timesteps)
    can_build = isinstance(env, str) or is_factory(env)
    batched = can_build and is_batched(env)
    if can_build:
        with closing(make_vec_env(env, _ENVS_TO_MEASURE if batched else 1, 0, env_kwargs)) as venv:
            profile = profile_of(venv)
    elif env_kwargs:
        raise ValueError("An env that is already built takes no env_kwargs. Pass a function that builds it.")
    else:
        env = as_vec_env(env)
        profile = profile_of(env)

    choices = choices_for(Situation(profile, batched, None if can_build else env.num_envs, total_timesteps))
    settings: dict[str, Any] = {}
    for choice in choices:
        settings = overlaid(settings, choice.settings)
    return Recommendation(settings.pop("algo"), settings, choices, env, env_kwargs)
