"""``recommend`` and its result."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.advice import time_budget
from sb3_marl.advice.choices import choices_for, envs_and_workers
from sb3_marl.advice.plans import Plan, changes_to_try, first_plan, other_families
from sb3_marl.advice.profiles import profile_of
from sb3_marl.advice.race import HEAT, Candidate, Race, n_scoring_episodes, race_table, why_no_race
from sb3_marl.advice.situations import Choice, Situation
from sb3_marl.algorithms import find_algorithm
from sb3_marl.contests.league import League
from sb3_marl.envs.make import as_vec_env, is_batched, is_factory, make_vec_env
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import check_count, check_number
from sb3_marl.zoo.settings import algorithm_arguments, overlaid

#: A batched task's speed is measured with this many envs, since a step of one says little.
_ENVS_TO_MEASURE = 64
#: Keeps the race's scoring episodes apart from those of the training envs, which start at the seed.
_SCORING_SEED_OFFSET = 2_000_000
_LINE_WIDTH = 100


@dataclass(repr=False, eq=False)
class Recommendation:
    """The result of ``recommend``. It prints as the race, if there was one, and each choice with its reason."""

    #: The name that ``sb3-marl train --algo`` takes, such as ``"mappo"`` or ``"league"``.
    algo: str
    #: As in a settings file: the algorithm's arguments, with ``policy``, ``n_envs`` and ``n_workers``. With
    #: ``minutes``, ``n_timesteps`` is about what the time that is left allows.
    settings: dict[str, Any]
    _choices: list[Choice]
    _env: Any
    _env_kwargs: Mapping[str, Any] | None
    #: With ``minutes``: the race's winner, which ``learn`` goes on training.
    model: Any = None
    _race_report: str = ""
    _seed: int | None = None
    _rest_of_run: time_budget.TimedRun = field(default_factory=lambda: time_budget.TimedRun(0.0, (0.0, 1.0)))

    def build(self, seed: int | None = None, **changes: Any) -> Any:
        """A new model with these settings, on the recommended copies of the env.

        :param seed: seeds the model and its env. By default it is the one that ``recommend`` got.
        :param changes: other settings, or further arguments such as ``verbose``. ``policy_kwargs`` are merged.
        """
        seed = self._seed if seed is None else seed
        settings = overlaid(self.settings, changes)
        env = self._env
        if not isinstance(env, VecEnv):
            env = make_vec_env(env, settings["n_envs"], seed, self._env_kwargs, settings["n_workers"])
        elif (settings["n_envs"], settings["n_workers"]) != (env.num_envs, 0):
            raise ValueError(
                "recommend got an env that is already built, so n_envs and n_workers cannot change. "
                "Pass it a function that builds the env."
            )
        return self._build_on(env, seed, changes)

    def _build_on(self, env: VecEnv, seed: int | None, changes: Mapping[str, Any]) -> Any:
        settings = overlaid(self.settings, changes)
        # The changes are Python's values already, and not a settings file's.
        own = {key: value for key, value in self.settings.items() if key not in changes}
        arguments = algorithm_arguments(own) | {key: settings[key] for key in changes}
        if (changes.get("policy_kwargs") or {}).get("batch_norm"):  # It takes LayerNorm's place.
            arguments["policy_kwargs"] |= {"layer_norm": False} | changes["policy_kwargs"]
        for key in ("policy", "n_envs", "n_workers", "algorithm"):
            arguments.pop(key, None)
        if self.algo == "league":
            return League(find_algorithm(settings["algorithm"]), env, seed=seed, policy=settings["policy"], **arguments)
        return find_algorithm(self.algo)(settings["policy"], env, seed=seed, **arguments)

    def learn(self, callback: MaybeCallback = None, progress_bar: bool = False) -> Any:
        """Train the race's winner for the rest of the ``minutes``, and return it. After Ctrl-C, another call goes on.

        :param callback: SB3 callbacks.
        :param progress_bar: show a progress bar, in seconds.
        """
        if self.model is None:
            raise ValueError(
                "This advice has no time to spend. Pass minutes to recommend, or call build().learn(total_timesteps)."
            )
        if isinstance(callback, Real):
            raise TypeError(
                "This learn takes no number of steps, since it trains for the minutes that are left. Call learn(), "
                "or build().learn(total_timesteps)."
            )
        if not self._rest_of_run.seconds_left:
            raise ValueError(
                "The minutes are spent. To train the team further, call "
                "advice.model.learn(total_timesteps, reset_num_timesteps=False)."
            )
        self._rest_of_run.train(self.model, callback, progress_bar)
        self.model.warn_if_untrained()
        return self.model

    def __repr__(self) -> str:
        lines = [self._race_report, ""] if self._race_report else []
        for choice in self._choices:
            lines.append(", ".join(f"{key}: {printable(value)}" for key, value in choice.settings.items()))
            lines += textwrap.wrap(choice.reason, _LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(lines)


def recommend(
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    total_timesteps: int | None = None,
    *,
    minutes: float | None = None,
    seed: int | None = None,
    verbose: int = 0,
) -> Recommendation:
    """Choose an algorithm and its settings, from a few seconds of random play and, given ``minutes``, from a race.

    :param env: anything that an algorithm takes. For copies and workers, pass a name or a function that builds it.
    :param env_kwargs: arguments for the env's constructor.
    :param total_timesteps: how long the model is going to learn, if that is known. Schedules then fall over that run.
    :param minutes: in place of that, the time for everything. This call spends up to two thirds on a race between
        families, horizons, sharing and memory, and the result's ``learn`` spends the rest on the winner.
    :param seed: seeds the models and envs of the race, and of the result's ``build``.
    :param verbose: 1 prints each score of the race as it comes.
    """
    started = time_budget.now()
    if minutes is not None and total_timesteps is not None:
        raise ValueError("minutes and total_timesteps both say how long to train. Pass one of them.")
    if total_timesteps is not None:
        total_timesteps = check_count("total_timesteps", total_timesteps)
    budget = None if minutes is None else 60 * check_number("minutes", minutes, above=True)
    seed = None if seed is None else check_count("seed", seed, 0)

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

    situation = Situation(profile, batched, None if can_build else env.num_envs, total_timesteps, budget is not None)
    if budget is None:
        advice = advice_for(situation, first_plan(profile), env, env_kwargs)
    else:
        advice = _raced_advice(situation, env, env_kwargs, budget, started + budget, seed, verbose)
    return replace(advice, _seed=seed)


def advice_for(
    situation: Situation, plan: Plan, env: Any, env_kwargs: Mapping[str, Any] | None = None
) -> Recommendation:
    choices = choices_for(situation, plan)
    settings: dict[str, Any] = {}
    for choice in choices:
        settings = overlaid(settings, choice.settings)
    return Recommendation(settings.pop("algo"), settings, choices, env, env_kwargs)


def _raced_advice(
    situation: Situation,
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    budget: float,
    deadline: float,
    seed: int | None,
    verbose: int,
) -> Recommendation:
    """:param budget: in seconds, as is the ``deadline``."""
    profile = situation.profile
    favourite = first_plan(profile)
    with ExitStack() as on_error:
        # The candidates take turns on one env, which the winner keeps.
        venv = env
        if not isinstance(env, VecEnv):
            copies = envs_and_workers(situation).settings
            venv = make_vec_env(env, copies["n_envs"], seed, env_kwargs, copies["n_workers"])
            on_error.callback(venv.close)

        def build(plan: Plan) -> Any:
            return advice_for(situation, plan, env, env_kwargs)._build_on(venv, seed, {})

        obstacle = why_no_race(profile, venv, budget)
        if obstacle is None:
            n_episodes = n_scoring_episodes(profile, venv.num_envs, budget)
            with _scoring_env(env, env_kwargs, situation, n_episodes) as scoring_env:
                race = Race(build, scoring_env, profile, budget, (seed or 0) + _SCORING_SEED_OFFSET, verbose)
                winner = race.run(favourite, other_families(profile, favourite), changes_to_try(profile, favourite))
            report = race_table(race.candidates, winner)
        else:
            winner = Candidate(favourite, build(favourite))
            winner.train(HEAT, budget)
            report = f"There was no race, because {obstacle}."
        on_error.pop_all()

    seconds_left = max(deadline - time_budget.now(), time_budget.LEAST_SHARE_LEFT * budget)
    # With the winner's pace known, the rest of its run has a length, which decides on compiling.
    n_timesteps = round(winner.n_timesteps * seconds_left / winner.seconds)
    advice = advice_for(situation._replace(total_timesteps=n_timesteps), winner.plan, env, env_kwargs)
    advice.settings["n_timesteps"] = n_timesteps
    if advice.settings["compile"]:
        winner.model.compile = True
    return replace(
        advice,
        model=winner.model,
        _race_report=report,
        _rest_of_run=time_budget.TimedRun(seconds_left, (winner.progress, 1.0)),
    )


@contextmanager
def _scoring_env(
    env: Any, env_kwargs: Mapping[str, Any] | None, situation: Situation, n_episodes: int
) -> Iterator[VecEnv]:
    if isinstance(env, VecEnv):
        yield env
        return
    copies = envs_and_workers(situation).settings
    n_envs = min(copies["n_envs"], n_episodes)
    with closing(make_vec_env(env, n_envs, None, env_kwargs, min(copies["n_workers"], n_envs))) as venv:
        yield venv
