"""A race between a few plans, which decides by their returns what random play cannot show."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.advice import time_budget
from sb3_marl.advice.plans import Plan
from sb3_marl.advice.profiles import Profile
from sb3_marl.advice.recipes import ROLLOUT_SIZE
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.evaluation.evaluate import moves
from sb3_marl.utils.text import format_table

#: Shares of the budget: each candidate's heat, each finalist's second turn, and about what the winner gets in all.
HEAT = 0.04
_FINAL = 0.08
_WINNERS_SHARE = 0.65
#: No heat begins after this share of the budget, which slow scoring could otherwise use up.
_LAST_START = 0.55
#: A heat must have time for this many timesteps, or PPO would be judged before it has learned anything.
FEWEST_HEAT_STEPS = 2 * ROLLOUT_SIZE
#: To count, a lead must be this share of the favourite's gain over a random team, and this many standard errors.
_LEAST_LEAD = 0.05
_STANDARD_ERRORS = 2
#: Scoring takes about this share of a heat, within these numbers of episodes.
_SCORING_SHARE = 0.15
_FEWEST_EPISODES = 4
_MOST_EPISODES = 128
#: About what a call of the actors takes. All env copies share it.
_SECONDS_TO_ACT = 4e-4
#: Where random play ends episodes early, a team in the race is taken to last this many steps.
_STEPS_OF_A_BETTER_TEAM = 250
#: Scoring cuts an episode off at twice the longest random one, but not before this step.
_EARLIEST_CUTOFF = 1000


@dataclass(eq=False)
class Candidate:
    plan: Plan
    #: None once it is out of the race, which frees its buffer.
    model: Any
    #: After each turn, the mean return over the agents in each scoring episode.
    returns: list[np.ndarray] = field(default_factory=list)
    n_timesteps: int = 0
    seconds: float = 0.0
    #: The share of its schedules that it has gone through.
    progress: float = 0.0
    has_diverged: bool = False

    def train(self, share: float, budget: float) -> None:
        """Take a turn of this share of the budget's seconds."""
        timed_run = time_budget.TimedRun(share * budget, (self.progress, self.progress + share / _WINNERS_SHARE))
        started = time_budget.now()
        try:
            timed_run.train(self.model)
        finally:
            self.progress = timed_run.progress
            self.seconds += time_budget.now() - started  # A long update may overrun the turn.
            self.n_timesteps = self.model.num_timesteps

    @property
    def heat_score(self) -> float:
        return -math.inf if self.has_diverged else float(self.returns[0].mean())


def why_no_race(profile: Profile, env: VecEnv, budget: float) -> str | None:
    """:param budget: in seconds."""
    if profile.is_zero_sum or profile.is_constant_sum or profile.has_opposed_roles:
        return "the agents play against each other, so their mean return does not tell the better team"
    if profile.has_learned_reward:
        return "a learned reward changes with each candidate that trains on it"
    least_steps = max(FEWEST_HEAT_STEPS, _FEWEST_EPISODES * profile.episode_length)  # Or scoring would take longer.
    least_minutes = least_steps * _seconds_per_step(profile, env.num_envs) / HEAT / 60
    if budget / 60 < least_minutes:
        return f"each candidate would get too few steps. A race needs minutes={math.ceil(least_minutes)} or more"
    return None


def n_scoring_episodes(profile: Profile, n_envs: int, budget: float) -> int:
    length = max(profile.episode_length, _STEPS_OF_A_BETTER_TEAM if profile.episodes_end_early else 0)
    affordable = _SCORING_SHARE * HEAT * budget / (length * _seconds_per_step(profile, n_envs))
    return int(np.clip(affordable, _FEWEST_EPISODES, _MOST_EPISODES))


def _seconds_per_step(profile: Profile, n_envs: int) -> float:
    return profile.seconds_per_step + _SECONDS_TO_ACT / n_envs


def clearly_beats(challenger: Candidate, favourite: Candidate, random_return: float) -> bool:
    """Judges by the last turn that both have had. A quick start says little, so doubt helps the favourite."""
    if challenger.has_diverged or favourite.has_diverged:
        return not challenger.has_diverged
    # Both have played the same episodes after each turn.
    leads = [own - other for own, other in zip(challenger.returns, favourite.returns, strict=False)]
    lead = leads[-1].mean()
    standard_error = leads[-1].std(ddof=1) / math.sqrt(len(leads[-1]))
    favourites_gain = abs(favourite.returns[len(leads) - 1].mean() - random_return)
    is_clear = lead > max(_LEAST_LEAD * favourites_gain, _STANDARD_ERRORS * standard_error)
    # A lead that has halved since the heat would be gone long before the run's end.
    return bool(is_clear and lead > leads[0].mean() / 2)


class Race:
    """First the families race, and then variants of the winner. In each round, the best challenger of the heats
    meets the favourite in a final, which is twice as long.

    :param build: makes a new model for a plan.
    :param scoring_env: where all candidates play the same episodes, from ``seed`` on.
    :param budget: the seconds for the race and for the winner's further training.
    :param verbose: 1 prints each score as it comes.
    """

    def __init__(
        self,
        build: Callable[[Plan], Any],
        scoring_env: VecEnv,
        profile: Profile,
        budget: float,
        seed: int,
        verbose: int = 0,
    ) -> None:
        self._build = build
        self._scoring_env = scoring_env
        self._profile = profile
        self._budget = budget
        self._seed = seed
        self._verbose = verbose
        self._last_start = time_budget.now() + _LAST_START * budget
        self.candidates: list[Candidate] = []

    def run(self, plan: Plan, other_families: Sequence[str], changes: Sequence[Mapping[str, Any]]) -> Candidate:
        """Returns the winner.

        :param plan: the favourite.
        :param changes: the variants. Each that wins its heat stays, so that changes add up.
        """
        winner = self._race_variants(self._race_families(self._run_heat(plan), other_families), changes)
        self._retire_all_but(winner)
        if winner.has_diverged:
            raise FloatingPointError("Training diverged for the best candidates. Check the env with check_env.")
        return winner

    def _race_families(self, favourite: Candidate, families: Sequence[str]) -> Candidate:
        # The best rival gets a final even if it is behind, since families differ most in how quickly they start.
        rivals = [self._run_heat(favourite.plan._replace(algo=algo)) for algo in families if self._has_time()]
        return self._run_final(favourite, max(rivals, key=lambda rival: rival.heat_score)) if rivals else favourite

    def _race_variants(self, favourite: Candidate, changes: Sequence[Mapping[str, Any]]) -> Candidate:
        leader = favourite
        for change in changes:
            self._retire_all_but(favourite, leader)
            if self._has_time():
                variant = self._run_heat(leader.plan._replace(**change))
                leader = variant if clearly_beats(variant, leader, self._profile.random_return) else leader
        return favourite if leader is favourite else self._run_final(favourite, leader)

    def _run_final(self, favourite: Candidate, challenger: Candidate) -> Candidate:
        self._retire_all_but(favourite, challenger)
        for finalist in (favourite, challenger):
            if len(finalist.returns) == 1 and not finalist.has_diverged:
                self._take_turn(finalist, _FINAL)
        return challenger if clearly_beats(challenger, favourite, self._profile.random_return) else favourite

    def _has_time(self) -> bool:
        return time_budget.now() <= self._last_start

    def _run_heat(self, plan: Plan) -> Candidate:
        candidate = Candidate(plan, self._build(plan))
        self.candidates.append(candidate)
        self._take_turn(candidate, HEAT)
        return candidate

    def _take_turn(self, candidate: Candidate, share: float) -> None:
        try:
            candidate.train(share, self._budget)
        except FloatingPointError:
            candidate.has_diverged = True
        else:
            candidate.returns.append(self._returns_of(candidate.model))
        if self._verbose:
            outcome = "diverged" if candidate.has_diverged else f"return {candidate.returns[-1].mean():.4g}"
            print(f"{candidate.plan}: {outcome} after {candidate.n_timesteps:,} steps", flush=True)

    def _returns_of(self, model: Any) -> np.ndarray:
        driver = EnvDriver(self._scoring_env)
        n_envs = self._scoring_env.num_envs
        returns = np.zeros(n_scoring_episodes(self._profile, n_envs, self._budget))
        most_steps = max(2 * self._profile.episode_length, _EARLIEST_CUTOFF)
        # Early on, greedy discrete actions often run in circles, which hides what a policy has learned.
        deterministic = not self._profile.has_discrete_actions
        for first in range(0, len(returns), n_envs):
            n_episodes = min(n_envs, len(returns) - first)
            with closing(moves(model, driver, n_episodes, deterministic, self._seed + first)) as played:
                for move in islice(played, most_steps):
                    returns[first + move.episodes] += move.step.rewards[move.env_indices].mean(axis=1)
        return returns

    def _retire_all_but(self, *kept: Candidate) -> None:
        for candidate in self.candidates:
            if candidate not in kept:
                candidate.model = None


def race_table(candidates: Sequence[Candidate], winner: Candidate) -> str:
    rows = []
    for candidate in candidates:
        scores = ["", ""]  # The heat's and the final's.
        for turn, returns in enumerate(candidate.returns):
            scores[turn] = f"{returns.mean():.4g}"
        if candidate.has_diverged:
            scores[len(candidate.returns)] = "diverged"
        verdict = "winner" if candidate is winner else ""
        rows.append([str(candidate.plan), f"{candidate.n_timesteps:,}", *scores, verdict])
    return format_table(["candidate", "steps", "heat", "final", ""], rows)
