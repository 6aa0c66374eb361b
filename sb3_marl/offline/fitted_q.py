"""Fitted Q evaluation (Le et al. 2019, arXiv 1903.08738) of a team's return per episode.

With the team's values ``Q``, the performance difference lemma (Kakade and Langford 2002) gives its return from the
logs' own states::

    team's return = logs' return + sum over the logged steps of Q(s, team's action) - Q(s, logged action)

So an error in the level of ``Q`` cancels, and a team that repeats the logged actions gets exactly the logs' return.

One action changes a value far less than the state does. So ``Q(s, a) = V(s) + A(s, a)``, where ``A`` regresses on the
TD errors of ``V``, in a unit of its own. The state in turn changes a value far less than the time left does. So
``V`` is a polynomial of that time, plus a network.
"""

import math

import numpy as np
import torch as th

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.buffers.returns import discounted_returns
from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.offline.features import BATCH_SIZE, ComparedActions, Mlps, action_features

#: Each network gives the episodes other random weights, so they disagree where the logs leave the values open.
N_NETWORKS = 5
_N_ITERATIONS = 20
#: Targets are Q(λ) returns (Harutyunyan et al. 2016, arXiv 1602.04951), which reach several steps in an iteration.
_TRACE_DECAY = 0.8
#: Values look this many steps ahead in longer episodes, and to the end in shorter ones.
_HORIZON = 200
_LEARNING_RATE = 3e-3
_TREND_DEGREE = 3


def fitted_gains(
    steps: JointSteps, observations: th.Tensor, actions: ComparedActions, n_updates: int, rng: np.random.Generator
) -> np.ndarray:
    """``[networks, episodes, agents]``: how much more than the logs the team would earn."""
    longest = steps.lengths.max()
    gamma = 1.0 if longest <= _HORIZON else 1 - 1 / _HORIZON
    episode_of_row = np.repeat(np.arange(len(steps.lengths)), steps.lengths)
    # A time limit ends the return, so the values depend on the time.
    time = steps.times()
    time_left = time_limits(steps.lengths, steps.all_terminate(), rng)[episode_of_row] - time
    clock = np.column_stack([time / longest, np.minimum(time_left / min(longest, _HORIZON), 1)])
    states = th.cat([observations, th.from_numpy(4 * clock.astype(np.float32) - 2)], dim=1)
    logged = action_features(steps, actions.logged)
    own = action_features(steps, actions.team)

    goes_on = (episode_of_row[1:] == episode_of_row[:-1])[:, None, None]
    rewards = steps.rewards[:, None].repeat(N_NETWORKS, axis=1)

    weights = rng.exponential(size=(N_NETWORKS, 1, len(steps.lengths))).astype(np.float32)[..., episode_of_row]
    value_net = _Regression(states.shape[1], len(steps.roster), weights, rng)
    advantage_net = _Regression(states.shape[1] + logged.shape[1], len(steps.roster), weights, rng)
    discounted_time_left = time_left / longest if gamma == 1 else 1 - gamma**time_left
    powers = np.vander(discounted_time_left, _TREND_DEGREE + 1)
    least_squares = np.linalg.pinv(powers, rcond=1e-10)  # In short episodes, the powers are not independent.
    # The first targets are the logs' own returns.
    targets = discounted_returns(rewards, goes_on, gamma)
    for n_steps, learning_rate in _iterations(n_updates / 2):
        coefficients = np.tensordot(least_squares, targets, axes=1)
        trend = np.tensordot(powers, coefficients, axes=1).astype(np.float32)
        value_net.fit([states], targets - trend, n_steps, learning_rate)
        values = trend + value_net.predict(states)
        td_errors = rewards - values
        td_errors[:-1] += gamma * goes_on * values[1:]

        advantage_net.fit([states, logged], td_errors, n_steps, learning_rate)
        gains = advantage_net.predict(states, own) - advantage_net.predict(states, logged)
        # What the TD errors would have been, had the team chosen the actions.
        targets = values + discounted_returns(td_errors + gains, goes_on, gamma * _TRACE_DECAY)
    return np.add.reduceat(gains, steps.first_rows, dtype=np.float64).swapaxes(0, 1)


def immediate_gains(
    steps: JointSteps, observations: th.Tensor, actions: ComparedActions, n_updates: int, rng: np.random.Generator
) -> np.ndarray:
    """``[episodes, agents]``: the part of the gains that lies in the rewards of the changed steps themselves."""
    logged = action_features(steps, actions.logged)
    own = action_features(steps, actions.team)
    clock = 4 * steps.times() / steps.lengths.max() - 2
    states = th.cat([observations, th.from_numpy(clock.astype(np.float32))[:, None]], dim=1)
    weights = np.ones((1, 1, len(logged)), np.float32)
    reward_net = _Regression(states.shape[1] + logged.shape[1], len(steps.roster), weights, rng)
    for n_steps, learning_rate in _iterations(n_updates):
        reward_net.fit([states, logged], steps.rewards[:, None], n_steps, learning_rate)
    gains = reward_net.predict(states, own) - reward_net.predict(states, logged)
    return np.add.reduceat(gains[:, 0], steps.first_rows, dtype=np.float64)


def _iterations(n_updates: float) -> list[tuple[int, float]]:
    """Each iteration's gradient steps, and its learning rate, which falls to 0."""
    n_steps = math.ceil(n_updates / _N_ITERATIONS)
    return [(n_steps, _LEARNING_RATE * (1 - iteration / _N_ITERATIONS)) for iteration in range(_N_ITERATIONS)]


def time_limits(lengths: np.ndarray, has_terminated: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each episode's limit of steps. That of one which has not terminated is its length.

    The others' limits are unknown, and must not give the termination away. So each is drawn from the Kaplan-Meier
    estimate of the limits that are at least as long as the episode.
    """
    n_limited = np.bincount(lengths[~has_terminated], minlength=lengths.max() + 1)
    n_longer = len(lengths) - np.bincount(lengths).cumsum()
    # By number of steps, the chance that a limit is longer.
    survival = np.cumprod(1 - n_limited / np.maximum(n_limited + n_longer, 1))
    draws = rng.uniform(0, survival[lengths - 1])
    drawn_limits = np.searchsorted(-survival, -draws).clip(lengths, lengths.max())
    return np.where(has_terminated, drawn_limits, lengths)


class _Regression:
    """Networks that follow moving ``[rows, networks, agents]`` targets, in the unit of the first ones.

    :param weights: ``[networks, 1, rows]``
    """

    def __init__(self, n_inputs: int, n_agents: int, weights: np.ndarray, rng: np.random.Generator) -> None:
        self._networks = Mlps(len(weights), n_inputs, n_agents)
        self._optimizer = FusedAdam(self._networks.parameters())
        self._weights = th.from_numpy(weights)
        self._rng = rng
        self._unit: tuple[np.ndarray, np.ndarray] | None = None

    def fit(self, inputs: list[th.Tensor], targets: np.ndarray, n_steps: int, learning_rate: float) -> None:
        shift, scale = self._unit = self._unit or (targets.mean(axis=0), targets.std(axis=0))
        scaled_targets = th.from_numpy((targets - shift) / np.where(scale > 0, scale, 1))
        self._optimizer.param_groups[0]["lr"] = learning_rate
        for rows in th.from_numpy(self._rng.integers(len(targets), size=(n_steps, BATCH_SIZE))):
            predictions = self._networks(th.cat([part[rows] for part in inputs], dim=1))
            errors = predictions - scaled_targets[rows].permute(1, 2, 0)
            self._optimizer.zero_grad()
            (self._weights[..., rows] * errors.square()).mean().backward()
            self._optimizer.step()

    def predict(self, *inputs: th.Tensor) -> np.ndarray:
        assert self._unit is not None
        shift, scale = self._unit
        return np.asarray(shift + scale * self._networks.for_all(*inputs).permute(2, 0, 1).numpy())
