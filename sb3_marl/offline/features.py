"""Logged steps as flat rows of numbers, and the small networks that read them."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.datasets.joint_steps import JointSteps
from sb3_marl.networks.layers import LayerStyle, StackedLayers, StackedLinear
from sb3_marl.networks.mlps import run_mlp
from sb3_marl.spaces.comparisons import ROUNDING
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING
from sb3_marl.spaces.tensors import action_tensors

BATCH_SIZE = 256
_WIDTHS = (64, 64)
_ROWS_PER_PASS = 4096
#: The unit of an action that the logs hold constant, as a share of half its range.
_UNIT_OF_CONSTANTS = 0.1


def observation_features(steps: JointSteps) -> th.Tensor:
    """``[rows, features]``: who acts, and the standardised observations of those."""
    acting = steps.observation[ACTING]
    parts = [acting]
    for block in steps.roster.blocks:
        if block.observation.image_shapes:
            raise ValueError("evaluate_offline cannot read images. Log a vector of features in their place.")
        vectors = steps.observation[block.keys[VECTOR]].astype(np.float64)
        acts = acting[:, block.rows, None]
        deviations = vectors.std(axis=0, where=acts)
        standardised = (vectors - vectors.mean(axis=0, where=acts)) / np.where(deviations > 0, deviations, 1)
        parts.append((standardised.clip(-10, 10) * acts).reshape(len(acting), -1))
    return th.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))


class ComparedActions(NamedTuple):
    """The joint action that was logged at each step, and the one that the team would take."""

    logged: np.ndarray
    team: np.ndarray


def in_logged_units(steps: JointSteps, team_actions: np.ndarray) -> ComparedActions:
    """Continuous values count from the logs' mean, in units of two of their deviations.

    A plant may run in a narrow band of its range. In the range's units, all of its actions would look alike.
    """
    compared = ComparedActions(steps.actions.copy(), team_actions.copy())
    for block in steps.roster.blocks:
        continuous = slice(block.action.n_continuous)
        logged = block.actions_in(steps.actions)[..., continuous].astype(np.float64)
        acts = steps.observation[ACTING][:, block.rows, None]
        means = logged.mean(axis=0, where=acts)
        deviations = logged.std(axis=0, where=acts)
        for actions in compared:
            values = block.actions_in(actions)[..., continuous]
            values -= means
            values /= np.where(deviations > ROUNDING, 2 * deviations, _UNIT_OF_CONSTANTS)
            values *= acts
    return compared


def action_features(steps: JointSteps, actions: np.ndarray) -> th.Tensor:
    """``[rows, features]``: joint actions with one-hot choices, and zeros for agents that do not act."""
    acting = th.from_numpy(steps.observation[ACTING].T)
    by_block = zip(steps.roster.blocks, action_tensors(steps.roster, actions, th.device("cpu")), strict=True)
    return th.cat([(own * acting[block.rows, None]).flatten(0, 1) for block, own in by_block]).T.contiguous()


class Mlps(nn.Module):
    """Several MLPs that read the same ``[rows, features]`` inputs, and give ``[networks, outputs, rows]``."""

    def __init__(self, n_networks: int, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        self.first = StackedLinear(n_networks, n_inputs, _WIDTHS[0], hidden=True)
        self.rest = StackedLayers(n_networks, [*_WIDTHS, n_outputs], LayerStyle(layer_norm=True))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return run_mlp([self.first, self.rest], inputs.T.contiguous())

    @th.no_grad()
    def for_all(self, *parts: th.Tensor) -> th.Tensor:
        """For many rows, whose features come in several parts."""
        pieces = zip(*(part.split(_ROWS_PER_PASS) for part in parts), strict=True)
        return th.cat([self(th.cat(piece, dim=1)) for piece in pieces], dim=2)
