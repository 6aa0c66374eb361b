"""Whether a team's actions are ones that the logs try: a model of the logged behaviour tells."""

import copy
import math

import numpy as np
import torch as th

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.networks.heads import Distribution
from sb3_marl.offline.features import BATCH_SIZE, ComparedActions, Mlps
from sb3_marl.spaces.roster import ACTING
from sb3_marl.spaces.tensors import action_tensors, batch_last

#: A continuous action is covered within this many deviations of the logged mean, which are no smaller than the floor.
_DEVIATIONS = 3.0
_LOG_STD_FLOOR = math.log(0.02)
#: It must also lie this near to some logged value. A controller that is only ever on or off has never tried its mean.
_LARGEST_GAP = 0.125
#: A choice is covered if the logs take it at least this share as often as uniformly random play would.
_SHARE_OF_UNIFORM = 0.1
_UPDATES_PER_CHECK = 100
_MOST_HELD_OUT = 4096
_CPU = th.device("cpu")


def covered_shares(
    steps: JointSteps, observations: th.Tensor, actions: ComparedActions, n_updates: int, rng: np.random.Generator
) -> np.ndarray:
    """For each agent, the share of its logged steps at which the logs might have taken the team's action too."""
    behaviour = _Behaviour(steps, observations, actions.logged)
    behaviour.fit(n_updates, rng)
    with th.no_grad():
        distributions = behaviour.distributions(np.arange(len(observations)))
    by_block = zip(distributions, action_tensors(steps.roster, actions.team, _CPU), strict=True)
    is_covered = th.cat([_is_covered(distribution, own) for distribution, own in by_block]).numpy().T
    acting = steps.observation[ACTING]
    for block in steps.roster.blocks:
        logged = block.actions_in(actions.logged)
        own = block.actions_in(actions.team)
        for member, entry in np.ndindex(len(block), block.action.n_continuous):
            agent = block.rows.start + member
            is_covered[:, agent] &= _is_near_any(own[:, member, entry], logged[acting[:, agent], member, entry])
    return np.asarray(is_covered.mean(axis=0, where=acting))


def _is_near_any(values: np.ndarray, logged: np.ndarray) -> np.ndarray:
    logged = np.sort(logged)
    return np.asarray(logged.searchsorted(values - _LARGEST_GAP) < logged.searchsorted(values + _LARGEST_GAP))


def _is_covered(distribution: Distribution, actions: th.Tensor) -> th.Tensor:
    """``[agents, rows]``"""
    layout = distribution.layout
    values, choices = actions.split([layout.n_continuous, layout.n_logits], dim=1)
    is_covered = th.ones_like(actions[:, 0], dtype=th.bool)
    if layout.n_continuous:
        is_covered &= ((values - distribution.means).abs() <= _DEVIATIONS * distribution.log_stds.exp()).all(1)
    for options in layout.choices:
        probability = (distribution.log_probabilities[:, options].exp() * choices[:, options]).sum(1)
        is_covered &= probability >= _SHARE_OF_UNIFORM / (options.stop - options.start)
    return is_covered


class _Behaviour:
    """A normal or categorical distribution of each agent's logged action, given everyone's observations."""

    def __init__(self, steps: JointSteps, observations: th.Tensor, actions: np.ndarray) -> None:
        self._steps = steps
        self._actions = actions
        self._observations = observations
        self._sizes = [len(block) * (block.action.width + block.action.n_continuous) for block in steps.roster.blocks]
        self._network = Mlps(1, observations.shape[1], sum(self._sizes))

    def distributions(self, rows: np.ndarray) -> list[Distribution]:
        by_block = self._network(self._observations[rows])[0].split(self._sizes)
        distributions = []
        for block, outputs in zip(self._steps.roster.blocks, by_block, strict=True):
            layout = block.action
            outputs = outputs.view(len(block), -1, len(rows))
            log_stds = _LOG_STD_FLOOR + th.nn.functional.softplus(outputs[:, layout.width :] - _LOG_STD_FLOOR)
            mask = batch_last(self._steps.observation[block.mask_key][rows], _CPU, np.bool_) if block.mask_key else None
            distributions.append(Distribution(layout, th.cat([outputs[:, : layout.width], log_stds], dim=1), mask))
        return distributions

    def fit(self, n_updates: int, rng: np.random.Generator) -> None:
        """Keeps the weights that do best on held-out steps. Later ones would know the logged actions by heart."""
        shuffled = rng.permutation(len(self._observations))
        n_held_out = min(math.ceil(len(shuffled) / 5), _MOST_HELD_OUT)
        held_out = shuffled[:n_held_out]
        training = shuffled[n_held_out:] if len(shuffled) > 1 else shuffled
        optimizer = FusedAdam(self._network.parameters())
        checks = []
        for update in range(n_updates):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - update / n_updates)
            optimizer.zero_grad()
            self._loss(rng.choice(training, BATCH_SIZE)).backward()
            optimizer.step()
            if (n_updates - 1 - update) % _UPDATES_PER_CHECK == 0:
                checks.append((self._loss(held_out).item(), copy.deepcopy(self._network.state_dict())))
        self._network.load_state_dict(min(checks, key=lambda check: check[0])[1])

    def _loss(self, rows: np.ndarray) -> th.Tensor:
        steps = self._steps
        by_block = zip(self.distributions(rows), action_tensors(steps.roster, self._actions[rows], _CPU), strict=True)
        log_probs = th.cat([distribution.log_prob(actions) for distribution, actions in by_block])
        # A logged action that its mask forbids has no finite log probability.
        return -(log_probs.clamp(min=-1e4) * batch_last(steps.observation[ACTING][rows], _CPU)).mean()
