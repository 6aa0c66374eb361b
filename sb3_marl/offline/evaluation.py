"""Estimates from logs what a team would earn."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_marl.backends.threads import threads_for
from sb3_marl.datasets.demonstrations import DemonstrationSource, as_demonstrations
from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.offline.coverage import covered_shares
from sb3_marl.offline.features import in_logged_units, observation_features
from sb3_marl.offline.fitted_q import fitted_gains, immediate_gains
from sb3_marl.players.lineup import load_policy, make_players
from sb3_marl.spaces.roster import ACTING, AgentID, refuse_sets
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.utils.seeds import sampling_from
from sb3_marl.utils.text import format_table, printable
from sb3_marl.utils.validation import check_count

#: An estimate is only reliable if the logs cover this share of every agent's actions.
_LEAST_COVERAGE = 0.9
_ROWS_PER_CALL = 4096
#: The default fit has an update for so many logged steps, within these limits.
_ROWS_PER_UPDATE = 4
_DEFAULT_UPDATES = (4000, 16_000)
#: All fits may share a bias, of up to this share of what they add to an episode's return and take from it.
_BIAS_SHARE = 0.4
_TOO_FAR = "The team acts too far from the logs for this estimate to mean anything"


@dataclass(frozen=True, eq=False, repr=False)
class OfflineEvaluation:
    """The result of ``evaluate_offline``. It prints as a table."""

    #: For each agent, its estimated return in each logged episode, and the return that was logged.
    returns: dict[AgentID, np.ndarray]
    logged_returns: dict[AgentID, np.ndarray]
    #: The 95% interval of ``mean``. It covers the luck of the episodes and of the fit, and the fit's usual bias.
    interval: tuple[float, float]
    #: For each agent, the share of the logged steps at which the logs try the team's action too.
    coverage: dict[AgentID, float]
    #: Whether fits to other draws of the episodes agree. They part where the team would reach states that logs lack.
    fits_agree: bool

    @property
    def mean(self) -> float:
        """The estimated return, averaged over agents and episodes."""
        return float(np.mean(list(self.returns.values())))

    @property
    def logged_mean(self) -> float:
        """The same for the logs' own returns."""
        return float(np.mean(list(self.logged_returns.values())))

    @property
    def is_reliable(self) -> bool:
        """False if the team acts too far from the logs for the estimate to mean anything."""
        return min(self.coverage.values()) >= _LEAST_COVERAGE and self.fits_agree

    @property
    def verdict(self) -> str:
        """The interval and the coverage, in words."""
        agent = min(self.coverage, key=self.coverage.__getitem__)
        if self.coverage[agent] < _LEAST_COVERAGE:
            return f"{_TOO_FAR}: they cover only {self.coverage[agent]:.0%} of the actions of {printable(agent)}."
        if not self.fits_agree:
            return f"{_TOO_FAR}: its fits differ by more than the logged episodes do."
        n_episodes = len(next(iter(self.returns.values())))
        if n_episodes == 1:
            return "One episode gives no interval. Cut the logs into several, such as days."
        low, high = self.interval
        return f"95% interval of the mean, from {n_episodes:,} logged episodes: {low:,.2f} to {high:,.2f}"

    def rows(self) -> tuple[list[str], list[list[str | float]]]:
        """Internal: the table's header and rows."""
        rows: list[list[str | float]] = [
            [str(agent), float(own.mean()), float(self.logged_returns[agent].mean()), self.coverage[agent]]
            for agent, own in self.returns.items()
        ]
        rows.append(["mean over agents", self.mean, self.logged_mean, float(np.mean(list(self.coverage.values())))])
        return ["agent", "estimated return", "logged return", "coverage"], rows

    def __repr__(self) -> str:
        return f"{format_table(*self.rows())}\n{self.verdict}"


def evaluate_offline(
    model: Any, logs: DemonstrationSource, *, n_updates: int | None = None, deterministic: bool = True, seed: int = 0
) -> OfflineEvaluation:
    """Estimate a team's return per episode from logs, by fitted Q evaluation. No env is needed.

    :param model: anything that ``evaluate_agents`` takes, such as a model or a rule.
    :param logs: ``Demonstrations`` with rewards, or their file. Those that a model has learned from flatter it.
    :param n_updates: the gradient steps that fit the values. By default, there are more for larger logs, from 4,000 to
        16,000. With too few, the estimate stays too near the logs' own return.
    :param deterministic: take the likeliest actions and not samples.
    :param seed: the same seed gives the same estimate.
    """
    rng = np.random.default_rng(check_count("seed", seed, 0))
    logs = as_demonstrations(logs)
    model = load_policy(model)
    # New logs may exceed the range of those that a model was built from.
    steps = JointSteps(logs, getattr(model, "roster", None) or logs.roster, minds_bounds=False)
    refuse_sets(steps.roster, "evaluate_offline", "Score the team in an env, with evaluate_agents.")
    observations = observation_features(steps)
    if n_updates is None:
        n_updates = int(np.clip(len(observations) // _ROWS_PER_UPDATE, *_DEFAULT_UPDATES))
    n_updates = check_count("n_updates", n_updates)
    with sampling_from(seed), threads_for(0):
        actions = in_logged_units(steps, _actions_of(model, steps, deterministic))
        gains = fitted_gains(steps, observations, actions, n_updates, rng)
        immediate = immediate_gains(steps, observations, actions, math.ceil(n_updates / 8), rng)
        coverage = covered_shares(steps, observations, actions, math.ceil(n_updates / 2), rng)

    logged_returns = steps.returns()
    returns = logged_returns + gains.mean(axis=0)
    by_episode = returns.mean(axis=1)
    by_network = gains.mean(axis=(1, 2))
    # A saving now and its cost later may all but cancel, and yet their errors do not.
    delayed = gains.mean(axis=0) - immediate
    inferred = np.abs(immediate.mean(axis=1)).mean() + np.abs(delayed.mean(axis=1)).mean()
    margin = math.hypot(_margin(by_episode) / math.sqrt(len(by_episode)), _margin(by_network), _BIAS_SHARE * inferred)
    agents = steps.roster.agents
    return OfflineEvaluation(
        dict(zip(agents, returns.T, strict=True)),
        dict(zip(agents, logged_returns.T, strict=True)),
        (float(by_episode.mean() - margin), float(by_episode.mean() + margin)),
        dict(zip(agents, coverage.tolist(), strict=True)),
        all(map(_fits_agree, gains.mean(axis=1).T, logged_returns.T)),
    )


def _fits_agree(gains: np.ndarray, logged_returns: np.ndarray) -> bool:
    """For one agent: its gain by each network, and its return in each episode."""
    # Where episodes hardly differ, a small share of the gain or of the return is still no disagreement.
    tolerance = max(logged_returns.std(), 0.1 * abs(gains.mean()), 0.02 * abs(logged_returns.mean()))
    return bool(_margin(gains) <= tolerance)


def _margin(samples: np.ndarray) -> float:
    """Their deviation, times the 97.5% quantile of Student's t."""
    freedom = len(samples) - 1
    if not freedom:
        return math.inf
    # The first terms of the Cornish-Fisher series are within 1% from four samples on.
    quantile = {1: 12.71, 2: 4.30}.get(freedom, 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3)
    return quantile * float(samples.std(ddof=1))


def _actions_of(model: object, steps: JointSteps, deterministic: bool) -> np.ndarray:
    """What the team would do at each logged step, as scaled joint actions. Its LSTMs read the logged episodes."""
    roster = steps.roster
    n_rows = len(steps.actions)
    first_rows = steps.first_rows
    lengths = steps.lengths
    players = make_players(model, roster, deterministic, len(first_rows))
    if not any(player.rnn_state for player in players):
        # Without memory, the rows may be cut into any runs. Many short ones take the fewest calls.
        length = math.ceil(n_rows / _ROWS_PER_CALL)
        first_rows = np.arange(0, n_rows, length)
        lengths = np.minimum(n_rows - first_rows, length)

    actions = np.zeros_like(steps.actions)
    for time in range(lengths.max()):
        goes_on = time < lengths
        rows = first_rows + time * goes_on
        observation = {key: array[rows] for key, array in steps.observation.items()}
        observation[ACTING] &= goes_on[:, None]
        chosen = np.zeros_like(actions[rows])
        for player in players:
            player.act(observation, chosen)
            player.reset_rnn_state(steps.terminated[rows])
        actions[rows[goes_on]] = chosen[goes_on]
    return ActionScale(roster).from_env(actions)
