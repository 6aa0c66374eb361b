"""What can be seen going wrong in a run. Each diagnosis is a pure function of its history."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_marl.diagnostics.history import LARGEST_RETURN, PREDICTED, RETURNS, History
from sb3_marl.diagnostics.trends import (
    Level,
    Trend,
    evaluation_trend,
    has_opposed_sides,
    known,
    latest,
    stretch,
    training_trend,
)
from sb3_marl.utils.validation import listing

#: A collapse loses this share of the gain so far, and this share of the return's own size.
_LOST_GAIN = 0.5
_LOST_SIZE = 0.15
#: Values have run away at this multiple of the largest return. Entropy bonuses and plain overestimation stay below.
_RUNAWAY_FACTOR = 5.0
_FEWEST_VALUES = 5
#: A shorter run is not expected to have learned anything.
FEWEST_TIMESTEPS = 10_000
#: With fewer points on the curve, a rise cannot be told from noise.
_FEWEST_RETURNS = 10
#: In standard deviations of a random team's return.
_SLIGHT_LEAD = 0.5
#: Clipped noise takes up to half of a saturated actor's actions off the bound.
_SATURATED = 0.55
#: An agent hardly varies with this share of its commonest choice, or this spread of values in [-1, 1].
_SAME_CHOICE = 0.9
_SAME_VALUE = 0.05
_ENTROPY_LEFT = 0.05
#: An idle agent adds at most this much of an even share of the team's lead over a random team.
_IDLE_SHARE = 0.1


class Diagnosis(NamedTuple):
    name: str
    #: What was seen, with numbers, and what to try.
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.name}: {self.finding} {self.advice}"


def collapse(history: History) -> Diagnosis | None:
    trends = {"in evaluations": evaluation_trend(history), "while exploring": training_trend(history)}
    for where, trend in trends.items():
        if trend and _has_fallen(trend) and not has_opposed_sides(history) and not _has_changed_hands(history, trend):
            return Diagnosis(
                "Collapse",
                f"The return {where} reached {trend.best:.4g} by step {trend.best_timestep:,}, a gain of "
                f"{trend.best - trend.start:.3g}, and has fallen to {trend.now:.4g} by step {trend.timestep:,}.",
                "Unless the env has become harder, lower learning_rate or let it decay, and keep the best model "
                "with EvalCallback or --eval-freq.",
            )
    return None


def runaway_values(history: History) -> Diagnosis | None:
    sizes = known(np.concatenate([np.zeros(0), *history.named(LARGEST_RETURN)]))
    largest_return = sizes.max(initial=0)
    if largest_return == 0:  # Without any reward, there is no scale to judge values by.
        return None
    for agent, column in history.by_agent(PREDICTED).items():
        values = known(column)
        if len(values) >= _FEWEST_VALUES and (np.abs(values[-3:]) > _RUNAWAY_FACTOR * largest_return).all():
            return Diagnosis(
                "Runaway values",
                f"The critic of {agent} expects a return of {values[-1]:.4g}, but the rewards so far support none "
                f"beyond +/-{largest_return:.4g}.",
                "Lower learning_rate or gamma. Off-policy, also lower tau, or use twin critics, as MATD3 does.",
            )
    return None


def no_better_than_random(history: History) -> Diagnosis | None:
    random_returns = history.random_returns
    if random_returns is None or not _can_be_judged(history):
        return None
    random_level = Level.of(random_returns)
    rows = known(history.returns)
    if len(rows) < _FEWEST_RETURNS:
        return None
    training = Level.of(rows[-2 * stretch(len(rows)) :])
    # An untrained actor does not act uniformly, so it may have a slight lead from the start.
    has_slight_lead = training.mean - random_level.mean < _SLIGHT_LEAD * random_returns.std()
    if training.beats(random_level) and not (has_slight_lead and _is_stuck(training_trend(history))):
        return None
    finding = (
        f"A random team gets {random_level.mean:.4g} +/- {2 * random_level.error:.2g}, and this one ends at "
        f"{training.mean:.4g} while exploring."
    )
    if len(history.evaluations):
        evaluations = [Level.of(returns) for returns in history.evaluations]
        last = evaluations[-1]
        # Exploration may hide what has been learned. But an untrained actor that stands still often beats random too.
        if not last.beats(random_level):
            finding += f" Its last evaluation gave {last.mean:.4g}."
        elif len(evaluations) >= 3 and not last.beats(min(evaluations)):
            finding += f" Without exploration it gets {last.mean:.4g}, but that has not risen over the run."
        else:
            return None
    return Diagnosis(
        "No better than random",
        finding,
        "Check that the observations tell what to do, and that random play ever earns a reward. If rewards come "
        "late, raise gamma. Otherwise try another learning_rate, or train for longer.",
    )


def saturated_actions(history: History) -> Diagnosis | None:
    shares = {agent: latest(column) for agent, column in history.by_agent("actions/at_bound").items()}
    saturated = {agent: share for agent, share in shares.items() if share >= _SATURATED}
    if not saturated or not _is_poor(history):
        return None
    return Diagnosis(
        "Saturated actions",
        f"The return is poor, and {np.mean(list(saturated.values())):.0%} of the actions of {listing(saturated)} "
        "are at a bound, where little gradient reaches an actor.",
        "Lower actor_learning_rate or learning_rate, and check that the best actions lie within the action space.",
    )


def entropy_gone(history: History) -> Diagnosis | None:
    habits = _habits(history)
    if habits and all(habits.values()):
        agent, habit = next(iter(habits.items()))
        finding = f"no agent varies its actions: {agent} {habit}"
    else:
        finding = _lost_entropy(history)
    if not finding or not _is_poor(history):
        return None
    return Diagnosis(
        "Entropy gone",
        f"The return is poor, and {finding}. So nothing better is being tried.",
        "Lower learning_rate, or explore more: raise ent_coef, action_noise or exploration_final_eps.",
    )


def idle_agent(history: History) -> Diagnosis | None:
    if not _can_be_judged(history):
        return None
    for agent, habit in lone_habits(history).items():
        gains = history.stand_in_gains.get(agent)
        if gains is None or history.random_returns is None:
            is_idle = _is_stuck(training_trend(history, history.by_agent(RETURNS).get(agent)))
            evidence = "its return has not risen"
        else:
            lead = max(latest(history.returns) - history.random_returns.mean(), 0)
            is_idle = -gains.mean() <= _IDLE_SHARE * lead / len(_habits(history))
            evidence = f"random actions in its place change the team's return by {gains.mean():+.3g}"
        if is_idle:
            return Diagnosis(
                "Idle agent",
                f"While others vary their actions, {agent} {habit}, and {evidence}.",
                "Check that its observation tells it what to do, and that its actions change its reward. "
                "A reward of its own, or more exploration, may get it going.",
            )
    return None


#: Those that ``learn`` warns of. They need neither evaluations nor a random team.
GRAVEST: tuple[Callable[[History], Diagnosis | None], ...] = (collapse, runaway_values)
_OF_ACTIONS = (saturated_actions, entropy_gone, idle_agent)


def diagnose(history: History) -> list[Diagnosis]:
    """All that can be seen, with the gravest first."""
    looks = _OF_ACTIONS if history.has_limits else (*GRAVEST, no_better_than_random, *_OF_ACTIONS)
    return [diagnosis for diagnosis in (look(history) for look in looks) if diagnosis is not None]


def lone_habits(history: History) -> dict[str, str]:
    """What the agents do that hardly vary their actions, provided that some others do vary theirs."""
    habits = _habits(history)
    return {} if all(habits.values()) else {agent: habit for agent, habit in habits.items() if habit}


def _has_fallen(trend: Trend) -> bool:
    gain = trend.best - trend.start
    drop = trend.best - trend.now
    size = max(abs(trend.best), abs(trend.now))
    # Without a gain, a drop is the dip with which many runs begin.
    return gain > trend.margin and drop > max(trend.margin, _LOST_GAIN * gain, _LOST_SIZE * size)


def _has_changed_hands(history: History, trend: Trend) -> bool:
    """Whether the mean has only fallen because a smaller side has got the better of a larger one."""
    was_before = history.columns["timesteps"] <= trend.best_timestep
    gains = [latest(column) - latest(column[was_before]) for column in history.by_agent(RETURNS).values()]
    notable = (trend.best - trend.now) / 4
    return any(gain > notable for gain in gains) and any(gain < -notable for gain in gains)


def _can_be_judged(history: History) -> bool:
    """Whether the team's return should have risen by now."""
    return history.columns["timesteps"].max(initial=0) >= FEWEST_TIMESTEPS and not has_opposed_sides(history)


def _is_stuck(trend: Trend | None) -> bool:
    return trend is not None and trend.now - trend.start <= trend.margin / 2


def _is_poor(history: History) -> bool:
    """A flat return is not enough, since that of a solved task is flat too."""
    if not _can_be_judged(history):
        return False
    if history.random_returns is None:
        return _is_stuck(training_trend(history)) or collapse(history) is not None
    return no_better_than_random(history) is not None or collapse(history) is not None


def _habits(history: History) -> dict[str, str]:
    """For each agent that has had a choice, what it always does, or an empty text if it varies."""
    shares = {agent: latest(column) for agent, column in history.by_agent("actions/commonest").items()}
    spreads = {agent: latest(column) for agent, column in history.by_agent("actions/std").items()}
    habits = {}
    for agent in shares | spreads:
        if not (shares.get(agent, 1) >= _SAME_CHOICE and spreads.get(agent, 0) <= _SAME_VALUE):
            habits[agent] = ""
        elif agent in shares:
            habits[agent] = f"makes the same choice {shares[agent]:.0%} of the time"
        else:
            habits[agent] = f"keeps its actions within {spreads[agent] / 2:.1%} of their range"
    return habits


def _lost_entropy(history: History) -> str:
    """A policy may be certain in each state, and yet choose differently in different ones."""
    if history.by_agent("actions/std"):  # The entropy of continuous values has no floor to compare it with.
        return ""
    entropies = [-column for column in history.named("train/entropy_loss")] + history.named("train/entropy_mean")
    for entropy in entropies:
        highest = known(entropy).max(initial=0)
        if latest(entropy) < _ENTROPY_LEFT * highest:
            return f"the policy's entropy has fallen from {highest:.3g} to {latest(entropy):.3g}"
    return ""
