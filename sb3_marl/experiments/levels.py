"""Baselines' returns, as the horizontal lines of a plot."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.envs.make import make_vec_env
from sb3_marl.evaluation.evaluate import Evaluation, copies_for
from sb3_marl.experiments.baselines import Baseline, BeforeStep
from sb3_marl.experiments.curves import TRAINING, Panel, PlottedRun, as_progress, evaluation_panel, returns_by
from sb3_marl.experiments.intervals import interquartile_mean
from sb3_marl.experiments.pooling import env_kwargs_of, env_variant
from sb3_marl.experiments.runs import EVAL_SEED_OFFSET
from sb3_marl.experiments.tables import Table


class Level(NamedTuple):
    panel: Panel
    name: str
    variant: str
    value: float

    def as_point(self) -> list[Any]:
        """A row for the table of ``points``. It holds at every x, so it has none."""
        return [self.panel.env, self.panel.agents, self.name, self.variant, 1, None, self.value, None, None]


class BaselineReturns(NamedTuple):
    """What a baseline has scored in one form of an env."""

    env: str
    name: str
    variant: str
    #: On the episodes that ``eval`` plays by default.
    result: Evaluation
    #: On those of the runs' evaluations, if they have any.
    evaluation_return: float | None

    def levels(self, by: str) -> list[Level]:
        returns = returns_by(by, as_progress(self.result))
        values = {Panel(self.env, agents, TRAINING): value.item() for agents, value in returns.items()}
        if self.evaluation_return is not None:
            values[evaluation_panel(self.env)] = self.evaluation_return
        return [Level(panel, self.name, self.variant, value) for panel, value in values.items()]


def baseline_returns(
    baseline: Baseline, runs: Sequence[PlottedRun], n_episodes: int, before_step: BeforeStep
) -> list[BaselineReturns]:
    """One entry for each ``env_kwargs`` among these runs, which are all of one env."""
    name = runs[0].env
    all_kwargs = [env_kwargs_of(run.folder) for run in runs]
    scores = []
    for index, kwargs in enumerate(all_kwargs):
        if kwargs in all_kwargs[:index]:
            continue
        with closing(make_vec_env(name, copies_for(name, n_episodes), env_kwargs=kwargs)) as env:
            result = baseline.score(env, n_episodes, 0, before_step)
        evaluated = [run for run, own in zip(runs, all_kwargs, strict=True) if own == kwargs and run.evaluations]
        evaluation_return = _evaluation_return(baseline, evaluated, kwargs, before_step) if evaluated else None
        scores.append(BaselineReturns(name, baseline.name, env_variant(kwargs, all_kwargs), result, evaluation_return))
    return scores


def level_table(levels: Sequence[Level]) -> Table:
    rows = [[*level.panel, level.name, level.variant, level.value] for level in levels]
    return Table(["env", "agents", "phase", "algo", "variant", "return"], rows)


def _evaluation_return(
    baseline: Baseline, runs: Sequence[PlottedRun], env_kwargs: dict[str, Any], before_step: BeforeStep
) -> float:
    """A run is evaluated on a few episodes of its own, whose luck shifts its whole curve. The line shares that luck."""
    episode_sets = {
        (run.evaluations["results"].shape[1], run.folder.arguments()["seed"] + EVAL_SEED_OFFSET) for run in runs
    }
    with closing(make_vec_env(runs[0].env, env_kwargs=env_kwargs)) as env:
        means = [baseline.evaluation_return(env, count, seed, before_step) for count, seed in sorted(episode_sets)]
    return float(interquartile_mean(np.array(means)))
